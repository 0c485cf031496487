//! The encoder's side of the lease: follows the decoder's arena from one decoder to the next, and borrows it.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use rustix::process::{PidfdFlags, getpid, pidfd_open};
use sublet_domain::Error as RequestError;
use sublet_lease::{Limits, Offer, OfferWords, Proof};
use sublet_proto::v1::decoder_client::DecoderClient;
use sublet_proto::v1::hold_request::{self, Step};
use sublet_proto::v1::lease_client::LeaseClient;
use sublet_proto::v1::{GetStatusRequest, HoldRequest, HoldResponse, hold_response};
use sublet_sockets::{Socket, Sockets, receive_descriptor, send_descriptor};
use sublet_vram::{Arena, Device};
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::sync::{oneshot, watch};
use tonic::transport::Channel;
use tonic::{Status, Streaming};

use crate::Error;

const RETRY: Duration = Duration::from_millis(50);
/// Only a decoder that has an arena asks for embeddings, so attaching to it is a matter of one retry.
const ATTACH_WAIT: Duration = Duration::from_secs(10);
/// A decoder that does not confirm a release is gone or frozen. The embeddings are good either way.
const CONFIRM_WAIT: Duration = Duration::from_secs(5);
/// Longer than it takes a request that has waited for the start to reach its slot.
const LULL: Duration = Duration::from_secs(1);

/// One decoder's arena, mapped here.
pub(crate) struct Attachment {
    pub(crate) lessee: sublet_lease::Lessee,
    pub(crate) arena: Arena,
    decoder: Channel,
}

/// Borrows whichever arena is attached.
#[derive(Clone)]
pub(crate) struct Lessee(watch::Receiver<Option<Arc<Attachment>>>);

/// A request for the arena, and then the lease. Dropping it releases either, so the device must be idle by then.
pub(crate) struct Hold {
    pub(crate) attachment: Arc<Attachment>,
    /// Whether the arena is as this attachment's last lease left it.
    pub(crate) intact: bool,
    pub(crate) epoch: u64,
    release: oneshot::Sender<()>,
    answers: Streaming<HoldResponse>,
}

impl Lessee {
    /// The lessee, and the task that keeps it attached, which ends only with an error.
    pub(crate) fn new(sockets: Sockets, device: Device) -> (Self, impl Future<Output = Error>) {
        let (attached, lessee) = watch::channel(None);
        (Self(lessee), async move {
            let Err(error) = follow_decoders(&sockets, device, &attached).await;
            error
        })
    }

    /// Waits until an arena is mapped.
    async fn attachment(&mut self) -> Option<Arc<Attachment>> {
        self.0.wait_for(Option::is_some).await.ok()?.clone()
    }

    /// Waits until the decoder serves, and has had nothing to do for a moment.
    pub(crate) async fn lull(&mut self) -> Option<()> {
        let mut idle = Duration::ZERO;
        while idle < LULL {
            tokio::time::sleep(RETRY).await;
            let mut decoder = DecoderClient::new(self.attachment().await?.decoder.clone());
            let status = decoder.status(GetStatusRequest::default()).await;
            let is_idle = status.is_ok_and(|status| status.get_ref().slots.iter().all(|slot| !slot.busy));
            idle = if is_idle { idle + RETRY } else { Duration::ZERO };
        }
        Some(())
    }

    /// Asks for the arena, and waits for the grant.
    pub(crate) async fn hold(&mut self) -> Result<Hold, RequestError> {
        let attachment = tokio::time::timeout(ATTACH_WAIT, self.attachment()).await.ok().flatten();
        let attachment = attachment.ok_or_else(|| RequestError::Unavailable("the decoder offers no arena".into()))?;
        let (release, released) = oneshot::channel();
        let request = sublet_telemetry::traced(steps(attachment.lessee, released));
        let unavailable = |status: Status| RequestError::Unavailable(format!("no lease: {}", status.message()));
        let mut answers =
            LeaseClient::new(attachment.decoder.clone()).hold(request).await.map_err(unavailable)?.into_inner();
        match answers.message().await.map_err(unavailable)?.and_then(|answer| answer.step) {
            Some(hold_response::Step::Grant(grant)) => {
                Ok(Hold { attachment, intact: grant.intact, epoch: grant.epoch, release, answers })
            }
            _ => Err(RequestError::Unavailable("the decoder stopped before it lent the arena".into())),
        }
    }
}

impl Hold {
    /// Releases the arena, and waits until the decoder has it back.
    pub(crate) async fn release(mut self) {
        drop(self.release);
        if !matches!(tokio::time::timeout(CONFIRM_WAIT, self.answers.message()).await, Ok(Ok(Some(_)))) {
            tracing::warn!("the decoder did not confirm that it has the arena back");
        }
    }
}

/// What the encoder says in one lease. The connection's task drives it, however busy the computing thread is.
fn steps(lessee: sublet_lease::Lessee, released: oneshot::Receiver<()>) -> impl futures::Stream<Item = HoldRequest> {
    let heartbeats = futures::stream::unfold((), |()| async {
        tokio::time::sleep(Limits::HEARTBEAT).await;
        Some((Step::Heartbeat(hold_request::Heartbeat {}), ()))
    });
    futures::stream::iter([Step::Ask(hold_request::Ask { lessee: lessee.0 })])
        .chain(heartbeats.take_until(released))
        .chain(futures::stream::iter([Step::Release(hold_request::Release {})]))
        .map(|step| HoldRequest { step: Some(step) })
}

async fn follow_decoders(
    sockets: &Sockets,
    device: Device,
    attached: &watch::Sender<Option<Arc<Attachment>>>,
) -> Result<std::convert::Infallible, Error> {
    let (proof, myself) = match pidfd_open(getpid(), PidfdFlags::empty()) {
        Ok(pidfd) => (Proof::Pidfd, pidfd),
        Err(_) => (Proof::StatFile, std::fs::File::open("/proc/self/stat").map_err(Error::NoProof)?.into()),
    };
    loop {
        if let Ok((mut stream, offer, descriptor)) = shake_hands(sockets, proof, &myself).await {
            if offer.on_gpu != (device == Device::Cuda) {
                return Err(Error::WrongDevice);
            }
            let arena = Arena::import(device, descriptor, offer.size)?;
            tracing::debug!("mapped an arena of {}", offer.size);
            let decoder = sockets.channel(Socket::Decoder);
            attached.send_replace(Some(Arc::new(Attachment { lessee: offer.lessee, arena, decoder })));
            // Whatever ends this read, the decoder has let go. Our mapping would keep its memory from the next one.
            let _ = stream.read(&mut [0]).await;
            attached.send_replace(None);
        }
        tokio::time::sleep(RETRY).await;
    }
}

async fn shake_hands(
    sockets: &Sockets,
    proof: Proof,
    myself: &OwnedFd,
) -> std::io::Result<(UnixStream, Offer, OwnedFd)> {
    let mut stream = sockets.connect(Socket::Arena).await?;
    send_descriptor(&mut stream, &[proof as u8], myself.as_fd()).await?;
    let mut offer = OfferWords::default();
    let descriptor = receive_descriptor(&mut stream, offer.as_flattened_mut()).await?;
    Ok((stream, offer.into(), descriptor))
}
