//! HTTP dialects and the public gRPC service. It depends on neither llama.cpp nor CUDA.

mod backend;
mod config;
mod error;
mod grpc;
mod http;
mod keys;
mod limits;
mod log;
mod memory;
mod net;
mod origins;
mod pdf;
mod pictures;
mod switchboard;

use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use crate::backend::Backend;
pub use crate::config::{Config, GrpcPort, Sleep, Supervision, TlsFiles, Video};
pub use crate::error::Error;
use crate::net::{Ports, Routes};
pub use crate::switchboard::{Listing, Order, Presence, Purpose, Reply, Served, Switchboard};

/// The time for replies that were cut off to tell their clients so.
const LAST_WORDS: Duration = Duration::from_secs(1);

/// Serves both ports until `shutdown`, and then lets the replies under way finish for up to [`Config::drain`].
pub async fn serve(config: Config, shutdown: CancellationToken) -> Result<(), Error> {
    let ports = Ports::bind(&config).await?;
    let cut_off = config.switchboard.as_ref().map(|it| it.cut_off.clone()).unwrap_or_default();
    let backend = Arc::new(Backend::new(config, cut_off.clone())?);
    let pool = memory::Pool::new();
    let bodies = http::Budget::new(pool.clone(), backend.config.timeout);
    let routes = Routes {
        http: http::routes(&backend, bodies.clone()),
        grpc: grpc::routes(&backend, bodies, shutdown.clone())?,
    };
    ports.announce(&backend.config);

    let _trimming = AbortOnDropHandle::new(tokio::spawn(pool.give_back()));
    let _sleep = backend.tend_sleep();

    let connections = TaskTracker::new();
    ports.serve(&routes, &connections, &shutdown).await;
    connections.close();
    if timeout(backend.config.drain, connections.wait()).await.is_err() {
        tracing::warn!("stopping with {} connections still open", connections.len());
        cut_off.cancel();
        timeout(LAST_WORDS, connections.wait()).await.ok();
    }
    Ok(())
}

/// Makes property tests repeatable.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
