//! Made-up conversations, whose every record holds a hash of the cells that it stands for.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use sublet_domain::{Bytes, Grid, MediaId, Token, TokenCount};
use sublet_scheduler::{Conversation, Landmark, Layout, Pages, Piece, Place, Saved, Sequence};
use sublet_storage::{Buffer, Folder, Key, Sink, Storage};

pub const PAGED: Layout =
    Layout::Paged(Pages { count: 1000, cells: 64, lent: 0, page_size: Bytes(32), state_size: Bytes(32) });
pub const LAYOUTS: [Layout; 3] = [PAGED, Layout::Unified { reversible: false }, Layout::Unified { reversible: true }];
/// The room that a small record takes.
pub const GRAIN: u64 = 4096;

pub fn storage(folder: &Path, layout: Layout, records: u64) -> Storage {
    Storage::on_disk(Folder::new(folder.into()), model(layout), layout, Bytes(records * GRAIN))
}

pub fn model(layout: Layout) -> Key {
    Key::of_model(match layout {
        Layout::Paged(_) => "paged",
        Layout::Unified { reversible: false } => "irreversible",
        Layout::Unified { reversible: true } => "reversible",
    })
}

pub fn files(folder: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path());
    let mut files: Vec<_> = entries.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect();
    files.sort();
    files
}

/// A sequence, with what each of its cells is.
#[derive(Clone)]
pub struct Talk {
    pub sequence: Sequence,
    cells: Vec<i32>,
}

impl Talk {
    pub fn new(scale: f32) -> Self {
        Self { sequence: Sequence::new(vec![scale]), cells: Vec::new() }
    }

    pub fn text(mut self, topic: i32, length: i32) -> Self {
        let tokens: Vec<_> = (0..length).map(|index| Token(topic * 1000 + index)).collect();
        self.cells.extend(tokens.iter().map(|token| token.0));
        self.sequence.add_tokens(&tokens);
        self
    }

    /// Of 40 rows.
    pub fn picture(mut self, id: u8, columns: u32) -> Self {
        let grid = Grid { tokens: TokenCount(40), columns: Some(columns), bidirectional: false };
        self.sequence.add_grid(grid, MediaId([id; 32]), 0, 0);
        self.cells.extend([-i32::from(id) * 100 - columns as i32; 40]);
        self
    }

    fn bytes(&self, kind: &str, length: usize) -> Vec<u8> {
        let text = format!("{kind} {:?} {:?}", self.sequence.adapters(), &self.cells[..length]);
        blake3::hash(text.as_bytes()).as_bytes().into()
    }

    pub fn pages(&self, pages: std::ops::Range<usize>) -> Option<Vec<Vec<u8>>> {
        Some(pages.map(|page| self.bytes("page", (page + 1) * 64)).collect())
    }

    /// With checkpoints at these lengths, the first of which is a system prompt's. Paged, the end has one too.
    pub fn conversation(&self, layout: Layout, lengths: &[usize]) -> Conversation<Vec<Vec<u8>>> {
        let (end, is_paged) = (self.cells.len(), matches!(layout, Layout::Paged(_)));
        let lengths = lengths.iter().copied().filter(|_| !matches!(layout, Layout::Unified { reversible: true }));
        let saved = |(index, length): (usize, usize)| Saved {
            place: Place {
                length,
                landmark: if index == 0 && length < end { Landmark::System } else { Landmark::Nothing },
            },
            state: vec![self.bytes("state", length)],
            last_page: (is_paged && length % 64 > 0).then(|| vec![self.bytes("page", length)]),
        };
        Conversation {
            sequence: self.sequence.clone(),
            checkpoints: lengths.chain(is_paged.then_some(end)).enumerate().map(saved).collect(),
            whole: (!is_paged).then(|| vec![self.bytes("whole", 128), (end as u64).to_le_bytes().into()]),
        }
    }

    pub fn store(&self, storage: &Storage, layout: Layout, lengths: &[usize]) -> sublet_storage::Result<()> {
        storage.write(&self.conversation(layout, lengths), &mut |pages| self.pages(pages))
    }

    /// How far `load` takes a slot with this prompt. Every byte that it hands on is checked.
    pub fn follow(&self, load: impl FnOnce(Sink<'_>)) -> usize {
        let slot = Mutex::new((BTreeMap::new(), 0));
        let check = |saved: &Saved<Vec<Buffer>>| {
            assert_eq!(saved.state[0][..], self.bytes("state", saved.place.length));
            saved.last_page.iter().for_each(|page| assert_eq!(page[0][..], self.bytes("page", saved.place.length)));
        };
        load(&|piece| {
            let (pages, reached) = &mut *slot.lock().unwrap();
            match piece {
                Piece::Pages { first, copies } => pages.extend((first..).zip(copies.iter().map(|it| it[0].to_vec()))),
                Piece::Checkpoint(saved) => {
                    check(&saved);
                    *reached = saved.place.length;
                    assert_eq!(saved.last_page.is_some(), *reached % 64 > 0);
                    (0..*reached / 64).for_each(|page| assert_eq!(pages[&page], self.bytes("page", (page + 1) * 64)));
                }
                Piece::Whole { copy, held, length, checkpoints } => {
                    checkpoints.iter().for_each(check);
                    assert!(copy[0][..] == self.bytes("whole", 128) && copy[1][..] == (held as u64).to_le_bytes());
                    *reached = length;
                }
            }
            true
        });
        slot.into_inner().unwrap().1
    }

    /// How much of it, with one more token, a storage gives.
    pub fn found_in(&self, storage: &Storage) -> usize {
        let prompt = self.clone().text(999, 1);
        prompt.follow(|sink| {
            if let Ok(Some(found)) = storage.load(&prompt.sequence, 0, sink) {
                let _ = storage.touch(found);
            }
        })
    }
}
