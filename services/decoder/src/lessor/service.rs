//! The `Lease` gRPC service: carries one stream's messages to and from the desk.

use std::sync::Arc;

use futures::FutureExt;
use sublet_lease::{Epoch, Grant, Lessee, Limits};
use sublet_proto::v1::lease_server::{Lease, LeaseServer};
use sublet_proto::v1::{HoldRequest, HoldResponse, hold_request, hold_response};
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use super::desk::Desk;

type Answers = mpsc::Sender<Result<HoldResponse, Status>>;

/// Takes the encoder's requests. It refuses them until [`super::start`] has given it an arena.
#[derive(Clone)]
pub struct LeaseService {
    pub(super) desk: Arc<Desk>,
}

impl LeaseService {
    /// A service with these deadlines.
    pub fn new(limits: Limits) -> Self {
        Self { desk: Arc::new(Desk::new(limits)) }
    }

    /// The service, for tonic's router.
    pub fn server(&self) -> LeaseServer<Self> {
        LeaseServer::new(self.clone())
    }
}

#[tonic::async_trait]
impl Lease for LeaseService {
    type HoldStream = ReceiverStream<Result<HoldResponse, Status>>;

    async fn hold(&self, request: Request<Streaming<HoldRequest>>) -> Result<Response<Self::HoldStream>, Status> {
        let mut steps = request.into_inner();
        let Some(HoldRequest { step: Some(hold_request::Step::Ask(ask)) }) = steps.message().await? else {
            return Err(Status::invalid_argument("a lease starts with an Ask"));
        };
        let (epoch, grant) = self
            .desk
            .ask(Lessee(ask.lessee))
            .ok_or_else(|| Status::failed_precondition("the encoder is not attached to this decoder's arena"))?;
        // Room for everything that a stream is ever told.
        let (answers, stream) = mpsc::channel(2);
        let desk = Arc::clone(&self.desk);
        tokio::spawn(async move {
            converse(&desk, epoch, grant, steps, answers).await;
            desk.lock().disconnect(epoch);
        });
        Ok(Response::new(ReceiverStream::new(stream)))
    }
}

async fn converse(
    desk: &Desk,
    epoch: Epoch,
    grant: oneshot::Receiver<Grant>,
    mut steps: Streaming<HoldRequest>,
    answers: Answers,
) {
    // If the encoder no longer listens, its own stream ends too.
    let tell = |answer: Result<_, _>| drop(answers.try_send(answer.map(|step| HoldResponse { step: Some(step) })));
    let mut grant = grant.fuse();
    let mut ticks = tokio::time::interval(Limits::HEARTBEAT);
    ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            decision = &mut grant => match decision {
                Ok(Grant { epoch, intact }) => {
                    tell(Ok(hold_response::Step::Grant(hold_response::Grant { epoch: epoch.0, intact })));
                }
                Err(_) => return tell(Err(Status::unavailable("the decoder is stuck or stopping, and lends no arena"))),
            },
            message = steps.message() => match message.ok().flatten().and_then(|message| message.step) {
                Some(hold_request::Step::Heartbeat(_)) => desk.lock().heartbeat(epoch),
                Some(hold_request::Step::Release(_)) => {
                    desk.release(epoch);
                    return tell(Ok(hold_response::Step::Released(hold_response::Released {})));
                }
                Some(hold_request::Step::Ask(_)) | None => return,
            },
            // A stuck engine cannot refuse for itself.
            _ = ticks.tick() => desk.lock().enforce(),
        }
    }
}
