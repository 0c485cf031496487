//! A context of llama.cpp whose scratch lies in the arena, with the copies of its sequences in host memory.

use std::collections::HashMap;

use sublet_domain::{Bytes, Position};
use sublet_ggml::HostCopy;
use sublet_llama::{Batch, Context, Extent, Outputs, Result, Scratch, Snapshot, Wanted};
use sublet_scheduler::{Content, CopyId, Move, SlotSize};

use crate::lessor::{Lessor, Tenant};

/// It computes only with the lessor's leave. Its cache and its outputs lie outside the arena, and need none.
pub struct Sequences {
    tenant: Tenant,
    context: Context,
    scratch: Scratch,
    copies: HashMap<CopyId, Snapshot>,
}

impl Sequences {
    /// `context` was made under `scratch`.
    pub fn new(tenant: Tenant, context: Context, scratch: Scratch) -> Self {
        Self { tenant, context, scratch, copies: HashMap::new() }
    }

    pub fn context(&self) -> &Context {
        &self.context
    }

    pub fn run(&mut self, lessor: &mut Lessor, batch: &mut Batch, wanted: Wanted) -> Result<Outputs<'_>> {
        let _guards = (lessor.enter(self.tenant), self.scratch.enter());
        self.context.run(batch, wanted)
    }

    pub fn run_head(
        &mut self,
        lessor: &mut Lessor,
        batch: &mut Batch,
        hidden: &[&[f32]],
        wanted: Wanted,
    ) -> Result<Outputs<'_>> {
        let _guards = (lessor.enter(self.tenant), self.scratch.enter());
        self.context.run_head(batch, hidden, wanted)
    }

    pub fn settle(&mut self) {
        self.context.settle();
    }

    /// What copies of a slot would take now.
    pub fn size(&self, slot: usize) -> SlotSize {
        let size = |extent| self.context.snapshot_size(slot, extent);
        let state = if self.context.model().is_irreversible() { size(Extent::Irreversible) } else { Bytes(0) };
        SlotSize { sequence: size(Extent::Whole), state }
    }

    /// Makes a move of a unified cache.
    pub fn apply(&mut self, next: Move) -> Result<()> {
        match next {
            Move::SaveState { slot, copy } => self.save(slot, copy, Extent::Irreversible)?,
            Move::SaveSequence { slot, copy } => self.save(slot, copy, Extent::Whole)?,
            Move::RestoreSequence { slot, copy } => self.context.restore(slot, &self.copies[&copy])?,
            Move::Share { from, to } => self.context.share(from, to)?,
            Move::Cut { slot, position, checkpoint, .. } => {
                checkpoint.iter().try_for_each(|copy| self.context.restore(slot, &self.copies[copy]))?;
                self.cut(slot, position)?;
            }
            Move::Clear { slot } => self.clear(slot),
            Move::Drop(copy) => drop(self.copies.remove(&copy)),
            Move::SavePage { .. } | Move::RestorePage { .. } | Move::Resume { .. } => {}
        }
        Ok(())
    }

    fn save(&mut self, slot: usize, copy: CopyId, extent: Extent) -> Result<()> {
        self.copies.insert(copy, self.context.snapshot(slot, extent)?);
        Ok(())
    }

    pub fn export(&self, copy: CopyId) -> Option<HostCopy> {
        self.copies.get(&copy).map(Snapshot::copy)
    }

    pub fn import(&mut self, copy: CopyId, content: Content, bytes: HostCopy) {
        let extent = if content == Content::Whole { Extent::Whole } else { Extent::Irreversible };
        self.copies.insert(copy, Snapshot::new(bytes, extent));
    }

    /// What [`Self::go_back`] needs to return to where the slot stands, after a few more tokens.
    pub fn recurrent_state(&mut self, slot: usize) -> Result<Option<Snapshot>> {
        self.context.model().is_recurrent().then(|| self.context.snapshot(slot, Extent::Irreversible)).transpose()
    }

    pub fn go_back(&mut self, slot: usize, position: Position, state: Option<&Snapshot>) -> Result<()> {
        state.iter().try_for_each(|state| self.context.restore(slot, state))?;
        self.cut(slot, position)
    }

    /// Forgets a slot's cells from `position` on.
    pub fn cut(&mut self, slot: usize, position: Position) -> Result<()> {
        self.context.cut(slot, position)
    }

    pub fn clear(&mut self, slot: usize) {
        self.context.clear(slot);
    }
}
