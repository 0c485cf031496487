//! Copies states and pages to host memory and back: for checkpoints, for eviction, and during a lease.

use sublet_domain::Bytes;
use sublet_ggml::{HostCopy, Result, Span, Stash};

use super::{Runner, Slot};
use crate::cache::row_of;

impl Runner {
    /// A copy of the slot's recurrent state.
    pub fn save_state(&self, slot: usize) -> Result<HostCopy> {
        Ok(self.stager.save(&[self.cache.state_row(self.current_row(slot))])?.remove(0))
    }

    /// Gives a slot the state that was saved of any.
    pub fn restore_state(&mut self, slot: usize, state: &HostCopy) {
        self.slots[slot] = Slot::default();
        state.restore(&self.cache.state_row(self.first_row(slot)));
    }

    /// A copy of each page.
    pub fn save_pages(&self, pages: &[u32]) -> Result<Vec<HostCopy>> {
        self.stager.save(&pages.iter().map(|&page| self.cache.page(page)).collect::<Vec<_>>())
    }

    /// Gives a page the cells that were saved of any.
    pub fn restore_page(&mut self, page: u32, copy: &HostCopy) {
        copy.restore(&self.cache.page_to_fill(page));
    }

    /// The size of a page's copy.
    pub fn page_bytes(&self) -> Bytes {
        Bytes::of(Span::total(&self.cache.page(0)))
    }

    /// The size of a state's copy.
    pub fn state_bytes(&self) -> Bytes {
        Bytes::of(Span::total(&self.cache.state_row(0)))
    }

    /// How many of the first pages may lie in the arena's shared part, wholly or partly. A lease overwrites them.
    pub fn lent_pages(&self) -> usize {
        // Pages that change frames may be in any.
        if self.lent_frames > 0 && self.cache.has_far_frames() { self.cache.pages } else { self.lent_frames }
    }

    /// Copies those of `pages` that a lease would overwrite to host memory.
    pub fn set_aside(&mut self, pages: &[u32]) -> Result<()> {
        let (Some(stash), Some(pool)) = (&mut self.stash, self.cache.device_pool()) else { return Ok(()) };
        let mut lent: Vec<_> = self
            .cache
            .frames(pages)
            .into_iter()
            .map(|frame| frame as usize)
            .filter(|&frame| frame < self.lent_frames)
            .collect();
        lent.sort_unstable();
        lent.dedup();
        stash.take(lent.into_iter().map(|frame| row_of(pool, frame).bytes).collect())
    }

    /// Copies them back.
    pub fn put_back(&mut self) {
        self.stash.iter_mut().for_each(Stash::put_back);
    }
}
