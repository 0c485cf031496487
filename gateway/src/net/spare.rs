//! Hands the default gRPC port to another Sublet that is told to listen there, as by a proxy that counts ports upward.
//!
//! The holder listens on an abstract socket named after the port. A connection is the request, and its end the answer.

use std::future::pending;
use std::time::Duration;

use tokio::io::AsyncReadExt;
use tokio::net::{UnixListener, UnixStream};
use tokio::time::timeout;

const PATIENCE: Duration = Duration::from_secs(2);

/// Shows that a port can be had.
pub struct Offer(Option<UnixListener>);

fn address(port: u16) -> String {
    format!("\0sublet-spare-port-{port}")
}

impl Offer {
    pub fn of(port: Option<u16>) -> Self {
        Self(port.and_then(|port| UnixListener::bind(address(port)).ok()))
    }

    /// Waits until a process of our own user asks. Close the port, and then drop the result.
    pub async fn asked(self) -> UnixStream {
        let Some(listener) = self.0 else { return pending().await };
        while let Ok((asker, _)) = listener.accept().await {
            if asker.peer_cred().is_ok_and(|peer| peer.uid() == rustix::process::geteuid().as_raw()) {
                return asker;
            }
        }
        pending().await
    }
}

/// Returns once any Sublet that holds `port` as its spare one has closed it.
pub async fn ask_for(port: u16) {
    let _ = timeout(PATIENCE, async { UnixStream::connect(address(port)).await?.read_u8().await }).await;
}
