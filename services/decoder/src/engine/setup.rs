//! Starts the engine's thread, which makes the runner and the drafters that it will own.

use std::sync::{Arc, mpsc};
use std::thread::{JoinHandle, Thread};
use std::time::Instant;

use sublet_domain::DrafterKind;
use sublet_llama::{Context, Scratch, Vocabulary};
use sublet_scheduler::Layout;
use sublet_vram::Arena;
use tokio::runtime::Handle;
use tokio::sync::oneshot;

use super::archive::Archive;
use super::decode::Rounds;
use super::device::Device;
use super::drafter::{Chooser, DraftModel, Limits, Ngram};
use super::driver::Driver;
use super::handle::{Engine, Link, WakeOnDrop};
use super::pictures::Courier;
use super::pooling::OnePass;
use super::queue::Queue;
use super::roster::Roster;
use super::runner::{Assistant, Head, Mtp, Own, Runner, Stock};
use super::status::Status;
use super::task::Setting;
use crate::config::Config;
use crate::contexts::Contexts;
use crate::embeddings::EncoderClient;
use crate::error::Error;
use crate::lessor::{Lessor, Tenant};
use crate::meter::Meter;
use crate::models::Models;
use crate::sequences::Sequences;
use crate::tiers::{Stamps, Tiers};

/// What the engine is made of.
pub(crate) struct Setup {
    pub config: Config,
    pub models: Models,
    pub arena: Arc<Arena>,
    pub encoder: EncoderClient,
    pub meter: Arc<Meter>,
    pub stamps: Stamps,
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
        let (sizes, queue) = (self.config.sizes, Queue::new(self.config.engine.queue));
        let setting = Arc::new(Setting {
            vocabulary: Vocabulary::new(Arc::clone(&self.models.text)),
            context: sizes.context,
            row_width: self.models.text.input_width(),
            meter: Arc::clone(&self.meter),
        });
        let status = Arc::new(Status::new(sizes.slots as usize));
        let (arrivals, inbox) = mpsc::channel();
        let (report, reported) = oneshot::channel();
        let (runtime, shown) = (Handle::current(), Arc::clone(&status));
        let work = move || {
            let _in_runtime = runtime.enter();
            match lessor(std::thread::current()).and_then(|lessor| self.driver(lessor, runtime.clone(), shown)) {
                Ok((driver, one_pass)) => {
                    let _ = report.send(Ok((driver.device.drafters(), one_pass, driver.archive.tiers())));
                    driver.run(&inbox);
                }
                Err(error) => drop(report.send(Err(error))),
            }
        };
        let thread = std::thread::Builder::new().name("engine".into()).spawn(work).map_err(Error::Thread)?;
        let (drafters, one_pass, tiers) = reported.await.map_err(|_| Error::EngineEnded)??;
        let wake = WakeOnDrop(thread.thread().clone());
        let link = Link { arrivals, queue, setting, one_pass, drafters: drafters.clone(), status, tiers, thread: wake };
        Ok(Started { engine: Engine(Arc::new(link)), drafters, thread })
    }

    fn driver(self, lessor: Lessor, runtime: Handle, status: Arc<Status>) -> Result<(Driver, Option<OnePass>), Error> {
        let (Config { sizes, engine, .. }, model) = (&self.config, &self.models.text);
        let (mut device, rows) = (self.device(lessor)?, sizes.rows());
        let (abilities, drafters, on_gpu) = (device.abilities(), device.drafters(), model.backend().is_gpu());
        let one_pass = (!abilities.is_causal).then(|| OnePass::new(rows, model.trained_context()));
        let most_rows = one_pass.map_or(rows.min(sizes.context.get() - 1), OnePass::most_rows);
        let began = Instant::now();
        let size = device.warm_up(if on_gpu { most_rows } else { 1 }, model.vocabulary_size(), abilities.is_causal)?;
        tracing::info!("warmed up in {:.2?}", began.elapsed());

        let longest = if drafters.is_empty() { 0 } else { sizes.draft_depth };
        let scheduling = sublet_scheduler::Config {
            layout: match abilities.layout {
                // A checkpoint holds a draft model's state too.
                Layout::Paged(pages) => Layout::Paged(sublet_scheduler::Pages { state_size: size.state, ..pages }),
                unified => unified,
            },
            context: sizes.context.get(),
            slots: sizes.slots as usize,
            rows,
            // About a tenth of a second on a GPU with the models that Sublet is for. A CPU gains nothing from more rows.
            rows_beside_replies: rows.min(if on_gpu { 512 } else { 64 }),
            mixes_rows: abilities.mixes_rows,
            draft_depth: longest as usize,
            checkpoints: engine.checkpoints,
            cache_ram: engine.cache_ram,
        };
        let depths = |&kind: &DrafterKind| (kind, engine.min_draft_depth as usize..=self.config.longest_draft(kind));
        let tiers = Tiers::open(&self.config, &self.models, abilities.layout, abilities.has_head, self.stamps);
        let driver = Driver {
            roster: Roster::new(scheduling),
            device,
            archive: Archive::new(tiers, sizes.slots as usize, engine.cache_ram).map_err(Error::Thread)?,
            rounds: Rounds::new(Chooser::new(drafters.iter().map(depths)), drafters, longest as usize),
            courier: Courier { encoder: self.encoder, runtime },
            status,
            meter: self.meter,
        };
        Ok((driver, one_pass))
    }

    fn device(&self, lessor: Lessor) -> Result<Device, Error> {
        let (Self { config, models, arena, .. }, sizes) = (self, self.config.sizes);
        let scratch =
            Scratch::within(models.text.backend(), config.scratch_end(models.own.is_some()), Arc::clone(arena));
        let Contexts { target, head, draft_model, drafts } = {
            let _in_arena = scratch.enter();
            Contexts::new(models, &config.model, sizes)?
        };
        let in_arena = |tenant, context| Sequences::new(tenant, context, scratch.clone());
        let (slots, rows, depth) = (sizes.slots as usize, sizes.rows(), config.longest_draft(DrafterKind::Head));
        let head = head.map(|head: Context| -> Box<dyn Head> {
            match head.model().is_assistant() {
                true => Box::new(Assistant::new(in_arena(Tenant::Drafter, head), slots)),
                false => Box::new(Mtp::new(in_arena(Tenant::Drafter, head), slots, rows, depth)),
            }
        });
        let runner: Box<dyn Runner> = match (&models.own, target) {
            (Some(own), _) => {
                let (model, settings) = (Arc::clone(&own.model), own.settings(&config.model, sizes));
                let runner = sublet_qwen::Runner::new(model, &settings, Arc::clone(arena), config.scratch_end(true))?;
                Box::new(Own::new(runner, &settings))
            }
            (None, target) => {
                let mut target = target.expect("the stock runner has a context");
                target.stage_snapshots();
                Box::new(Stock::new(in_arena(Tenant::Target, target), head))
            }
        };
        let (vocabulary, limits) =
            (models.text.vocabulary_size(), Limits { cells: sizes.context.get(), slots, rows, depth });
        let draft_model =
            draft_model.map(|context| DraftModel::new(in_arena(Tenant::Drafter, context), vocabulary, limits));
        Ok(Device::new(
            runner,
            draft_model,
            config.model.ngram.filter(|_| drafts).map(|size| Ngram::new(size, slots)),
            lessor,
        ))
    }
}
