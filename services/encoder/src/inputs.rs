//! The CPU side of a picture or a sound: reads each file once, fits it to the mmproj, and keeps the result for a while.

use std::num::NonZero;
use std::sync::Arc;

use image::RgbImage;
use sublet_domain::{Bytes, Error, MediaId, Modality, Segment, TokenCount};
use sublet_llama::{Prepared, Preprocessor, Projector};
use sublet_readers::Cache;
use tokio::sync::Semaphore;
use tracing::Span;

use crate::fit::{fit, size_of_picture};
use crate::{Limits, Reader, decode, reader, sound};

/// Layouts are small, and spare every later turn of a chat the decoding of its old files.
pub(crate) const LAYOUT_CACHE: Bytes = Bytes::mib(16);
/// Files wait here to be encoded. Those of a request that left stay until they are pushed out.
const DECODED_CACHE: Bytes = Bytes::mib(256);
/// Each decoding can hold a few times the pixel limit in bytes.
const MOST_DECODINGS: usize = 4;

pub(crate) struct Inputs {
    preprocessor: Preprocessor,
    /// The most tokens in a piece of each, or None if the mmproj has no such encoder.
    picture_piece: Option<TokenCount>,
    sound_piece: Option<TokenCount>,
    limits: Limits,
    reader: Reader,
    layouts: Cache<Vec<Segment>>,
    decoded: Cache<Arc<Decoded>>,
    turns: Arc<Semaphore>,
}

enum Decoded {
    Picture(RgbImage),
    /// Only its analysis tells a sound's layout, so that is what is kept, with its size.
    Sound(Prepared, usize),
}

pub(crate) fn id_of(file: &[u8]) -> MediaId {
    MediaId(blake3::hash(file).into())
}

pub(crate) fn size_of_layout(layout: &[Segment]) -> usize {
    let text = |segment: &Segment| if let Segment::Tokens(tokens) = segment { size_of_val(&tokens[..]) } else { 0 };
    size_of_val(layout) + layout.iter().map(text).sum::<usize>()
}

impl Inputs {
    pub(crate) fn new(projector: &Projector, limits: Limits, reader: Reader) -> Self {
        let turns = std::thread::available_parallelism().map_or(1, NonZero::get).min(MOST_DECODINGS);
        let piece = |modality| projector.needs(modality).map(|needs| needs.largest_piece);
        Self {
            preprocessor: projector.preprocessor(),
            picture_piece: piece(Modality::Vision),
            sound_piece: piece(Modality::Audio),
            limits,
            reader,
            layouts: Cache::new(LAYOUT_CACHE.min(limits.embedding_cache)),
            decoded: Cache::new(DECODED_CACHE.min(limits.embedding_cache)),
            turns: Arc::new(Semaphore::new(turns)),
        }
    }

    /// The layout of a file that was read before.
    pub(crate) fn known_layout(&self, id: MediaId) -> Option<Vec<Segment>> {
        self.layouts.get(id)
    }

    /// Reads a file, and keeps its content for the encode that is likely to follow.
    pub(crate) async fn read(self: &Arc<Self>, id: MediaId, file: bytes::Bytes) -> Result<Vec<Segment>, Error> {
        self.off_thread(move |inputs| {
            let decoded = inputs.decode(file)?;
            let (layout, content) = match &decoded {
                Decoded::Picture(pixels) => (inputs.preprocessor.layout(size_of_picture(pixels)), pixels.len()),
                Decoded::Sound(sound, size) => (inputs.preprocessor.layout_of(sound), *size),
            };
            let layout = layout.map_err(refusal)?;
            inputs.layouts.insert(id, layout.clone(), Bytes::of(size_of_layout(&layout)));
            inputs.decoded.insert(id, Arc::new(decoded), Bytes::of(content));
            Ok(layout)
        })
        .await
    }

    /// The mmproj's input, from the kept content or else from `file`. `None` if there are neither.
    pub(crate) async fn input(self: &Arc<Self>, id: MediaId, file: bytes::Bytes) -> Result<Option<Prepared>, Error> {
        self.off_thread(move |inputs| {
            let decoded = match inputs.decoded.get(id) {
                Some(decoded) => decoded,
                None if file.is_empty() => return Ok(None),
                None if id_of(&file) != id => return Err(Error::Invalid("the file does not match its id".into())),
                None => Arc::new(inputs.decode(file)?),
            };
            Ok(Some(match &*decoded {
                Decoded::Picture(pixels) => {
                    inputs.preprocessor.prepare(size_of_picture(pixels), pixels).map_err(refusal)?
                }
                Decoded::Sound(sound, _) => sound.clone(),
            }))
        })
        .await
    }

    /// Frees the content of a file that has been encoded.
    pub(crate) fn forget(&self, id: MediaId) {
        self.decoded.remove(id);
    }

    fn decode(&self, file: bytes::Bytes) -> Result<Decoded, Error> {
        let refuse = |why: String| Err(Error::Invalid(why));
        let hearing = self.sound_piece.zip(self.preprocessor.sample_rate());
        match (sound::format_of(&file), self.picture_piece, hearing) {
            (Some(_), _, None) => {
                refuse("the file counts as a sound, and this model's mmproj has no audio encoder".into())
            }
            (Some(format), _, Some((piece, rate))) => {
                let samples = sound::decode(file, format, rate, self.limits.sound)?;
                let sound = self.preprocessor.prepare_sound(&samples, piece).map_err(refusal)?;
                Ok(Decoded::Sound(sound, self.preprocessor.prepared_size(&samples)))
            }
            (None, None, _) => refuse(format!("this model's mmproj takes only sounds; send {}", sound::FORMATS)),
            (None, _, Some(_)) if !decode::is_picture(&file) => refuse(format!(
                "the file is in no supported format; send a picture as {}, or a sound as {}",
                decode::FORMATS,
                sound::FORMATS
            )),
            (None, Some(piece), _) => {
                fit(self.reader.picture(&file, self.limits.pixels)?, &self.preprocessor, piece).map(Decoded::Picture)
            }
        }
    }

    async fn off_thread<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let turn = Arc::clone(&self.turns).acquire_owned().await;
        let (inputs, span) = (Arc::clone(self), Span::current());
        // The turn goes with the work, which runs on when its caller leaves.
        let done = tokio::task::spawn_blocking(move || (span.in_scope(|| work(&inputs)), turn).0);
        done.await.unwrap_or_else(|_| Err(reader::damaged()))
    }
}

pub(crate) fn refusal(error: sublet_llama::Error) -> Error {
    Error::Invalid(error.to_string())
}
