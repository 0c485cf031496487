//! Stores a conversation: the records that are missing, a few at a time.

use std::ops::Range;

use sublet_domain::Bytes;
use sublet_scheduler::{Conversation, Landmark, Layout, Pages, Place, Saved};

use crate::index::{Entry, Index, Spot};
use crate::key::{BLOCK, Key, Kind, Prefixes};
use crate::manifest::Manifest;
use crate::medium::GRAIN;
use crate::record::Record;
use crate::storage::Storage;
use crate::{Error, Result};

/// Pages are asked for in batches of about this size, which a GPU copies in a few milliseconds.
const BATCH: Bytes = Bytes::mib(24);
/// The end of a prompt opens the reply, and may come back in another form.
const OPENING: usize = 16;

/// Gives the bytes of a conversation's full pages, unless they are gone.
pub type PageSource<'a, P> = &'a mut dyn FnMut(Range<usize>) -> Option<Vec<P>>;

pub(crate) fn batches(pages: Range<usize>, page_size: Bytes) -> impl Iterator<Item = Range<usize>> {
    let count = (BATCH.get() / page_size.get().max(1)).clamp(1, 256);
    pages.clone().step_by(count).map(move |first| first..pages.end.min(first + count))
}

/// Its state's parts, and then its last page.
pub(crate) fn checkpoint<'a, P: AsRef<[u8]>>(prefixes: &Prefixes<'_>, saved: &'a Saved<Vec<P>>) -> Record<'a> {
    let key = prefixes.at(saved.place.length).record(Kind::Checkpoint);
    Record::new(key, saved.state.iter().chain(saved.last_page.iter().flatten()))
}

/// One conversation on its way in.
struct Writing<'a> {
    storage: &'a Storage,
    prefixes: Prefixes<'a>,
    /// What has this time of use is not evicted for it.
    now: i64,
}

impl Storage {
    /// Stores what it lacks of a conversation, and notes the use of the rest. Each copy is a list of parts.
    pub fn write<P: AsRef<[u8]>>(&self, conversation: &Conversation<Vec<P>>, pages: PageSource<'_, P>) -> Result<()> {
        let sequence = &conversation.sequence;
        let prefixes = Prefixes::new(self.model, sequence);
        // The records that nothing needs. Those at landmarks serve other conversations too, and so have no stem.
        let stem = Some(sequence.prompt_len().saturating_sub(OPENING) / BLOCK * BLOCK).filter(|&length| length > 0);
        let stem = stem.map(|length| (length, prefixes.at(length)));
        let top = |Saved { place, .. }: &Saved<_>| {
            let stem = stem.filter(|_| place.landmark == Landmark::Nothing);
            (prefixes.at(place.length).record(Kind::Checkpoint), place.length, stem)
        };
        let tops: Vec<_> = match self.layout {
            Layout::Paged(_) => conversation.checkpoints.iter().map(top).collect(),
            Layout::Unified { .. } => vec![(prefixes.at(sequence.len()).record(Kind::Manifest), sequence.len(), stem)],
        };
        let now = self.medium.change(|index| {
            let now = index.now()?;
            // What the conversation has left behind goes before any other conversation does.
            if stem.is_some() {
                index.earlier_stages(&prefixes)?.into_iter().try_for_each(|key| index.touch(key, 0).map(drop))?;
            }
            for &(key, length, _) in &tops {
                // Otherwise it would never be found, and never be written again.
                if index.touch(key, now)? && index.find(&prefixes, length, length)?.is_none() {
                    return Err(Error::Contradiction);
                }
            }
            Ok(now)
        })?;
        let writing = Writing { storage: self, prefixes, now };
        match self.layout {
            Layout::Paged(sizes) => writing.paged(&conversation.checkpoints, sizes, pages)?,
            Layout::Unified { reversible } => writing.whole(conversation, reversible)?,
        }
        self.medium.change(|index| tops.iter().try_for_each(|&(key, _, stem)| index.set_stem(key, stem)))
    }

    fn limit(&self, index: &Index<'_>) -> Result<u64> {
        Ok(self.limit.0.min(index.total()?.saturating_add(self.medium.room())))
    }
}

impl Writing<'_> {
    /// The pages, the furthest checkpoint that fits with them, and then the earlier ones.
    fn paged<P: AsRef<[u8]>>(&self, saved: &[Saved<Vec<P>>], sizes: Pages, pages: PageSource<'_, P>) -> Result<()> {
        let (medium, prefixes) = (&self.storage.medium, &self.prefixes);
        let limit = medium.query(|index| self.storage.limit(index))?;
        let page_room =
            (sizes.page_size.0 + Record { key: prefixes.at(0), parts: vec![&[]] }.size()).next_multiple_of(GRAIN);
        let fits = |saved: &Saved<Vec<P>>| {
            let room = checkpoint(prefixes, saved).size().next_multiple_of(GRAIN);
            room + (saved.place.length / BLOCK) as u64 * page_room <= limit
        };
        // Asked first, so that nothing is evicted for pages that no checkpoint will follow.
        let last = saved.iter().rposition(fits).ok_or(Error::Full(Bytes(limit)))?;
        let count = saved[last].place.length / BLOCK;
        let stored = medium.query(|index| index.spots((0..count).map(|page| prefixes.page(page))))?.len();
        let page_before = |length: usize| Vec::from_iter((length / BLOCK).checked_sub(1).map(|it| prefixes.page(it)));
        for batch in batches(stored..count, sizes.page_size) {
            let copies = pages(batch.clone()).ok_or(Error::Gone)?;
            let record = |(page, copy): (usize, _)| {
                let entry = Entry { length: (page + 1) * BLOCK, needs: page_before(page * BLOCK), points: Vec::new() };
                (Record::new(prefixes.page(page), [copy]), entry)
            };
            self.add(&batch.zip(&copies).map(record).collect::<Vec<_>>())?;
        }
        for (index, saved) in saved[..=last].iter().enumerate().rev() {
            let length = saved.place.length;
            let entry = Entry { length, needs: page_before(length), points: vec![saved.place] };
            match self.add(&[(checkpoint(prefixes, saved), entry)]) {
                Err(Error::Full(_)) if index < last => break,
                outcome => outcome?,
            }
        }
        if last + 1 == saved.len() { Ok(()) } else { Err(Error::Full(Bytes(limit))) }
    }

    fn whole<P: AsRef<[u8]>>(&self, conversation: &Conversation<Vec<P>>, is_reversible: bool) -> Result<()> {
        let (Some(whole), length) = (&conversation.whole, conversation.sequence.len()) else { return Ok(()) };
        let (end, manifest) = (self.prefixes.at(length), Manifest::encode(conversation));
        if self.storage.medium.query(|index| index.spot(end.record(Kind::Manifest)))?.is_some() {
            return Ok(());
        }
        let part = |length| Entry { length, needs: Vec::new(), points: Vec::new() };
        let checkpoints = conversation.checkpoints.iter();
        let mut records: Vec<_> =
            checkpoints.map(|it| (checkpoint(&self.prefixes, it), part(it.place.length))).collect();
        records.push((Record::new(end.record(Kind::Whole), whole), part(length)));
        let needs: Vec<Key> = records.iter().map(|(record, _)| record.key).collect();
        let blocks = (BLOCK..length).step_by(BLOCK).filter(|_| is_reversible).map(Place::at);
        let points = conversation.checkpoints.iter().map(|it| it.place).chain(blocks).chain([Place::at(length)]);
        let entry = Entry { length, needs, points: points.collect() };
        records.push((Record::new(end.record(Kind::Manifest), [&manifest]), entry));
        self.add(&records)
    }

    /// All of them or none. Files change inside the transaction, so a kill leaves only files that the index lacks, or
    /// lacks files that were being evicted.
    fn add(&self, records: &[(Record<'_>, Entry)]) -> Result<()> {
        let (storage, medium) = (self.storage, &self.storage.medium);
        let failure = medium.change(|index| {
            let (limit, mut new) = (storage.limit(index)?, Vec::new());
            for (record, entry) in records {
                if index.spot(record.key)?.is_none() {
                    let size = record.size().next_multiple_of(GRAIN);
                    let spot = Spot { key: record.key, start: medium.place(size), size };
                    index.add(spot, entry, &self.prefixes, self.now)?;
                    new.push((spot, record));
                }
            }
            let gone = index.evict(limit, self.now)?;
            if index.total()? > limit {
                return Err(Error::Full(Bytes(limit)));
            }
            storage.delete(gone);
            let failure = new.iter().try_for_each(|(spot, record)| medium.write(*spot, record)).err();
            if failure.is_some() {
                storage.delete(index.remove(new.iter().map(|(spot, _)| spot.key))?);
            }
            Ok(failure)
        })?;
        failure.map_or(Ok(()), |error| Err(error.into()))
    }
}
