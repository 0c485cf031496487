//! Slots that wait for storage. A thread reads and checks the pieces of each, and the engine puts them on the device
//! between the steps of the others.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::thread;
use std::time::{Duration, Instant};

use sublet_domain::TokenCount;
use sublet_ggml::HostCopy;
use sublet_scheduler::{Caching, Piece, Request, RequestId, Scheduler, Sequence, Source};
use sublet_storage::{Buffer, Sink, SlotFile};

use super::bench::Bench;
use super::errand::{Reply, SlotResult};
use crate::tiers::{Tiers, cannot_restore};

/// The pieces that may wait for the engine, for each slot.
const WAITING_PIECES: usize = 8;
/// Running replies wait for a load about this long at a time.
const SLICE: Duration = Duration::from_millis(25);
/// A request whose storage gives nothing for this long reads its prompt.
const PATIENCE: Duration = Duration::from_secs(30);

type Delivery = sublet_storage::Result<Piece<Vec<Buffer>>>;

struct Load {
    request: RequestId,
    since: Instant,
    heard: Instant,
    pieces: Receiver<Delivery>,
}

/// How far a load is.
enum Progress {
    Pending,
    Ended,
    Failed(String),
}

struct Restore {
    slot: usize,
    file: Arc<SlotFile>,
    reply: Reply,
}

pub struct Loads {
    tiers: Arc<Tiers>,
    /// By their slots.
    running: BTreeMap<usize, Load>,
    /// From their arrival in the scheduler's queue to their end.
    restores: BTreeMap<RequestId, Restore>,
}

/// Each tier goes on from where the one before has left the slot. Gives what is to be done once the slot has gone on.
fn fetch<'a>(tiers: &'a Tiers, prompt: &Sequence, mut cached: usize, sink: Sink<'_>) -> impl FnOnce() + use<'a> {
    let mut used = Vec::new();
    for storage in tiers.readable() {
        let began = Instant::now();
        match storage.load(prompt, cached, sink) {
            Ok(Some(found)) => {
                tracing::info!("loaded {} tokens from {storage} in {:.1?}", found.length - cached, began.elapsed());
                cached = found.length;
                used.push((storage, found));
            }
            Ok(None) => {}
            Err(error) => tracing::warn!("{storage} cannot be used for a request: {error}"),
        }
    }
    // In a folder that cannot be written nothing is evicted either.
    || used.into_iter().for_each(|(storage, found)| drop(storage.touch(found)))
}

impl Loads {
    pub fn new(tiers: Arc<Tiers>) -> Self {
        Self { tiers, running: BTreeMap::new(), restores: BTreeMap::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.running.is_empty() && self.restores.is_empty()
    }

    pub fn restores(&self, slot: usize) -> bool {
        self.restores.values().any(|restore| restore.slot == slot)
    }

    /// Queues a request that fills a slot from a file, and so gets room as any other does.
    pub fn restore(&mut self, bench: &mut Bench<'_>, slot: usize, file: Arc<SlotFile>, reply: Reply) {
        let request = Request {
            prompt: file.sequence().clone(),
            max_tokens: Some(0),
            slot: Some(slot),
            caching: Caching::Fresh,
            source: Source::File,
            ..Request::default()
        };
        self.restores.insert(bench.tell(|scheduler| scheduler.submit(request)), Restore { slot, file, reply });
    }

    /// Gives up all of them.
    pub fn clear(&mut self, bench: &mut Bench<'_>) {
        self.running.clear();
        std::mem::take(&mut self.restores).into_keys().for_each(|request| bench.tell(|it| it.abort(request)));
    }

    pub fn begin(&mut self, scheduler: &Scheduler, slot: usize, since: Instant) {
        let request = scheduler.request(slot).expect("a slot that loads is busy");
        let (prompt, cached) = (scheduler.sequence(slot).clone(), scheduler.cached(slot));
        let file = self.restores.get(&request).map(|restore| Arc::clone(&restore.file));
        let (tiers, engine) = (Arc::clone(&self.tiers), thread::current());
        let (sender, pieces) = mpsc::sync_channel(WAITING_PIECES);
        let work = move || {
            let send = |delivery| sender.send(delivery).inspect(|()| engine.unpark()).is_ok();
            let sink = |piece| send(Ok(piece));
            let afterwards = match file {
                Some(file) => {
                    file.load(&sink).unwrap_or_else(|error| _ = send(Err(error)));
                    None
                }
                None => Some(fetch(&tiers, &prompt, cached, &sink)),
            };
            drop(sender);
            engine.unpark();
            afterwards.into_iter().for_each(|afterwards| afterwards());
        };
        // Without its thread the load ends at once.
        if let Err(error) = thread::Builder::new().name("cache loader".into()).spawn(work) {
            tracing::warn!("cannot look for a stored conversation: {error}");
        }
        self.running.insert(slot, Load { request, since, heard: Instant::now(), pieces });
    }

    pub fn tend(&mut self, bench: &mut Bench<'_>) {
        for (slot, mut load) in std::mem::take(&mut self.running) {
            let progress = load.advance(bench, slot);
            // Its caller has left, or it has had to make way and will start again. A file that failed would fail again.
            let is_final = matches!(progress, Progress::Failed(_)) && self.restores.contains_key(&load.request);
            if !load.is_wanted(bench, slot) && !is_final {
                continue;
            }
            let failure = match progress {
                Progress::Pending => {
                    self.running.insert(slot, load);
                    continue;
                }
                Progress::Ended => None,
                Progress::Failed(cause) => Some(cause),
            };
            if let Some(Restore { file, reply, .. }) = self.restores.remove(&load.request) {
                bench.tell(|it| if failure.is_some() { it.abort(load.request) } else { it.finish(load.request) });
                let (held, wanted) = (bench.scheduler().cached(slot), file.sequence().len());
                let failure = failure.or_else(|| (held < wanted).then(|| "the cache has no room for it".into()));
                let result = SlotResult { tokens: TokenCount::of(held), size: file.size() };
                let _ = reply.send(failure.map_or(Ok(result), |cause| Err(cannot_restore(cause))));
            } else {
                failure.into_iter().for_each(|cause| tracing::warn!("a stored prefix is prefilled again: {cause}"));
                bench.tell(|scheduler| scheduler.end_load(slot));
                bench.roster.start(slot, load.since);
            }
        }
    }
}

impl Load {
    fn is_wanted(&self, bench: &Bench<'_>, slot: usize) -> bool {
        bench.scheduler().request(slot) == Some(self.request) && bench.scheduler().is_loading(slot)
    }

    /// Puts the pieces that have come on the device.
    fn advance(&mut self, bench: &mut Bench<'_>, slot: usize) -> Progress {
        let began = Instant::now();
        while self.is_wanted(bench, slot) && began.elapsed() < SLICE {
            let piece = match self.pieces.try_recv() {
                Ok(Ok(piece)) => piece,
                Ok(Err(error)) => return Progress::Failed(error.to_string()),
                Err(TryRecvError::Disconnected) => return Progress::Ended,
                Err(TryRecvError::Empty) if self.heard.elapsed() < PATIENCE => return Progress::Pending,
                Err(TryRecvError::Empty) => return Progress::Failed(format!("nothing has come for {PATIENCE:?}")),
            };
            let mut imported = Ok(());
            let piece = piece.map(|content, parts| {
                let copy = bench.tell(Scheduler::name_copy);
                let outcome = bench.device.import(copy, content, parts.into_iter().map(HostCopy::new).collect());
                imported = imported.clone().and(outcome);
                copy
            });
            if let Err(error) = imported {
                bench.change(|scheduler, _| scheduler.discard(piece));
                return Progress::Failed(error.cause);
            }
            if bench.change(|scheduler, facts| scheduler.load(slot, piece, facts)).is_none() {
                return Progress::Failed("the cache has not taken it".into());
            }
            self.heard = Instant::now();
        }
        // More may be waiting, and their wake-up has been used.
        thread::current().unpark();
        Progress::Pending
    }
}
