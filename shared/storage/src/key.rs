//! Keys: hashes of a model, and of a conversation's cells up to some length.

use std::fmt;
use std::ops::Range;

use blake3::Hasher;
use sublet_domain::Grid;
use sublet_scheduler::Sequence;

/// Prefixes are hashed in blocks of this many cells. A block is also a page.
pub const BLOCK: usize = 64;

/// A BLAKE3 hash.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key(pub(crate) [u8; 32]);

/// What a record holds.
#[derive(Clone, Copy)]
pub enum Kind {
    Page,
    Checkpoint,
    Whole,
    Manifest,
    SlotFile,
    Index,
}

impl Key {
    /// That of a model, from a text that names all that its cache's bytes depend on.
    pub fn of_model(description: &str) -> Self {
        Self(blake3::hash(description.as_bytes()).into())
    }

    pub(crate) fn from_hex(hex: &str) -> Option<Self> {
        blake3::Hash::from_hex(hex).ok().map(|hash| Self(hash.into()))
    }

    /// That of this prefix's record.
    pub(crate) fn record(self, kind: Kind) -> Self {
        let name = match kind {
            Kind::Page => "page",
            Kind::Checkpoint => "checkpoint",
            Kind::Whole => "whole",
            Kind::Manifest => "manifest",
            Kind::SlotFile => "slot file",
            Kind::Index => "index",
        };
        Self(blake3::keyed_hash(&self.0, name.as_bytes()).into())
    }
}

impl fmt::Display for Key {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        blake3::Hash::from(self.0).fmt(out)
    }
}

/// The keys of a sequence's prefixes.
pub struct Prefixes<'a> {
    pub sequence: &'a Sequence,
    /// Those of no block, one block, and so on.
    blocks: Vec<Key>,
}

impl<'a> Prefixes<'a> {
    pub fn new(model: Key, sequence: &'a Sequence) -> Self {
        let scales: Vec<_> = sequence.adapters().iter().flat_map(|scale| scale.to_le_bytes()).collect();
        let mut blocks = vec![Key(Hasher::new().update(&model.0).update(&scales).finalize().into())];
        for block in 0..sequence.len() / BLOCK {
            blocks.push(extend(blocks[block], sequence, block * BLOCK..(block + 1) * BLOCK));
        }
        Self { sequence, blocks }
    }

    /// That of the full blocks among the first `length` cells.
    pub fn block(&self, length: usize) -> Key {
        self.blocks[length / BLOCK]
    }

    pub fn at(&self, length: usize) -> Key {
        match length % BLOCK {
            0 => self.block(length),
            rest => extend(self.block(length), self.sequence, length - rest..length),
        }
    }

    /// Whether `prefix` is that of the first `length` cells. Both may be nonsense.
    pub fn has(&self, length: usize, prefix: Key) -> bool {
        length <= self.sequence.len() && self.at(length) == prefix
    }

    /// The key of a page's record.
    pub fn page(&self, index: usize) -> Key {
        self.blocks[index + 1].record(Kind::Page)
    }
}

/// Positions follow from the tokens and the grids' shapes.
fn extend(before: Key, sequence: &Sequence, cells: Range<usize>) -> Key {
    let mut bytes = Vec::with_capacity(32 + 4 + 4 * BLOCK);
    bytes.extend(before.0);
    bytes.extend((cells.len() as u32).to_le_bytes());
    sequence.tokens()[cells.clone()].iter().for_each(|token| bytes.extend_from_slice(&token.0.to_le_bytes()));
    for placed in sequence.grids_from(cells.start).iter().take_while(|placed| placed.cells.start < cells.end) {
        let Grid { tokens, columns, bidirectional } = placed.grid;
        let shape = [placed.cells.start as u32, tokens.0, columns.unwrap_or(0), bidirectional.into()];
        bytes.extend(placed.media.0);
        bytes.extend(shape.into_iter().chain([placed.first_row as u32]).flat_map(u32::to_le_bytes));
    }
    Key(blake3::hash(&bytes).into())
}
