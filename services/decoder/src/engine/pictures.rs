//! A prompt's pictures, fetched from the encoder shortly before they are read. The engine never waits here: the
//! encoder needs it to grant the lease.

use std::sync::Arc;
use std::thread::Thread;

use sublet_domain::{EncodeCost, Error, Media};
use sublet_llama::Row;
use tokio::runtime::Handle;
use tokio::sync::oneshot::{self, error::TryRecvError};
use tokio_util::task::AbortOnDropHandle;
use tracing::{Instrument, Span};

use super::sequence::{Cell, Sequence};
use crate::embeddings::EncoderClient;
use crate::meter::Meter;

/// Pictures are fetched up to this many cells ahead, which bounds the embeddings that a request holds.
const CELLS_AHEAD: usize = 4096;

/// Asks the encoder from the engine's thread.
pub struct Courier {
    pub encoder: EncoderClient,
    pub runtime: Handle,
    pub meter: Arc<Meter>,
}

enum Fetch {
    NotAsked,
    Asked { answer: oneshot::Receiver<Result<sublet_domain::Embeddings, Error>>, _task: AbortOnDropHandle<()> },
    Here(Arc<Vec<f32>>),
}

/// The pictures of one prompt.
pub struct Pictures {
    all: Vec<(Arc<Media>, Fetch)>,
    width: usize,
    /// What those that had to be encoded cost.
    pub cost: Option<EncodeCost>,
}

impl Pictures {
    pub fn new(media: impl Iterator<Item = Arc<Media>>, width: usize) -> Self {
        Self { all: media.map(|media| (media, Fetch::NotAsked)).collect(), width, cost: None }
    }

    /// Lets go of the pictures before `cell`, asks for the next ones, and takes in the answers.
    pub fn advance(&mut self, sequence: &Sequence, cell: usize, courier: &Courier, span: &Span) -> Result<(), Error> {
        let ahead = sequence.grids_from(cell);
        let first = ahead.first().map_or(self.all.len(), |grid| grid.picture);
        self.all[..first].iter_mut().for_each(|(_, fetch)| *fetch = Fetch::NotAsked);
        let near = ahead.iter().take_while(|grid| grid.picture == first || grid.cells.start < cell + CELLS_AHEAD);
        for grid in near {
            let (media, fetch) = &mut self.all[grid.picture];
            match fetch {
                Fetch::NotAsked => *fetch = courier.ask(media.clone(), std::thread::current(), span),
                Fetch::Asked { answer, .. } => match answer.try_recv() {
                    Err(TryRecvError::Empty) => {}
                    Err(TryRecvError::Closed) => return Err(Error::Unavailable("the decoder is stopping".into())),
                    Ok(embeddings) => {
                        let embeddings = embeddings?;
                        courier.meter.picture(embeddings.cost);
                        self.cost = self.cost.into_iter().chain(embeddings.cost).reduce(|sum, cost| sum + cost);
                        *fetch = Fetch::Here(embeddings.values);
                    }
                },
                Fetch::Here(_) => {}
            }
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
    fn ask(&self, media: Arc<Media>, engine: Thread, span: &Span) -> Fetch {
        let (sender, answer) = oneshot::channel();
        let encoder = self.encoder.clone();
        let fetch = async move {
            // The request may have ended meanwhile.
            let _ = sender.send(encoder.fetch(&media).await);
            engine.unpark();
        };
        Fetch::Asked { answer, _task: AbortOnDropHandle::new(self.runtime.spawn(fetch.instrument(span.clone()))) }
    }
}
