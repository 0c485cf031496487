//! The public ports: binding, TLS, and the life of a connection.

mod connection;
mod spare;
mod tls;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use futures::future::{join_all, try_join_all};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::connection::Connections;
use self::spare::Offer;
pub use self::tls::crypto;
use crate::{Config, Error, GrpcPort};

/// Running out of descriptors passes; without a pause the accept loop would spin until it does.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);

/// What a port speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Protocol {
    /// The HTTP routes over HTTP/1.1, and gRPC over HTTP/2.
    Http,
    /// gRPC alone.
    Grpc,
}

/// What is served.
#[derive(Clone)]
pub struct Routes {
    pub http: Router,
    pub grpc: Router,
}

/// All that the gateway listens on.
pub struct Ports {
    http: Vec<Port>,
    grpc: Vec<Port>,
    offer: Offer,
}

impl Ports {
    pub async fn bind(config: &Config) -> Result<Self, Error> {
        let claim = |port, protocol| async move {
            spare::ask_for(port).await;
            Port::bind_all(config, port, protocol).await
        };
        let http = claim(config.port, Protocol::Http).await?;
        let (grpc, offer) = match config.grpc_port {
            GrpcPort::Off => (Vec::new(), Offer::of(None)),
            GrpcPort::Given(port) => (claim(port, Protocol::Grpc).await?, Offer::of(None)),
            GrpcPort::Spare(port) => {
                // The offer comes first, so that a neighbour who starts just now finds it.
                let offer = Offer::of(Some(port));
                match Port::bind_all(config, port, Protocol::Grpc).await {
                    Ok(ports) => (ports, offer),
                    Err(error) => {
                        tracing::info!("gRPC is served on the HTTP port alone: {error}");
                        (Vec::new(), Offer::of(None))
                    }
                }
            }
        };
        Ok(Self { http, grpc, offer })
    }

    pub fn announce(&self, config: &Config) {
        let scheme = if config.tls.is_some() { "https" } else { "http" };
        for (index, Port { address, .. }) in self.http.iter().enumerate() {
            let grpc = self.grpc.get(index).map_or(*address, |port| port.address);
            tracing::info!("listening on {scheme}://{address}, and for gRPC on {grpc}");
            if config.api_keys.is_empty() && !address.ip().to_canonical().is_loopback() {
                tracing::warn!("anyone who can reach this machine can use the server; set --api-key to prevent that");
            }
        }
    }

    /// Serves each connection as a task of `tasks` until `shutdown`, and then closes the ports.
    pub async fn serve(self, routes: &Routes, tasks: &TaskTracker, shutdown: &CancellationToken) {
        let Self { http, grpc, offer } = self;
        let serve = |ports: Vec<Port>| {
            join_all(Vec::from_iter(ports.into_iter().map(|port| port.serve(routes, tasks, shutdown))))
        };
        let (http, grpc) = (serve(http), serve(grpc));
        let until_asked = async {
            tokio::select! {
                _ = grpc => {}
                _asker = offer.asked() => {
                    tracing::info!("another Sublet needs the default gRPC port; gRPC stays on the HTTP port");
                }
            }
        };
        tokio::join!(http, until_asked);
    }
}

/// A bound port.
struct Port {
    listener: TcpListener,
    address: SocketAddr,
    connections: Arc<Connections>,
}

impl Port {
    /// One port on each of the hosts, which have commas between them.
    async fn bind_all(config: &Config, port: u16, protocol: Protocol) -> Result<Vec<Self>, Error> {
        try_join_all(config.host.split(',').map(|host| Self::bind(config, host.trim(), port, protocol))).await
    }

    async fn bind(config: &Config, host: &str, port: u16, protocol: Protocol) -> Result<Self, Error> {
        let flag = if protocol == Protocol::Http { "--port" } else { "--grpc-port" };
        let failed = |cause: io::Error| match cause.kind() {
            io::ErrorKind::AddrInUse => Error::PortInUse { host: host.into(), port, flag },
            _ => Error::Listen { host: host.into(), port, cause },
        };
        let listener = TcpListener::bind((host.trim_matches(['[', ']']), port)).await.map_err(failed)?;
        let address = listener.local_addr().map_err(failed)?;
        let tls = config.tls.as_ref().map(|files| tls::acceptor(files, protocol)).transpose()?;
        Ok(Self { listener, address, connections: Arc::new(Connections::new(protocol, tls, config.timeout)) })
    }

    async fn serve(self, routes: &Routes, tasks: &TaskTracker, shutdown: &CancellationToken) {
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
