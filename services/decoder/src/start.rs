//! The decoder's life: bind, load, serve, and say truthfully how it is.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::thread::Thread;
use std::time::Duration;

use sublet_domain::{Bytes, DrafterKind, ModelInfo};
use sublet_sockets::Socket;
use sublet_vram::Arena;
use tokio_util::sync::CancellationToken;
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;

use crate::embeddings::EncoderClient;
use crate::engine::{Setup, Started};
use crate::lessor::{self, LeaseService};
use crate::meter::Meter;
use crate::models::{Models, Purpose};
use crate::service::DecoderService;
use crate::{Config, Error, tiers};

/// How often the engine is checked.
const PULSE: Duration = Duration::from_millis(250);

/// Serves until `shutdown`, and then stores its conversations. The socket answers at once, and reports NOT_SERVING until the model is loaded.
pub async fn serve(config: Config, shutdown: CancellationToken) -> Result<(), Error> {
    let listener = config.sockets.listen(Socket::Decoder)?;
    let (health, health_service) = tonic_health::server::health_reporter();
    health.set_service_status("", ServingStatus::NotServing).await;
    let meter = Arc::new(Meter::new(config.memory.clone()));
    let decoder = DecoderService::new(config.text.clone(), meter.clone());
    let lease = LeaseService::new(config.lease);
    let router =
        sublet_sockets::server().add_service(health_service).add_service(decoder.server()).add_service(lease.server());
    tokio::select! {
        served = router.serve_with_incoming(listener.incoming()) => return Ok(served?),
        Err(error) = run(config, &decoder, lease, meter, &health) => return Err(error),
        () = shutdown.cancelled() => {}
    }
    // Connections that are open stay so until the process ends.
    health.set_service_status("", ServingStatus::NotServing).await;
    decoder.stop().await;
    Ok(())
}

async fn run(
    config: Config,
    decoder: &DecoderService,
    lease: LeaseService,
    meter: Arc<Meter>,
    health: &HealthReporter,
) -> Result<Infallible, Error> {
    let (settings, stamps) = (config.clone(), tiers::stamps(&config.storage));
    let (models, arena) =
        tokio::task::spawn_blocking(move || load(&settings)).await.map_err(|_| Error::EngineEnded)??;
    announce_runner(&models, &forms(&config, &models));
    let (sockets, shared_arena, scratch) =
        (config.sockets.clone(), arena.clone(), config.scratch_end(models.own.is_some()));
    let encoder = EncoderClient::new(&config.sockets);
    let setup = Setup { config: config.clone(), models: models.clone(), arena, encoder, meter: meter.clone(), stamps };
    let lessor = move |engine: Thread| {
        Ok(lessor::start(&sockets, shared_arena, scratch, move || engine.unpark(), &lease, meter)?)
    };
    let Started { engine, drafters, thread } = setup.start(lessor).await?;
    announce_drafting(&config, &models.drafters(&config.model), &drafters);
    let draft_depth = if drafters.is_empty() { 0 } else { config.sizes.draft_depth };
    decoder.ready(models.text.clone(), engine.clone(), describe(&config, &models, draft_depth))?;

    let mut stuck = None;
    while !thread.is_finished() {
        let now_stuck = engine.step_time() > config.engine.step_limit;
        if stuck.replace(now_stuck) != Some(now_stuck) {
            let status = if now_stuck { ServingStatus::NotServing } else { ServingStatus::Serving };
            health.set_service_status("", status).await;
            if now_stuck {
                tracing::error!("the engine is stuck: one step has taken over {:?}", config.engine.step_limit);
            }
        }
        tokio::time::sleep(PULSE).await;
    }
    Err(Error::EngineEnded)
}

/// The arena holds the scratch and then the pages, and is at least as large as the encoder needs it.
fn load(config: &Config) -> Result<(Models, Arc<Arena>), Error> {
    let models = Models::open(&config.model, Purpose::Serve)?;
    let needs = models.own.as_ref().map(|own| own.model.measure(&own.settings(&config.model, config.sizes)));
    let end = needs.transpose()?.map_or(Bytes(0), |needs| config.scratch_end(true) + needs.pool);
    let arena = Arena::create(models.text.backend().device(), config.arena, end.saturating_sub(config.arena))?;
    Ok((models, Arc::new(arena)))
}

/// The plan's forms include the vision tower's, which the models know nothing of.
fn forms(config: &Config, models: &Models) -> BTreeMap<String, String> {
    config.model.forms.clone().unwrap_or_else(|| models.forms()).list().into_iter().collect()
}

fn announce_runner(models: &Models, forms: &BTreeMap<String, String>) {
    let architecture = models.text.architecture();
    match (&models.own, &models.why_stock) {
        (Some(_), _) => tracing::info!("{architecture:?} runs on Sublet's own runner"),
        (None, None) => tracing::info!("{architecture:?} runs on the stock runner (llama.cpp's graph)"),
        (None, Some(why)) => tracing::info!("{architecture:?} runs on the stock runner (llama.cpp's graph): {why}"),
    }
    let mut operations = BTreeMap::<_, Vec<_>>::new();
    forms.iter().for_each(|(operation, form)| operations.entry(form).or_default().push(operation.as_str()));
    operations.iter().for_each(|(form, operations)| tracing::info!("{}: {form}", operations.join("; ")));
}

fn announce_drafting(config: &Config, offered: &[DrafterKind], active: &[DrafterKind]) {
    const NO_WAY_BACK: &str = "llama.cpp cannot roll this architecture's recurrent state back";
    for kind in DrafterKind::ALL {
        let name = match kind {
            DrafterKind::Head => "MTP",
            DrafterKind::Model => "the draft model",
            DrafterKind::Ngram => "n-gram lookup",
        };
        if active.contains(&kind) {
            tracing::info!("{name} is active, with drafts of up to {} tokens", config.longest_draft(kind));
        } else if offered.contains(&kind) && config.sizes.draft_depth > 0 {
            tracing::info!("{name} is not active: {NO_WAY_BACK}");
        } else if kind == DrafterKind::Head && config.model.weights.mtp {
            tracing::info!("{name} is not active: the model's file has no MTP head");
        } else if kind == DrafterKind::Head {
            tracing::info!("{name} is not active: it is switched off by --spec-type or --spec-draft-n-max");
        }
    }
}

/// What the engine knows of the model. The service adds the template and the sampling.
fn describe(config: &Config, models: &Models, draft_depth: u32) -> ModelInfo {
    let (model, own) = (&models.text, models.own.as_ref().map(|own| &own.model));
    ModelInfo {
        path: config.model.weights.path.display().to_string(),
        context: config.sizes.context,
        trained_context: models.trained_context,
        slots: config.sizes.slots,
        vocabulary: model.vocabulary_size() as u32,
        width: model.width() as u32,
        parameters: own.map_or_else(|| model.parameters(), |own| own.parameters()),
        size: own.map_or_else(|| model.size(), |own| own.size()),
        runner: if own.is_some() { "own" } else { "stock" }.into(),
        forms: forms(config, models),
        draft_depth,
        vision: config.vision,
        audio: config.audio,
        adapters: config.adapters.clone(),
        ..ModelInfo::default()
    }
}
