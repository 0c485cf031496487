//! One connection, from accept to close, with its timeouts.

use std::error::Error;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use http::{Request, Version};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tower::ServiceExt;

use super::{Protocol, Routes};
use crate::limits;

/// How often a quiet gRPC client is asked whether it is still there.
const PING_INTERVAL: Duration = Duration::from_secs(60);

type Outcome = Result<(), Box<dyn Error + Send + Sync>>;

/// How a port treats its connections.
pub(super) struct Connections {
    builder: Builder<TokioExecutor>,
    tls: Option<TlsAcceptor>,
    head_time: Duration,
    stall_time: Duration,
}

impl Connections {
    pub fn new(protocol: Protocol, tls: Option<TlsAcceptor>, stall_time: Duration) -> Self {
        let head_time = limits::HEAD_TIME.min(stall_time);
        let mut builder = Builder::new(TokioExecutor::new());
        // llama-server writes its header names so, and some scripts look them up by exact spelling.
        builder.http1().timer(TokioTimer::new()).header_read_timeout(head_time).title_case_headers(true);
        builder.http2().timer(TokioTimer::new()).keep_alive_interval(PING_INTERVAL).keep_alive_timeout(stall_time);
        let builder = match protocol {
            Protocol::Http => builder,
            Protocol::Grpc => builder.http2_only(),
        };
        Self { builder, tls, head_time, stall_time }
    }

    pub async fn serve(self: Arc<Self>, stream: TcpStream, routes: Routes, shutdown: CancellationToken) {
        if let Err(error) = self.secure(stream, routes, shutdown).await {
            tracing::debug!("a connection ended: {error}");
        }
    }

    async fn secure(&self, stream: TcpStream, routes: Routes, shutdown: CancellationToken) -> Outcome {
        stream.set_nodelay(true)?;
        // The kernel then closes a connection whose client has vanished or takes nothing of its reply.
        let stall_ms = i32::try_from(self.stall_time.as_millis()).unwrap_or(i32::MAX);
        rustix::net::sockopt::set_tcp_user_timeout(&stream, stall_ms.unsigned_abs())?;
        match &self.tls {
            Some(tls) => self.speak(timeout(self.head_time, tls.accept(stream)).await??, routes, shutdown).await,
            None => self.speak(stream, routes, shutdown).await,
        }
    }

    async fn speak<S>(&self, stream: S, routes: Routes, shutdown: CancellationToken) -> Outcome
    where
        S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    {
        let first_request = CancellationToken::new();
        let service = service_fn(|request: Request<Incoming>| {
            first_request.cancel();
            let routes = if request.version() == Version::HTTP_2 { &routes.grpc } else { &routes.http };
            routes.clone().oneshot(request)
        });
        let mut connection = pin!(self.builder.serve_connection(TokioIo::new(stream), service));
        // hyper's own timer covers HTTP/1 alone.
        let silent = async { timeout(self.head_time, first_request.cancelled()).await.is_err() };
        tokio::select! {
            outcome = connection.as_mut() => return outcome,
            true = silent => return Err("no request came".into()),
            () = shutdown.cancelled() => connection.as_mut().graceful_shutdown(),
        }
        connection.await
    }
}
