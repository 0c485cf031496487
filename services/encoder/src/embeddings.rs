//! A picture's embeddings: from the cache, from a computation that is under way, or from a new one.

use std::sync::{Arc, Weak};

use dashmap::DashMap;
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use sublet_domain::{Bytes, Clip, EncodeCost, Error, MediaId, Modality};
use sublet_readers::Cache;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio_util::sync::{CancellationToken, DropGuard};
use tracing::{Instrument, Span, info_span};

use crate::inputs::Inputs;
use crate::video::Videos;
use crate::worker::Task;

/// A scaled picture takes twelve bytes a pixel, so only this many are made ahead of the worker.
const SCALED_AT_ONCE: usize = 3;

/// Rows as floats in the machine's byte order, and their cost unless they were cached.
pub(crate) type Encoded = (bytes::Bytes, Option<EncodeCost>);

pub(crate) struct Embeddings {
    inputs: Arc<Inputs>,
    videos: Arc<Videos>,
    worker: mpsc::Sender<Task>,
    cache: Cache<bytes::Bytes>,
    /// By picture, and by whether the computation was given the file: one that was not may find nothing.
    running: DashMap<(MediaId, bool), Weak<Computation>>,
    turns: Semaphore,
}

/// Shared by the requests that wait for it, and abandoned when the last one leaves.
struct Computation {
    result: Shared<BoxFuture<'static, Result<Option<Encoded>, Error>>>,
    _abandon: DropGuard,
}

impl Embeddings {
    pub(crate) fn new(inputs: Arc<Inputs>, videos: Arc<Videos>, worker: mpsc::Sender<Task>, cache: Bytes) -> Self {
        let turns = Semaphore::new(SCALED_AT_ONCE);
        Self { inputs, videos, worker, cache: Cache::new(cache), running: DashMap::new(), turns }
    }

    /// `None` if `file` is empty and the picture is not known.
    pub(crate) async fn get(
        self: &Arc<Self>,
        id: MediaId,
        clip: Option<Clip>,
        file: bytes::Bytes,
    ) -> Result<Option<Encoded>, Error> {
        if let Some(rows) = self.cache.get(id) {
            return Ok(Some((rows, None)));
        }
        let computation = {
            let mut entry = self.running.entry((id, !file.is_empty())).or_default();
            entry.upgrade().unwrap_or_else(|| {
                let computation = Arc::new(self.start(id, clip, file));
                *entry = Arc::downgrade(&computation);
                computation
            })
        };
        computation.result.clone().await
    }

    /// The work is a task of its own, so that what the worker has begun reaches the cache even if nobody waits.
    fn start(self: &Arc<Self>, id: MediaId, clip: Option<Clip>, file: bytes::Bytes) -> Computation {
        let abandoned = CancellationToken::new();
        let abandon = abandoned.clone().drop_guard();
        let embeddings = Arc::clone(self);
        let work = async move {
            let key = (id, !file.is_empty());
            let result = embeddings.compute(id, clip, file, &abandoned).await;
            embeddings.running.remove(&key);
            result
        };
        let task = tokio::spawn(work.in_current_span());
        let result = task.map(|ended| ended.unwrap_or_else(|error| Err(Error::Internal(error.to_string()))));
        Computation { result: result.boxed().shared(), _abandon: abandon }
    }

    async fn compute(
        &self,
        id: MediaId,
        clip: Option<Clip>,
        file: bytes::Bytes,
        abandoned: &CancellationToken,
    ) -> Result<Option<Encoded>, Error> {
        let stopped = || Error::Unavailable("the encoder is stopping".into());
        // A clip waits for its frames without a turn, which would hold up pictures.
        let mut frames = None;
        if let Some(clip) = clip {
            let waiting = abandoned.run_until_cancelled(self.videos.frames(id, clip, file.clone()));
            let Some(found) = waiting.await.ok_or_else(stopped)?? else { return Ok(None) };
            frames = Some(found);
        }
        let _turn = abandoned.run_until_cancelled(self.turns.acquire()).await.ok_or_else(stopped)?;
        if let Some(rows) = self.cache.get(id) {
            return Ok(Some((rows, None)));
        }
        // A video takes a lease for each batch and a sound for each piece, so that replies and other files get their
        // turns in between.
        let scaling = info_span!("picture.scale");
        let turns = match frames {
            Some(frames) => frames.batches().instrument(scaling).await?,
            None => match self.inputs.input(id, file).instrument(scaling).await? {
                Some(input) if input.modality() == Modality::Audio => input.into_pieces(),
                Some(input) => vec![input],
                None => return Ok(None),
            },
        };
        let (mut rows, mut cost) = (Vec::new(), EncodeCost::default());
        for input in turns {
            let (sender, outcome) = oneshot::channel();
            let task = Task { input, span: Span::current(), abandoned: abandoned.clone(), outcome: sender };
            self.worker.send(task).await.map_err(|_| stopped())?;
            let (more, its_cost) = outcome.await.map_err(|_| stopped())??;
            cost = cost + its_cost;
            rows.push(bytes::Bytes::from_owner(more));
        }
        // A picture's rows are many, and are not copied.
        let rows = if let [only] = &rows[..] { only.clone() } else { rows.concat().into() };
        self.cache.insert(id, rows.clone(), Bytes::of(rows.len()));
        match clip {
            Some(clip) => self.videos.forget(clip),
            None => self.inputs.forget(id),
        }
        Ok(Some((rows, Some(cost))))
    }
}
