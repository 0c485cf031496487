//! Drafters: what guesses the tokens that the model then verifies. A wrong guess costs time and nothing else.

mod assistant;
mod choice;
mod depth;
mod model;
mod mtp;
mod ngram;

pub use assistant::Assistant;
pub use choice::{Chooser, Records, Turn};
pub use depth::Round;
pub use model::DraftModel;
pub use mtp::Mtp;
pub use ngram::Ngram;
use sublet_domain::{Bytes, DrafterKind, Error, Token};
use sublet_llama::{Extent, Snapshot};

use super::sequence::Sequence;
use super::task::Task;
use crate::lessor::Lessor;

/// While it does not draft, a drafter with a cache catches up once it is this many cells behind.
const MOST_BEHIND: usize = 64;

/// A drafter for every slot. One that keeps nothing needs only [`Self::kind`] and [`Self::draft`].
pub trait Drafter {
    fn kind(&self) -> DrafterKind;

    /// Guesses the `depth` tokens that follow each task's last, or fewer. With a depth of zero it only keeps up.
    fn draft(&mut self, lessor: &mut Lessor, tasks: &[(usize, &Task)], depth: usize) -> Result<Vec<Vec<Token>>, Error>;

    /// Whether it would guess anything for the task now. It is asked before each draft that has a depth.
    fn has_guess(&mut self, _slot: usize, _task: &Task) -> bool {
        true
    }

    /// The model has read a chunk of the prompt, up to the cell `read`. A head also gets the chunk's hidden states.
    fn follow_prompt(
        &mut self,
        _: &mut Lessor,
        _slot: usize,
        _: &Task,
        _read: usize,
        _hidden: &[f32],
    ) -> Result<(), Error> {
        Ok(())
    }

    /// A round has kept the cells that have these hidden states.
    fn follow_round(&mut self, _slot: usize, _hidden: &[f32]) {}

    /// Goes back to the first `length` cells of `sequence`. `checkpoint` was saved there, as [`Extent::Irreversible`].
    fn cut(&mut self, _slot: usize, _: &Sequence, _length: usize, _checkpoint: Option<&Saved>) -> Result<(), Error> {
        Ok(())
    }

    fn clear(&mut self, _slot: usize) {}

    fn save(&mut self, _slot: usize, _: Extent) -> Result<Saved, Error> {
        Ok(Saved::default())
    }

    /// The size that [`Self::save`] would give for the whole slot.
    fn saved_size(&self, _slot: usize) -> Bytes {
        Bytes(0)
    }

    /// Fills an empty slot from a whole one.
    fn restore(&mut self, _slot: usize, _: &Saved) -> Result<(), Error> {
        Ok(())
    }
}

/// A drafter's part of a slot, in host memory.
#[derive(Default)]
pub struct Saved {
    cache: Option<Snapshot>,
    /// The cells of the sequence that it had read.
    written: usize,
    /// Hidden states of the model.
    hidden: Vec<f32>,
}

impl Saved {
    pub fn size(&self) -> Bytes {
        self.cache.as_ref().map_or(Bytes(0), Snapshot::size)
    }
}
