//! Drafting with an MTP head on the stock runner.
//!
//! The head's row for a cell is that cell's token or picture row, with the model's hidden state from the cell before;
//! it predicts the cell after. So its cache mirrors the model's, cell for cell and position for position.

use std::collections::HashMap;

use sublet_domain::{Bytes, Error, Position, Token, TokenCount};
use sublet_ggml::HostCopy;
use sublet_llama::{Batch, Row, Wanted};
use sublet_scheduler::{Cell, Content, CopyId, Move};

use super::head::Head;
use super::interface::misfit;
use crate::engine::conversation::Conversation;
use crate::engine::drafter::MOST_BEHIND;
use crate::engine::fault::internal;
use crate::lessor::Lessor;
use crate::sequences::Sequences;

/// How far the head has followed one slot.
#[derive(Clone)]
struct Track {
    /// The cells in the head's cache.
    written: usize,
    /// The model's hidden states for the cells from `written - 1` to the last that the model has read.
    backlog: Vec<f32>,
}

/// The head, for every slot.
pub struct Mtp {
    head: Sequences,
    tracks: Vec<Track>,
    /// The tracks as they were when the model's copies were made.
    saved: HashMap<CopyId, Track>,
    width: usize,
    max_rows: usize,
    deepest: usize,
    batch: Batch,
}

impl Mtp {
    pub fn new(head: Sequences, slots: usize, max_rows: usize, deepest: usize) -> Self {
        let width = head.context().model().output_width();
        let tracks = vec![Track { written: 0, backlog: vec![0.0; width] }; slots];
        Self { head, tracks, saved: HashMap::new(), width, max_rows, deepest, batch: Batch::default() }
    }

    /// The cells that the model has read and the head has not.
    fn behind(&self, slot: usize) -> usize {
        (self.tracks[slot].backlog.len() / self.width).saturating_sub(1)
    }

    /// Adds the next `count` cells of a conversation to the batch.
    fn push_rows(&mut self, conversation: Conversation<'_>, count: usize, predict: bool) -> Result<(), Error> {
        let track = &mut self.tracks[conversation.slot];
        for index in 0..count {
            self.batch.push(conversation.slot, conversation.row(track.written + index)?, predict && index + 1 == count);
        }
        track.written += count;
        Ok(())
    }

    /// Writes the keys and values of every cell that the model has read. `fresh` goes on from the backlog; a prompt's
    /// hidden states are too many to copy there.
    fn catch_up(&mut self, lessor: &mut Lessor, conversation: Conversation<'_>, fresh: &[f32]) -> Result<(), Error> {
        let slot = conversation.slot;
        let backlog = std::mem::take(&mut self.tracks[slot].backlog);
        let mut hidden = [&backlog[..], fresh];
        while let behind @ 1.. = ((hidden[0].len() + hidden[1].len()) / self.width).saturating_sub(1) {
            // The head takes tokens or picture rows, never both.
            let start = self.tracks[slot].written;
            let is_token = |cell| matches!(conversation.sequence.cell(cell), Cell::Token(..));
            let cells = start..start + behind.min(self.max_rows);
            let count = cells.take_while(|&cell| is_token(cell) == is_token(start)).count();
            self.batch.clear();
            self.push_rows(conversation, count, false)?;
            let (older, newer) = hidden[0].split_at(hidden[0].len().min(count * self.width));
            let (taken, left) = hidden[1].split_at(count * self.width - older.len());
            self.head.run_head(lessor, &mut self.batch, &[older, taken], Wanted::default()).map_err(internal)?;
            hidden = [newer, left];
        }
        self.tracks[slot].backlog = hidden.concat();
        Ok(())
    }

    /// Without a checkpoint the head sees zeros for the last cell's hidden state, which costs at most a worse draft.
    fn cut(
        &mut self,
        slot: usize,
        length: usize,
        position: Position,
        checkpoint: Option<CopyId>,
    ) -> sublet_llama::Result<()> {
        let track = &mut self.tracks[slot];
        if length >= track.written && !track.backlog.is_empty() {
            track.backlog.truncate((length - track.written + 1) * self.width);
            return Ok(());
        }
        let last = |saved: &Track| saved.backlog[saved.backlog.len() - self.width..].to_vec();
        let backlog = checkpoint.map_or_else(|| vec![0.0; self.width], |copy| last(&self.saved[&copy]));
        *track = Track { written: length, backlog };
        self.head.cut(slot, position)
    }
}

impl Head for Mtp {
    /// The first pass also catches up on the round before.
    fn draft(
        &mut self,
        lessor: &mut Lessor,
        conversations: &[Conversation<'_>],
        depth: usize,
    ) -> Result<Vec<Vec<Token>>, Error> {
        let allowed = if depth == 0 { MOST_BEHIND } else { self.deepest };
        for &conversation in conversations {
            if self.behind(conversation.slot) > allowed {
                self.catch_up(lessor, conversation, &[])?;
            }
        }
        let mut drafts = vec![Vec::with_capacity(depth); conversations.len()];
        if depth == 0 {
            return Ok(drafts);
        }
        self.batch.clear();
        let mut hidden = Vec::new();
        for &conversation in conversations {
            self.push_rows(conversation, self.behind(conversation.slot) + 1, true)?;
            hidden.append(&mut self.tracks[conversation.slot].backlog);
        }
        let after = |conversation: &Conversation<'_>, guesses| conversation.last().2 + TokenCount::of(1 + guesses);
        for step in 0..depth {
            let wanted = Wanted { hidden: true, repeats: true, ..Wanted::default() };
            let outputs = self.head.run_head(lessor, &mut self.batch, &[&hidden], wanted).map_err(internal)?;
            outputs.states().clone_into(&mut hidden);
            self.batch.clear();
            for (index, conversation) in conversations.iter().enumerate() {
                let token = outputs.best(index);
                drafts[index].push(token);
                self.batch.push(conversation.slot, Row::Token(token, after(conversation, step)), true);
            }
        }
        // Rows made from the head's own states are guesses. The accepted ones return with the model's states.
        conversations.iter().try_for_each(|it| self.head.cut(it.slot, after(it, 0))).map_err(internal)?;
        Ok(drafts)
    }

    fn follow_prompt(
        &mut self,
        lessor: &mut Lessor,
        conversation: Conversation<'_>,
        hidden: &[f32],
    ) -> Result<(), Error> {
        self.catch_up(lessor, conversation, hidden)
    }

    fn follow_round(&mut self, slot: usize, hidden: &[f32]) {
        self.tracks[slot].backlog.extend_from_slice(hidden);
    }

    fn apply(&mut self, next: Move) -> sublet_llama::Result<()> {
        match next {
            Move::Cut { slot, length, position, checkpoint } => return self.cut(slot, length, position, checkpoint),
            // Its cache can be cut anywhere, so a checkpoint needs only the track.
            Move::SaveState { slot, copy } => {
                self.saved.insert(copy, self.tracks[slot].clone());
                return Ok(());
            }
            Move::SaveSequence { slot, copy } => drop(self.saved.insert(copy, self.tracks[slot].clone())),
            Move::RestoreSequence { slot, copy } => self.tracks[slot] = self.saved[&copy].clone(),
            Move::Share { from, to } => self.tracks[to] = self.tracks[from].clone(),
            Move::Clear { slot } => self.tracks[slot] = Track { written: 0, backlog: vec![0.0; self.width] },
            Move::Drop(copy) => drop(self.saved.remove(&copy)),
            _ => {}
        }
        self.head.apply(next)
    }

    /// Its track, and for a whole slot its cache.
    fn export(&self, copy: CopyId) -> Vec<HostCopy> {
        let Track { written, backlog } = &self.saved[&copy];
        let track = [&(*written as u64).to_le_bytes()[..], bytemuck::cast_slice(backlog)].concat();
        [HostCopy::new(track)].into_iter().chain(self.head.export(copy)).collect()
    }

    fn import(&mut self, copy: CopyId, content: Content, parts: &[HostCopy]) -> sublet_llama::Result<()> {
        match (content, parts) {
            (Content::Whole, [_, cache]) => self.head.import(copy, content, cache.clone()),
            (Content::State, [_]) => {}
            _ => return Err(misfit()),
        }
        let (written, backlog) = parts[0].bytes().split_first_chunk().ok_or_else(misfit)?;
        let backlog = backlog.as_chunks().0.iter().map(|&value| f32::from_ne_bytes(value)).collect();
        self.saved.insert(copy, Track { written: u64::from_le_bytes(*written) as usize, backlog });
        Ok(())
    }

    fn size(&self, slot: usize) -> Bytes {
        self.head.size(slot).sequence
    }
}
