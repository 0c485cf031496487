//! Pictures, videos and sounds, from a file's bytes to the rows that the language model reads.

use std::sync::Arc;
use std::time::Duration;

use crate::{Bytes, Token, TokenCount};

/// What an encoder takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Modality {
    /// Pictures.
    Vision,
    /// Sounds.
    Audio,
}

/// A file as the caller sent it. Its bytes decide its format.
#[derive(Clone, Debug, PartialEq)]
pub struct MediaFile {
    /// The file's content.
    pub data: bytes::Bytes,
    /// Where the request holds it, for error messages: `messages[1].content[0]`.
    pub origin: String,
    /// Whether it was sent as a video. Otherwise an MP4 or WebM file counts for its sound.
    pub is_video: bool,
}

/// The hash of a file's content.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MediaId(pub [u8; 32]);

/// A file that the encoder has read and laid out.
#[derive(Clone, Debug, PartialEq)]
pub struct Media {
    /// The key of every cache.
    pub id: MediaId,
    /// What it adds to a prompt, in order.
    pub layout: Vec<Segment>,
    /// The file again, for an encoder that has evicted it or was restarted.
    pub data: bytes::Bytes,
    /// Which part of a video it is.
    pub clip: Option<Clip>,
}

/// A stretch of a video. Each is a medium of its own, so that the first is read while later ones are decoded.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Clip {
    /// The hash of the file and of `sampling`.
    pub video: MediaId,
    /// How the video's frames were chosen.
    pub sampling: VideoSampling,
    /// Its place among the video's clips.
    pub index: u32,
}

/// How many frames of a video the model sees, and how large.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct VideoSampling {
    /// Frames a second. Zero takes every frame.
    pub fps: f64,
    /// The most tokens of all frames together.
    pub max_tokens: TokenCount,
    /// The time between timestamps, for a model that has no form of its own for them. Zero gives none.
    pub timestamp_interval: Duration,
}

/// Whether a file begins as a container that may hold video does. A sound or a HEIF picture may also begin so.
pub fn is_container(file: &[u8]) -> bool {
    matches!(file, [0x1a, 0x45, 0xdf, 0xa3, ..])
        || matches!(file.get(4..8), Some(b"ftyp" | b"moov" | b"mdat" | b"wide" | b"free"))
}

/// A stretch of a medium's layout.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Segment {
    /// Tokens that frame the embeddings, such as `<|vision_start|>`.
    Tokens(Vec<Token>),
    /// Rows of embeddings.
    Rows(Grid),
}

/// The rows of one picture or tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grid {
    /// The number of rows.
    pub tokens: TokenCount,
    /// With M-RoPE, the grid's width: row `i` lies at `(i / columns, i % columns)`, and the grid takes as many
    /// positions as its longer side. Without it, each row takes the next position.
    pub columns: Option<u32>,
    /// Whether the rows attend to later rows too. If so they must be read in one micro-batch.
    pub bidirectional: bool,
}

/// A medium's embeddings: the rows of each [`Segment::Rows`], one after another.
#[derive(Clone, Debug, PartialEq)]
pub struct Embeddings {
    /// The rows, each as wide as the language model's input.
    pub values: Arc<Vec<f32>>,
    /// What they cost, or nothing if they came from the cache.
    pub cost: Option<EncodeCost>,
}

/// What encoding cost. Several pictures add up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct EncodeCost {
    /// From asking for the arena to the grant.
    pub lease_wait: Duration,
    /// From the grant until the encoder can compute.
    pub lease_in: Duration,
    /// The encoder's computation.
    pub encode: Duration,
    /// From the end of the computation until the decoder has the arena back.
    pub lease_out: Duration,
    /// The weights copied into the arena.
    pub uploaded: Bytes,
}

impl Media {
    /// Whether it is a later clip of a video, whose file is that of the medium before it.
    pub fn shares_file(&self) -> bool {
        self.clip.is_some_and(|clip| clip.index > 0)
    }

    /// The size of its file, which a video's clips count once.
    pub fn own_bytes(&self) -> usize {
        if self.shares_file() { 0 } else { self.data.len() }
    }
}

impl VideoSampling {
    /// The largest budget. The frames that wait to be encoded take 6 kB a token.
    pub const MOST_TOKENS: u32 = 1 << 16;
}

impl Segment {
    /// The tokens that it adds to a prompt.
    pub fn tokens(&self) -> TokenCount {
        match self {
            Self::Tokens(tokens) => TokenCount::of(tokens.len()),
            Self::Rows(grid) => grid.tokens,
        }
    }
}

impl std::ops::Add for EncodeCost {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self {
            lease_wait: self.lease_wait + other.lease_wait,
            lease_in: self.lease_in + other.lease_in,
            encode: self.encode + other.encode,
            lease_out: self.lease_out + other.lease_out,
            uploaded: self.uploaded + other.uploaded,
        }
    }
}
