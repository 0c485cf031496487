//! The thread that writes. It asks the engine for the pages that storage lacks, a batch at a time, so a slow disk holds
//! up nothing and takes no memory.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, mpsc};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};
use std::{io, mem};

use sublet_ggml::HostCopy;
use sublet_scheduler::{Conversation, Export, ExportId};
use sublet_storage::{PageSource, Storage};

use super::bench::Bench;
use crate::tiers::Tiers;

/// Beside running requests, copying pages for the disk takes one part in this many of the engine's time.
pub const SHARE: u32 = 100;
/// However long a copy has taken, the next waits for no more work than this.
const MOST_DEBT: Duration = Duration::from_secs(2);
/// The same failure is logged once in this time.
const REPEAT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pace {
    BesideReplies,
    /// Somebody waits for it.
    AtOnce,
}

enum Notice {
    Wants { export: ExportId, pages: Range<usize>, reply: mpsc::Sender<Vec<HostCopy>> },
    Done(ExportId),
}

/// What the thread owns.
struct Desk {
    tiers: Arc<Tiers>,
    notices: mpsc::Sender<Notice>,
    engine: Thread,
    last_failure: Option<(mem::Discriminant<sublet_storage::Error>, Instant)>,
}

type Order = Box<dyn FnOnce(&mut Desk) + Send>;

pub struct Writer {
    /// Bounded by the archive, and by the queue that errands have places in.
    orders: mpsc::Sender<Order>,
    notices: mpsc::Receiver<Notice>,
    /// One that waits for its turn.
    deferred: Option<Notice>,
    pending: BTreeMap<ExportId, Pace>,
    /// The work that must be done before the next batch.
    debt: Duration,
}

impl Desk {
    fn notify(&self, notice: Notice) {
        let _ = self.notices.send(notice);
        self.engine.unpark();
    }

    fn pages(&self, export: ExportId, pages: Range<usize>) -> Option<Vec<HostCopy>> {
        let (reply, copies) = mpsc::channel();
        self.notify(Notice::Wants { export, pages, reply });
        copies.recv().ok()
    }

    fn complain(&mut self, storage: &Storage, error: &sublet_storage::Error) {
        let kind = mem::discriminant(error);
        if self.last_failure.is_none_or(|(last, then)| last != kind || then.elapsed() > REPEAT) {
            self.last_failure = Some((kind, Instant::now()));
            tracing::warn!("{storage} cannot take a conversation: {error}");
        }
    }
}

impl Writer {
    pub fn start(tiers: Arc<Tiers>) -> io::Result<Self> {
        let ((orders, inbox), (outbox, notices)) = (mpsc::channel::<Order>(), mpsc::channel());
        let mut desk = Desk { tiers, notices: outbox, engine: thread::current(), last_failure: None };
        thread::Builder::new().name("cache writer".into()).spawn(move || inbox.iter().for_each(|it| it(&mut desk)))?;
        Ok(Self { orders, notices, deferred: None, pending: BTreeMap::new(), debt: Duration::ZERO })
    }

    /// How many exports have not been released.
    pub fn pending(&self) -> usize {
        self.pending.len()
    }

    /// Whether the thread waits for pages that have been put off.
    pub fn is_waiting(&self) -> bool {
        self.deferred.is_some()
    }

    /// A step has computed for this long, or has had nothing to do.
    pub fn earn(&mut self, worked: Option<Duration>) {
        self.debt = worked.map_or(Duration::ZERO, |worked| self.debt.saturating_sub(worked));
    }

    /// Has the thread do something after all that it has been given so far.
    pub fn chore(&self, chore: impl FnOnce(&Tiers) + Send + 'static) {
        let _ = self.orders.send(Box::new(|desk| chore(&desk.tiers)));
    }

    /// Adds an export to the cache of one tier.
    pub fn store(&mut self, bench: &Bench<'_>, export: Export, pace: Pace, tier: fn(&Tiers) -> Option<&Storage>) {
        self.order(bench, export, pace, move |desk, id, conversation| {
            let (tiers, began) = (Arc::clone(&desk.tiers), Instant::now());
            let Some(storage) = tier(&tiers) else { return };
            let length = conversation.sequence.len();
            match storage.write(conversation, &mut |pages| desk.pages(id, pages)) {
                Ok(()) => tracing::debug!("{storage} has taken {length} tokens in {:.1?}", began.elapsed()),
                Err(error) => desk.complain(storage, &error),
            }
        });
    }

    /// Has `write` put an export somewhere.
    pub fn write(
        &mut self,
        bench: &Bench<'_>,
        export: Export,
        pace: Pace,
        write: impl FnOnce(&Tiers, &Conversation<Vec<HostCopy>>, PageSource<'_, HostCopy>) + Send + 'static,
    ) {
        self.order(bench, export, pace, |desk, id, conversation| {
            write(&desk.tiers, conversation, &mut |pages| desk.pages(id, pages));
        });
    }

    fn order(
        &mut self,
        bench: &Bench<'_>,
        (id, conversation): Export,
        pace: Pace,
        write: impl FnOnce(&mut Desk, ExportId, &Conversation<Vec<HostCopy>>) + Send + 'static,
    ) {
        let conversation = conversation.map(|_, copy| bench.device.export(copy));
        self.pending.insert(id, pace);
        let _ = self.orders.send(Box::new(move |desk| {
            write(desk, id, &conversation);
            desk.notify(Notice::Done(id));
        }));
    }

    /// Answers the thread, as far as the running requests can spare the time.
    pub fn tend(&mut self, bench: &mut Bench<'_>) {
        while let Some(notice) = self.deferred.take().or_else(|| self.notices.try_recv().ok()) {
            let is_urgent = bench.roster.is_empty() || self.pending.values().any(|&pace| pace == Pace::AtOnce);
            if matches!(notice, Notice::Wants { .. }) && !self.debt.is_zero() && !is_urgent {
                self.deferred = Some(notice);
                return;
            }
            // A new request must not wait for more than one batch. The thread wakes the engine for the next.
            if self.answer(bench, notice) {
                return;
            }
        }
    }

    /// Returns when all exports have been written.
    pub fn finish(&mut self, bench: &mut Bench<'_>) {
        while !self.pending.is_empty() {
            match self.deferred.take().or_else(|| self.notices.recv().ok()) {
                Some(notice) => drop(self.answer(bench, notice)),
                None => self.pending.clear(),
            }
        }
    }

    /// Says whether it has copied pages.
    fn answer(&mut self, bench: &mut Bench<'_>, notice: Notice) -> bool {
        match notice {
            Notice::Wants { export, pages, reply } => {
                let began = Instant::now();
                let copies = bench.scheduler().locate(export, pages).map(|pages| bench.device.export_pages(&pages));
                match copies {
                    Some(Ok(copies)) => drop(reply.send(copies)),
                    Some(Err(error)) => tracing::warn!("{error}"),
                    None => {}
                }
                self.debt = MOST_DEBT.min(began.elapsed() * SHARE);
                true
            }
            Notice::Done(export) => {
                self.pending.remove(&export);
                bench.change(|scheduler, _| scheduler.release(export));
                false
            }
        }
    }
}
