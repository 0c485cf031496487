//! Embeddings: a job that only reads its prompt, and pools the model's final states on the host.
//!
//! Such a job neither uses nor leaves a cached prefix. The states of cached cells are gone, and the MTP head has not
//! seen its cells.

use std::ops::Range;

use sublet_domain::{Error, TokenCount};
use sublet_llama::Model;

/// How the states of a prompt's tokens become one vector.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pooling {
    /// Their mean.
    Mean,
    /// The first token's.
    First,
    /// The last token's.
    Last,
    /// The runner gives the score of a classification head, which after the last pass is the whole prompt's.
    Score,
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
            Self::Score => 0..0,
        }
    }
}

/// The sum of the states that count, as far as the prompt has been read.
pub struct Pool {
    /// None count towards a score.
    counted: Range<usize>,
    length: usize,
    sum: Vec<f64>,
}

impl Pool {
    /// For a prompt of `length` cells.
    pub fn new(pooling: Pooling, length: usize) -> Self {
        Self { counted: pooling.cells(length), length, sum: Vec::new() }
    }

    /// Takes in the states of the next `cells`. After the last, it gives the vector.
    pub fn add(&mut self, cells: Range<usize>, states: &[f32]) -> Option<Result<Vec<f32>, Error>> {
        if self.counted.is_empty() {
            return (cells.end == self.length).then(|| finite(states.to_vec()));
        }
        let width = states.len() / cells.len();
        if cells.start == 0 {
            self.sum = vec![0.0; width];
        }
        for (_, state) in cells.clone().zip(states.chunks_exact(width)).filter(|it| self.counted.contains(&it.0)) {
            self.sum.iter_mut().zip(state).for_each(|(sum, &value)| *sum += f64::from(value));
        }
        let mean = |sum: &f64| (sum / self.counted.len() as f64) as f32;
        (cells.end == self.length).then(|| finite(self.sum.iter().map(mean).collect()))
    }
}

fn finite(vector: Vec<f32>) -> Result<Vec<f32>, Error> {
    let is_finite = vector.iter().all(|value| value.is_finite());
    is_finite.then_some(vector).ok_or_else(|| Error::Internal("the model's states are not finite numbers".into()))
}

/// What bounds a prompt of an encoder-only model, whose tokens all attend to each other.
#[derive(Clone, Copy, Debug)]
pub struct OnePass {
    rows: usize,
    /// Its table of positions may end here.
    trained: TokenCount,
}

impl OnePass {
    pub fn new(rows: usize, trained: TokenCount) -> Self {
        Self { rows, trained }
    }

    pub fn most_rows(self) -> usize {
        self.rows.min(self.trained.get())
    }

    /// Refuses a job that such a model cannot do.
    pub fn check(self, prompt: TokenCount, pooling: Option<Pooling>) -> Result<(), Error> {
        let rows = self.rows;
        if pooling.is_none() {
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
