//! Reading prompts, one chunk at a time.

use std::ops::Range;

use sublet_domain::{Error, Finish, TokenCount};
use sublet_llama::Wanted;

use super::internal;
use super::logits::{SHORTLIST, sample};
use super::schedule::{ChunkLimits, next_chunk};
use super::sequence::Cell;
use super::worker::Worker;
use crate::lessor::Tenant;

impl Worker {
    /// What each slot that is still in its prompt could read now. On the way, asks for the pictures that come next.
    pub(super) fn readable(&mut self, replying: bool) -> Vec<(usize, Range<usize>)> {
        let rows = if replying { self.limits.rows_beside_replies } else { self.limits.rows };
        let limits = ChunkLimits { rows, mixes: self.caches.target.mixes_rows() };
        let mut readable = Vec::new();
        for slot in 0..self.slots.len() {
            let read = self.caches.slots[slot].read;
            let is_decoding = self.is_decoding(slot);
            let Some(task) = self.slots[slot].task_mut() else { continue };
            if let Err(error) = task.pictures.advance(&task.sequence, read, &self.courier, &task.span) {
                self.finish(slot, Err(error));
            } else if !is_decoding {
                let stop = task.checkpoints_due.last().copied().unwrap_or(task.sequence.len());
                let chunk = next_chunk(&task.sequence, read..stop, limits, |picture| task.pictures.is_encoded(picture));
                readable.extend(chunk.map(|chunk| (slot, chunk)));
            }
        }
        readable
    }

    pub(super) fn read(&mut self, slot: usize, cells: Range<usize>) {
        self.make_room(cells.len(), slot);
        match self.read_chunk(slot, cells) {
            Ok(None) => {}
            Ok(Some(outcome)) => self.finish(slot, outcome),
            Err(fault) => self.abort(slot, fault),
        }
    }

    /// Gives the task's outcome if it has ended. An error of its own means that the slot's caches cannot be trusted.
    fn read_chunk(&mut self, slot: usize, cells: Range<usize>) -> Result<Option<Result<Finish, Error>>, Error> {
        let Some(task) = self.slots[slot].task_mut() else { return Ok(None) };
        if task.pool.is_some() {
            return self.pool_chunk(slot, cells);
        }
        let is_last = cells.end == task.sequence.len();
        let samples = is_last && task.max_tokens != Some(TokenCount(0));
        self.batch.clear();
        self.batch.adapt(task.sequence.adapters());
        for cell in cells.clone() {
            self.batch.push(slot, task.pictures.row(task.sequence.cell(cell))?, samples && cell + 1 == cells.end);
        }
        let in_grid = matches!(task.sequence.cell(cells.start), Cell::Row { .. });
        let bidirectional =
            in_grid && task.sequence.grids_from(cells.start).first().is_some_and(|grid| grid.grid.bidirectional);
        let wanted =
            Wanted { shortlist: SHORTLIST, hidden: self.caches.has_head(), bidirectional, ..Wanted::default() };

        self.lessor.use_for(Tenant::Target);
        let mut outputs = self.caches.target.run(&mut self.batch, wanted).map_err(internal)?;
        self.caches.slots[slot].read = cells.end;
        task.report_progress(cells.end);
        let outcome = if samples {
            let sampled = sample(&mut task.sampler, &mut outputs, 0);
            sampled.map(|sampled| self.ending.emit(task, sampled)).transpose()
        } else {
            is_last.then_some(Ok(Finish::MaxTokens))
        };
        for drafter in &mut self.caches.drafters {
            drafter.follow_prompt(&mut self.lessor, slot, task, cells.end, outputs.states())?;
        }
        if task.checkpoints_due.pop_if(|length| *length == cells.end).is_some()
            && let Err(error) = self.caches.checkpoint(slot)
        {
            tracing::warn!("a checkpoint was not saved: {error}");
        }
        Ok(outcome)
    }
}
