//! The CPU half of the vision encoder: scales and cuts a picture, and says which tokens it becomes.

use std::ptr::NonNull;
use std::sync::Arc;

use sublet_domain::{Grid, Segment, Token, TokenCount};
use sublet_llama_sys as sys;

use crate::projector::Loaded;
use crate::{Error, Result};

/// A picture's size in pixels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PictureSize {
    /// From left to right.
    pub width: u32,
    /// From top to bottom.
    pub height: u32,
}

/// Prepares pictures for a [`crate::Projector`], on any thread and while it computes.
#[derive(Clone, Debug)]
pub struct Preprocessor(pub(crate) Arc<Loaded>);

/// A picture that is ready to be encoded.
#[derive(Debug)]
pub struct Picture(NonNull<sys::mtmd_input_chunks>);

// SAFETY: the chunks are plain data that this value owns.
unsafe impl Send for Picture {}

impl Preprocessor {
    /// What a picture of this size adds to a prompt.
    pub fn layout(&self, size: PictureSize) -> Result<Vec<Segment>> {
        self.cut(size, std::ptr::null())?.chunks().map(|chunk| self.segment(chunk)).collect()
    }

    /// The size to scale a picture to beforehand, if mtmd would give it another than the model's own processor does.
    pub fn corrected_size(&self, size: PictureSize) -> Option<PictureSize> {
        self.0.rounding?.correction(size)
    }

    /// Scales and cuts a picture given as rows of packed RGB bytes.
    pub fn prepare(&self, size: PictureSize, rgb: &[u8]) -> Result<Picture> {
        assert_eq!(rgb.len(), size.width as usize * size.height as usize * 3, "the pixels do not match the size");
        self.cut(size, rgb.as_ptr())
    }

    /// The tokens of the largest piece that a picture of this size is encoded in.
    pub fn largest_piece(&self, size: PictureSize) -> Result<TokenCount> {
        Ok(self.cut(size, std::ptr::null())?.pieces().map(|(_, tokens)| tokens).max().unwrap_or_default())
    }

    /// A small picture among those with the largest pieces. mtmd does not tell its limit, and a square need not
    /// reach it, so this tries the sizes around the first square that does not grow any more.
    pub(crate) fn largest_picture(&self) -> Result<PictureSize> {
        /// No mmproj makes a token of fewer pixels a side.
        const STEP: u32 = 28;
        const HUGE: u32 = 16_384;
        let square = |side| PictureSize { width: side, height: side };
        let plateau = self.largest_piece(square(HUGE))?;
        let mut side = 256;
        while side < HUGE && self.largest_piece(square(side))? < plateau {
            side *= 2;
        }
        let mut best = (self.largest_piece(square(side))?, square(side));
        let step = STEP.max(side / 64) as usize;
        for height in (side / 4..=side).step_by(step) {
            for width in (height.max(side / 2)..=side * 2).step_by(step) {
                let size = PictureSize { width, height };
                let tokens = self.largest_piece(size)?;
                if tokens > best.0 {
                    best = (tokens, size);
                }
            }
        }
        Ok(best.1)
    }

    fn cut(&self, size: PictureSize, rgb: *const u8) -> Result<Picture> {
        // SAFETY: `rgb` is null or as long as the size says, and the call only reads the projector.
        let chunks = unsafe { sys::sublet_projector_cut(self.0.as_ptr(), size.width, size.height, rgb) };
        NonNull::new(chunks).map(Picture).ok_or_else(|| Error::shim("cannot scale the picture"))
    }

    fn segment(&self, chunk: *const sys::mtmd_input_chunk) -> Result<Segment> {
        // SAFETY: the caller's picture owns the chunk, and every index below is less than its length.
        unsafe {
            let rows = sys::mtmd_input_chunk_get_tokens_image(chunk);
            let mut length = sys::mtmd_input_chunk_get_n_tokens(chunk);
            if rows.is_null() {
                let tokens = sys::mtmd_input_chunk_get_tokens_text(chunk, &mut length);
                return Ok(Segment::Tokens((0..length).map(|index| Token(*tokens.add(index))).collect()));
            }
            let context = sys::sublet_projector_context(self.0.as_ptr());
            let mut columns = None;
            if sys::mtmd_decode_use_mrope(context) {
                let last = sys::mtmd_image_tokens_get_decoder_pos(rows, 0, length.saturating_sub(1));
                if last.t != 0 || (last.x as usize + 1) * (last.y as usize + 1) != length {
                    return Err(Error::new("cannot use the mmproj", "it numbers a picture's tokens in no plain grid"));
                }
                columns = Some(last.x + 1);
            }
            let bidirectional = sys::mtmd_decode_use_non_causal(context, chunk);
            Ok(Segment::Rows(Grid { tokens: TokenCount::of(length), columns, bidirectional }))
        }
    }
}

impl Picture {
    fn chunks(&self) -> impl Iterator<Item = *const sys::mtmd_input_chunk> {
        // SAFETY: the list is live.
        let count = unsafe { sys::mtmd_input_chunks_size(self.0.as_ptr()) };
        // SAFETY: the index is in range.
        (0..count).map(|index| unsafe { sys::mtmd_input_chunks_get(self.0.as_ptr(), index) })
    }

    /// The chunks that hold pixels, with their lengths.
    pub(crate) fn pieces(&self) -> impl Iterator<Item = (*const sys::mtmd_input_chunk, TokenCount)> {
        // SAFETY: the chunks live as long as the list.
        self.chunks().filter_map(|chunk| unsafe {
            let has_pixels = !sys::mtmd_input_chunk_get_tokens_image(chunk).is_null();
            has_pixels.then(|| (chunk, TokenCount::of(sys::mtmd_input_chunk_get_n_tokens(chunk))))
        })
    }
}

impl Drop for Picture {
    fn drop(&mut self) {
        // SAFETY: the list is ours, and is freed once.
        unsafe { sys::mtmd_input_chunks_free(self.0.as_ptr()) }
    }
}
