//! An encoder on another machine: its private socket, carried over TLS.

use std::convert::Infallible;
use std::io;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_rustls::client::TlsStream;

use crate::listener::PAUSE_AFTER_FAILURE;
use crate::{Error, Identity, Socket, Sockets};

const HANDSHAKE_TIME: Duration = Duration::from_secs(5);
const RELAY_BYTES: usize = 1 << 16;

#[derive(Debug)]
pub(crate) struct RemoteEncoder {
    /// A host and a port.
    pub address: String,
    pub identity: Identity,
    /// Health checks connect again and again, and the log should say why that fails only once.
    pub last_failure: Mutex<Option<String>>,
}

impl RemoteEncoder {
    pub async fn connect(&self) -> io::Result<TlsStream<TcpStream>> {
        let attempt = async {
            let stream = TcpStream::connect(&self.address).await?;
            stream.set_nodelay(true)?;
            self.identity.connect(stream).await
        };
        let outcome = timeout(HANDSHAKE_TIME, attempt).await.unwrap_or_else(|late| Err(late.into()));
        let failure = outcome.as_ref().err().map(io::Error::to_string);
        let mut last = self.last_failure.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(cause) = failure.as_ref().filter(|_| failure != *last) {
            tracing::warn!("cannot use the encoder at {}: {cause}", self.address);
        }
        *last = failure;
        outcome
    }
}

impl Sockets {
    /// Listens on the TCP `address`, and joins each caller that shows `identity` to the encoder's socket.
    pub async fn share_encoder(&self, address: &str, identity: Identity) -> Result<Infallible, Error> {
        let refused = |cause| Error::Listen { address: address.to_owned(), cause };
        let listener = TcpListener::bind(address).await.map_err(refused)?;
        tracing::info!("listening for decoders on https://{}", listener.local_addr().map_err(refused)?);
        loop {
            match listener.accept().await {
                Ok((stream, peer)) => {
                    let (sockets, identity) = (self.clone(), identity.clone());
                    tokio::spawn(async move {
                        if let Err(error) = sockets.relay(stream, &identity).await {
                            tracing::debug!("a connection from {peer} has ended: {error}");
                        }
                    });
                }
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
                }
            }
        }
    }

    async fn relay(&self, stream: TcpStream, identity: &Identity) -> io::Result<()> {
        stream.set_nodelay(true)?;
        // A machine that loses power closes nothing.
        rustix::net::sockopt::set_socket_keepalive(&stream, true)?;
        let mut outer = timeout(HANDSHAKE_TIME, identity.accept(stream)).await??;
        let mut inner = self.connect(Socket::Encoder).await?;
        tokio::io::copy_bidirectional_with_sizes(&mut outer, &mut inner, RELAY_BYTES, RELAY_BYTES).await.map(drop)
    }
}
