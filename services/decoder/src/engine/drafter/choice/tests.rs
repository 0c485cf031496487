//! Whole replies on a simulated GPU, with the real index and a head whose hits are drawn with the text.

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use sublet_domain::DrafterKind::Head;
use sublet_domain::Token;

use super::*;
use crate::engine::drafter::ngram::{INDEXED_AT_ONCE, Index};

const PROMPT: usize = 2000;
const DEEPEST: usize = 4;

/// In milliseconds. With one reply and three drafts a round takes 3.5, of which the head has 0.8.
const PLAIN: f64 = 2.1;
const VERIFIED_ROW: f64 = 0.2;
const HEAD_PASS: f64 = 0.8 / 3.0;

/// A stretch of a reply: so many tokens, of which the head foresees this share.
#[derive(Clone, Copy, Debug)]
enum Stretch {
    New(usize, f64),
    /// From anywhere in the prompt.
    Copied(usize, f64),
}
use Stretch::{Copied, New};

struct Reply {
    tokens: Vec<Token>,
    foreseen: Vec<bool>,
    written: usize,
    index: Index,
}

impl Reply {
    /// It repeats `pattern` for `length` tokens, and for a last round.
    fn new(pattern: &[Stretch], length: usize, rng: &mut StdRng) -> Self {
        let new = |rng: &mut StdRng| Token(rng.random_range(0..248_320));
        let (mut tokens, mut foreseen): (Vec<_>, _) = ((0..PROMPT).map(|_| new(rng)).collect(), vec![false; PROMPT]);
        for &stretch in pattern.iter().cycle() {
            let (New(count, rate) | Copied(count, rate)) = stretch;
            let from = rng.random_range(0..PROMPT - count);
            for offset in 0..count {
                tokens.push(if let Copied(..) = stretch { tokens[from + offset] } else { new(rng) });
                foreseen.push(rng.random_bool(rate));
            }
            if tokens.len() > PROMPT + length + 32 {
                break;
            }
        }
        Self { tokens, foreseen, written: PROMPT, index: Index::default() }
    }

    fn guess(&self, kind: DrafterKind, depth: usize) -> Vec<Token> {
        let by_head = |cell: usize| if self.foreseen[cell] { self.tokens[cell] } else { Token(i32::MAX) };
        match kind {
            Ngram => self.index.guess(&self.tokens[..self.written], depth),
            _ => (self.written..self.written + depth).map(by_head).collect(),
        }
    }
}

/// Requests that follow each other. Each is a reply for each of `patterns` at once, until the first has `length` tokens.
#[derive(Clone, Copy, Debug)]
struct Load<'a> {
    patterns: &'a [&'a [Stretch]],
    requests: usize,
    length: usize,
    /// The milliseconds that are lost each time that a look-up takes over.
    stall: f64,
}

impl Load<'_> {
    /// Tokens a millisecond, with look-ups of up to `longest` tokens.
    fn speed(self, longest: usize) -> f64 {
        let kinds = if longest > 0 { &[Head, Ngram][..] } else { &[Head] };
        let mut chooser = Chooser::new(kinds.iter().copied().zip([0..=DEEPEST, 0..=longest]));
        let (mut texts, mut jitter) = (StdRng::seed_from_u64(1), StdRng::seed_from_u64(2));
        let (mut records, mut head_led) = (vec![Records::default(); self.patterns.len()], true);
        let (mut all_made, mut time) = (0, 0.0);
        for _ in 0..self.requests {
            let mut replies: Vec<_> = self.patterns.iter().map(|it| Reply::new(it, self.length, &mut texts)).collect();
            records.iter_mut().for_each(|records| *records = records.handed_on());
            while replies.iter().all(|reply| reply.written < PROMPT + self.length) {
                let offer = |&kind: &DrafterKind| {
                    let search = |it: &mut Reply| match kind {
                        Ngram => it.index.search(&it.tokens[..it.written], 3, INDEXED_AT_ONCE),
                        _ => Some(0),
                    };
                    (kind, replies.iter_mut().map(search).collect())
                };
                let mut turns = chooser.next(DEEPEST.max(longest), kinds.iter().map(offer).collect(), &records);
                let depth = |turn: &Turn| if let Round::Verify(depth) = turn.round { depth } else { 1 };
                // As on the stock runner, the head takes one more pass after rounds that it has not led.
                let was_behind = !std::mem::replace(&mut head_led, turns[0].leads);
                let drafting = HEAD_PASS * (depth(&turns[0]) + usize::from(was_behind && head_led)) as f64;
                turns[0].drafting = Duration::from_secs_f64(drafting / 1e3);
                let verified = turns.iter().find(|turn| turn.leads && turn.round != Round::Probe);
                let rows = replies.len() * (1 + verified.map_or(0, depth));
                let whole = (PLAIN + VERIFIED_ROW * (rows - 1) as f64) * jitter.random_range(1.0..1.02) + drafting;
                let whole = whole + if was_behind || head_led { 0.0 } else { self.stall };
                let mut made = 0;
                for (number, (reply, records)) in replies.iter_mut().zip(&mut records).enumerate() {
                    let draft = verified.map_or_else(Vec::new, |turn| reply.guess(turn.kind, depth(turn)));
                    let coming = &reply.tokens[reply.written..];
                    let tokens = &coming[..=draft.iter().zip(coming).take_while(|(one, other)| one == other).count()];
                    for turn in &turns {
                        records.score(turn, number, &reply.guess(turn.kind, depth(turn)), tokens);
                    }
                    made += tokens.len();
                    reply.written += tokens.len();
                }
                chooser.record(&turns, Duration::from_secs_f64(whole / 1e3), made);
                (all_made, time) = (all_made + made, time + whole);
            }
        }
        all_made as f64 / time
    }

    /// Its speed with look-ups, where that of the head alone is 1.
    fn gain(self, longest: usize) -> f64 {
        self.speed(longest) / self.speed(0)
    }
}

fn long<'a>(patterns: &'a [&'a [Stretch]]) -> Load<'a> {
    Load { patterns, requests: 2, length: 5000, stall: 0.0 }
}

const PROSE: &[Stretch] = &[New(100, 0.7)];
const FILE: &[Stretch] = &[Copied(400, 0.97), New(10, 0.7)];

#[test]
fn look_ups_without_a_match_change_nothing() {
    assert_eq!(long(&[PROSE]).gain(DEEPEST), 1.0);
}

#[test]
fn look_ups_lose_less_than_a_hundredth_whatever_the_text() {
    // Matches of every class that end at once, or a few rounds after a look-up has begun to trust them. The head is at its
    // best just there, and has a poor record otherwise.
    let mut patterns: Vec<_> =
        [3, 4, 6, 9, 13, 22].into_iter().map(|length| vec![Copied(length, 1.0), New(4, 0.3)]).collect();
    // Long copies earn a trust that the short ones after them abuse.
    patterns.push([&[Copied(100, 1.0)][..], &[[Copied(22, 1.0), New(1, 1.0)]; 20].concat()].concat());
    // A head that gets the most out of each round, as long as nobody shifts its rhythm.
    patterns.push(vec![Copied(9, 1.0), New(1, 0.0)]);
    // A head that never drafts.
    patterns.push(vec![Copied(4, 0.0), New(2, 0.0)]);
    for pattern in &patterns {
        let patterns = [&pattern[..]];
        let brief = Load { requests: 60, length: 80, ..long(&patterns) };
        for (load, longest) in [(long(&patterns), DEEPEST), (long(&patterns), 15), (brief, DEEPEST)] {
            let gain = load.gain(longest);
            assert!(gain > 0.992, "{gain} with look-ups of {longest} for {load:?}");
        }
    }
}

#[test]
fn nor_do_they_through_a_cost_that_their_timings_miss() {
    // As if a graph had to be built anew each time. A timing is that of a stint's fastest round.
    let gain = Load { stall: 10.0, ..long(&[&[Copied(30, 1.0), New(10, 0.7)]]) }.gain(DEEPEST);
    assert!(gain > 0.992, "{gain}");
}

#[test]
fn one_reply_with_a_match_does_not_take_the_drafts_of_the_others() {
    for patterns in [&[FILE, PROSE][..], &[PROSE, PROSE, FILE, PROSE]] {
        let gain = long(patterns).gain(DEEPEST);
        assert!(gain > 0.992, "{gain} with {} replies", patterns.len());
    }
}

#[test]
fn a_copy_is_faster_by_look_up_and_more_so_with_long_ones() {
    let edit = &[New(150, 0.7), Copied(4, 0.9), New(50, 0.7), Copied(300, 0.97)][..];
    for (patterns, longest, least) in [
        (&[FILE][..], DEEPEST, 1.25),
        (&[FILE, FILE], DEEPEST, 1.15),
        (&[edit], DEEPEST, 1.1),
        (&[FILE], 15, 2.0),
        (&[&[Copied(40, 0.0), New(5, 0.0)][..]], DEEPEST, 2.0),
    ] {
        let gain = long(patterns).gain(longest);
        assert!(gain > least, "{gain} with look-ups of {longest} for {patterns:?}");
    }
}

#[test]
fn the_better_of_two_computed_drafters_leads() {
    let kinds = [Head, DrafterKind::Model];
    let (mut chooser, mut records) = (Chooser::new(kinds.map(|kind| (kind, 0..=DEEPEST))), Records::default());
    for better in [kinds[0], kinds[1], kinds[0]] {
        let led = (0..1000).filter(|_| {
            let mut turns = chooser.next(DEEPEST, kinds.map(|kind| (kind, vec![Some(0)])).into(), &[records]);
            let depth = |turn: &Turn| if let Round::Verify(depth) = turn.round { depth } else { 1 };
            turns.iter_mut().for_each(|turn| turn.drafting = Duration::from_micros(100) * depth(turn) as u32);
            let right = turns.iter().find(|turn| turn.leads && turn.kind == better && turn.round != Round::Probe);
            let tokens = vec![Token(1); 1 + right.map_or(0, depth)];
            for turn in &turns {
                records.score(turn, 0, &vec![Token(i32::from(turn.kind == better)); depth(turn)], &tokens);
            }
            let drafting: Duration = turns.iter().map(|turn| turn.drafting).sum();
            chooser.record(&turns, Duration::from_millis(2) + drafting, tokens.len());
            right.is_some()
        });
        assert!(led.count() > 900, "{better:?}");
    }
}

#[test]
fn a_drafter_without_a_guess_gets_no_turn() {
    let mut chooser = Chooser::new([(Head, 0..=4), (Ngram, 0..=4)]);
    let turns = chooser.next(4, vec![(Head, vec![Some(0)]), (Ngram, vec![None])], &[Records::default()]);
    assert!(matches!(turns[..], [Turn { kind: Head, leads: true, .. }]));
}

#[test]
fn drafts_that_were_estimated_above_their_whole_round_leave_every_cost_a_number() {
    let (mut chooser, records) = (Chooser::new([(Head, 0..=DEEPEST), (Ngram, 0..=DEEPEST)]), [Records::default()]);
    for _ in 0..100 {
        let mut turns = chooser.next(DEEPEST, vec![(Head, vec![Some(0)]), (Ngram, vec![None])], &records);
        turns[0].drafting = Duration::from_millis(9);
        chooser.record(&turns, Duration::from_millis(3), 1);
    }
    let (_, speed) = chooser.depth(Ngram, DEEPEST).fastest(&[Acceptance::default()]).unwrap();
    assert!(speed.is_finite());
}
