//! Drafting with an MTP head.
//!
//! The head's row for a cell is that cell's token or picture row, with the model's hidden state from the cell before;
//! it predicts the cell after. So its cache mirrors the model's, cell for cell and position for position.

use sublet_domain::{Bytes, DrafterKind, Error, Token, TokenCount};
use sublet_llama::{Batch, Context, Extent, Row, Wanted};

use super::{Drafter, MOST_BEHIND, Saved};
use crate::engine::internal;
use crate::engine::sequence::{Cell, Sequence};
use crate::engine::task::Task;
use crate::lessor::{Lessor, Tenant};

/// How far the head has followed one slot.
#[derive(Clone, Default)]
struct Track {
    /// The cells in the head's cache.
    written: usize,
    /// The model's hidden states for the cells from `written - 1` to the last that the model has read.
    backlog: Vec<f32>,
}

/// The head, for every slot.
pub struct Mtp {
    context: Context,
    tracks: Vec<Track>,
    width: usize,
    max_rows: usize,
    deepest: usize,
    batch: Batch,
}

impl Mtp {
    pub fn new(context: Context, slots: usize, max_rows: usize, deepest: usize) -> Self {
        let width = context.model().output_width();
        let tracks = vec![Track { written: 0, backlog: vec![0.0; width] }; slots];
        Self { context, tracks, width, max_rows, deepest, batch: Batch::default() }
    }

    /// The cells that the model has read and the head has not.
    fn behind(&self, slot: usize) -> usize {
        (self.tracks[slot].backlog.len() / self.width).saturating_sub(1)
    }

    /// Adds the next `count` cells of a slot to the batch.
    fn push_rows(&mut self, slot: usize, task: &Task, count: usize, predict: bool) -> Result<(), Error> {
        let track = &mut self.tracks[slot];
        for index in 0..count {
            let row = task.pictures.row(task.sequence.cell(track.written + index))?;
            self.batch.push(slot, row, predict && index + 1 == count);
        }
        track.written += count;
        Ok(())
    }

    /// Writes the keys and values of every cell that the model has read, and computes nothing else of the head. `fresh`
    /// goes on from the backlog; a prompt's hidden states are too many to copy there.
    fn catch_up(&mut self, lessor: &mut Lessor, slot: usize, task: &Task, fresh: &[f32]) -> Result<(), Error> {
        let backlog = std::mem::take(&mut self.tracks[slot].backlog);
        let mut hidden = [&backlog[..], fresh];
        while let behind @ 1.. = ((hidden[0].len() + hidden[1].len()) / self.width).saturating_sub(1) {
            // The head takes tokens or picture rows, never both.
            let start = self.tracks[slot].written;
            let is_token = |cell| matches!(task.sequence.cell(cell), Cell::Token(..));
            let cells = start..start + behind.min(self.max_rows);
            let count = cells.take_while(|&cell| is_token(cell) == is_token(start)).count();
            self.batch.clear();
            self.push_rows(slot, task, count, false)?;
            let (older, newer) = hidden[0].split_at(hidden[0].len().min(count * self.width));
            let (taken, left) = hidden[1].split_at(count * self.width - older.len());
            lessor.use_for(Tenant::Drafter);
            self.context.run_head(&mut self.batch, &[older, taken], Wanted::default()).map_err(internal)?;
            hidden = [newer, left];
        }
        self.tracks[slot].backlog = hidden.concat();
        Ok(())
    }
}

impl Drafter for Mtp {
    fn kind(&self) -> DrafterKind {
        DrafterKind::Head
    }

    fn follow_prompt(
        &mut self,
        lessor: &mut Lessor,
        slot: usize,
        task: &Task,
        _: usize,
        hidden: &[f32],
    ) -> Result<(), Error> {
        self.catch_up(lessor, slot, task, hidden)
    }

    fn follow_round(&mut self, slot: usize, hidden: &[f32]) {
        self.tracks[slot].backlog.extend_from_slice(hidden);
    }

    /// The first pass also catches up on the round before.
    fn draft(&mut self, lessor: &mut Lessor, tasks: &[(usize, &Task)], depth: usize) -> Result<Vec<Vec<Token>>, Error> {
        let allowed = if depth == 0 { MOST_BEHIND } else { self.deepest };
        for &(slot, task) in tasks {
            if self.behind(slot) > allowed {
                self.catch_up(lessor, slot, task, &[])?;
            }
        }
        let mut drafts = vec![Vec::with_capacity(depth); tasks.len()];
        if depth == 0 {
            return Ok(drafts);
        }
        lessor.use_for(Tenant::Drafter);
        self.batch.clear();
        let mut hidden = Vec::new();
        let mut last_rows = Vec::with_capacity(tasks.len());
        for &(slot, task) in tasks {
            let count = self.behind(slot) + 1;
            self.push_rows(slot, task, count, true)?;
            hidden.append(&mut self.tracks[slot].backlog);
            last_rows.push(last_rows.last().map_or(count - 1, |row| row + count));
        }
        for step in 0..depth {
            let wanted = Wanted { shortlist: 1, hidden: true, repeats: true, ..Wanted::default() };
            let outputs = self.context.run_head(&mut self.batch, &[&hidden], wanted).map_err(internal)?;
            let states = outputs.states();
            hidden.clear();
            self.batch.clear();
            for (index, &(slot, task)) in tasks.iter().enumerate() {
                let token = outputs.best(index);
                drafts[index].push(token);
                let row = if states.len() == tasks.len() * self.width { index } else { last_rows[index] };
                let position = task.sequence.position(task.sequence.len()) + TokenCount::of(step);
                self.batch.push(slot, Row::Token(token, position), true);
                hidden.extend_from_slice(&states[row * self.width..][..self.width]);
            }
        }
        // Rows made from the head's own states are guesses. The accepted ones return with the model's states.
        for &(slot, task) in tasks {
            self.context.cut(slot, task.sequence.position(task.sequence.len())).map_err(internal)?;
        }
        Ok(drafts)
    }

    /// Without the last cell's hidden state, the head sees zeros there, which costs at most a worse draft.
    fn cut(
        &mut self,
        slot: usize,
        sequence: &Sequence,
        length: usize,
        checkpoint: Option<&Saved>,
    ) -> Result<(), Error> {
        let track = &mut self.tracks[slot];
        if length >= track.written && !track.backlog.is_empty() {
            track.backlog.truncate((length - track.written + 1) * self.width);
            return Ok(());
        }
        let backlog = checkpoint.map_or_else(|| vec![0.0; self.width], |saved| saved.hidden.clone());
        *track = Track { written: length, backlog };
        self.context.cut(slot, sequence.position(length)).map_err(internal)
    }

    fn clear(&mut self, slot: usize) {
        self.context.clear(slot);
        self.tracks[slot] = Track { written: 0, backlog: vec![0.0; self.width] };
    }

    fn save(&mut self, slot: usize, extent: Extent) -> Result<Saved, Error> {
        let Track { written, backlog } = &self.tracks[slot];
        if extent == Extent::Irreversible {
            return Ok(Saved { hidden: backlog[backlog.len() - self.width..].to_vec(), ..Saved::default() });
        }
        let cache = self.context.snapshot(slot, extent).map_err(internal)?;
        Ok(Saved { cache: Some(cache), written: *written, hidden: backlog.clone() })
    }

    fn saved_size(&self, slot: usize) -> Bytes {
        self.context.snapshot_size(slot, Extent::Whole)
    }

    fn restore(&mut self, slot: usize, saved: &Saved) -> Result<(), Error> {
        self.tracks[slot] = Track { written: saved.written, backlog: saved.hidden.clone() };
        saved.cache.iter().try_for_each(|cache| self.context.restore(slot, cache).map_err(internal))
    }
}
