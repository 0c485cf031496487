//! Moves conversations to storage and back, between two steps. The engine's thread only copies to and from the device.
//! Other threads hash, read and write: one `writer`, and a loader for each slot in `loads`.

mod bench;
mod errand;
mod loads;
mod writer;

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use sublet_domain::{Bytes, Error, TokenCount};
use sublet_scheduler::{Scheduler, Source};

pub use self::bench::Bench;
pub use self::errand::{Deed, Errand, SlotResult};
use self::loads::Loads;
use self::writer::{Pace, SHARE, Writer};
use crate::tiers::Tiers;

/// With no request for this long, all that is unwritten is worth writing. A busy server writes it no more often.
const QUIET: Duration = Duration::from_secs(2);

pub struct Archive {
    tiers: Arc<Tiers>,
    writer: Writer,
    loads: Loads,
    /// Those that wait for their slots, in order of arrival.
    errands: Vec<Errand>,
    /// More conversations than this are not held for a disk that is slow.
    most_pending: usize,
    last_request: Instant,
    /// When a busy server can next afford to write all that is unwritten.
    next_flush: Instant,
    cache_ram: Bytes,
    /// What is left of that for the conversations of before the last sleep.
    left_for_older: Bytes,
}

impl Archive {
    /// Call it on the engine's thread, which the others will wake.
    pub fn new(tiers: Tiers, slots: usize, cache_ram: Bytes) -> io::Result<Self> {
        let tiers = Arc::new(tiers);
        let writer = Writer::start(Arc::clone(&tiers))?;
        writer.chore(|tiers| {
            let Some((_, storage)) = &tiers.disk else { return };
            match storage.tidy().and_then(|()| storage.size()) {
                Ok(size) => tracing::info!("{storage} holds {size}"),
                Err(error) => tracing::warn!("{storage} cannot be written: {error}"),
            }
        });
        Ok(Self {
            loads: Loads::new(Arc::clone(&tiers)),
            tiers,
            writer,
            errands: Vec::new(),
            most_pending: slots + 2,
            last_request: Instant::now(),
            next_flush: Instant::now(),
            cache_ram,
            left_for_older: cache_ram,
        })
    }

    pub fn tiers(&self) -> Arc<Tiers> {
        Arc::clone(&self.tiers)
    }

    /// Where a new request finds what the prefix cache lacks.
    pub fn source(&self) -> Source {
        if self.tiers.readable().next().is_some() { Source::Storage } else { Source::Prefill }
    }

    pub fn take(&mut self, errand: Errand) {
        self.errands.push(errand);
    }

    /// A request has got the slot at `since`, and waits for storage.
    pub fn load(&mut self, scheduler: &Scheduler, slot: usize, since: Instant) {
        self.loads.begin(scheduler, slot, since);
    }

    /// A step has computed for this long, or has had nothing to do.
    pub fn stepped(&mut self, worked: Option<Duration>) {
        self.writer.earn(worked);
    }

    /// Whether nothing will be due until another thread says so.
    pub fn is_settled(&self, scheduler: &Scheduler) -> bool {
        self.loads.is_empty() && self.errands.is_empty() && !self.writer.is_waiting() && !self.owes(scheduler)
    }

    fn owes(&self, scheduler: &Scheduler) -> bool {
        self.tiers.shelf().is_some() && scheduler.has_unwritten()
    }

    /// Does what is due. It comes before each plan, and so before a slot that has just come free is taken again.
    pub fn tend(&mut self, bench: &mut Bench<'_>) {
        if !bench.roster.is_empty() {
            self.last_request = Instant::now();
        }
        self.loads.tend(bench);
        self.writer.tend(bench);
        self.run_errands(bench);
        self.write_what_is_due(bench);
        let left = self.cache_ram.saturating_sub(bench.scheduler().host_memory());
        if self.tiers.has_slept && left < self.left_for_older {
            self.left_for_older = left;
            self.writer.chore(move |tiers| tiers.memory.iter().for_each(|(_, storage)| drop(storage.trim(left))));
        }
    }

    /// The stock runner copies a whole conversation each time, so its small steps get only a share of a busy engine.
    fn write_what_is_due(&mut self, bench: &mut Bench<'_>) {
        let (began, pending) = (Instant::now(), self.writer.pending());
        let flushes = began >= self.next_flush || self.last_request.elapsed() >= QUIET;
        self.write_unwritten(bench, flushes);
        if flushes && self.writer.pending() > pending {
            self.next_flush = Instant::now() + QUIET.max(began.elapsed() * SHARE);
        }
    }

    fn write_unwritten(&mut self, bench: &mut Bench<'_>, flushes: bool) {
        while self.owes(bench.scheduler()) && self.writer.pending() < self.most_pending {
            let Some(Some(export)) = bench.change(|scheduler, _| scheduler.export_unwritten(flushes)) else { return };
            self.writer.store(bench, export, Pace::BesideReplies, Tiers::shelf);
        }
    }

    fn run_errands(&mut self, bench: &mut Bench<'_>) {
        // A slot's errands are done in order.
        let mut blocked = Vec::new();
        for errand in std::mem::take(&mut self.errands).into_iter().filter(|errand| !errand.reply.is_closed()) {
            let (scheduler, slot) = (bench.scheduler(), errand.slot);
            let is_held = scheduler.is_exporting(slot) && matches!(errand.deed, Deed::Erase);
            if blocked.contains(&slot) || scheduler.request(slot).is_some() || self.loads.restores(slot) || is_held {
                blocked.push(slot);
                self.errands.push(errand);
            } else {
                self.run_errand(bench, errand);
            }
        }
    }

    fn run_errand(&mut self, bench: &mut Bench<'_>, Errand { slot, deed, reply, place }: Errand) {
        let tokens = TokenCount::of(bench.scheduler().cached(slot));
        let dropped = || Error::Internal("the prefix cache has been dropped; the log says why".into());
        match deed {
            Deed::Save(name) => {
                let Some(export) = bench.change(|scheduler, _| scheduler.export_slot(slot)) else {
                    return drop(reply.send(Err(dropped())));
                };
                self.writer.write(bench, export, Pace::AtOnce, move |tiers, conversation, pages| {
                    let failed = |error: sublet_storage::Error| match error {
                        sublet_storage::Error::Name(_) => Error::Invalid(error.to_string()),
                        _ => Error::Internal(format!("cannot save the slot: {error}")),
                    };
                    let save = |(folder, storage): &(_, sublet_storage::Storage)| {
                        storage.save_file((folder, &name), conversation, pages).map_err(failed)
                    };
                    let _ = reply.send(tiers.folder().and_then(save).map(|size| SlotResult { tokens, size }));
                    drop(place);
                });
            }
            Deed::Restore(file) if file.sequence().is_empty() => {
                let emptied = bench.change(|scheduler, _| scheduler.erase(slot)).ok_or_else(dropped);
                let _ = reply.send(emptied.map(|_| SlotResult { tokens: TokenCount(0), size: file.size() }));
            }
            Deed::Restore(file) => self.loads.restore(bench, slot, file, reply),
            Deed::Erase => {
                let Some(sequence) = bench.change(|scheduler, _| scheduler.erase(slot)) else {
                    return drop(reply.send(Err(dropped())));
                };
                self.writer.chore(move |tiers| {
                    let erased = tiers.readable().try_for_each(|storage| storage.erase(&sequence));
                    let erased = erased.map_err(|error| Error::Internal(format!("cannot erase its files: {error}")));
                    let _ = reply.send(erased.map(|()| SlotResult { tokens, size: Bytes(0) }));
                    drop(place);
                });
            }
        }
    }

    /// Writes what the disk is owed, and then, if the model will wake again, moves all that is cached to the launcher's
    /// memory. No task is left.
    pub fn close(&mut self, bench: &mut Bench<'_>) {
        let began = Instant::now();
        self.errands.clear();
        self.loads.clear(bench);
        loop {
            self.write_unwritten(bench, true);
            if self.writer.pending() == 0 {
                break;
            }
            self.writer.finish(bench);
        }
        let Some((memory, storage)) = self.tiers.bed() else { return };
        for export in bench.change(|scheduler, _| scheduler.export_all()).unwrap_or_default() {
            self.writer.store(bench, export, Pace::AtOnce, |tiers| tiers.memory.as_ref().map(|memory| &memory.1));
        }
        self.writer.finish(bench);
        match storage.size().and_then(|size| memory.close().map(|()| size)) {
            Ok(size) => tracing::info!("{size} of conversations stay in host memory, after {:.1?}", began.elapsed()),
            Err(error) => tracing::warn!("{storage} is lost: {error}"),
        }
    }
}
