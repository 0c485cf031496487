//! A prompt's pictures, fetched from the encoder shortly before they are read. The engine never waits here: the
//! encoder needs it to grant the lease.

use std::ops::Range;
use std::sync::Arc;
use std::thread::Thread;

use sublet_domain::{EncodeCost, Error, Media};
use sublet_llama::Row;
use sublet_scheduler::{Cell, Sequence};
use tokio::runtime::Handle;
use tokio::sync::oneshot::{self, error::TryRecvError};
use tokio_util::task::AbortOnDropHandle;
use tracing::{Instrument, Span};

use crate::embeddings::EncoderClient;
use crate::meter::Meter;

/// Pictures are fetched up to this many cells ahead, which bounds the embeddings that a request holds.
const CELLS_AHEAD: usize = 4096;

/// Asks the encoder from the engine's thread.
pub struct Courier {
    pub encoder: EncoderClient,
    pub runtime: Handle,
}

enum Fetch {
    NotAsked,
    Asked { answer: oneshot::Receiver<Result<sublet_domain::Embeddings, Error>>, _task: AbortOnDropHandle<()> },
    Here(Arc<Vec<f32>>),
}

/// The pictures of one prompt.
#[derive(Default)]
pub struct Pictures {
    all: Vec<(Arc<Media>, Fetch)>,
    /// Those that have been asked for, and not let go.
    near: Range<usize>,
    width: usize,
    /// What those that had to be encoded cost.
    pub cost: Option<EncodeCost>,
}

impl Pictures {
    pub fn new(media: impl Iterator<Item = Arc<Media>>, width: usize) -> Self {
        Self { all: media.map(|media| (media, Fetch::NotAsked)).collect(), near: 0..0, width, cost: None }
    }

    /// Asks for the pictures that come next after `cell`, and lets go of all others.
    pub fn ask(&mut self, sequence: &Sequence, cell: usize, courier: &Courier, span: &Span) {
        let ahead = sequence.grids_from(cell);
        let first = ahead.first().map_or(0, |grid| grid.picture);
        let near = ahead.iter().take_while(|grid| grid.picture == first || grid.cells.start < cell + CELLS_AHEAD);
        let near = first..near.last().map_or(first, |grid| grid.picture + 1);
        for picture in std::mem::replace(&mut self.near, near.clone()).filter(|picture| !near.contains(picture)) {
            self.all[picture].1 = Fetch::NotAsked;
        }
        for (media, fetch) in self.all[near].iter_mut().filter(|(_, fetch)| matches!(fetch, Fetch::NotAsked)) {
            *fetch = courier.ask(media.clone(), self.width, std::thread::current(), span);
        }
    }

    /// Takes in the encoder's answers.
    pub fn receive(&mut self, meter: &Meter) -> Result<(), Error> {
        for (_, fetch) in &mut self.all[self.near.clone()] {
            let Fetch::Asked { answer, .. } = fetch else { continue };
            let embeddings = match answer.try_recv() {
                Ok(embeddings) => embeddings?,
                Err(TryRecvError::Empty) => continue,
                Err(TryRecvError::Closed) => return Err(Error::Unavailable("the decoder is stopping".into())),
            };
            meter.picture(embeddings.cost);
            self.cost = self.cost.into_iter().chain(embeddings.cost).reduce(|sum, cost| sum + cost);
            *fetch = Fetch::Here(embeddings.values);
        }
        Ok(())
    }

    pub fn is_encoded(&self, picture: usize) -> bool {
        matches!(self.all[picture].1, Fetch::Here(_))
    }

    /// A cell as the model reads it.
    pub fn row(&self, cell: Cell) -> Result<Row<'_>, Error> {
        match cell {
            Cell::Token(token, position) => Ok(Row::Token(token, position)),
            Cell::Row { picture, row, place } => match &self.all[picture].1 {
                Fetch::Here(values) => values.chunks_exact(self.width).nth(row),
                _ => None,
            }
            .map(|values| Row::Embedding(values, place))
            .ok_or_else(|| Error::Internal("the encoder's embeddings do not match the picture's layout".into())),
        }
    }
}

impl Courier {
    fn ask(&self, media: Arc<Media>, width: usize, engine: Thread, span: &Span) -> Fetch {
        let (sender, answer) = oneshot::channel();
        let encoder = self.encoder.clone();
        let fetch = async move {
            // The request may have ended meanwhile.
            let _ = sender.send(encoder.fetch(&media, width).await);
            engine.unpark();
        };
        Fetch::Asked { answer, _task: AbortOnDropHandle::new(self.runtime.spawn(fetch.instrument(span.clone()))) }
    }
}
