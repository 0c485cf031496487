//! The one thread that owns the projector. It encodes a file at a time, each under a lease of its own.

use std::time::Instant;

use sublet_domain::{Bytes, EncodeCost, Error as RequestError, Modality};
use sublet_llama::{Prepared, Projector, Rows};
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, Span, field, info_span};

use crate::Error;
use crate::lessee::{Hold, Lessee};

pub(crate) type Outcome = Result<(Rows, EncodeCost), RequestError>;

/// A picture or a sound to encode.
pub(crate) struct Task {
    pub(crate) input: Prepared,
    /// The request's span.
    pub(crate) span: Span,
    /// Cancelled when nobody waits any more. An encode that has begun is finished all the same.
    pub(crate) abandoned: CancellationToken,
    pub(crate) outcome: oneshot::Sender<Outcome>,
}

pub(crate) struct Worker {
    projector: Projector,
    /// None for a resident projector.
    lessee: Option<Lessee>,
    /// The attachment whose arena got the whole of one encoder's weights at its last lease, and which.
    uploaded_to: Option<(sublet_lease::Lessee, Modality)>,
    runtime: Handle,
}

impl Worker {
    pub(crate) fn new(projector: Projector, lessee: Option<Lessee>) -> Self {
        Self { projector, lessee, uploaded_to: None, runtime: Handle::current() }
    }

    /// Blocks until `stop`, or until the projector fails, after which it cannot be used.
    pub(crate) fn run(mut self, mut tasks: mpsc::Receiver<Task>, stop: &CancellationToken) -> Result<(), Error> {
        while let Some(task) = self.runtime.block_on(stop.run_until_cancelled(tasks.recv())).flatten() {
            if task.abandoned.is_cancelled() {
                continue;
            }
            let (outcome, fatal) = match task.span.in_scope(|| self.encode(&task, stop)) {
                Ok(outcome) => (outcome, Ok(())),
                Err(error) => (Err(RequestError::Internal(error.to_string())), Err(error)),
            };
            // Nobody may be left to hear it.
            let _ = task.outcome.send(outcome);
            fatal?;
        }
        Ok(())
    }

    fn encode(&mut self, task: &Task, stop: &CancellationToken) -> sublet_llama::Result<Outcome> {
        let mut cost = EncodeCost::default();
        let Some(lessee) = &mut self.lessee else {
            return Ok(self.compute(&task.input, None, &mut cost)?.map(|rows| (rows, cost)));
        };
        // A request that fails may have been granted unheard, and the next grant would call that arena intact.
        let uploaded_to = self.uploaded_to.take();
        tracing::debug!("asking for the arena");
        let asked = Instant::now();
        let granted = stop.run_until_cancelled(lessee.hold()).instrument(info_span!("lease.wait"));
        let hold = match self.runtime.block_on(granted) {
            Some(Ok(hold)) => hold,
            Some(Err(error)) => return Ok(Err(error)),
            None => return Ok(Err(RequestError::Unavailable("the encoder is stopping".into()))),
        };
        cost.lease_wait = asked.elapsed();
        tracing::debug!(epoch = hold.epoch, "holding the arena");
        self.uploaded_to = uploaded_to.filter(|_| hold.intact);
        let rows = (!task.abandoned.is_cancelled()).then(|| self.compute(&task.input, Some(&hold), &mut cost));
        let computed = Instant::now();
        // Nothing is copied back: the weights' home is on the host.
        self.runtime.block_on(hold.release().instrument(info_span!("lease.swap_out", bytes = 0)));
        cost.lease_out = computed.elapsed();
        tracing::debug!(?cost, "released the arena");
        let abandoned = || RequestError::Unavailable("the request was cancelled".into());
        Ok(rows.transpose()?.unwrap_or_else(|| Err(abandoned())).map(|rows| (rows, cost)))
    }

    /// The weights are uploaded while the first layers compute, so `lease_in` and `encode` overlap.
    fn compute(
        &mut self,
        input: &Prepared,
        hold: Option<&Hold>,
        cost: &mut EncodeCost,
    ) -> sublet_llama::Result<Result<Rows, RequestError>> {
        let started = Instant::now();
        let (modality, streams) = (input.modality(), self.projector.streams());
        let stale = hold.filter(|hold| !streams && self.uploaded_to != Some((hold.attachment.lessee, modality)));
        let uploads = if streams { input.piece_count() as u64 } else { stale.is_some().into() };
        cost.uploaded = Bytes(self.projector.needs(modality).unwrap_or_default().weights.0 * uploads);
        let bytes = cost.uploaded.0.cast_signed();
        let swap_in = hold
            .map(|hold| info_span!("lease.swap_in", epoch = hold.epoch.cast_signed(), bytes))
            .filter(|_| stale.is_some());
        let span = info_span!("encode", bytes = field::Empty).entered();
        let mut rows = match stale.zip(swap_in) {
            None => self.projector.encode(input, hold.map(|hold| &hold.attachment.arena))?,
            Some((hold, swap_in)) => {
                let lease_in = &mut cost.lease_in;
                self.uploaded_to = Some((hold.attachment.lessee, modality));
                self.projector.upload_and_encode(input, &hold.attachment.arena, move |upload| {
                    swap_in.in_scope(upload);
                    *lease_in = started.elapsed();
                })?
            }
        };
        if !rows.is_finite() {
            tracing::warn!("the mmproj overflowed, and runs again in F32; one in BF16 does not need that");
            rows = self.projector.encode_again_in_f32(input)?;
        }
        let rows = Some(rows).filter(Rows::is_finite);
        span.record("bytes", rows.as_deref().map_or(0, size_of_val) as i64);
        cost.encode = started.elapsed();
        Ok(rows.ok_or_else(|| RequestError::Internal("the mmproj computed values that are not numbers".into())))
    }
}
