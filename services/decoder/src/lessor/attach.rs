//! The arena socket: an encoder hands over its pidfd and gets the arena's descriptor. The connection then stays open
//! and silent, and its end tells each side that the other is gone.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use sublet_lease::{Lessee, Offer, OfferWords, Proof};
use sublet_sockets::{Listener, receive_descriptor, send_descriptor};
use sublet_vram::{Arena, Device};
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::task::JoinSet;

use super::desk::Desk;
use super::process::Process;

/// Runs until it is dropped, which closes every connection.
pub(super) async fn serve(listener: Listener, desk: Arc<Desk>, arena: Arc<Arena>) {
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            stream = listener.accept() => {
                connections.spawn(attach(stream, Arc::clone(&desk), Arc::clone(&arena)));
            }
            Some(ended) = connections.join_next() => {
                if let Ok(Err(error)) = ended {
                    tracing::debug!("an encoder did not attach: {error}");
                }
            }
        }
    }
}

async fn attach(mut stream: UnixStream, desk: Arc<Desk>, arena: Arc<Arena>) -> io::Result<()> {
    let mut proof = [0];
    let descriptor = receive_descriptor(&mut stream, &mut proof).await?;
    let process = Process::new(Proof::from_byte(proof[0]).ok_or(io::ErrorKind::InvalidData)?, descriptor);
    let lessee = Lessee(rand::random());
    desk.lock().attached.insert(lessee, Arc::new(process));
    let offer = Offer { lessee, size: arena.region().size, on_gpu: arena.device() == Device::Cuda };
    let sent = send_descriptor(&mut stream, OfferWords::from(offer).as_flattened(), arena.as_fd()).await;
    if sent.is_ok() {
        // Whatever ends this read, the encoder is no longer attached.
        let _ = stream.read(&mut [0]).await;
    }
    desk.lock().attached.remove(&lessee);
    sent
}
