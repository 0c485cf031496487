//! Starts the engine's thread, which makes the contexts that it will own.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{JoinHandle, Thread};

use sublet_domain::{DrafterKind, EngineStatus, Position, SlotStatus, Token};
use sublet_llama::{Batch, Row, Scratch, Vocabulary, Wanted};
use sublet_vram::{Arena, Device};
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, oneshot};

use super::caches::Caches;
use super::drafter::{Assistant, Chooser, DraftModel, Drafter, Mtp, Ngram, Records};
use super::logits::SHORTLIST;
use super::parking::Parking;
use super::pictures::Courier;
use super::pooling::OnePass;
use super::sequence::Sequence;
use super::worker::{Ending, Limits, Slot, Worker};
use super::{Engine, Link, Shared, WakeOnDrop};
use crate::contexts::{Contexts, Models};
use crate::embeddings::EncoderClient;
use crate::lessor::{Lessor, Tenant};
use crate::meter::Meter;
use crate::{Config, Error};

/// What the engine is made of.
pub(crate) struct Setup {
    pub config: Config,
    pub models: Models,
    pub arena: Arc<Arena>,
    pub encoder: EncoderClient,
    pub meter: Arc<Meter>,
}

/// A running engine.
pub(crate) struct Started {
    pub engine: Engine,
    pub drafters: Vec<DrafterKind>,
    pub thread: JoinHandle<()>,
}

impl Setup {
    /// Starts the engine. `lessor` gets the thread that it must wake when the encoder asks for the arena.
    pub async fn start(
        self,
        lessor: impl FnOnce(Thread) -> Result<Lessor, Error> + Send + 'static,
    ) -> Result<Started, Error> {
        let (sizes, queue_limit, row_width) =
            (self.config.sizes, self.config.engine.queue, self.models.target.input_width());
        let status = EngineStatus { slots: vec![SlotStatus::default(); sizes.slots as usize], queued: 0 };
        let shared =
            Arc::new(Shared { status: Mutex::new(status), step_began: Mutex::new(None), meter: self.meter.clone() });
        let (arrivals, inbox) = mpsc::channel();
        let (report, reported) = oneshot::channel();
        let (runtime, for_worker) = (Handle::current(), shared.clone());
        let work = move || {
            let scratch = Scratch::in_arena(self.models.target.backend(), self.arena.clone());
            let _in_arena = scratch.enter();
            let _in_runtime = runtime.enter();
            match lessor(std::thread::current()).and_then(|lessor| self.worker(lessor, runtime.clone(), for_worker)) {
                Ok(worker) => {
                    let drafters: Vec<_> = worker.caches.drafters.iter().map(|drafter| drafter.kind()).collect();
                    let _ = report.send(Ok((drafters, worker.one_pass())));
                    worker.run(&inbox);
                }
                Err(error) => drop(report.send(Err(error))),
            }
        };
        let thread = std::thread::Builder::new().name("engine".into()).spawn(work).map_err(Error::Thread)?;
        let (drafters, one_pass) = reported.await.map_err(|_| Error::EngineEnded)??;
        let places = Arc::new(Semaphore::new(queue_limit));
        let wake = WakeOnDrop(thread.thread().clone());
        let link = Link {
            arrivals,
            places,
            queue_limit,
            context: sizes.context,
            one_pass,
            row_width,
            drafters: drafters.clone(),
            shared,
            thread: wake,
        };
        Ok(Started { engine: Engine(Arc::new(link)), drafters, thread })
    }

    fn worker(self, lessor: Lessor, runtime: Handle, shared: Arc<Shared>) -> Result<Worker, Error> {
        let Config { model, sizes, engine, .. } = self.config;
        let Contexts { target, head, draft_model, ngram, max_rows } = Contexts::new(&self.models, &model, sizes)?;
        let (slots, cells, device) = (sizes.slots as usize, sizes.context.get(), target.model().backend().device());
        let (longest, computed) =
            (sizes.draft_depth as usize, sizes.draft_depth.min(engine.max_computed_draft) as usize);
        let mut drafters = Vec::<Box<dyn Drafter>>::new();
        match head {
            Some(head) if head.model().is_assistant() => drafters.push(Box::new(Assistant::new(head, slots))),
            Some(head) => drafters.push(Box::new(Mtp::new(head, slots, max_rows, computed))),
            None => {}
        }
        if let Some(context) = draft_model {
            let vocabulary = target.model().vocabulary_size();
            drafters.push(Box::new(DraftModel::new(context, vocabulary, slots, max_rows, computed)));
        }
        if let Some(size) = ngram {
            drafters.push(Box::new(Ngram::new(size)));
        }
        let chooser = Chooser::new(drafters.iter().map(|drafter| {
            let most = if drafter.kind() == DrafterKind::Ngram {
                longest.min(engine.max_looked_up_draft as usize)
            } else {
                computed
            };
            (drafter.kind(), engine.min_draft_depth as usize..=most)
        }));
        // About a tenth of a second on a GPU with the models that Sublet is for. A CPU gains nothing from more rows.
        let beside_replies = match device {
            Device::Cuda => 512,
            Device::Cpu => 64,
        };
        let mut worker = Worker {
            caches: Caches::new(target, drafters, slots, engine.checkpoints),
            lessor,
            courier: Courier { encoder: self.encoder, runtime, meter: self.meter },
            limits: Limits { cells, rows: max_rows, rows_beside_replies: max_rows.min(beside_replies), draft: longest },
            ending: Ending { vocabulary: Vocabulary::new(self.models.target), context: cells },
            slots: (0..slots).map(|_| Slot::idle(Sequence::default())).collect(),
            waiting: VecDeque::new(),
            parking: Parking::new(engine.cache_ram),
            chooser,
            last_acceptance: Records::default(),
            batch: Batch::default(),
            shared,
        };
        if device == Device::Cuda {
            worker.caches.target.stage_snapshots();
            worker.warm_up()?;
        }
        Ok(worker)
    }
}

impl Worker {
    /// Runs a full pass and a small one. CUDA loads kernels and grows its pools on first use, which should neither delay
    /// the first request nor fail it.
    fn warm_up(&mut self) -> Result<(), Error> {
        let vocabulary = self.caches.target.model().vocabulary_size();
        let one_pass = self.one_pass();
        for rows in [one_pass.map_or(self.limits.rows, OnePass::most_rows), 1] {
            self.batch.clear();
            for row in 0..rows {
                self.batch.push(0, Row::Token(Token((row % vocabulary) as i32), Position(row as i32)), row + 1 == rows);
            }
            self.lessor.use_for(Tenant::Target);
            let wanted = Wanted { shortlist: SHORTLIST, hidden: self.caches.has_head(), ..Wanted::default() };
            self.caches.target.run(&mut self.batch, Wanted { embeddings: one_pass.is_some(), ..wanted })?;
            self.caches.clear(0);
        }
        Ok(())
    }
}
