//! Starts the encoder's parts, and ends them together.

use std::sync::Arc;

use sublet_domain::{Modality, TokenCount};
use sublet_kernels::Forms;
use sublet_llama::{Model, PictureSize, Preprocessor, Projector};
use sublet_proto::v1::encoder_server::EncoderServer;
use sublet_sockets::{MAX_MESSAGE_BYTES, Socket};
use sublet_vram::Device;
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;

use crate::embeddings::Embeddings;
use crate::inputs::Inputs;
use crate::lessee::Lessee;
use crate::service::{EncoderService, Parts};
use crate::video::Videos;
use crate::worker::{Task, Worker};
use crate::{Config, Error, Mode};

/// Serves until `shutdown`, and then finishes the picture that it is encoding.
pub async fn serve(config: Config, shutdown: CancellationToken) -> Result<(), Error> {
    let listener = config.sockets.listen(Socket::Encoder)?;
    let (health, health_service) = tonic_health::server::health_reporter();
    health.set_service_status("", ServingStatus::NotServing).await;
    let service = EncoderService::default();
    let stop = shutdown.child_token();
    let server = sublet_sockets::server()
        .trace_fn(sublet_telemetry::server_span)
        .add_service(health_service)
        .add_service(EncoderServer::new(service.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES))
        .serve_with_incoming_shutdown(listener.incoming(), stop.clone().cancelled_owned());
    // Its own task, since a client that stays connected must not keep a failed encoder from ending.
    let mut server = tokio_util::task::AbortOnDropHandle::new(tokio::spawn(server));
    let result = work(config, &service, &health, &stop).await;
    stop.cancel();
    if let Ok(ended) = tokio::time::timeout(std::time::Duration::from_secs(1), &mut server).await {
        ended??;
    }
    result
}

async fn work(
    config: Config,
    service: &EncoderService,
    health: &HealthReporter,
    stop: &CancellationToken,
) -> Result<(), Error> {
    let loading = config.clone();
    let (projector, device) = tokio::task::spawn_blocking(move || load(&loading)).await??;
    tracing::debug!(mode = ?config.mode, "loaded the mmproj");

    let (tasks, queue) = mpsc::channel(1);
    let inputs = Arc::new(Inputs::new(&projector, config.limits, config.reader));
    let picture_piece = projector.needs(Modality::Vision).map(|needs| needs.largest_piece);
    let videos = Arc::new(Videos::new(projector.preprocessor(), picture_piece, config.limits));
    let cache = config.limits.embedding_cache;
    let embeddings = Arc::new(Embeddings::new(Arc::clone(&inputs), Arc::clone(&videos), tasks.clone(), cache));
    service.ready(Parts { inputs, videos, embeddings });
    let (lessee, attaching) = config.mode.borrows().then(|| Lessee::new(config.sockets, device)).unzip();
    if device == Device::Cuda {
        let (warming, stop) = (warm_up(projector.preprocessor(), lessee.clone(), tasks), stop.clone());
        tokio::spawn(stop.run_until_cancelled_owned(warming));
    }
    let (worker, worker_stop) = (Worker::new(projector, lessee), stop.clone());
    let mut working = tokio::task::spawn_blocking(move || worker.run(queue, &worker_stop));
    health.set_service_status("", ServingStatus::Serving).await;

    tokio::select! {
        ended = &mut working => ended?,
        Some(error) = futures::future::OptionFuture::from(attaching) => {
            stop.cancel();
            working.await??;
            Err(error)
        }
    }
}

fn load(config: &Config) -> Result<(Projector, Device), Error> {
    let backend = config.backend()?;
    let forms = config.forms.clone().map_or_else(|| check_alone(config), Ok)?;
    sublet_kernels::serve_towers(&forms);
    let model = Arc::new(Model::outline(backend, &config.model)?);
    let load = match config.mode {
        Mode::Lease => Projector::movable,
        Mode::Stream => Projector::streamed,
        Mode::Resident | Mode::Cpu => Projector::resident,
    };
    Ok((load(backend, model, &config.projector())?, backend.device()))
}

fn check_alone(config: &Config) -> Result<Forms, Error> {
    let forms = config.self_check()?;
    forms.list().iter().for_each(|(operation, form)| tracing::info!("{operation}: {form}"));
    Ok(forms)
}

/// CUDA loads kernels and starts cuBLAS at first use, which the first real input should not pay for. Nor should the
/// request that has waited for the start, so the lease for it waits until the decoder is idle.
async fn warm_up(preprocessor: Preprocessor, lessee: Option<Lessee>, tasks: mpsc::Sender<Task>) -> Option<()> {
    const SIDE: u32 = 256;
    let size = PictureSize { width: SIDE, height: SIDE };
    let sound = preprocessor.sample_rate().and_then(|_| preprocessor.prepare_sound(&[], TokenCount(u32::MAX)).ok());
    let picture = preprocessor.prepare(size, &vec![128; (SIDE * SIDE * 3) as usize]).ok();
    if let Some(mut lessee) = lessee {
        lessee.lull().await?;
    }
    for input in [sound, picture].into_iter().flatten() {
        let (span, abandoned, (outcome, _)) = (tracing::Span::none(), CancellationToken::new(), oneshot::channel());
        tasks.send(Task { input, span, abandoned, outcome }).await.ok()?;
    }
    Some(())
}
