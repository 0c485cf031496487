//! Runs services in this process: one for a subcommand, or all three for `--single-process`.

use std::fs::File;
use std::time::Duration;

use sublet_encoder::{Mode, Reader};
use sublet_llama::{Backend, Projector};
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::plan::{Plan, Process};
use crate::settings::Settings;
use crate::signals::StopSignals;
use crate::supervisor::HostCache;
use crate::{Error, device};

/// How long a service may take to end, beyond the time for draining replies.
pub const STOP_LIMIT: Duration = Duration::from_secs(5);

/// How much longer a decoder may take, to store its conversations.
pub const STORE_LIMIT: Duration = Duration::from_secs(60);

/// Runs `service` until it fails or a signal asks it to stop. Then it gets `drain` and a little more to end.
pub async fn until_stopped(
    drain: Duration,
    service: impl AsyncFnOnce(CancellationToken) -> Result<(), Error>,
) -> Result<(), Error> {
    let mut signals = StopSignals::listen()?;
    let stop = CancellationToken::new();
    let overdue = async {
        signals.next().await;
        stop.cancel();
        let _ = timeout(drain + STOP_LIMIT, signals.next()).await;
        tracing::warn!("stopping without waiting any longer");
    };
    tokio::select! {
        result = service(stop.clone()) => result,
        () = overdue => Ok(()),
    }
}

pub async fn gateway(config: sublet_gateway::Config, stop: CancellationToken) -> Result<(), Error> {
    Ok(sublet_gateway::serve(config, stop).await?)
}

/// The decoder, and the encoder if the plan puts it here. Makes its own plan unless the launcher has one.
pub async fn decoder(settings: &Settings, plan: Option<Plan>, stop: CancellationToken) -> Result<(), Error> {
    let host_cache = plan.is_some().then(HostCache::receive).transpose()?;
    let plan = match plan {
        Some(plan) => plan,
        None => match stop.run_until_cancelled(plan_here(settings)).await {
            Some(plan) => plan?,
            None => return Ok(()),
        },
    };
    tokio::select! {
        ended = serve_plan(settings, plan, host_cache, stop) => ended,
        error = settings.files.overwritten() => Err(error),
    }
}

async fn serve_plan(
    settings: &Settings,
    plan: Plan,
    host_cache: Option<File>,
    stop: CancellationToken,
) -> Result<(), Error> {
    let config = settings.decoder(&plan, host_cache)?;
    if plan.encoder_process != Some(Process::Decoder) {
        return Ok(sublet_decoder::serve(config, stop).await?);
    }
    let device = config.model.device.clone();
    let backend = spawn_blocking(move || Backend::init(&device)).await.map_err(Error::system("start the device"))??;
    Projector::borrow_backend(backend);
    let decoder = async { Ok(sublet_decoder::serve(config, stop.clone()).await?) };
    tokio::try_join!(decoder, encoder(settings, Some(plan), stop.clone())).map(drop)
}

pub async fn encoder(settings: &Settings, plan: Option<Plan>, stop: CancellationToken) -> Result<(), Error> {
    let mode = plan.as_ref().and_then(|plan| plan.mmproj_mode).unwrap_or(settings.mmproj_modes()[0]);
    let beside_decoder = plan.as_ref().is_some_and(|plan| plan.encoder_process == Some(Process::Decoder));
    let forms = plan.as_ref().map(|plan| plan.forms.clone());
    let card = match plan {
        _ if mode == Mode::Cpu => None,
        Some(plan) => plan.card,
        None => device::find_card(settings.flags.compute.device())?,
    };
    let config = settings.encoder(&device::choice(card.as_deref())?, mode);
    let mut config = config.ok_or_else(|| Error::Flags("the encoder needs --mmproj".into()))?;
    config.forms = forms;
    if beside_decoder {
        config.reader = Reader::Child(Duration::from_secs(settings.flags.process.step_timeout.into()));
    }
    let Some(address) = &settings.flags.vision.encoder_listen else {
        return Ok(sublet_encoder::serve(config, stop).await?);
    };
    let identity = settings.encoder_identity()?;
    tokio::select! {
        biased;
        ended = sublet_encoder::serve(config, stop) => Ok(ended?),
        Err(error) = settings.sockets.share_encoder(address, identity) => Err(error.into()),
    }
}

/// All three. The models stay until the gateway has drained its replies.
pub async fn all(settings: &Settings, stop: CancellationToken) -> Result<(), Error> {
    let drained = CancellationToken::new();
    let front = async {
        gateway(settings.gateway()?, stop).await?;
        drained.cancel();
        Ok(())
    };
    tokio::try_join!(front, decoder(settings, None, drained.clone())).map(drop)
}

async fn plan_here(settings: &Settings) -> Result<Plan, Error> {
    let settings = settings.clone();
    let plan = spawn_blocking(move || Plan::make(&settings)).await.map_err(Error::system("make the memory plan"))??;
    tracing::info!("{}", plan.summary());
    Ok(plan)
}
