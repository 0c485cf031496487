//! Drafting with a smaller model. It reads the conversation's tokens, and passes over the rows of pictures.
//!
//! Its cache is llama.cpp's, whichever runner the model has, and may hold less than the model's: it then catches up by
//! one pass a step, and guesses nothing meanwhile.

use std::collections::HashMap;

use sublet_domain::{Position, Token, TokenCount};
use sublet_llama::{Batch, Result, Row, Wanted};
use sublet_scheduler::{CopyId, Move, Occupancy, Scheduler, SlotSize};

use super::depth::MOST_BEHIND;
use crate::engine::conversation::Conversation;
use crate::lessor::Lessor;
use crate::sequences::Sequences;

/// What it has read of one conversation.
#[derive(Clone, Default)]
struct Track {
    cells: Vec<Token>,
    /// The position of the next token, which counts no picture's rows.
    end: Position,
}

fn tokens(cells: &[Token]) -> impl Iterator<Item = Token> {
    cells.iter().copied().filter(|token| token.0 >= 0)
}

/// The sizes that a draft model keeps to.
#[derive(Clone, Copy)]
pub struct Limits {
    pub cells: usize,
    pub slots: usize,
    pub rows: usize,
    pub depth: usize,
}

pub struct DraftModel {
    model: Sequences,
    limits: Limits,
    tracks: Vec<Track>,
    is_idle: Vec<bool>,
    occupancy: Occupancy,
    /// The cells that it had read when it saved each checkpoint.
    checkpoints: HashMap<CopyId, usize>,
    parked: HashMap<CopyId, Track>,
    /// The two vocabularies may differ in their padding. Tokens from here on count as the first.
    shared_tokens: usize,
    batch: Batch,
}

impl DraftModel {
    pub fn new(model: Sequences, target_vocabulary: usize, limits: Limits) -> Self {
        Self {
            shared_tokens: target_vocabulary.min(model.context().model().vocabulary_size()),
            model,
            limits,
            tracks: vec![Track::default(); limits.slots],
            is_idle: vec![true; limits.slots],
            occupancy: Occupancy::new(limits.slots),
            checkpoints: HashMap::new(),
            parked: HashMap::new(),
            batch: Batch::default(),
        }
    }

    fn written(&self, slot: usize) -> usize {
        self.tracks[slot].cells.len()
    }

    fn shared(&self, token: Token) -> Token {
        if (token.0 as usize) < self.shared_tokens { token } else { Token(0) }
    }

    /// Whether `cells` more, and a draft for each slot, fit beside the slots that `count`.
    fn fits(&self, cells: usize, count: impl Fn(usize) -> bool) -> bool {
        self.occupancy.used_by(count) + cells + self.limits.slots * self.limits.depth <= self.limits.cells
    }

    /// Forgets idle conversations until `cells` more fit, and says whether they do.
    fn make_room(&mut self, cells: usize) -> bool {
        for slot in 0..self.limits.slots {
            if self.is_idle[slot] && self.written(slot) > 0 && !self.fits(cells, |_| true) {
                self.clear(slot);
            }
        }
        self.fits(cells, |_| true)
    }

    pub fn has_guess(&self, conversation: Conversation<'_>) -> bool {
        let behind = conversation.sequence.len() - self.written(conversation.slot);
        (1..=self.limits.rows).contains(&behind) && self.fits(behind, |slot| !self.is_idle[slot])
    }

    /// Each slot catches up in a pass of its own, since a recurrent model needs equally many rows of each.
    pub fn draft(
        &mut self,
        lessor: &mut Lessor,
        conversations: &[Conversation<'_>],
        depth: usize,
    ) -> Result<Vec<Vec<Token>>> {
        let mut drafts = vec![Vec::new(); conversations.len()];
        let mut begun = Vec::new();
        for (&conversation, draft) in conversations.iter().zip(&mut drafts) {
            let (slot, end) = (conversation.slot, conversation.sequence.len());
            if depth > 0 && self.has_guess(conversation) {
                *draft = self.read(lessor, conversation, end, true)?;
                begun.push((slot, draft));
            } else if end - self.written(slot) > MOST_BEHIND.min(self.limits.rows) {
                self.catch_up(lessor, conversation, end - 1)?;
            }
        }
        if depth > 1 {
            let any_slots = self.model.context().mixes_any_sequences();
            for together in begun.chunk_by_mut(|one, next| any_slots || one.0 + 1 == next.0) {
                self.extend(lessor, together, depth)?;
            }
        }
        Ok(drafts)
    }

    /// Reads one pass's worth towards the cell `end`, so that no step takes long however far behind it is.
    pub fn catch_up(&mut self, lessor: &mut Lessor, conversation: Conversation<'_>, end: usize) -> Result<()> {
        self.read(lessor, conversation, end.min(self.written(conversation.slot) + self.limits.rows), false).map(drop)
    }

    /// Reads up to the cell `end` in one pass, if there is room. With `guess`, it gives the token after.
    fn read(
        &mut self,
        lessor: &mut Lessor,
        conversation: Conversation<'_>,
        end: usize,
        guess: bool,
    ) -> Result<Vec<Token>> {
        let slot = conversation.slot;
        let cells = &conversation.sequence.tokens()[self.written(slot)..end];
        if !self.make_room(cells.len()) {
            return Ok(Vec::new());
        }
        let (start, count) = (self.tracks[slot].end, tokens(cells).count());
        self.batch.clear();
        for (index, token) in tokens(cells).enumerate() {
            let row = Row::Token(self.shared(token), start + TokenCount::of(index));
            self.batch.push(slot, row, guess && index + 1 == count);
        }
        self.tracks[slot].cells.extend(cells);
        self.tracks[slot].end = start + TokenCount::of(count);
        self.occupancy.set(slot, end);
        if count == 0 {
            return Ok(Vec::new());
        }
        self.run(lessor, guess.into(), guess && count <= self.limits.depth + 1).inspect_err(|_| self.clear(slot))
    }

    /// Runs the batch, and gives the likeliest token of each of its `outputs`.
    fn run(&mut self, lessor: &mut Lessor, outputs: usize, repeats: bool) -> Result<Vec<Token>> {
        let results = self.model.run(lessor, &mut self.batch, Wanted { repeats, ..Wanted::default() })?;
        let best: Vec<_> = (0..outputs).map(|index| results.best(index)).collect();
        Ok(best.into_iter().map(|token| self.shared(token)).collect())
    }

    /// Adds guesses to drafts that have their first, and takes them out of the cache again.
    fn extend(&mut self, lessor: &mut Lessor, drafts: &mut [(usize, &mut Vec<Token>)], depth: usize) -> Result<()> {
        let mut guess = || {
            let states =
                drafts.iter().map(|(slot, _)| self.model.recurrent_state(*slot)).collect::<Result<Vec<_>>>()?;
            for step in 0..depth - 1 {
                self.batch.clear();
                for (slot, draft) in drafts.iter() {
                    self.batch.push(
                        *slot,
                        Row::Token(draft[step], self.tracks[*slot].end + TokenCount::of(step)),
                        true,
                    );
                }
                let guesses = self.run(lessor, drafts.len(), true)?;
                drafts.iter_mut().zip(guesses).for_each(|((_, draft), guess)| draft.push(guess));
            }
            let mut saved = drafts.iter().map(|(slot, _)| *slot).zip(&states);
            saved.try_for_each(|(slot, state)| self.model.go_back(slot, self.tracks[slot].end, state.as_ref()))
        };
        guess().inspect_err(|_| drafts.iter().for_each(|(slot, _)| self.clear(*slot)))
    }
}

/// Following the model's cache.
impl DraftModel {
    /// What its part of a slot's copies would take now.
    pub fn size(&self, slot: usize) -> SlotSize {
        self.model.size(slot)
    }

    pub fn apply(&mut self, moves: &[Move], scheduler: &Scheduler) -> Result<()> {
        self.is_idle.iter_mut().enumerate().for_each(|(slot, is_idle)| *is_idle = scheduler.request(slot).is_none());
        let applied = moves.iter().try_for_each(|&next| self.follow(next, scheduler));
        applied.inspect_err(|_| (0..self.limits.slots).for_each(|slot| self.clear(slot)))
    }

    fn follow(&mut self, next: Move, scheduler: &Scheduler) -> Result<()> {
        match next {
            Move::SaveState { slot, copy } if self.written(slot) > 0 && self.is_irreversible() => {
                self.model.apply(next)?;
                self.checkpoints.insert(copy, self.written(slot));
            }
            Move::SaveSequence { slot, copy } if self.written(slot) > 0 => {
                self.model.apply(next)?;
                self.parked.insert(copy, self.tracks[slot].clone());
            }
            Move::RestoreSequence { slot, copy } => {
                if let Some(track) = self.parked.get(&copy).cloned().filter(|it| self.make_room(it.cells.len())) {
                    self.model.apply(next)?;
                    self.occupancy.set(slot, track.cells.len());
                    self.tracks[slot] = track;
                }
            }
            Move::Resume { slot, length, checkpoint } => {
                self.resume(slot, &scheduler.sequence(slot).tokens()[..length], checkpoint)?;
            }
            Move::Share { from, to } => self.share(from, to)?,
            Move::Cut { slot, length, checkpoint, .. } => self.cut(slot, length, checkpoint)?,
            Move::Clear { slot } => self.clear(slot),
            Move::Drop(copy) => {
                self.checkpoints.remove(&copy);
                self.parked.remove(&copy);
                self.model.apply(next)?;
            }
            _ => {}
        }
        Ok(())
    }

    fn is_irreversible(&self) -> bool {
        self.model.context().model().is_irreversible()
    }

    /// The longest length, up to `most`, that a slot can go on from. `checkpoint` was saved on the same way.
    fn resumable(&self, slot: usize, most: usize, checkpoint: Option<CopyId>) -> usize {
        if self.written(slot) <= most || !self.is_irreversible() {
            return self.written(slot).min(most);
        }
        checkpoint.and_then(|copy| self.checkpoints.get(&copy).copied()).filter(|&saved| saved <= most).unwrap_or(0)
    }

    /// The model has these cells from its pages. Takes as many of them as any slot has.
    fn resume(&mut self, slot: usize, cells: &[Token], checkpoint: Option<CopyId>) -> Result<()> {
        let offer = |from: usize| {
            let same = self.tracks[from].cells.iter().zip(cells).take_while(|(held, wanted)| held == wanted).count();
            (self.resumable(from, same, checkpoint), from == slot, from)
        };
        let (length, _, from) = (0..self.limits.slots).map(offer).max().expect("there is a slot");
        if from != slot {
            self.share(from, slot)?;
        }
        self.cut(slot, length, checkpoint)
    }

    fn share(&mut self, from: usize, to: usize) -> Result<()> {
        self.clear(to);
        if self.written(from) > 0 {
            self.model.apply(Move::Share { from, to })?;
            self.tracks[to] = self.tracks[from].clone();
            self.occupancy.share(from, to);
        }
        Ok(())
    }

    /// A state that cannot go back and has no checkpoint starts over.
    fn cut(&mut self, slot: usize, most: usize, checkpoint: Option<CopyId>) -> Result<()> {
        let length = self.resumable(slot, most, checkpoint);
        if length == 0 {
            self.clear(slot);
        } else if length < self.written(slot) {
            let (checkpoint, track) = (checkpoint.filter(|_| self.is_irreversible()), &mut self.tracks[slot]);
            track.cells.truncate(length);
            track.end = Position(0) + TokenCount::of(tokens(&track.cells).count());
            self.occupancy.set(slot, length);
            self.model.apply(Move::Cut { slot, length, position: track.end, checkpoint })?;
        }
        Ok(())
    }

    pub fn clear(&mut self, slot: usize) {
        self.model.clear(slot);
        self.tracks[slot] = Track::default();
        self.occupancy.set(slot, 0);
    }
}
