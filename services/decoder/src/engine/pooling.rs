//! Embeddings: a job that only reads its prompt, and pools the model's final states on the host.
//!
//! Such a job neither uses nor leaves a cached prefix. The states of cached cells are gone, and the MTP head has not
//! seen its cells.

use std::ops::Range;

use sublet_domain::{Error, Finish, TokenCount};
use sublet_llama::{Model, Wanted};

use super::sequence::Cell;
use super::task::Task;
use super::worker::Worker;
use super::{JobEvent, JobEvents, internal};
use crate::lessor::Tenant;

/// How the states of a prompt's tokens become one vector.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pooling {
    /// Their mean.
    Mean,
    /// The first token's.
    First,
    /// The last token's.
    Last,
}

impl Pooling {
    /// What the model's file asks for, by llama.cpp's numbers.
    pub(crate) fn of(model: &Model) -> Option<Self> {
        match model.metadata(&format!("{}.pooling_type", model.metadata("general.architecture")?))?.as_str() {
            "1" => Some(Self::Mean),
            "2" => Some(Self::First),
            "3" => Some(Self::Last),
            _ => None,
        }
    }

    /// The cells whose states count, of a prompt of `length` cells.
    fn cells(self, length: usize) -> Range<usize> {
        match self {
            Self::Mean => 0..length,
            Self::First => 0..1,
            Self::Last => length - 1..length,
        }
    }
}

/// The sum of the states that count, as far as the prompt has been read.
pub struct Pool {
    pooling: Pooling,
    sum: Vec<f64>,
}

impl Pool {
    pub fn new(pooling: Pooling) -> Self {
        Self { pooling, sum: Vec::new() }
    }
}

/// What bounds a prompt of an encoder-only model, whose tokens all attend to each other.
#[derive(Clone, Copy, Debug)]
pub struct OnePass {
    rows: usize,
    /// Its table of positions may end here.
    trained: TokenCount,
}

impl OnePass {
    pub fn most_rows(self) -> usize {
        self.rows.min(self.trained.get())
    }

    /// Refuses a task that such a model cannot do.
    pub fn check(self, task: &Task) -> Result<(), Error> {
        let (prompt, rows) = (TokenCount::of(task.sequence.len()), self.rows);
        if task.pool.is_none() {
            Err(Error::Unsupported("the model is encoder-only: it makes embeddings, and writes no text".into()))
        } else if prompt > self.trained {
            Err(Error::ContextExceeded { prompt, context: self.trained })
        } else if prompt.get() > rows {
            Err(Error::Invalid(format!(
                "the input of {prompt} tokens is too large for one pass of {rows}, which this model needs: raise --ubatch-size"
            )))
        } else {
            Ok(())
        }
    }
}

impl Worker {
    /// None for a causal model.
    pub(super) fn one_pass(&self) -> Option<OnePass> {
        let target = &self.caches.target;
        (!target.is_causal()).then(|| OnePass { rows: self.limits.rows, trained: target.model().trained_context() })
    }

    /// Takes a slot's task out of it, and with it the cells of one that pools.
    pub(super) fn take_task(&mut self, slot: usize) -> Option<Task> {
        let task = self.slots[slot].take_task()?;
        if task.pool.is_some() {
            self.caches.clear(slot);
        }
        Some(task)
    }

    /// Reads a chunk of a prompt that is to be embedded. The result is as that of reading any other chunk.
    pub(super) fn pool_chunk(
        &mut self,
        slot: usize,
        cells: Range<usize>,
    ) -> Result<Option<Result<Finish, Error>>, Error> {
        let Some(task) = self.slots[slot].task_mut() else { return Ok(None) };
        let Some(pool) = &mut task.pool else { return Ok(None) };
        let counted = pool.pooling.cells(task.sequence.len());
        self.batch.clear();
        self.batch.adapt(task.sequence.adapters());
        // Every row is an output, since the models without a cache give all states whatever is asked for.
        for cell in cells.clone() {
            self.batch.push(slot, task.pictures.row(task.sequence.cell(cell))?, true);
        }
        let bidirectional = matches!(task.sequence.cell(cells.start), Cell::Row { .. })
            && task.sequence.grids_from(cells.start).first().is_some_and(|grid| grid.grid.bidirectional);

        self.lessor.use_for(Tenant::Target);
        let wanted = Wanted { embeddings: true, bidirectional, ..Wanted::default() };
        let outputs = self.caches.target.run(&mut self.batch, wanted).map_err(internal)?;
        self.caches.slots[slot].read = cells.end;
        let width = outputs.states().len() / cells.len();
        if cells.start == 0 {
            pool.sum = vec![0.0; width];
        }
        for (_, state) in cells.clone().zip(outputs.states().chunks_exact(width)).filter(|it| counted.contains(&it.0)) {
            pool.sum.iter_mut().zip(state).for_each(|(sum, &value)| *sum += f64::from(value));
        }
        if cells.end < task.sequence.len() {
            return Ok(None);
        }
        let vector: Vec<_> = pool.sum.iter().map(|sum| (sum / counted.len() as f64) as f32).collect();
        if !vector.iter().all(|value| value.is_finite()) {
            return Err(Error::Internal("the model's states are not finite numbers".into()));
        }
        task.send(JobEvent::Embedding(vector));
        Ok(Some(Ok(Finish::MaxTokens)))
    }
}

/// Waits for the vector of a job that pools.
pub async fn pooled(mut events: JobEvents) -> Result<Vec<f32>, Error> {
    loop {
        match events.recv().await {
            Some(JobEvent::Embedding(vector)) => return Ok(vector),
            Some(JobEvent::Failed(error)) => return Err(error),
            Some(_) => {}
            None => return Err(Error::Unavailable("the decoder stopped during the request".into())),
        }
    }
}
