//! Drafting by look-up: where the conversation has held its last tokens before, it is likely to go on as it did there.

use sublet_domain::Token;

use crate::engine::conversation::Conversation;

/// Matches are compared up to this length, and this many of the latest, so a search costs the same in any conversation.
const LONGEST_MATCH: usize = 32;
const MOST_CANDIDATES: usize = 64;
/// Each round indexes so many more of its prompts' n-grams, from their ends backwards, so that none waits for a long one.
pub(super) const INDEXED_AT_ONCE: usize = 1024;

/// An n-gram's hash has this many bits, and counts at most this many of its last tokens.
const HASH_BITS: u32 = 16;
const HASHED_TOKENS: usize = 12;

pub struct Ngram {
    /// The fewest tokens that must match.
    size: usize,
    slots: Vec<Index>,
}

/// Hash chains over one conversation. An n-gram is named by the cell after it, and zero ends a chain.
#[derive(Clone, Default)]
pub(super) struct Index {
    /// By hash: the latest n-gram, and the earliest.
    chains: Vec<[u32; 2]>,
    /// By n-gram: the one before it with the same hash.
    earlier: Vec<u32>,
    /// The n-grams up to this one are in no chain yet.
    backlog: usize,
    /// How far back the last match lay. A copy goes on there, however many chance matches are nearer.
    distance: Option<usize>,
    /// Where the guess for this round starts.
    start: Option<usize>,
}

impl Ngram {
    pub fn new(size: usize, slots: usize) -> Self {
        Self { size, slots: vec![Index::default(); slots] }
    }

    /// Another conversation has the slot.
    pub fn forget(&mut self, slot: usize) {
        // Its memory stays, since fresh pages cost more than indexing does.
        self.slots[slot].earlier.clear();
    }

    /// The length of the best match of one of a round's `replies`. It is asked before each draft that has a depth.
    pub fn search(&mut self, conversation: Conversation<'_>, replies: usize) -> Option<usize> {
        self.slots[conversation.slot].search(
            conversation.sequence.tokens(),
            self.size,
            INDEXED_AT_ONCE.div_ceil(replies),
        )
    }

    pub fn draft(&self, conversations: &[Conversation<'_>], depth: usize) -> Vec<Vec<Token>> {
        let guess = |it: &Conversation<'_>| self.slots[it.slot].guess(it.sequence.tokens(), depth);
        conversations.iter().map(guess).collect()
    }
}

fn hash(tokens: &[Token], size: usize) -> usize {
    /// 2^32 over the golden ratio.
    const SPREAD: u32 = 0x9e37_79b9;
    let mix = |hash: u32, token: &Token| (hash.rotate_left(5) ^ token.0.cast_unsigned()).wrapping_mul(SPREAD);
    let hashed = &tokens[tokens.len().saturating_sub(size.min(HASHED_TOKENS))..];
    (hashed.iter().fold(0, mix) >> (u32::BITS - HASH_BITS)) as usize
}

impl Index {
    /// Takes in the n-grams that end in new tokens, and `older` ones of the backlog.
    fn extend(&mut self, tokens: &[Token], size: usize, older: usize) {
        if self.earlier.is_empty() {
            self.chains.clear();
            self.chains.resize(1 << HASH_BITS, [0; 2]);
            self.earlier.resize(tokens.len(), 0);
            (self.backlog, self.distance) = (tokens.len().saturating_sub(1), None);
        }
        for end in self.earlier.len()..=tokens.len() {
            let [latest, earliest] = &mut self.chains[hash(&tokens[..end], size)];
            self.earlier.push(std::mem::replace(latest, end as u32));
            if *earliest == 0 {
                *earliest = end as u32;
            }
        }
        let left = self.backlog.saturating_sub(older);
        for end in (left + 1..=std::mem::replace(&mut self.backlog, left)).rev() {
            let [latest, earliest] = &mut self.chains[hash(&tokens[..end], size)];
            let link = if *earliest == 0 { latest } else { &mut self.earlier[*earliest as usize] };
            (*link, *earliest) = (end as u32, end as u32);
        }
    }

    /// Finds the longest earlier match of the last tokens, the latest of equals, and gives its length. `tokens` only grow.
    pub fn search(&mut self, tokens: &[Token], size: usize, older: usize) -> Option<usize> {
        self.extend(tokens, size, older);
        let (mut best, mut longest, enough) = (None, size - 1, size.max(LONGEST_MATCH));
        let before = |&end: &usize| Some(self.earlier[end] as usize).filter(|&earlier| earlier > 0);
        let latest = std::iter::successors(before(&tokens.len()), before).take(MOST_CANDIDATES);
        for end in latest.chain(self.distance.map(|distance| tokens.len() - distance)) {
            let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev()).take(enough);
            let length = pairs.take_while(|(earlier, now)| earlier == now).count();
            if length > longest && is_text(tokens[end]) {
                (best, longest) = (Some(end), length);
            }
            if longest == enough {
                break;
            }
        }
        (self.start, self.distance) = (best, best.map(|end| tokens.len() - end).or(self.distance));
        best.map(|_| longest)
    }

    /// What followed the last search's match. One close to the end is a repetition, which goes on repeating.
    pub fn guess(&self, tokens: &[Token], depth: usize) -> Vec<Token> {
        let following = self.start.and_then(|start| tokens.get(start..)).unwrap_or_default();
        following.iter().copied().cycle().take(depth).take_while(|&token| is_text(token)).collect()
    }
}

fn is_text(token: Token) -> bool {
    token.0 >= 0
}

#[cfg(test)]
mod tests {
    use super::*;

    fn guess(size: usize, tokens: &[i32], depth: usize) -> Vec<i32> {
        let tokens: Vec<_> = tokens.iter().copied().map(Token).collect();
        let mut index = Index::default();
        index.search(&tokens, size, INDEXED_AT_ONCE);
        index.guess(&tokens, depth).into_iter().map(|token| token.0).collect()
    }

    #[test]
    fn a_longer_match_wins_over_a_later_one() {
        assert_eq!(guess(2, &[1, 2, 3, 4, 5, 0, 2, 3, 6, 7, 1, 2, 3], 2), [4, 5]);
        assert_eq!(guess(2, &[1, 2, 3, 4, 5, 0, 2, 3, 6, 7, 9, 2, 3], 2), [6, 7]);
    }

    #[test]
    fn a_long_prompt_is_indexed_over_many_rounds_from_its_end() {
        const PROMPT: i32 = 240_000;
        let mut ngram = Ngram::new(3, 1);
        // The second conversation finds nothing of the first.
        for shift in [0, 7] {
            let mut tokens: Vec<_> = (shift..shift + PROMPT).map(Token).collect();
            let mut copy = |first: i32| {
                tokens.extend((first..first + 4).map(|cell| Token(shift + cell)));
                (ngram.slots[0].search(&tokens, 3, INDEXED_AT_ONCE), ngram.slots[0].guess(&tokens, 1))
            };
            assert_eq!(copy(PROMPT - 500), (Some(4), vec![Token(shift + PROMPT - 496)]));
            let unseen = (0..300).map(|round| copy(5 * round)).take_while(|(matched, _)| matched.is_none()).count();
            assert!(unseen.abs_diff(PROMPT as usize / INDEXED_AT_ONCE) < 3, "{unseen}");
            assert_eq!(copy(2000), (Some(4), vec![Token(shift + 2004)]));
            ngram.forget(0);
        }
    }

    #[test]
    fn a_copy_is_followed_through_an_n_gram_that_is_everywhere() {
        let source = [10, 11, 12, 1, 2, 3, 13];
        let chance = (100..300).flat_map(|other| [1, 2, 3, other]);
        let mut tokens: Vec<_> = source.into_iter().chain(chance).chain([10, 11, 12]).map(Token).collect();
        let mut index = Index::default();
        assert_eq!(index.search(&tokens, 3, INDEXED_AT_ONCE), Some(3));
        tokens.extend([1, 2, 3].map(Token));
        assert_eq!((index.search(&tokens, 3, INDEXED_AT_ONCE), index.guess(&tokens, 1)), (Some(6), vec![Token(13)]));
    }

    #[test]
    fn a_match_below_the_size_guesses_nothing() {
        assert_eq!(guess(3, &[1, 2, 3, 4, 9, 2, 3], 4), [0; 0]);
    }

    #[test]
    fn a_repetition_goes_on_past_the_end() {
        assert_eq!(guess(2, &[1, 2, 1, 2], 5), [1, 2, 1, 2, 1]);
    }

    #[test]
    fn a_guess_stops_at_a_picture() {
        assert_eq!(guess(2, &[1, 2, 3, -1, -1, 1, 2], 4), [3]);
        assert_eq!(guess(2, &[1, 2, -1, -1, 1, 2], 4), [0; 0]);
    }
}
