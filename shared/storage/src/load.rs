//! Finds a prompt's longest stored prefix, and reads it back. Nothing is handed on before its checksum has been checked.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use sublet_scheduler::{Layout, PASS_IN_ROWS, Piece, Place, Saved, Sequence};

use crate::buffer::{Buffer, Buffers};
use crate::index::{Point, Spot};
use crate::key::{BLOCK, Key, Kind, Prefixes};
use crate::manifest::Manifest;
use crate::storage::Storage;
use crate::{Error, Result};

/// One thread checks about 2 GB in a second, and a solid-state disk needs several reads under way to reach its speed.
const READERS: usize = 8;
const PAGES_IN_A_PIECE: usize = 8;
/// A cell is loaded about this many times as fast as it is read.
const SPEED_UP: usize = 16;

/// Takes pieces, whose copies are lists of parts, and says whether it wants more.
pub type Sink<'a> = &'a (dyn Fn(Piece<Vec<Buffer>>) -> bool + Sync);

/// A prefix that has been loaded.
#[derive(Clone, Copy, Debug)]
pub struct Found {
    /// Its cells.
    pub length: usize,
    record: Key,
}

/// A record that cannot be used.
struct Fault {
    record: Key,
    /// No prefix of this many cells or more can do without it.
    length: usize,
    error: Error,
}

type Outcome<T> = std::result::Result<T, Fault>;

/// From the parts of a checkpoint's record.
pub(crate) fn saved(place: Place, mut parts: Vec<Buffer>, layout: Layout) -> Result<Saved<Vec<Buffer>>> {
    let ends_in_page = matches!(layout, Layout::Paged(_)) && !place.length.is_multiple_of(BLOCK);
    let last_page = ends_in_page.then(|| parts.pop().ok_or(Error::Damaged("it lacks a part"))).transpose()?;
    Ok(Saved { place, state: parts, last_page: last_page.map(|page| vec![page]) })
}

/// One attempt.
struct Loading<'a> {
    storage: &'a Storage,
    prompt: &'a Prefixes<'a>,
    cached: usize,
    most: usize,
    point: Point,
    sink: Sink<'a>,
    buffers: Buffers,
}

impl Storage {
    /// Hands on the longest prefix of a prompt, short of its last cell, if that is worth it to a slot that has `cached`
    /// cells. A damaged record is logged and dropped, and a shorter prefix is tried.
    pub fn load(&self, prompt: &Sequence, cached: usize, sink: Sink<'_>) -> Result<Option<Found>> {
        let mut most = prompt.border_at_or_before(prompt.len().saturating_sub(1));
        let prompt = &Prefixes::new(self.model, prompt);
        while let Some(point) = self.medium.query(|index| index.find(prompt, cached + PASS_IN_ROWS, most))? {
            let loading = Loading { storage: self, prompt, cached, most, point, sink, buffers: Buffers::default() };
            let outcome = match self.layout {
                Layout::Paged(_) => loading.paged(),
                Layout::Unified { reversible } => loading.whole(reversible),
            };
            match outcome {
                Ok(length) => return Ok(length.map(|length| Found { length, record: point.record })),
                Err(Fault { record, length, error }) => {
                    tracing::warn!("{self} drops a record that it cannot use, and what needed it: {error}");
                    // The index may be at fault, so the point goes in any case.
                    self.medium.change(|index| index.remove([record, point.record]).map(|gone| self.delete(gone)))?;
                    most = length.min(point.place.length).saturating_sub(1);
                }
            }
        }
        Ok(None)
    }

    /// Notes the use of what has been loaded. That may wait for a writer, and so is not part of loading.
    pub fn touch(&self, found: Found) -> Result<()> {
        self.medium.change(|index| index.touch(found.record, index.now()?).map(drop))
    }
}

impl Loading<'_> {
    fn read(&self, record: Key, length: usize) -> Outcome<Vec<Buffer>> {
        let medium = &self.storage.medium;
        let read = || {
            let spot = medium.query(|index| index.spot(record))?.ok_or(Error::Gone)?;
            medium.read(Spot { key: record, ..spot }, &self.buffers)
        };
        read().map_err(|error| Fault { record, length, error })
    }

    fn checkpoint(&self, place: Place) -> Outcome<Saved<Vec<Buffer>>> {
        let (record, length) = (self.prompt.at(place.length).record(Kind::Checkpoint), place.length);
        saved(place, self.read(record, length)?, self.storage.layout).map_err(|error| Fault { record, length, error })
    }

    /// Every key comes from the prompt itself.
    fn paged(&self) -> Outcome<Option<usize>> {
        let Point { place, record } = self.point;
        let pages = self.cached / BLOCK..place.length / BLOCK;
        let fault = |error| Fault { record, length: place.length, error };
        let keys = || pages.clone().map(|page| self.prompt.page(page));
        let spots = self.storage.medium.query(|index| index.spots(keys())).map_err(fault)?;
        if spots.len() < pages.len() {
            return Err(fault(Error::Gone));
        }
        let (pieces, next) = (spots.chunks(PAGES_IN_A_PIECE).collect::<Vec<_>>(), AtomicUsize::new(0));
        let reader = || {
            let outcome = self.read_pages(pages.start, &pieces, &next);
            next.store(pieces.len(), Ordering::Relaxed);
            outcome
        };
        let (checkpoint, outcomes) = thread::scope(|scope| {
            let spawn = |_| thread::Builder::new().name("cache reader".into()).spawn_scoped(scope, reader).ok();
            let readers: Vec<_> = (0..(READERS - 1).min(pieces.len())).filter_map(spawn).collect();
            let checkpoint = self.checkpoint(place).inspect_err(|_| next.store(pieces.len(), Ordering::Relaxed));
            let others = readers.into_iter().map(|reader| reader.join().unwrap_or(Ok(false)));
            (checkpoint, [reader()].into_iter().chain(others).collect::<Vec<_>>())
        });
        let is_wanted = outcomes.iter().all(|outcome| matches!(outcome, Ok(true)));
        outcomes.into_iter().filter_map(Outcome::err).min_by_key(|fault| fault.length).map_or(Ok(()), Err)?;
        let checkpoint = checkpoint?;
        Ok((is_wanted && (self.sink)(Piece::Checkpoint(checkpoint))).then_some(place.length))
    }

    /// Takes on pieces until none is left, and says whether all of its own were wanted.
    fn read_pages(&self, start: usize, pieces: &[&[Spot]], next: &AtomicUsize) -> Outcome<bool> {
        loop {
            let index = next.fetch_add(1, Ordering::Relaxed);
            let Some(spots) = pieces.get(index) else { return Ok(true) };
            let first = start + index * PAGES_IN_A_PIECE;
            let read = |(page, spot): (usize, &Spot)| {
                let spot = Spot { key: self.prompt.page(page), ..*spot };
                let fault = |error| Fault { record: spot.key, length: (page + 1) * BLOCK, error };
                self.storage.medium.read(spot, &self.buffers).map_err(fault)
            };
            let copies = (first..).zip(*spots).map(read).collect::<Outcome<_>>()?;
            if !(self.sink)(Piece::Pages { first, copies }) {
                return Ok(false);
            }
        }
    }

    /// The index only names a manifest. That says what the conversation is, and every other key comes from it.
    fn whole(&self, is_reversible: bool) -> Outcome<Option<usize>> {
        let Point { place, record } = self.point;
        let fault = |error| Fault { record, length: place.length, error };
        let Manifest { sequence, mut checkpoints } =
            Manifest::decode(&self.read(record, place.length)?).map_err(fault)?;
        let (held, prompt) = (sequence.len(), self.prompt.sequence);
        let shared = prompt.border_at_or_before(prompt.shared_with(&sequence).min(self.most));
        checkpoints.retain(|checkpoint| checkpoint.length <= shared);
        let length =
            if is_reversible || shared == held { shared } else { checkpoints.last().map_or(0, |it| it.length) };
        if length < self.cached + PASS_IN_ROWS.max(held / SPEED_UP) {
            return Ok(None);
        }
        let end = Prefixes::new(self.storage.model, &sequence).at(held);
        let copy = self.read(end.record(Kind::Whole), place.length)?;
        let checkpoints = checkpoints.into_iter().map(|place| self.checkpoint(place));
        let checkpoints = checkpoints.collect::<Outcome<_>>()?;
        Ok((self.sink)(Piece::Whole { copy, held, length, checkpoints }).then_some(length))
    }
}
