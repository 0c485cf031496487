//! The CPU half of an mmproj: scales and cuts a picture or a sound, and says which tokens it becomes.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use sublet_domain::{Grid, Modality, Segment, Token, TokenCount};
use sublet_llama_sys as sys;

use crate::projector::Loaded;
use crate::{Error, Result, bicubic};

/// Most audio encoders cut a sound into pieces of this length, or shorter ones.
const STRETCH_SECONDS: usize = 30;

/// A picture's size in pixels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PictureSize {
    /// From left to right.
    pub width: u32,
    /// From top to bottom.
    pub height: u32,
}

/// Prepares inputs for a [`crate::Projector`], on any thread and while it computes.
#[derive(Clone, Debug)]
pub struct Preprocessor(pub(crate) Arc<Loaded>);

/// A picture or a sound that is ready to be encoded.
#[derive(Clone, Debug)]
pub struct Prepared {
    modality: Modality,
    lists: Vec<Arc<Chunks>>,
    /// The pieces that are to be encoded.
    wanted: Range<usize>,
}

#[derive(Debug)]
struct Chunks(NonNull<sys::mtmd_input_chunks>);

// SAFETY: the chunks are plain data that this value owns.
unsafe impl Send for Chunks {}
// SAFETY: they are only read.
unsafe impl Sync for Chunks {}

impl Preprocessor {
    /// What a picture of this size adds to a prompt.
    pub fn layout(&self, size: PictureSize) -> Result<Vec<Segment>> {
        self.layout_of(&self.cut(size, std::ptr::null())?)
    }

    /// What an input adds to a prompt.
    pub fn layout_of(&self, input: &Prepared) -> Result<Vec<Segment>> {
        input.chunks().map(|chunk| self.segment(chunk)).collect()
    }

    /// The size to scale a picture to beforehand, if mtmd would give it another than the model's own processor does.
    /// It makes no more than `most` tokens.
    pub fn corrected_size(&self, size: PictureSize, most: TokenCount) -> Option<PictureSize> {
        self.0.scaling?.correction(size, most)
    }

    /// Scales and cuts a picture given as rows of packed RGB bytes.
    pub fn prepare(&self, size: PictureSize, rgb: &[u8]) -> Result<Prepared> {
        self.prepare_frames(size, &[vec![rgb]])
    }

    /// The pixels of a token's side, if the model takes a video as pairs of frames with a timestamp before each.
    pub fn side_of_paired_token(&self) -> Option<u32> {
        self.0.scaling?.side_of_paired_token()
    }

    /// Scales and cuts pictures of one size, each of one frame or of a pair. Frames are rows of packed RGB bytes.
    pub fn prepare_frames(&self, size: PictureSize, pictures: &[Vec<impl AsRef<[u8]>>]) -> Result<Prepared> {
        let cut = |frames: &Vec<_>| self.cut_frames(size, &frames.iter().map(AsRef::as_ref).collect::<Vec<&[u8]>>());
        Ok(Prepared::new(Modality::Vision, pictures.iter().map(cut).collect::<Result<_>>()?))
    }

    /// The tokens of a text between a video's frames.
    pub fn layout_of_text(&self, text: &str) -> Result<Vec<Segment>> {
        // SAFETY: the call copies the text, and only reads the projector.
        let chunks = unsafe { sys::sublet_projector_cut_text(self.0.as_ptr(), text.as_ptr().cast(), text.len()) };
        let chunks = NonNull::new(chunks).ok_or_else(|| Error::shim("cannot tokenize a timestamp"))?;
        self.layout_of(&Prepared::new(Modality::Vision, vec![Chunks(chunks)]))
    }

    /// The samples a second that the audio encoder takes, if there is one.
    pub fn sample_rate(&self) -> Option<u32> {
        // SAFETY: the projector is live.
        u32::try_from(unsafe { sys::mtmd_get_audio_sample_rate(sys::sublet_projector_context(self.0.as_ptr())) }).ok()
    }

    /// Cuts a sound of one channel. If its encoder would make a piece of more than `largest_piece` tokens, each stretch
    /// becomes a sound of its own.
    pub fn prepare_sound(&self, samples: &[f32], largest_piece: TokenCount) -> Result<Prepared> {
        let rate = self.sample_rate().unwrap_or(1) as usize;
        let stretch = STRETCH_SECONDS * rate;
        // mtmd fails on a last stretch that is shorter than its analysis window, so that one gets a tenth of a second.
        let mut samples = samples.to_vec();
        samples.resize(samples.len().max(samples.len().saturating_sub(1) / stretch * stretch + rate / 10), 0.0);
        let whole = self.cut_sounds([&samples[..]])?;
        let fits = whole.pieces().all(|(_, tokens)| tokens <= largest_piece);
        if fits { Ok(whole) } else { self.cut_sounds(samples.chunks(stretch)) }
    }

    /// About the most that a prepared sound takes: its spectrogram has fewer values than its stretches have samples.
    pub fn prepared_size(&self, samples: &[f32]) -> usize {
        let stretch = STRETCH_SECONDS * self.sample_rate().unwrap_or(1) as usize;
        (samples.len() / stretch + 1) * stretch * size_of::<f32>()
    }

    /// A blank input among those with the largest pieces.
    pub(crate) fn largest_input(&self, modality: Modality) -> Result<Prepared> {
        if modality == Modality::Audio {
            return self.cut_sounds([&vec![0.0; STRETCH_SECONDS * self.sample_rate().unwrap_or(1) as usize][..]]);
        }
        let size = self.largest_picture()?;
        self.cut(size, vec![0; size.width as usize * size.height as usize * 3].as_ptr())
    }

    /// The tokens of the largest piece that a picture of this size is encoded in.
    pub fn largest_piece(&self, size: PictureSize) -> Result<TokenCount> {
        Ok(self.cut(size, std::ptr::null())?.pieces().map(|(_, tokens)| tokens).max().unwrap_or_default())
    }

    /// A small picture among those with the largest pieces. mtmd does not tell its limit, and a square need not
    /// reach it, so this tries the sizes around the first square that does not grow any more.
    fn largest_picture(&self) -> Result<PictureSize> {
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

    fn cut(&self, size: PictureSize, rgb: *const u8) -> Result<Prepared> {
        // SAFETY: `rgb` is null or as long as the size says, and the call only reads the projector.
        let chunks = unsafe { sys::sublet_projector_cut(self.0.as_ptr(), size.width, size.height, rgb) };
        let chunks = NonNull::new(chunks).ok_or_else(|| Error::shim("cannot scale the picture"))?;
        Ok(Prepared::new(Modality::Vision, vec![Chunks(chunks)]))
    }

    /// Where the scaling is known, mtmd only lays the frames out, and they are filled here.
    fn cut_frames(&self, size: PictureSize, frames: &[&[u8]]) -> Result<Chunks> {
        const STEP: &str = "cannot scale the picture";
        let (PictureSize { width, height }, projector) = (size, self.0.as_ptr());
        let old = [width as usize, height as usize];
        assert!(frames.iter().all(|rgb| rgb.len() == old[0] * old[1] * 3), "the pixels do not match the size");
        let given = |rgb: &[u8]| if self.0.scaling.is_some() { std::ptr::null() } else { rgb.as_ptr() };
        // SAFETY: the frames are as long as the size says, and the calls only read the projector.
        let chunks = unsafe {
            match *frames {
                [only] => sys::sublet_projector_cut(projector, width, height, given(only)),
                [one, other] => sys::sublet_projector_cut_pair(projector, width, height, given(one), given(other)),
                _ => panic!("a picture has one frame or two"),
            }
        };
        let chunks = NonNull::new(chunks).map(Chunks).ok_or_else(|| Error::shim(STEP))?;
        let Some(scaling) = self.0.scaling else { return Ok(chunks) };
        // SAFETY: the chunks are live.
        let is_image =
            |&chunk: &_| unsafe { sys::mtmd_input_chunk_get_type(chunk) == sys::MTMD_INPUT_CHUNK_TYPE_IMAGE };
        let image = chunks.iter().find(is_image).ok_or_else(|| Error::new(STEP, "it makes no tokens"))?;
        for (index, rgb) in frames.iter().enumerate() {
            // SAFETY: the chunk is an image's, and nobody else has it yet.
            let frame = unsafe { sys::sublet_scaling_open_frame(image, index) };
            if frame.values.is_null() {
                return Err(Error::shim(STEP));
            }
            let new = [frame.width as usize, frame.height as usize];
            // SAFETY: the frame has three floats a pixel, and lives as long as the chunks.
            let scaled = unsafe { std::slice::from_raw_parts_mut(frame.values, new[0] * new[1] * 3) };
            bicubic::scale(rgb, old, scaled, new, &scaling.levels());
        }
        Ok(chunks)
    }

    fn cut_sounds<'a>(&self, sounds: impl IntoIterator<Item = &'a [f32]>) -> Result<Prepared> {
        let mut lists = Vec::new();
        for samples in sounds {
            // SAFETY: the call copies the samples, and only reads the projector.
            let chunks = unsafe { sys::sublet_projector_cut_sound(self.0.as_ptr(), samples.as_ptr(), samples.len()) };
            lists.push(NonNull::new(chunks).map(Chunks).ok_or_else(|| Error::shim("cannot analyse the sound"))?);
        }
        Ok(Prepared::new(Modality::Audio, lists))
    }

    fn segment(&self, chunk: *const sys::mtmd_input_chunk) -> Result<Segment> {
        // SAFETY: the caller's input owns the chunk, and every index below is less than its length.
        unsafe {
            let rows = sys::mtmd_input_chunk_get_tokens_image(chunk);
            let mut length = sys::mtmd_input_chunk_get_n_tokens(chunk);
            if sys::mtmd_input_chunk_get_type(chunk) == sys::MTMD_INPUT_CHUNK_TYPE_TEXT {
                let tokens = sys::mtmd_input_chunk_get_tokens_text(chunk, &mut length);
                return Ok(Segment::Tokens((0..length).map(|index| Token(*tokens.add(index))).collect()));
            }
            let context = sys::sublet_projector_context(self.0.as_ptr());
            let mut columns = None;
            if !rows.is_null() && sys::mtmd_decode_use_mrope(context) {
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

impl Prepared {
    fn new(modality: Modality, lists: Vec<Chunks>) -> Self {
        Self { modality, lists: lists.into_iter().map(Arc::new).collect(), wanted: 0..usize::MAX }
    }

    /// Each piece as an input of its own. Their rows, one after another, are those of the whole.
    pub fn into_pieces(self) -> Vec<Self> {
        let piece = |index| Self { modality: self.modality, lists: self.lists.clone(), wanted: index..index + 1 };
        (self.wanted.start..).take(self.piece_count()).map(piece).collect()
    }

    /// Which encoder it is for.
    pub fn modality(&self) -> Modality {
        self.modality
    }

    /// In how many pieces it is encoded.
    pub fn piece_count(&self) -> usize {
        self.pieces().count()
    }

    fn chunks(&self) -> impl Iterator<Item = *const sys::mtmd_input_chunk> {
        self.lists.iter().flat_map(|list| list.iter())
    }

    /// The chunks that are not text, with their lengths.
    pub(crate) fn pieces(&self) -> impl Iterator<Item = (*const sys::mtmd_input_chunk, TokenCount)> {
        // SAFETY: the chunks live as long as their lists.
        let all = self.chunks().filter_map(|chunk| unsafe {
            let is_text = sys::mtmd_input_chunk_get_type(chunk) == sys::MTMD_INPUT_CHUNK_TYPE_TEXT;
            (!is_text).then(|| (chunk, TokenCount::of(sys::mtmd_input_chunk_get_n_tokens(chunk))))
        });
        all.take(self.wanted.end).skip(self.wanted.start)
    }
}

impl Chunks {
    fn iter(&self) -> impl Iterator<Item = *const sys::mtmd_input_chunk> {
        // SAFETY: the list is live.
        let count = unsafe { sys::mtmd_input_chunks_size(self.0.as_ptr()) };
        // SAFETY: the index is in range.
        (0..count).map(|index| unsafe { sys::mtmd_input_chunks_get(self.0.as_ptr(), index) })
    }
}

impl Drop for Chunks {
    fn drop(&mut self) {
        // SAFETY: the list is ours, and is freed once.
        unsafe { sys::mtmd_input_chunks_free(self.0.as_ptr()) }
    }
}
