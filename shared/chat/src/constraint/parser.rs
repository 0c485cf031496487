//! Follows a text through a Lark grammar with llguidance.

use std::sync::{Arc, OnceLock};

use llguidance::api::{ParserLimits, TopLevelGrammar};
use llguidance::toktrie::{InferenceCapabilities, SimpleVob, TokEnv, TokRxInfo, TokTrie, TokenId, TokenizerEnv};
use llguidance::{Matcher, ParserFactory};
use sublet_domain::Token;

use super::lark::FORK;

/// How many tokens are tried one by one at a place, before the mask of all is worked out.
const FEW_TRIALS: usize = 256;
/// Each argument that is both a valid text and a valid value doubles the readings, and nearly all of those are alike.
const MOST_READINGS: usize = 8;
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
    /// The first id after the model's.
    fork: TokenId,
    /// Those in which a fork may lie. A vocabulary serves one template, so the text before forks is always the same.
    across_forks: OnceLock<Vec<Token>>,
}

/// A place in a grammar.
pub struct Parser {
    start: Matcher,
    /// The ways in which the text so far can be read. There is one, until the grammar forks.
    readings: Vec<Matcher>,
    before_fork: Option<String>,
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
        words.extend([FORK, "."].map(|name| [&[SPECIAL], name.as_bytes()].concat()));
        let trie = TokTrie::from(&TokRxInfo::new(fork + 2, fork + 1), &words);
        let tokens = Arc::new(Tokens { trie, by_initial, fork, across_forks: OnceLock::new() });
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

    /// The start of the grammar `lark`, in which each fork comes right after the text `before_fork`.
    pub fn compile(&self, lark: String, before_fork: Option<String>) -> Result<Parser, String> {
        let parser = self.factory.create_parser(TopLevelGrammar::from_lark(lark));
        let (start, tokens) = (Matcher::new(Ok(parser.map_err(|error| first_line(&error))?)), Arc::clone(&self.tokens));
        Ok(Parser { readings: vec![start.clone()], start, before_fork, tokens, trials: 0, mask: None })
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
        let (plain, forked) = (self.ids(token, text), self.with_forks(text));
        for mut reading in std::mem::take(&mut self.readings) {
            let mut ways: Vec<_> = [&plain].into_iter().chain(&forked).filter(|ids| takes(&mut reading, ids)).collect();
            ways.truncate(MOST_READINGS - self.readings.len());
            for (mut reading, ids) in std::iter::repeat_n(reading, ways.len()).zip(ways) {
                // A reading that fails keeps its error.
                reading.consume_tokens(ids).ok();
                self.readings.push(reading);
            }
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
        self.readings.iter().find_map(Matcher::get_error).map(|cause| first_line(&cause))
    }

    /// Tokens among which are all that may come next.
    pub fn contenders(&mut self) -> Vec<Token> {
        let (tokens, mut found) = (Arc::clone(&self.tokens), Vec::new());
        self.mask().iter_set_entries(|id| found.extend((id < tokens.fork as usize).then_some(Token(id as i32))));
        if let Some(before) = &self.before_fork {
            let holds_fork = |&id: &TokenId| fork_places(tokens.trie.token(id), before).next().is_some();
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
        let places = self.before_fork.iter().flat_map(|before| fork_places(text, before));
        let forked = |at| [self.ids(None, &text[..at]), vec![self.tokens.fork], self.ids(None, &text[at..])].concat();
        places.map(forked).collect()
    }
}

fn takes(reading: &mut Matcher, ids: &[TokenId]) -> bool {
    !reading.is_stopped() && reading.validate_tokens(ids).is_ok_and(|valid| valid == ids.len())
}

/// The places in `text` where `before` ends, which may have begun earlier.
fn fork_places(text: &[u8], before: &str) -> impl Iterator<Item = usize> {
    (1..=text.len())
        .filter(move |&at| text[..at].ends_with(before.as_bytes()) || before.as_bytes().ends_with(&text[..at]))
}

fn first_line(error: &impl ToString) -> String {
    error.to_string().lines().next().unwrap_or_default().chars().take(200).collect()
}
