//! Decides what the next step is. It touches no tensor and reads no clock.

use std::ops::Range;
use std::time::Duration;

use super::sequence::Sequence;

/// While prompts or pictures compete with running replies, the replies get this much time for each unit of theirs.
const REPLY_SHARE: f64 = 0.25;

/// Short prompts that arrive together are read one after another for this long, so that their replies start together.
const UNNOTICED: Duration = Duration::from_millis(60);
const SHORT_PROMPT: usize = 128;

/// A pass costs about as much as this many more rows. Text shorter than this waits to share the pass of the picture
/// after it, and a checkpoint that would save less is not worth cutting a pass for.
pub const PASS_IN_ROWS: usize = 96;

/// One step of the engine.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// One round for every slot that has read its prompt.
    Decode,
    /// Reads these cells of a slot's prompt.
    Read(usize, Range<usize>),
    /// Lends the arena to the encoder.
    Lend,
    /// Nothing can run.
    Wait,
}

/// Shares the device between running replies, prompts and the encoder.
#[derive(Default)]
pub struct Turns {
    owed_to_replies: Duration,
    /// How long the replies have stood still.
    stalled: Duration,
    last_reader: usize,
}

impl Turns {
    /// The next step, given whether any reply runs, whether the encoder waits, and what each slot could read.
    pub fn next(&mut self, replying: bool, encoder_waits: bool, mut readable: Vec<(usize, Range<usize>)>) -> Step {
        if !replying {
            self.owed_to_replies = Duration::ZERO;
        }
        if !self.owed_to_replies.is_zero() {
            return Step::Decode;
        }
        if encoder_waits {
            return Step::Lend;
        }
        // In turn, so that a short prompt does not wait behind a long one.
        readable.sort_by_key(|(slot, _)| (*slot <= self.last_reader, *slot));
        match readable.into_iter().next() {
            Some((slot, cells)) => {
                self.last_reader = slot;
                Step::Read(slot, cells)
            }
            None if replying => Step::Decode,
            None => Step::Wait,
        }
    }

    /// Notes what a step took, and whether replies stood still for it.
    pub fn record(&mut self, step: &Step, took: Duration, replies_waited: bool) {
        self.stalled = if replies_waited && *step != Step::Decode { self.stalled + took } else { Duration::ZERO };
        self.owed_to_replies = match step {
            Step::Read(_, cells) if cells.len() <= SHORT_PROMPT && self.stalled < UNNOTICED => Duration::ZERO,
            Step::Read(..) | Step::Lend => self.stalled.mul_f64(REPLY_SHARE),
            Step::Decode | Step::Wait => self.owed_to_replies.saturating_sub(took),
        };
    }
}

/// What bounds one pass over a prompt.
#[derive(Clone, Copy, Debug)]
pub struct ChunkLimits {
    /// The rows that a pass should have. A grid that must be read at once may have more.
    pub rows: usize,
    /// Whether tokens and picture rows may share a pass.
    pub mixes: bool,
}

/// The cells from `start` on, and before `stop`, that the next pass should read; or none, to wait for a picture.
pub fn next_chunk(
    sequence: &Sequence,
    Range { start, end: stop }: Range<usize>,
    limits: ChunkLimits,
    is_encoded: impl Fn(usize) -> bool,
) -> Option<Range<usize>> {
    let mut end = stop.min(start + limits.rows);
    for placed in sequence.grids_from(start) {
        let inside = placed.cells.start <= start;
        if placed.cells.start >= end || (placed.first_row == 0 && placed.cells.start >= start + PASS_IN_ROWS) {
            // The pass need not wait for this picture. It ends here even if the picture is ready, since where passes
            // end decides how they round.
            end = end.min(placed.cells.start);
            break;
        } else if !is_encoded(placed.picture) {
            return None;
        } else if placed.grid.bidirectional && inside {
            return Some(start..placed.cells.end);
        } else if placed.grid.bidirectional || !limits.mixes {
            end = end.min(if inside { placed.cells.end } else { placed.cells.start });
        }
    }
    Some(start..end)
}

/// The lengths past `start` at which a state that cannot be cut back is saved, in order: after each picture, at the ends
/// of the first turn and the last two, and at `fork`, where the prompt left what was cached.
pub fn checkpoint_places(
    sequence: &Sequence,
    start: usize,
    fork: usize,
    turn_ends: &[usize],
    most: usize,
) -> Vec<usize> {
    let pictures = sequence.grids_from(start).chunk_by(|a, b| a.picture == b.picture);
    let mut wanted: Vec<usize> = pictures.filter_map(|grids| Some(grids.last()?.cells.end)).collect();
    wanted.extend(turn_ends.first().into_iter().chain(turn_ends.iter().rev().take(2)));
    // A prompt without turns is most often sent again, or with more after it.
    wanted.extend([fork, if turn_ends.is_empty() { sequence.border_at_or_before(sequence.len() - 1) } else { 0 }]);
    wanted.sort_unstable();
    let mut places: Vec<usize> = Vec::new();
    for place in wanted {
        if place >= places.last().unwrap_or(&start) + PASS_IN_ROWS && place < sequence.len() {
            places.push(place);
        }
    }
    // The first and the latest are those that would be kept.
    let surplus = places.len().saturating_sub(most);
    let first_kept = usize::from(most > 1).min(places.len());
    places.drain(first_kept..first_kept + surplus);
    places
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::super::sequence::Cell;
    use super::super::sequence::tests::{picture, text};
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    #[test]
    fn running_replies_get_a_turn_between_two_pictures() {
        let mut turns = Turns::default();
        assert_eq!(turns.next(true, true, vec![]), Step::Lend);
        turns.record(&Step::Lend, 80 * MS, true);
        for _ in 0..2 {
            assert_eq!(turns.next(true, true, vec![]), Step::Decode);
            turns.record(&Step::Decode, 10 * MS, false);
        }
        assert_eq!(turns.next(true, true, vec![]), Step::Lend);
    }

    #[test]
    fn running_replies_wait_for_several_short_prompts_but_for_only_one_pass_of_a_long_one() {
        let passes_in_a_row = |rows| {
            let mut turns = Turns::default();
            let is_read = |_: &usize| {
                let step = turns.next(true, false, vec![(1, 0..rows)]);
                turns.record(&step, 25 * MS, true);
                step != Step::Decode
            };
            (0..9).take_while(is_read).count()
        };
        assert_eq!([40, 512].map(passes_in_a_row), [3, 1]);
    }

    #[test]
    fn prompts_are_read_in_turn() {
        let mut turns = Turns::default();
        let mut next = || turns.next(false, false, vec![(0, 0..9), (2, 0..5)]);
        assert_eq!([next(), next(), next()], [Step::Read(2, 0..5), Step::Read(0, 0..9), Step::Read(2, 0..5)]);
    }

    #[test]
    fn long_text_is_read_while_the_picture_after_it_is_encoded_and_short_text_waits() {
        let limits = ChunkLimits { rows: 512, mixes: true };
        let chunk = |length| {
            let sequence = Sequence::new(&[text(0..length), picture(1, 50, None), text(0..5)]);
            next_chunk(&sequence, 0..sequence.len(), limits, |_| false)
        };
        assert_eq!((chunk(300), chunk(5)), (Some(0..300), None));
    }

    #[test]
    fn checkpoints_follow_the_system_prompt_the_picture_and_the_last_turn() {
        let sequence = Sequence::new(&[text(0..1000), picture(1, 200, None), text(0..400)]);
        assert_eq!(checkpoint_places(&sequence, 0, 0, &[500, 700, 1220, 1595], 8), [500, 1200, 1595]);
        assert_eq!(checkpoint_places(&sequence, 0, 0, &[500, 700, 1220, 1595], 2), [500, 1595]);
        assert_eq!(checkpoint_places(&sequence, 1200, 1400, &[500, 700, 1220, 1595], 8), [1400, 1595]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn chunks_cover_a_prompt_once_and_keep_to_their_limits(
            lengths in prop::collection::vec((any::<bool>(), 1..200_u32), 1..8), rows in 1..300_usize, mixes: bool,
        ) {
            let part = |&(is_picture, length): &(bool, u32)| if is_picture { picture(1, length, None) } else { text(0..length as i32) };
            let sequence = Sequence::new(&lengths.iter().map(part).collect::<Vec<_>>());
            let mut start = 0;
            while start < sequence.len() {
                let chunk = next_chunk(&sequence, start..sequence.len(), ChunkLimits { rows, mixes }, |_| true).unwrap();
                prop_assert!(chunk.start == start && (1..=rows).contains(&chunk.len()));
                let tokens = chunk.clone().filter(|&cell| matches!(sequence.cell(cell), Cell::Token(..))).count();
                prop_assert!(mixes || tokens == 0 || tokens == chunk.len());
                start = chunk.end;
            }
            prop_assert_eq!(start, sequence.len());
        }
    }
}
