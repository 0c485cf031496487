//! gRPC over the sockets, with HTTP/2 sized for embeddings.

use std::time::Duration;

use hyper_util::rt::TokioIo;
use tonic::transport::{Channel, Endpoint, Server};

use crate::{Socket, Sockets};

/// For `max_decoding_message_size` on every internal client and server. tonic's own limit is 4 MiB.
pub const MAX_MESSAGE_BYTES: usize = 1 << 30;

const FRAME_BYTES: u32 = 1 << 20;
const STREAM_WINDOW_BYTES: u32 = 4 << 20;
/// The most that HTTP/2 allows. All requests share a connection, and streams that nobody reads must not fill it.
const CONNECTION_WINDOW_BYTES: u32 = (1 << 31) - 1;
/// Dropping a stream is how a request is cancelled. h2 takes 20 in a burst for an attack and closes the connection.
const CANCELLED_STREAMS: usize = 1 << 16;
const PING_INTERVAL: Duration = Duration::from_secs(2);
/// A remote encoder that ignores pings for this long has gone. Unlike a local one, it may go without closing anything.
const REMOTE_PATIENCE: Duration = Duration::from_secs(20);

/// A tonic server for [`crate::Listener::incoming`]. Its handlers run inside their callers' traces.
pub fn server() -> Server {
    Server::builder()
        .trace_fn(sublet_telemetry::server_span)
        .max_frame_size(FRAME_BYTES)
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .http2_max_pending_accept_reset_streams(Some(CANCELLED_STREAMS))
}

impl Sockets {
    /// A channel that connects on first use, and again after the service restarts. Call it inside a tokio runtime.
    pub fn channel(&self, socket: Socket) -> Channel {
        self.connect_lazily(endpoint(), socket)
    }

    /// As [`Self::channel`], but calls under way fail if the service ignores pings for `patience`, as a frozen one does.
    pub fn watched_channel(&self, socket: Socket, patience: Duration) -> Channel {
        self.connect_lazily(endpoint().http2_keep_alive_interval(PING_INTERVAL).keep_alive_timeout(patience), socket)
    }

    fn connect_lazily(&self, endpoint: Endpoint, socket: Socket) -> Channel {
        if let (Socket::Encoder, Some(remote)) = (socket, self.remote_encoder.clone()) {
            let endpoint = endpoint.http2_keep_alive_interval(PING_INTERVAL).keep_alive_timeout(REMOTE_PATIENCE);
            return endpoint.connect_with_connector_lazy(tower::service_fn(move |_: http::Uri| {
                let remote = remote.clone();
                async move { remote.connect().await.map(TokioIo::new) }
            }));
        }
        let sockets = self.clone();
        endpoint.connect_with_connector_lazy(tower::service_fn(move |_: http::Uri| {
            let sockets = sockets.clone();
            async move { sockets.connect(socket).await.map(TokioIo::new) }
        }))
    }
}

fn endpoint() -> Endpoint {
    // The connector ignores the address; HTTP/2 only needs some authority.
    Endpoint::from_static("http://sublet")
        .max_frame_size(FRAME_BYTES)
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .http2_max_concurrent_reset_streams(CANCELLED_STREAMS)
        .http2_max_local_error_reset_streams(None)
}
