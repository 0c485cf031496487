//! A model of storage. It checks all that is exported, as late as a slow disk would, and has any prefix of any prompt.

use rand::Rng;
use rand::seq::SliceRandom;
use sublet_scheduler::{Content, Conversation, CopyId, Export, Layout, Location, Piece, Place, Saved, Sequence};

use crate::device::{Copied, PAGE};
use crate::world::{View, World};

impl World {
    fn make_moves(&mut self) {
        self.scheduler.take_moves().into_iter().for_each(|next| self.device.apply(next));
    }

    /// What the cells of a sequence should hold.
    fn hashes_of(&self, sequence: &Sequence) -> Vec<u64> {
        let client = self.clients.values().find(|client| {
            client.hashes.len() >= sequence.len()
                && client.prompt.request(0).prompt.shared_with(sequence) == sequence.len()
        });
        client.expect("somebody has said this").hashes[..sequence.len()].to_vec()
    }

    pub fn check_and_release(&mut self, (id, Conversation { sequence, checkpoints, whole }): Export) {
        // The cache has been dropped.
        if self.scheduler.locate(id, 0..0).is_none() {
            return self.scheduler.release(id);
        }
        let hashes = self.hashes_of(&sequence);
        for Saved { place: Place { length, .. }, state, last_page } in checkpoints {
            assert_eq!(self.device.copies[&state], Copied::State(hashes[length - 1]));
            let tail = &hashes[length / PAGE * PAGE..length];
            assert!(whole.is_some() || last_page.map_or(tail.is_empty(), |it| self.device.page(it).starts_with(tail)));
        }
        if let Some(whole) = whole {
            assert!(matches!(&self.device.copies[&whole], Copied::Sequence(cells, _) if *cells == hashes));
        } else {
            let pages = self.scheduler.locate(id, 0..hashes.len() / PAGE).unwrap();
            for (location, cells) in pages.into_iter().zip(hashes.chunks(PAGE)) {
                match location {
                    Location::Device(page) => assert_eq!(self.device.pages[page as usize], cells),
                    Location::Host(copy) => assert_eq!(self.device.page(copy), cells),
                }
            }
        }
        self.scheduler.release(id);
        self.make_moves();
        *self.device.moves.entry("export").or_default() += 1;
    }

    /// What the driver does between two steps.
    pub fn tend_storage(&mut self) {
        let slot = self.rng.random_range(0..self.config.slots);
        let is_idle = self.scheduler.request(slot).is_none() && self.scheduler.cached(slot) > 0;
        let export = match self.rng.random_range(0..40) {
            0 if is_idle && !self.scheduler.is_exporting(slot) => Some(self.scheduler.erase(slot)).and(None),
            1 if is_idle => Some(self.scheduler.export_slot(slot)),
            roll => self.scheduler.export_unwritten(roll < 10),
        };
        self.exports.extend(export);
        self.make_moves();
        if !self.exports.is_empty() && self.rng.random_bool(0.15) {
            let export = self.exports.remove(0);
            self.check_and_release(export);
        }
        for slot in 0..self.config.slots {
            if self.scheduler.is_loading(slot) && self.rng.random_bool(0.5) {
                self.load(slot);
            }
        }
    }

    /// Hands in a prefix, or as after a damaged record only some of its pieces.
    fn load(&mut self, slot: usize) {
        let hashes = self.clients[&self.scheduler.request(slot).unwrap()].hashes.clone();
        let cached = self.scheduler.cached(slot);
        let length = self.scheduler.sequence(slot).border_at_or_before(self.rng.random_range(cached..hashes.len()));
        let mut pieces = if length > cached { self.pieces(&hashes[..length], cached) } else { Vec::new() };
        pieces.truncate(if self.rng.random_bool(0.2) { pieces.len() / 2 } else { usize::MAX });
        for piece in pieces {
            let piece = piece.map(|_: Content, bytes| -> CopyId {
                let copy = self.scheduler.name_copy();
                self.device.copies.insert(copy, bytes);
                copy
            });
            self.scheduler.load(slot, piece, &View(&self.device, false, false));
            self.make_moves();
        }
        *self.device.moves.entry("load").or_default() += usize::from(self.scheduler.cached(slot) > cached);
        // Otherwise another tier has its turn.
        if self.rng.random_bool(0.8) {
            self.scheduler.end_load(slot);
        }
    }

    fn pieces(&mut self, hashes: &[u64], cached: usize) -> Vec<Piece<Copied>> {
        let (length, state) = (hashes.len(), hashes[hashes.len() - 1]);
        let page = |index: usize| {
            let cells = hashes[index * PAGE..].iter().copied().chain(std::iter::repeat(7));
            Copied::Page(cells.take(PAGE).collect())
        };
        let saved = |last_page| Saved { place: Place::at(length), state: Copied::State(state), last_page };
        let Layout::Unified { reversible } = self.config.layout else {
            let pages = (cached / PAGE..length / PAGE).map(|first| Piece::Pages { first, copies: vec![page(first)] });
            let mut pieces: Vec<_> = pages.collect();
            pieces.shuffle(&mut self.rng);
            pieces.push(Piece::Checkpoint(saved((length % PAGE > 0).then(|| page(length / PAGE)))));
            return pieces;
        };
        let others = vec![7; [0, 1, 300, 2000][self.rng.random_range(0..4)]];
        let copy = Copied::Sequence([hashes, &others].concat(), others.last().copied().unwrap_or(state));
        let checkpoints = Vec::from_iter((!reversible).then(|| saved(None)));
        vec![Piece::Whole { copy, held: length + others.len(), length, checkpoints }]
    }
}
