//! The public ports: binding, TLS, and the life of a connection.

mod connection;
mod tls;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use futures::future::try_join_all;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::connection::Connections;
pub use self::tls::crypto;
use crate::{Config, Error};

/// Running out of descriptors passes; without a pause the accept loop would spin until it does.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);

/// What a port speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    /// HTTP/1.1.
    Http,
    /// HTTP/2.
    Grpc,
}

/// A bound port.
pub struct Port {
    listener: TcpListener,
    pub address: SocketAddr,
    connections: Arc<Connections>,
}

impl Port {
    /// One port on each of the hosts, which have commas between them.
    pub async fn bind_all(config: &Config, protocol: Protocol) -> Result<Vec<Self>, Error> {
        try_join_all(config.host.split(',').map(|host| Self::bind(config, host.trim(), protocol))).await
    }

    async fn bind(config: &Config, host: &str, protocol: Protocol) -> Result<Self, Error> {
        let (port, flag) = match protocol {
            Protocol::Http => (config.port, "--port"),
            Protocol::Grpc => (config.grpc_port, "--grpc-port"),
        };
        let failed = |cause: io::Error| match cause.kind() {
            io::ErrorKind::AddrInUse => Error::PortInUse { host: host.into(), port, flag },
            _ => Error::Listen { host: host.into(), port, cause },
        };
        let listener = TcpListener::bind((host.trim_matches(['[', ']']), port)).await.map_err(failed)?;
        let address = listener.local_addr().map_err(failed)?;
        let tls = config.tls.as_ref().map(|files| tls::acceptor(files, protocol)).transpose()?;
        Ok(Self { listener, address, connections: Arc::new(Connections::new(protocol, tls, config.timeout)) })
    }

    /// Serves each connection as a task of `tasks` until `shutdown`, and then closes the port.
    pub async fn serve(self, routes: Router, tasks: &TaskTracker, shutdown: &CancellationToken) {
        while let Some(accepted) = shutdown.run_until_cancelled(self.listener.accept()).await {
            match accepted {
                Ok((stream, _)) => {
                    tasks.spawn(Arc::clone(&self.connections).serve(stream, routes.clone(), shutdown.clone()));
                }
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
                }
            }
        }
    }
}
