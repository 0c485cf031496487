//! The `sublet` command: flags, model download, the memory plan, and supervision of the three services.

mod device;
mod error;
mod files;
mod flags;
mod hub;
mod plan;
mod remote;
mod role;
mod router;
mod services;
mod settings;
mod signals;
mod supervisor;

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use sublet_sockets::Sockets;
use tokio::runtime::Builder;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::error::Error;
use crate::files::Files;
use crate::flags::{EncoderProcess, Flags, Invocation, MmprojMode, Task};
use crate::plan::Plan;
use crate::role::{Briefing, Role};
use crate::services::{STORE_LIMIT, until_stopped};
use crate::settings::{Settings, private_sockets};

/// The services compute on threads of their own, which async workers should not crowd.
const ASYNC_WORKERS: usize = 2;

/// Runs the command with the words after its name, and gives the exit status. Call it on the main thread.
pub fn main(words: &[OsString]) -> u8 {
    if let Some((_, arguments)) = words.split_first().filter(|(first, _)| *first == sublet_encoder::READER_COMMAND) {
        return sublet_encoder::read_as_child(arguments);
    }
    match run(words) {
        Ok(()) => 0,
        Err(Error::Usage(usage)) => usage.exit(),
        Err(Error::Reported) => 1,
        Err(error) => {
            sublet_telemetry::last_words(&error);
            if matches!(error, Error::Flags(_) | Error::Bench(sublet_bench::Error::Flags(_))) { 2 } else { 1 }
        }
    }
}

fn run(words: &[OsString]) -> Result<(), Error> {
    let invocation = Invocation::parse(words)?;
    if let Some(script) = invocation.completions() {
        return io::stdout().write_all(&script).map_err(Error::system("print the completions"));
    }
    let mut flags = invocation.flags().clone();
    let (role, sockets, json) = match invocation.task {
        Some(Task::Bench(args)) => {
            return block_on(&mut Builder::new_multi_thread(), async { Ok(sublet_bench::run(*args).await?) });
        }
        Some(Task::Plan(plan)) => (Some(Role::Plan), None, plan.json),
        Some(Task::Gateway(service)) => (Some(Role::Gateway), service.sockets, false),
        Some(Task::Decoder(service)) => (Some(Role::Decoder), service.sockets, false),
        Some(Task::Encoder(service)) => (Some(Role::Encoder), service.sockets, false),
        None => (None, None, false),
    };
    let sockets = sockets.map_or_else(private_sockets, Ok)?;
    let briefing = role.map(Briefing::receive).transpose()?.flatten();
    if let Some((role, plan)) = role.zip(briefing.as_ref().and_then(|briefing| briefing.plan.as_ref()))
        && plan.card.is_some()
        && role.services(Some(plan)).contains(&sublet_sockets::Socket::Encoder)
    {
        sublet_llama::keep_freed_memory();
    }
    let is_router = role.is_none() && !flags.source.names_a_model();
    let name =
        role.or(is_router.then_some(Role::Gateway)).map_or_else(|| "sublet".into(), |role| format!("sublet-{role}"));
    let log_file = flags.process.log_file.as_deref().map(append_to).transpose()?;
    let _telemetry = sublet_telemetry::init(&name, flags.process.log_level(), log_file)?;
    if briefing.is_none() && !invocation.ignored.is_empty() {
        tracing::warn!("these llama-server settings have no effect in Sublet: {}", invocation.ignored.join(", "));
    }

    if is_router {
        // The models stop after the replies have ended.
        return serve(flags.process.drain() + STORE_LIMIT, async |stop| router::serve(&flags, words, stop).await);
    }
    if role.is_none() && flags.models.names_a_source() {
        tracing::warn!("--models-dir and --models-preset have no effect beside --model or --hf-repo");
    }

    let is_unsupervised = briefing.is_none() && role.map_or(flags.process.single_process, |role| role != Role::Plan);
    if is_unsupervised && flags.process.sleep_after().is_some() {
        let refusal = "--sleep-idle-seconds works by ending the decoder's and the encoder's processes, so it cannot be \
                       used with --single-process or with a service that is started on its own";
        return Err(Error::Flags(refusal.into()));
    }

    if flags.vision.encoder.is_some() && flags.process.sleep_after().is_some() {
        return Err(Error::Flags("--sleep-idle-seconds cannot be used with --encoder".into()));
    }

    let (has_launcher, assumed_free) = (briefing.is_some(), briefing.as_ref().and_then(|it| it.assumed_free));
    // Services that are started on their own share no plan, and must agree.
    let runs_alone = !has_launcher && matches!(role, Some(Role::Decoder | Role::Encoder));
    if runs_alone && flags.vision.mmproj_mode == MmprojMode::Auto {
        flags.vision.mmproj_mode = MmprojMode::Lease;
    }
    if runs_alone {
        if flags.vision.encoder_process == EncoderProcess::Decoder {
            return Err(Error::Flags(
                "--encoder-process decoder is not for a service that is started on its own".into(),
            ));
        }
        (flags.vision.encoder_process, flags.process.single_process) = (EncoderProcess::Own, false);
    }
    let (files, plan) = match briefing {
        Some(Briefing { files, plan, .. }) => {
            role.iter().try_for_each(|role| files.check_unchanged(&role.services(plan.as_ref())))?;
            (files, plan)
        }
        None if role == Some(Role::Gateway) && flags.vision.encoder.is_none() => return lone_gateway(&flags, &sockets),
        None => (Files::find(&flags)?, None),
    };
    let (drain, settings) =
        (flags.process.drain(), Settings { flags, files, sockets, assumed_free }.with_remote_encoder(role)?);
    match role {
        Some(Role::Plan) => print_plan(&Plan::make(&settings)?, json),
        Some(Role::Gateway) if !has_launcher => {
            serve(drain, async |stop| services::gateway(settings.gateway()?, stop).await)
        }
        Some(Role::Gateway) => serve(drain, async |stop| {
            let wanted = watch::Sender::new(false);
            tokio::spawn(supervisor::heartbeat::beat(wanted.clone()));
            let sleep = settings.flags.process.sleep_after().map(|after| sublet_gateway::Sleep { after, wanted });
            let supervision = supervisor::news::hear();
            services::gateway(sublet_gateway::Config { supervision, sleep, ..settings.gateway()? }, stop).await
        }),
        Some(Role::Decoder) => serve(STORE_LIMIT, async |stop| services::decoder(&settings, plan, stop).await),
        Some(Role::Encoder) => serve(Duration::ZERO, async |stop| services::encoder(&settings, plan, stop).await),
        None if settings.flags.process.single_process => {
            let storing = settings.flags.memory.slot_save_path.as_ref().map_or(Duration::ZERO, |_| STORE_LIMIT);
            serve(drain + storing, async |stop| services::all(&settings, stop).await)
        }
        None => block_on(&mut Builder::new_current_thread(), supervisor::run(&settings, words)),
    }
}

/// A gateway reads no model, so it may run where the files are not. Only a download can tell if a repository has an mmproj.
fn lone_gateway(flags: &Flags, sockets: &Sockets) -> Result<(), Error> {
    let vision = match flags.source.hf_repo {
        Some(_) => Files::find(flags)?.mmproj.is_some(),
        None => flags.source.mmproj.is_some() && flags.source.mmproj_auto,
    };
    let config = flags.serving.config(sockets, vision, flags.chat.thinks(), flags.process.drain())?;
    serve(config.drain, async |stop| services::gateway(config, stop).await)
}

/// Every process of the instance writes to it.
fn append_to(path: &Path) -> Result<File, Error> {
    let file = File::options().append(true).create(true).open(path);
    file.map_err(|cause| Error::Flags(format!("cannot write {} (--log-file): {cause}", path.display())))
}

fn print_plan(plan: &Plan, json: bool) -> Result<(), Error> {
    let written = if json {
        serde_json::to_writer_pretty(io::stdout(), plan).map_err(io::Error::from).and_then(|()| writeln!(io::stdout()))
    } else {
        io::stdout().write_all(plan.to_string().as_bytes())
    };
    written.map_err(Error::system("print the plan"))
}

fn serve(drain: Duration, service: impl AsyncFnOnce(CancellationToken) -> Result<(), Error>) -> Result<(), Error> {
    block_on(Builder::new_multi_thread().worker_threads(ASYNC_WORKERS), until_stopped(drain, service))
}

fn block_on(builder: &mut Builder, work: impl Future<Output = Result<(), Error>>) -> Result<(), Error> {
    let runtime = builder.enable_all().build().map_err(Error::system("start the async runtime"))?;
    let result = runtime.block_on(work);
    // Dropping it would wait for a model that is still loading.
    runtime.shutdown_background();
    result
}
