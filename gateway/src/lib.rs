//! HTTP dialects and the public gRPC service. It depends on neither llama.cpp nor CUDA.

mod backend;
mod config;
mod error;
mod grpc;
mod http;
mod keys;
mod limits;
mod memory;
mod net;
mod origins;
mod pdf;
mod pictures;

use std::iter::repeat;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use crate::backend::Backend;
pub use crate::config::{Config, Sleep, Supervision, TlsFiles};
pub use crate::error::Error;
use crate::net::{Port, Protocol};

/// The time for replies that were cut off to tell their clients so.
const LAST_WORDS: Duration = Duration::from_secs(1);

/// Serves both ports until `shutdown`, and then lets the replies under way finish for up to [`Config::drain`].
pub async fn serve(config: Config, shutdown: CancellationToken) -> Result<(), Error> {
    let http_ports = Port::bind_all(&config, Protocol::Http).await?;
    let grpc_ports = Port::bind_all(&config, Protocol::Grpc).await?;
    let cut_off = CancellationToken::new();
    let backend = Arc::new(Backend::new(config, cut_off.clone())?);
    let pool = memory::Pool::new();
    let bodies = http::Budget::new(pool.clone(), backend.config.timeout);
    let http_routes = http::routes(&backend, bodies.clone());
    let grpc_routes = grpc::routes(&backend, bodies, shutdown.clone())?;
    http_ports.iter().zip(&grpc_ports).for_each(|(http, grpc)| announce(&backend.config, http, grpc));

    let _trimming = AbortOnDropHandle::new(tokio::spawn(pool.give_back()));
    let _sleep = backend.config.sleep.clone().map(|sleep| {
        let backend = Arc::clone(&backend);
        AbortOnDropHandle::new(tokio::spawn(async move { backend.sleep_when_idle(&sleep).await }))
    });

    let connections = TaskTracker::new();
    let ports = http_ports.into_iter().zip(repeat(http_routes)).chain(grpc_ports.into_iter().zip(repeat(grpc_routes)));
    join_all(Vec::from_iter(ports.map(|(port, routes)| port.serve(routes, &connections, &shutdown)))).await;
    connections.close();
    if timeout(backend.config.drain, connections.wait()).await.is_err() {
        tracing::warn!("stopping with {} connections still open", connections.len());
        cut_off.cancel();
        timeout(LAST_WORDS, connections.wait()).await.ok();
    }
    Ok(())
}

fn announce(config: &Config, http: &Port, grpc: &Port) {
    let scheme = if config.tls.is_some() { "https" } else { "http" };
    tracing::info!("listening on {scheme}://{}, and for gRPC on {}", http.address, grpc.address);
    if config.api_keys.is_empty() && !http.address.ip().to_canonical().is_loopback() {
        tracing::warn!("anyone who can reach this machine can use the server; set --api-key to prevent that");
    }
}

/// Makes property tests repeatable.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
