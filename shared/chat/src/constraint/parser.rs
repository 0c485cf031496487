//! Follows a text through a Lark grammar with llguidance.

use std::sync::{Arc, OnceLock};

use llguidance::api::{ParserLimits, TopLevelGrammar};
use llguidance::toktrie::{InferenceCapabilities, SimpleVob, TokEnv, TokRxInfo, TokTrie, TokenId, TokenizerEnv};
use llguidance::{Matcher, ParserFactory};
use sublet_domain::Token;

use super::lark::{FORK, Forks, PROBE, label};

/// How many tokens are tried one by one at a place, before the mask of all is worked out.
const FEW_TRIALS: usize = 256;
/// Between arguments there is at most one reading for each kind of object. With more than these the reply fails.
const MOST_READINGS: usize = 64;
const SPECIAL: u8 = TokTrie::SPECIAL_TOKEN_MARKER;

/// Compiles Lark grammars for one vocabulary.
pub struct Compiler {
    factory: ParserFactory,
    tokens: Arc<Tokens>,
}

struct Tokens {
    trie: TokTrie,
    /// The model's tokens by their first byte that is not blank. Those that have none are under a space.
    by_initial: Vec<Vec<Token>>,
    /// The first two ids after the model's.
    fork: TokenId,
    probe: TokenId,
    /// Those in which a fork may lie. A vocabulary serves one template, so the text before forks is always the same.
    across_forks: OnceLock<Vec<Token>>,
}

/// A place in a grammar.
pub struct Parser {
    start: Matcher,
    /// The ways in which the text so far can be read. There is one, until the grammar forks. A value comes before a
    /// text, as for the reader of calls.
    readings: Vec<Matcher>,
    is_too_ambiguous: bool,
    forks: Option<Forks>,
    tokens: Arc<Tokens>,
    trials: usize,
    mask: Option<SimpleVob>,
}

impl TokenizerEnv for Tokens {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    fn tokenize_bytes(&self, text: &[u8]) -> Vec<TokenId> {
        if text.is_empty() { Vec::new() } else { self.trie.greedy_tokenize(text) }
    }

    fn tokenize_is_canonical(&self) -> bool {
        false
    }
}

impl Compiler {
    /// For the tokens that spell `texts`. One that spells nothing is never allowed.
    pub fn new<'a>(texts: impl Iterator<Item = &'a [u8]>) -> Result<Self, String> {
        let mut words: Vec<_> =
            texts.map(|text| if text.contains(&SPECIAL) { vec![] } else { text.to_vec() }).collect();
        let mut by_initial = vec![Vec::new(); 256];
        for (id, word) in (0..).zip(&words) {
            by_initial[usize::from(*word.trim_ascii_start().first().unwrap_or(&b' '))].push(Token(id));
        }
        let fork = words.len() as TokenId;
        // The last stands for the end of generation. The guide decides on the real ones, of which there may be several.
        words.extend([FORK, PROBE, "."].map(|name| [&[SPECIAL], name.as_bytes()].concat()));
        let trie = TokTrie::from(&TokRxInfo::new(fork + 3, fork + 2), &words);
        let tokens = Arc::new(Tokens { trie, by_initial, fork, probe: fork + 1, across_forks: OnceLock::new() });
        let factory = ParserFactory::new(&(Arc::clone(&tokens) as TokEnv), InferenceCapabilities::default(), &[]);
        let mut factory = factory.map_err(|error| error.to_string())?;
        *factory.quiet().limits_mut() = ParserLimits {
            // An object that ends completes one item for each of its keys.
            max_items_in_row: 100_000,
            step_max_items: 500_000,
            initial_lexer_fuel: 5_000_000,
            precompute_large_lexemes: false,
            // Otherwise an error quotes the reply and the whole grammar.
            verbose_errors: false,
            ..ParserLimits::default()
        };
        Ok(Self { factory, tokens })
    }

    /// The start of the grammar `lark`.
    pub fn compile(&self, lark: String, forks: Option<Forks>) -> Result<Parser, String> {
        let parser = self.factory.create_parser(TopLevelGrammar::from_lark(lark));
        let (start, tokens) = (Matcher::new(Ok(parser.map_err(|error| first_line(&error))?)), Arc::clone(&self.tokens));
        Ok(Parser {
            readings: vec![start.clone()],
            is_too_ambiguous: false,
            start,
            forks,
            tokens,
            trials: 0,
            mask: None,
        })
    }
}

impl Parser {
    /// Whether `text` may come next. It is the spelling of `token`, if there is one.
    pub fn allows(&mut self, token: Option<Token>, text: &[u8]) -> bool {
        if text.is_empty() || text.contains(&SPECIAL) {
            return false;
        }
        self.trials += 1;
        if self.trials == FEW_TRIALS {
            self.mask();
        }
        let is_plain = match (&self.mask, token) {
            (Some(mask), Some(token)) => mask.is_allowed(token.0 as TokenId),
            _ => self.takes(&self.ids(token, text)),
        };
        is_plain || self.with_forks(text).iter().any(|ids| self.takes(ids))
    }

    /// Goes on with `text`, if that is allowed.
    pub fn push(&mut self, token: Option<Token>, text: &[u8]) -> bool {
        if !self.allows(token, text) {
            return false;
        }
        (self.trials, self.mask) = (0, None);
        let forks = self.forks.iter().filter(|_| self.readings.len() > 1);
        let probes: Vec<_> = forks.flat_map(|forks| places_after(text, &forks.before_probe)).collect();
        let mut start = 0;
        for end in probes {
            self.advance(None, &text[start..end]);
            self.merge();
            start = end;
        }
        if start < text.len() {
            self.advance(token.filter(|_| start == 0), &text[start..]);
        }
        !self.readings.is_empty() && self.fault().is_none()
    }

    /// Whether the text so far is a whole sentence.
    pub fn is_complete(&mut self) -> bool {
        self.readings.iter_mut().any(|reading| reading.is_accepting().unwrap_or(false))
    }

    /// Goes back to the empty text.
    pub fn restart(&mut self) {
        (self.readings, self.trials, self.mask) = (vec![self.start.clone()], 0, None);
    }

    /// Why the grammar cannot be followed any further.
    pub fn fault(&self) -> Option<String> {
        if self.is_too_ambiguous {
            return Some(format!("a call's arguments can be read in more than {MOST_READINGS} ways"));
        }
        self.readings.iter().find_map(Matcher::get_error).map(|cause| first_line(&cause))
    }

    /// Tokens among which are all that may come next.
    pub fn contenders(&mut self) -> Vec<Token> {
        let (tokens, mut found) = (Arc::clone(&self.tokens), Vec::new());
        self.mask().iter_set_entries(|id| found.extend((id < tokens.fork as usize).then_some(Token(id as i32))));
        if let Some(Forks { before_fork, .. }) = &self.forks {
            let holds_fork = |&id: &TokenId| places_after(tokens.trie.token(id), before_fork).next().is_some();
            let find = || (0..tokens.fork).filter(holds_fork).map(|id| Token(id as i32)).collect();
            found.extend(tokens.across_forks.get_or_init(find));
        }
        found
    }

    /// The same, where blanks may come first, and a text may also begin with one of `bytes`.
    pub fn contenders_after_blanks(&mut self, bytes: impl Iterator<Item = u8>) -> Vec<Token> {
        let mut initials = [false; 256];
        let contenders = self.contenders();
        let own = contenders.iter().filter_map(|token| self.tokens.trie.token(token.0 as TokenId).first().copied());
        own.chain(bytes).chain([b' ']).for_each(|byte| initials[usize::from(byte)] = true);
        let groups = self.tokens.by_initial.iter().zip(initials).filter(|&(_, is_wanted)| is_wanted);
        groups.flat_map(|(group, _)| group).chain(&contenders).copied().collect()
    }

    fn advance(&mut self, token: Option<Token>, text: &[u8]) {
        let (plain, forked) = (self.ids(token, text), self.with_forks(text));
        for mut reading in std::mem::take(&mut self.readings) {
            let ways: Vec<_> = forked.iter().chain([&plain]).filter(|ids| takes(&mut reading, ids)).collect();
            for (mut reading, ids) in std::iter::repeat_n(reading, ways.len()).zip(ways) {
                // A reading that fails keeps its error.
                reading.consume_tokens(ids).ok();
                self.readings.push(reading);
            }
        }
        self.is_too_ambiguous |= self.readings.len() > MOST_READINGS;
    }

    /// After an argument, readings differ only in the kinds of object that are left. Drops those that add none.
    fn merge(&mut self) {
        let (tokens, objects) = (&self.tokens, self.forks.as_ref().map_or(0, |forks| forks.objects));
        let probing = |place| [vec![tokens.probe], tokens.tokenize_bytes(label(place).as_bytes())].concat();
        let mut unseen: Vec<_> = (0..objects).collect();
        self.readings.retain_mut(|reading| {
            let before = unseen.len();
            if !takes(reading, &[tokens.probe]) {
                return true;
            }
            unseen.retain(|&place| !takes(reading, &probing(place)));
            unseen.len() < before
        });
    }

    /// The tokens that may come next with no fork inside.
    fn mask(&mut self) -> &SimpleVob {
        self.mask.get_or_insert_with(|| {
            let mut all = self.tokens.trie.alloc_token_set();
            let masks = self.readings.iter_mut().filter_map(|reading| reading.compute_mask_or_eos().ok());
            masks.for_each(|mask| all.or(&mask));
            all
        })
    }

    fn takes(&mut self, ids: &[TokenId]) -> bool {
        self.readings.iter_mut().any(|reading| takes(reading, ids))
    }

    fn ids(&self, token: Option<Token>, text: &[u8]) -> Vec<TokenId> {
        token.map_or_else(|| self.tokens.tokenize_bytes(text), |token| vec![token.0 as TokenId])
    }

    /// The ids of `text`, once for each place in it where a fork may lie, with the fork there.
    fn with_forks(&self, text: &[u8]) -> Vec<Vec<TokenId>> {
        let places = self.forks.iter().flat_map(|forks| places_after(text, &forks.before_fork));
        let forked = |at| [self.ids(None, &text[..at]), vec![self.tokens.fork], self.ids(None, &text[at..])].concat();
        places.map(forked).collect()
    }
}

fn takes(reading: &mut Matcher, ids: &[TokenId]) -> bool {
    !reading.is_stopped() && reading.validate_tokens(ids).is_ok_and(|valid| valid == ids.len())
}

/// The places in `text` where `before` ends, which may have begun earlier.
fn places_after(text: &[u8], before: &str) -> impl Iterator<Item = usize> {
    (1..=text.len())
        .filter(move |&at| text[..at].ends_with(before.as_bytes()) || before.as_bytes().ends_with(&text[..at]))
}

fn first_line(error: &impl ToString) -> String {
    error.to_string().lines().next().unwrap_or_default().chars().take(200).collect()
}
