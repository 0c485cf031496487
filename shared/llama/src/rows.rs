//! An input's embeddings, on their way out of mtmd.

use std::ops::Deref;

use memmap2::{Advice, MmapMut};
use sublet_ggml::{in_bands, threads_for};

use crate::{Error, Result};

/// A row of floats for each token. They are cached for long, so they have pages of their own: in the heap they would
/// take the place of the buffers that the next input needs, whose pages would then be faulted in anew.
#[derive(Debug)]
pub struct Rows {
    pages: MmapMut,
    filled: usize,
    is_finite: bool,
}

impl Rows {
    /// Room for `count` floats. It faults its pages in, which takes several times as long as filling them.
    pub(crate) fn reserve(count: usize) -> Result<Self> {
        let pages = MmapMut::map_anon(count * size_of::<f32>());
        let mut pages = pages.map_err(|cause| Error::new("cannot hold the embeddings", cause))?;
        let _ = pages.advise(Advice::HugePage);
        pages.fill(0);
        Ok(Self { pages, filled: 0, is_finite: true })
    }

    pub(crate) fn append(&mut self, values: &[f32]) {
        let room = &mut bytemuck::cast_slice_mut(&mut self.pages)[self.filled..][..values.len()];
        let are_finite = in_bands(room, 1, threads_for(values.len()), |first, band| {
            band.copy_from_slice(&values[first..][..band.len()]);
            // Not stopping early lets the loop vectorise.
            band.iter().fold(true, |all, value| all & value.is_finite())
        });
        (self.filled, self.is_finite) = (self.filled + values.len(), self.is_finite && !are_finite.contains(&false));
    }

    /// Whether all values are numbers. A single NaN would make the model repeat one token for ever.
    pub fn is_finite(&self) -> bool {
        self.is_finite
    }
}

impl Deref for Rows {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        &bytemuck::cast_slice(&self.pages)[..self.filled]
    }
}

/// In the machine's byte order.
impl AsRef<[u8]> for Rows {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice::<f32, u8>(self)
    }
}
