//! All that computes: the runner and the drafters, with the arena in which they take turns.

use std::ops::Range;

use sublet_domain::{DrafterKind, Error, Token};
use sublet_ggml::HostCopy;
use sublet_scheduler::{Content, CopyId, Location, Move, Page, Scheduler, Sequence, SlotSize};

use super::conversation::Conversation;
use super::drafter::{DraftModel, Ngram};
use super::fault::internal;
use super::pictures::Pictures;
use super::runner::{Abilities, Drafted, Outputs, Runner, Yield, verify};
use crate::lessor::Lessor;

pub struct Device {
    runner: Box<dyn Runner>,
    draft_model: Option<DraftModel>,
    ngram: Option<Ngram>,
    lessor: Lessor,
    abilities: Abilities,
}

impl Device {
    pub fn new(runner: Box<dyn Runner>, draft_model: Option<DraftModel>, ngram: Option<Ngram>, lessor: Lessor) -> Self {
        Self { abilities: runner.abilities(), runner, draft_model, ngram, lessor }
    }

    pub fn abilities(&self) -> Abilities {
        self.abilities
    }

    pub fn drafters(&self) -> Vec<DrafterKind> {
        let present = [self.abilities.has_head, self.draft_model.is_some(), self.ngram.is_some()];
        DrafterKind::ALL.into_iter().zip(present).filter_map(|(kind, present)| present.then_some(kind)).collect()
    }

    /// Reads a made-up prompt of `rows` tokens, and if the model `replies` runs a round. CUDA loads kernels and grows its
    /// pools on first use, which should neither delay the first request nor fail it. Gives the size of that conversation's
    /// copies.
    pub fn warm_up(&mut self, rows: usize, vocabulary: usize, replies: bool) -> Result<SlotSize, Error> {
        let (mut sequence, pictures) = (Sequence::default(), Pictures::default());
        sequence.add_tokens(&(0..=rows).map(|row| Token((row % vocabulary) as i32)).collect::<Vec<_>>());
        let pages: Vec<_> = (0..=(rows / sublet_qwen::PAGE) as Page).collect();
        let conversation = Conversation { slot: 0, sequence: &sequence, pictures: &pictures, pages: &pages };
        self.read(conversation, 0..rows, if replies { Yield::Logits } else { Yield::States })?;
        if replies {
            self.follow_prompt(conversation, rows, false)?;
            self.verify(&[conversation], &[Vec::new()])?;
        }
        let size = self.size(0);
        self.draft_model.iter_mut().for_each(|model| model.clear(0));
        self.runner.apply(&mut self.lessor, &[Move::Clear { slot: 0 }]).map(|()| size).map_err(internal)
    }

    /// What copies of a slot would take now.
    pub fn size(&self, slot: usize) -> SlotSize {
        let draft = self.draft_model.as_ref().map(|model| model.size(slot)).unwrap_or_default();
        self.runner.size(slot) + draft
    }

    /// Makes a step's moves. After a failure all that the caches hold is in doubt.
    pub fn apply(&mut self, moves: &[Move], scheduler: &Scheduler) -> sublet_llama::Result<()> {
        let mut apply = |moves: &[Move]| {
            self.runner.apply(&mut self.lessor, moves)?;
            self.draft_model.iter_mut().try_for_each(|model| model.apply(moves, scheduler))
        };
        apply(moves).or_else(|error| {
            // The scheduler has forgotten these copies, and will not name them again.
            apply(&moves.iter().copied().filter(|it| matches!(it, Move::Drop(_))).collect::<Vec<_>>()).and(Err(error))
        })
    }

    /// The bytes of a copy. A draft model's share is left out, since it catches up by itself.
    pub fn export(&self, copy: CopyId) -> Vec<HostCopy> {
        self.runner.export(copy)
    }

    /// Takes in a copy from storage.
    pub fn import(&mut self, copy: CopyId, content: Content, parts: Vec<HostCopy>) -> sublet_llama::Result<()> {
        self.runner.import(copy, content, parts)
    }

    /// The bytes of pages, wherever they are.
    pub fn export_pages(&mut self, pages: &[Location]) -> sublet_llama::Result<Vec<HostCopy>> {
        let on_device = |location: &Location| if let Location::Device(page) = *location { Some(page) } else { None };
        let resident: Vec<_> = pages.iter().filter_map(on_device).collect();
        let mut copied = self.runner.export_pages(&mut self.lessor, &resident)?.into_iter();
        let bytes = |location: &Location| match *location {
            Location::Device(_) => copied.next(),
            Location::Host(copy) => self.runner.export(copy).pop(),
        };
        Ok(pages.iter().filter_map(bytes).collect())
    }

    /// A request has got the slot.
    pub fn start(&mut self, slot: usize) {
        self.ngram.iter_mut().for_each(|ngram| ngram.forget(slot));
    }

    /// One pass over `cells` of a prompt.
    pub fn read(
        &mut self,
        conversation: Conversation<'_>,
        cells: Range<usize>,
        wanted: Yield,
    ) -> Result<Outputs<'_>, Error> {
        self.runner.read(&mut self.lessor, conversation, cells, wanted)
    }

    /// The model has been given a prompt up to the cell `read`. Unless that is `alone`, the pass ends within its own turn.
    pub fn follow_prompt(&mut self, conversation: Conversation<'_>, read: usize, alone: bool) -> Result<(), Error> {
        if !alone || self.draft_model.is_some() {
            self.runner.settle();
        }
        let Some(model) = &mut self.draft_model else { return Ok(()) };
        model.catch_up(&mut self.lessor, conversation, read).map_err(internal)
    }

    /// If a drafter would guess anything for one of a round's `replies`: the length of its n-gram match, or zero. It is
    /// asked before each draft that has a depth.
    pub fn offer(&mut self, kind: DrafterKind, conversation: Conversation<'_>, replies: usize) -> Option<usize> {
        match (kind, &self.draft_model, &mut self.ngram) {
            (DrafterKind::Model, Some(model), _) => model.has_guess(conversation).then_some(0),
            (DrafterKind::Ngram, _, Some(ngram)) => ngram.search(conversation, replies),
            _ => Some(0),
        }
    }

    /// Guesses the `depth` tokens that follow each conversation's last, or fewer. With a depth of zero the drafter only
    /// keeps up.
    pub fn draft(
        &mut self,
        kind: DrafterKind,
        conversations: &[Conversation<'_>],
        depth: usize,
    ) -> Result<Vec<Vec<Token>>, Error> {
        match (kind, &mut self.draft_model, &self.ngram) {
            (DrafterKind::Model, Some(model), _) => {
                model.draft(&mut self.lessor, conversations, depth).map_err(internal)
            }
            (DrafterKind::Ngram, _, Some(ngram)) => Ok(ngram.draft(conversations, depth)),
            _ => self.runner.draft(&mut self.lessor, conversations, depth),
        }
    }

    /// One pass over each conversation's last token and its draft.
    pub fn verify(&mut self, conversations: &[Conversation<'_>], drafts: &[Vec<Token>]) -> Result<Outputs<'_>, Error> {
        verify(&mut *self.runner, &mut self.lessor, conversations, drafts)
    }

    /// The same, over the `depth` tokens that the runner's head guesses.
    pub fn round(&mut self, conversations: &[Conversation<'_>], depth: usize) -> Result<Drafted<'_>, Error> {
        self.runner.round(&mut self.lessor, conversations, depth)
    }

    /// After [`Self::verify`]: only the slot's first `rows` stay in the cache.
    pub fn keep(&mut self, slot: usize, rows: usize) -> Result<(), Error> {
        self.runner.keep(&mut self.lessor, slot, rows).map_err(internal)
    }

    /// Whether the encoder waits for the arena.
    pub fn is_asked_for(&self) -> bool {
        self.lessor.is_asked()
    }

    /// Lends the arena to the encoder for one picture, unless the `live` pages in it cannot be saved.
    pub fn lend(&mut self, live: &[Page]) -> sublet_llama::Result<()> {
        self.runner.settle();
        self.runner.set_aside(&mut self.lessor, live)?;
        self.lessor.lend_if_asked();
        Ok(())
    }
}
