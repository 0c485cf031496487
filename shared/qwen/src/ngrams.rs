//! Qwen4's n-gram table, which stays on disk. A token and those just before it name one row for each head.

use std::sync::Arc;
use std::sync::mpsc::{SyncSender, sync_channel};

use sublet_domain::Token;
use sublet_ggml::{DiskRows, Error, Result, Source, in_bands};

use crate::embedding::threads_for_rows;
use crate::sizes::NgramSizes;

/// Hints that find the queue full are dropped: the rows are then fetched when they are read.
const QUEUED_HINTS: usize = 16;

/// What a cell holds, as the hash sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Content {
    /// It would lie before the conversation's start.
    Nothing,
    Token(Token),
    Image,
}

pub(crate) struct NgramTable {
    pub sizes: NgramSizes,
    rows: Arc<DiskRows>,
    scale: f32,
    /// To a thread that tells the system which rows to fetch. It ends with the table.
    hints: SyncSender<Vec<usize>>,
}

impl NgramTable {
    /// `scale` has the one factor of all its values.
    pub fn open(sizes: &NgramSizes, table: &Source, scale: Option<&Source>) -> Result<Self> {
        let (rows, mut factor) = (Arc::new(DiskRows::open(table)?), [1.0]);
        scale.map(|scale| DiskRows::open(scale)?.read(&[0], &mut factor)).transpose()?;
        let ((hints, wanted), file) = (sync_channel::<Vec<usize>>(QUEUED_HINTS), Arc::clone(&rows));
        let thread = std::thread::Builder::new().name("n-grams".into());
        let spawned = thread.spawn(move || wanted.into_iter().flatten().for_each(|row| file.prefetch(row)));
        spawned.map_err(|cause| Error::new("cannot open the n-gram table", cause))?;
        Ok(Self { sizes: sizes.clone(), rows, scale: factor[0], hints })
    }

    /// The rows of each of `cells` from `first` on. An end-of-text token hides what came before it.
    pub fn rows(&self, cells: &[Content], first: usize) -> Vec<usize> {
        let NgramSizes { multipliers, rows, end_token, image_token, .. } = &self.sizes;
        let number = |content| match content {
            Content::Nothing => *end_token,
            Content::Token(token) => token.0 as u64,
            Content::Image => *image_token,
        };
        let mut found = Vec::with_capacity((cells.len() - first) * rows.len());
        for cell in first..cells.len() {
            let (mut hash, mut has_ended) = (number(cells[cell]).wrapping_mul(multipliers[0]), false);
            for (back, heads) in (1..).zip(rows.chunks(rows.len() / (multipliers.len() - 1))) {
                let earlier = if has_ended { *end_token } else { number(cells[cell - back]) };
                has_ended = earlier == *end_token;
                hash ^= earlier.wrapping_mul(multipliers[back]);
                found.extend(heads.iter().map(|rows| rows.start + (hash % rows.len() as u64) as usize));
            }
        }
        found
    }

    /// Has rows fetched from the disk together, while other work goes on.
    pub fn prefetch(&self, rows: Vec<usize>) {
        let _ = self.hints.try_send(rows);
    }

    /// Fills `values` with `rows`.
    pub fn read(&self, rows: &[usize], threads: usize, values: &mut [f32]) -> Result<()> {
        let width = values.len() / rows.len();
        let read = in_bands(values, width, threads_for_rows(rows.len(), threads), |first, band| {
            self.rows.read(&rows[first..][..band.len() / width], band)?;
            band.iter_mut().for_each(|value| *value *= self.scale);
            Ok(())
        });
        read.into_iter().collect()
    }
}
