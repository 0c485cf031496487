//! Prefill: one pass over a chunk of one prompt.

use std::ops::Range;

use sublet_domain::{Error, Finish, Token};

use super::device::Device;
use super::roster::Roster;
use super::runner::Yield;

type Outcome = Option<Result<Finish, Error>>;

pub fn prefill(device: &mut Device, roster: &mut Roster, slot: usize, cells: Range<usize>) {
    match read(device, roster, slot, cells.clone()) {
        Ok((token, outcome)) => roster.record(slot, cells.len(), token.as_slice(), outcome),
        Err(fault) => roster.abort(slot, fault),
    }
}

/// Gives the reply's next token after the last chunk, and the task's outcome if it has ended. An error of its own means
/// that the slot's caches cannot be trusted.
fn read(
    device: &mut Device,
    roster: &mut Roster,
    slot: usize,
    cells: Range<usize>,
) -> Result<(Option<Token>, Outcome), Error> {
    let (conversation, task) = (roster.conversation(slot), roster.task(slot));
    let is_last = cells.end == conversation.sequence.len();
    let wanted = match is_last && task.wants_tokens() {
        _ if task.pools() => Yield::States,
        true => Yield::Logits,
        false => Yield::Nothing,
    };
    let mut outputs = device.read(conversation, cells.clone(), wanted)?;
    let task = roster.task_mut(slot);
    if wanted == Yield::States {
        return Ok((None, task.pool(cells, outputs.states())));
    }
    task.report_progress(cells.end);
    let result = match (wanted == Yield::Logits).then(|| outputs.sample(&mut task.sampler, 0)) {
        Some(Ok(sampled)) => (Some(sampled.token), task.emit(sampled).map(Ok)),
        Some(Err(error)) => (None, Some(Err(error))),
        None => (None, is_last.then_some(Ok(Finish::MaxTokens))),
    };
    device.follow_prompt(roster.conversation(slot), cells.end, roster.busy_slots() == 1)?;
    Ok(result)
}
