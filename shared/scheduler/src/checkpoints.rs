//! Where a state that cannot be cut back is saved, and which of a conversation's checkpoints are kept.
//!
//! The gap before a checkpoint is never wider than the checkpoint's distance from the end, or than [`WIDEST_GAP`] if
//! that is more. So a change D cells from the end reads again at most D more, or that many.

use crate::chunk::PASS_IN_ROWS;
use crate::request::Request;
use crate::step::CopyId;

/// The gap that is allowed anywhere.
pub const WIDEST_GAP: usize = 2048;

/// A conversation with no more checkpoints than this keeps them all.
const FEW: usize = 8;
/// Near the end, checkpoints are thinned only to this gap.
const FINE_GAP: usize = 512;

/// What ends at a checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Landmark {
    /// Nothing in particular.
    Nothing,
    /// A user's message. Templates drop the thinking that follows it once the next one comes.
    User,
    /// The first turn, which the next conversation is likely to share.
    System,
}

/// A length at which a checkpoint is due.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    /// The cells before it.
    pub length: usize,
    /// What ends there.
    pub landmark: Landmark,
}

impl Place {
    /// One with no landmark.
    pub fn at(length: usize) -> Self {
        Self { length, landmark: Landmark::Nothing }
    }
}

/// A checkpoint that has been saved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Checkpoint {
    pub place: Place,
    pub state: CopyId,
}

/// Where a request stands as it starts.
#[derive(Clone, Copy)]
pub struct Outset {
    /// The length of its last checkpoint, or zero.
    pub saved: usize,
    /// The cells that it need not read.
    pub cached: usize,
    /// Where it leaves what the cache has seen.
    pub fork: usize,
}

/// The places in a prompt, in order: the ends of the first turn and the last two, after each picture, at the fork, and
/// wherever a gap would be too wide. Those last fall where a pass of `rows` ends anyway.
pub fn places(request: &Request, outset: Outset, rows: usize) -> Vec<Place> {
    let (prompt, end) = (&request.prompt, request.prompt.len());
    let mut places = Vec::<Place>::new();
    for next in landmarks(request, outset).into_iter().chain([Place::at(end)]) {
        let mut last = places.last().map_or(outset.saved, |place| place.length);
        while next.length.saturating_sub(last) > WIDEST_GAP.max(end - next.length) {
            let from = last.max(outset.cached);
            let reach = (last + WIDEST_GAP.max((end - last) / 2)).saturating_sub(from);
            let wanted = from + if reach > rows { reach - reach % rows } else { reach };
            last = match prompt.border_at_or_before(wanted) {
                border if border > last => border,
                _ => prompt.grids_from(wanted)[0].cells.end,
            };
            places.extend((last < next.length).then_some(Place::at(last)));
        }
        if next.length >= last + PASS_IN_ROWS && next.length < end {
            places.push(next);
        } else if let Some(near) = places.last_mut().filter(|near| next.length < near.length + PASS_IN_ROWS) {
            near.landmark = near.landmark.max(next.landmark);
        }
    }
    places
}

fn landmarks(request: &Request, outset: Outset) -> Vec<Place> {
    let Request { prompt, turn_ends, .. } = request;
    let pictures = prompt.grids_from(outset.cached).chunk_by(|a, b| a.picture == b.picture);
    let mut wanted: Vec<_> = pictures.filter_map(|grids| Some(Place::at(grids.last()?.cells.end))).collect();
    let last = if request.ends_with_user { Landmark::User } else { Landmark::Nothing };
    let turns = turn_ends.iter().rev().zip([last, Landmark::Nothing]).chain(turn_ends.iter().zip([Landmark::System]));
    wanted.extend(turns.map(|(&length, landmark)| Place { length, landmark }));
    wanted.push(Place::at(outset.fork));
    // A prompt without turns is most often sent again, or with more after it.
    wanted.extend(turn_ends.is_empty().then(|| Place::at(prompt.border_at_or_before(prompt.len() - 1))));
    wanted.retain(|place| place.length >= outset.cached);
    // A checkpoint at the start does nearly as well as one just after it, and cuts no pass.
    let just_after = outset.cached..outset.cached + PASS_IN_ROWS;
    wanted.iter_mut().filter(|place| just_after.contains(&place.length)).for_each(|it| it.length = outset.cached);
    wanted.sort_unstable();
    wanted
}

/// Which checkpoint to give up, if any, of a conversation that has `end` cells and may keep `most`.
pub fn spare(checkpoints: &[Checkpoint], end: usize, most: usize) -> Option<usize> {
    let count = checkpoints.len();
    let last_of = |landmark| checkpoints.iter().rposition(|it| it.place.landmark == landmark);
    let kept = [last_of(Landmark::System), last_of(Landmark::User), count.checked_sub(1)];
    let length = |index: usize| checkpoints.get(index).map_or(end, |it| it.place.length);
    let gap_without = |index: usize| length(index + 1) - index.checked_sub(1).map_or(0, length);
    let is_needed = |index: usize, least: usize| gap_without(index) > least.max(end - length(index + 1));
    let loss = |index: usize| {
        let per_distance = (gap_without(index) << 16) / (end - length(index) + 1);
        (
            kept.iter().position(|&it| it == Some(index)).map(|rank| rank != 1),
            is_needed(index, WIDEST_GAP),
            per_distance,
        )
    };
    if count > most {
        return (0..count).min_by_key(|&index| loss(index));
    }
    let older = (0..count.saturating_sub(2)).filter(|&index| count > FEW && !kept.contains(&Some(index)));
    older.filter(|&index| !is_needed(index, FINE_GAP)).min_by_key(|&index| loss(index))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sequence::tests::{picture, prompt, text};

    fn lengths(request: &Request, saved: usize, cached: usize, fork: usize) -> Vec<usize> {
        places(request, Outset { saved, cached, fork }, 2048).iter().map(|place| place.length).collect()
    }

    #[test]
    fn checkpoints_follow_the_system_prompt_the_picture_and_the_last_turn() {
        let prompt = prompt(&[text(0..1000), picture(1, 200, None), text(0..400)]);
        let request = Request { prompt, turn_ends: vec![500, 700, 1220, 1595], ..Request::default() };
        assert_eq!(lengths(&request, 0, 0, 0), [500, 1200, 1595]);
        assert_eq!(lengths(&request, 1200, 1200, 1400), [1400, 1595]);
        assert_eq!(lengths(&request, 500, 1210, 1210), [1210, 1595]);
    }

    #[test]
    fn a_long_prompt_is_saved_at_halving_distances_from_its_end_where_passes_end() {
        let request = Request { prompt: prompt(&[text(0..32_800)]), ..Request::default() };
        assert_eq!(lengths(&request, 0, 0, 0), [16_384, 24_576, 28_672, 30_720, 32_768]);
    }
}
