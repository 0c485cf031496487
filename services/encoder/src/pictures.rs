//! The CPU side of a picture: reads each file once, fits it to the mmproj, and keeps the result for a while.

use std::num::NonZero;
use std::sync::Arc;

use image::{RgbImage, imageops};
use sublet_domain::{Bytes, Error, MediaId, Segment, TokenCount};
use sublet_llama::{Picture, PictureSize, Preprocessor, Projector};
use tokio::sync::Semaphore;
use tracing::Span;

use crate::Limits;
use crate::cache::Cache;
use crate::decode::decode;

/// Layouts are small, and spare every later turn of a chat the decoding of its old pictures.
const LAYOUT_CACHE: Bytes = Bytes::mib(16);
/// Each decoding can hold a few times the pixel limit in bytes.
const MOST_DECODINGS: usize = 4;
/// Of the long side to the short. Encoders take pictures of 224 pixels a side or more, where this leaves one row.
const LONGEST_RATIO: u32 = 200;

pub(crate) struct Pictures {
    preprocessor: Preprocessor,
    largest_piece: TokenCount,
    max_pixels: u64,
    layouts: Cache<Vec<Segment>>,
    pixels: Cache<Arc<RgbImage>>,
    turns: Arc<Semaphore>,
}

pub(crate) fn id_of(file: &[u8]) -> MediaId {
    MediaId(blake3::hash(file).into())
}

impl Pictures {
    pub(crate) fn new(projector: &Projector, limits: Limits) -> Self {
        let turns = std::thread::available_parallelism().map_or(1, NonZero::get).min(MOST_DECODINGS);
        Self {
            preprocessor: projector.preprocessor(),
            largest_piece: projector.needs().largest_piece,
            max_pixels: limits.pixels,
            layouts: Cache::new(LAYOUT_CACHE),
            pixels: Cache::new(limits.picture_cache),
            turns: Arc::new(Semaphore::new(turns)),
        }
    }

    /// The layout of a file that was read before.
    pub(crate) fn known_layout(&self, id: MediaId) -> Option<Vec<Segment>> {
        self.layouts.get(id)
    }

    /// Reads a file, and keeps its pixels for the encode that is likely to follow.
    pub(crate) async fn read(self: &Arc<Self>, id: MediaId, file: bytes::Bytes) -> Result<Vec<Segment>, Error> {
        self.off_thread(move |pictures| {
            let pixels = pictures.decode_to_fit(&file)?;
            let layout = pictures.preprocessor.layout(size_of_picture(&pixels)).map_err(refusal)?;
            let text =
                |segment: &Segment| if let Segment::Tokens(tokens) = segment { size_of_val(&tokens[..]) } else { 0 };
            let size = size_of_val(&layout[..]) + layout.iter().map(text).sum::<usize>();
            pictures.layouts.insert(id, layout.clone(), Bytes::of(size));
            let size = Bytes::of(pixels.len());
            pictures.pixels.insert(id, Arc::new(pixels), size);
            Ok(layout)
        })
        .await
    }

    /// The mmproj's input, from the kept pixels or else from `file`. `None` if there are neither.
    pub(crate) async fn input(self: &Arc<Self>, id: MediaId, file: bytes::Bytes) -> Result<Option<Picture>, Error> {
        self.off_thread(move |pictures| {
            let pixels = match pictures.pixels.get(id) {
                Some(pixels) => pixels,
                None if file.is_empty() => return Ok(None),
                None if id_of(&file) != id => return Err(Error::Invalid("the picture does not match its id".into())),
                None => Arc::new(pictures.decode_to_fit(&file)?),
            };
            pictures.preprocessor.prepare(size_of_picture(&pixels), &pixels).map(Some).map_err(refusal)
        })
        .await
    }

    /// Frees the pixels of a picture that has been encoded.
    pub(crate) fn forget_pixels(&self, id: MediaId) {
        self.pixels.remove(id);
    }

    /// mtmd has two ways to go wrong on a strip. It scales it to no thickness at all, or it keeps it one token thick,
    /// which can take it past the limit that the arena was sized for.
    fn decode_to_fit(&self, file: &[u8]) -> Result<RgbImage, Error> {
        let pixels = decode(file, self.max_pixels)?;
        let thickened = |width: u32, height: u32| {
            let thinnest = width.max(height).div_ceil(LONGEST_RATIO);
            PictureSize { width: width.max(thinnest), height: height.max(thinnest) }
        };
        let mut size = thickened(pixels.width(), pixels.height());
        while self.preprocessor.largest_piece(size).map_err(refusal)? > self.largest_piece {
            if size.width.max(size.height) == 1 {
                return Err(Error::Invalid(format!("the picture cannot be scaled to {} tokens", self.largest_piece)));
            }
            let shrink = |side: u32| (side * 15 / 16).max(1);
            size = thickened(shrink(size.width), shrink(size.height));
        }
        if size != size_of_picture(&pixels) {
            return Ok(imageops::thumbnail(&pixels, size.width, size.height));
        }
        Ok(match self.preprocessor.corrected_size(size) {
            // This is the filter that Pillow calls bicubic.
            Some(size) => imageops::resize(&pixels, size.width, size.height, imageops::FilterType::CatmullRom),
            None => pixels,
        })
    }

    async fn off_thread<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let turn = Arc::clone(&self.turns).acquire_owned().await;
        let (pictures, span) = (Arc::clone(self), Span::current());
        // The turn goes with the work, which runs on when its caller leaves.
        let done = tokio::task::spawn_blocking(move || (span.in_scope(|| work(&pictures)), turn).0);
        done.await
            .unwrap_or_else(|_| Err(Error::Invalid("the picture is damaged in a way that stopped its reader".into())))
    }
}

fn size_of_picture(pixels: &RgbImage) -> PictureSize {
    PictureSize { width: pixels.width(), height: pixels.height() }
}

fn refusal(error: sublet_llama::Error) -> Error {
    Error::Invalid(error.to_string())
}
