//! Which pages are on the device, when the pool is too large for it. It copies nothing itself.
//!
//! A *frame* is the memory of one page's cells. The first frames are *near*, on the device, and the others are *far*, in
//! pinned host memory. Cells are written only in near frames, so a page that is about to be written changes places with
//! the near one that was written longest ago. Callers go on naming a page by its own number.

use std::cmp::Reverse;
use std::collections::BTreeSet;

/// Two frames whose pages change places.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Exchange {
    pub near: u32,
    pub far: u32,
    /// Whether the page that leaves has ever been written.
    pub has_cells: bool,
}

pub(crate) struct Frames {
    /// Each page's frame, and when it was last written, or zero.
    pages: Vec<(u32, u64)>,
    /// The near pages, with the next to leave first. A lease overwrites the lowest frames, so those are filled last.
    near: BTreeSet<(u64, Reverse<u32>, u32)>,
    clock: u64,
}

impl Frames {
    pub fn new(pages: usize, near: usize) -> Self {
        let near = (0..near as u32).map(|page| (0, Reverse(page), page)).collect();
        Self { pages: (0..pages as u32).map(|page| (page, 0)).collect(), near, clock: 0 }
    }

    pub fn of(&self, page: u32) -> u32 {
        self.pages[page as usize].0
    }

    /// Notes that a whole page is about to be overwritten. It comes near if a frame there has never been used.
    pub fn fill(&mut self, page: u32) {
        if self.near.first().is_some_and(|&(written, ..)| written == 0) {
            self.bring_near(page);
        } else {
            self.touch(page);
        }
    }

    /// Notes that a page is written where it is. The result is whether that is near.
    fn touch(&mut self, page: u32) -> bool {
        self.clock += 1;
        let (frame, written) = &mut self.pages[page as usize];
        let is_near = self.near.remove(&(std::mem::replace(written, self.clock), Reverse(*frame), page));
        is_near && self.near.insert((self.clock, Reverse(*frame), page))
    }

    /// Makes a page near, to be written. It stays so while fewer others are written than there are near frames.
    pub fn bring_near(&mut self, page: u32) -> Option<Exchange> {
        if self.touch(page) {
            return None;
        }
        let (written, Reverse(near), leaving) = self.near.pop_first().expect("some frames are near");
        let far = std::mem::replace(&mut self.pages[page as usize].0, near);
        self.pages[leaving as usize].0 = far;
        self.near.insert((self.clock, Reverse(near), page));
        Some(Exchange { near, far, has_cells: written > 0 })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const PAGES: usize = 12;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn no_page_loses_its_cells_and_the_last_written_are_near(
            near in 1..=PAGES, steps in prop::collection::vec((0..PAGES as u32, prop::bool::weighted(0.2)), 0..80),
        ) {
            let mut frames = Frames::new(PAGES, near);
            let (mut memory, mut wanted, mut recent) = ([None; PAGES], [None; PAGES], Vec::new());
            for (step, (page, is_restored)) in steps.into_iter().enumerate() {
                if is_restored {
                    frames.fill(page);
                    recent.clear();
                } else {
                    if let Some(Exchange { near, far, has_cells }) = frames.bring_near(page) {
                        let coming = memory[far as usize];
                        memory[far as usize] = memory[near as usize].filter(|_| has_cells);
                        memory[near as usize] = coming;
                    }
                    recent.push(page);
                }
                prop_assert!(is_restored || wanted[page as usize].is_none() || memory[frames.of(page) as usize] == wanted[page as usize]);
                (memory[frames.of(page) as usize], wanted[page as usize]) = (Some(step), Some(step));
                let mut used = (0..).zip(wanted).filter(|(_, cells)| cells.is_some());
                prop_assert!(used.clone().count() > near || used.all(|(page, _)| (frames.of(page) as usize) < near));
                prop_assert!(recent.iter().rev().take(near).all(|&page| (frames.of(page) as usize) < near));
            }
            for (page, cells) in (0..).zip(wanted).filter(|(_, cells)| cells.is_some()) {
                prop_assert_eq!(memory[frames.of(page) as usize], cells);
            }
        }
    }
}
