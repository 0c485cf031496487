//! Conversations on their way to storage and back. `C` stands for a copy: its name here, and its bytes there.

use crate::checkpoints::Place;
use crate::sequence::Sequence;
use crate::step::{CopyId, Page};

/// What a copy holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    /// One page.
    Page,
    /// What cannot be cut back of a slot.
    State,
    /// All of a slot of a unified cache.
    Whole,
}

/// A checkpoint with its copies.
#[derive(Clone, Debug)]
pub struct Saved<C> {
    /// Where it was saved.
    pub place: Place,
    /// The state there.
    pub state: C,
    /// Paged: the page that it ends in, unless that is full.
    pub last_page: Option<C>,
}

/// A conversation, but for its full pages.
#[derive(Clone, Debug)]
pub struct Conversation<C> {
    /// Its cells. Paged, they end at the last checkpoint.
    pub sequence: Sequence,
    /// In order of length.
    pub checkpoints: Vec<Saved<C>>,
    /// Unified: all of its cells.
    pub whole: Option<C>,
}

/// Names a conversation that the cache holds on to while it is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ExportId(pub(crate) u64);

/// A conversation to be written, and then released.
pub type Export = (ExportId, Conversation<CopyId>);

/// Where a page's cells are at the moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Location {
    Device(Page),
    Host(CopyId),
}

/// A part of a stored prefix, for a slot that is loading.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub enum Piece<C> {
    /// Paged: full pages from the index `first` on. They may come in any order.
    Pages { first: usize, copies: Vec<C> },
    /// Paged: the slot goes on from here. All full pages before it have come.
    Checkpoint(Saved<C>),
    /// Unified: a conversation of `held` cells, which can be cut back to the `length` that the prompt shares with it.
    /// The checkpoints are those up to there.
    Whole { copy: C, held: usize, length: usize, checkpoints: Vec<Saved<C>> },
}

impl<C> Saved<C> {
    fn map<D>(self, change: &mut impl FnMut(Content, C) -> D) -> Saved<D> {
        let state = change(Content::State, self.state);
        Saved { place: self.place, state, last_page: self.last_page.map(|page| change(Content::Page, page)) }
    }
}

impl<C> Conversation<C> {
    /// The same with each copy changed.
    pub fn map<D>(self, mut change: impl FnMut(Content, C) -> D) -> Conversation<D> {
        let checkpoints = self.checkpoints.into_iter().map(|saved| saved.map(&mut change)).collect();
        let whole = self.whole.map(|whole| change(Content::Whole, whole));
        Conversation { sequence: self.sequence, checkpoints, whole }
    }
}

impl<C> Piece<C> {
    /// The same with each copy changed.
    pub fn map<D>(self, mut change: impl FnMut(Content, C) -> D) -> Piece<D> {
        match self {
            Self::Pages { first, copies } => {
                Piece::Pages { first, copies: copies.into_iter().map(|page| change(Content::Page, page)).collect() }
            }
            Self::Checkpoint(saved) => Piece::Checkpoint(saved.map(&mut change)),
            Self::Whole { copy, held, length, checkpoints } => {
                let checkpoints = checkpoints.into_iter().map(|saved| saved.map(&mut change)).collect();
                Piece::Whole { copy: change(Content::Whole, copy), held, length, checkpoints }
            }
        }
    }
}
