//! Laid-out pictures and the cost of encoding them.

use std::time::Duration;

use sublet_domain::{Bytes, Clip, EncodeCost, Error, Grid, Media, MediaId, Segment, TokenCount, VideoSampling};

use crate::scalar::{duration, each, milliseconds};
use crate::v1::{self, segment};

impl From<Media> for v1::Media {
    fn from(media: Media) -> Self {
        let data = if media.shares_file() { bytes::Bytes::new() } else { media.data };
        Self { id: media.id.0.to_vec().into(), layout: each(media.layout), data, clip: media.clip.map(Into::into) }
    }
}

/// Gives each clip of a video the file that only the first has on the wire.
pub(crate) fn from_wire(all: Vec<v1::Media>) -> Result<Vec<Media>, Error> {
    let mut media: Vec<Media> = all.into_iter().map(Media::try_from).collect::<Result<_, _>>()?;
    for index in 1..media.len() {
        if media[index].shares_file() {
            media[index].data = media[index - 1].data.clone();
        }
    }
    Ok(media)
}

impl TryFrom<v1::Media> for Media {
    type Error = Error;

    fn try_from(media: v1::Media) -> Result<Self, Error> {
        let layout = media.layout.into_iter().map(Segment::try_from).collect::<Result<_, _>>()?;
        Ok(Self { id: id(&media.id)?, layout, data: media.data, clip: media.clip.map(Clip::try_from).transpose()? })
    }
}

fn id(hash: &[u8]) -> Result<MediaId, Error> {
    hash.try_into().map(MediaId).map_err(|_| Error::Invalid("a media id must have 32 bytes".into()))
}

impl From<Clip> for v1::Clip {
    fn from(Clip { video, sampling, index }: Clip) -> Self {
        Self { video: video.0.to_vec().into(), sampling: Some(sampling.into()), index }
    }
}

impl TryFrom<v1::Clip> for Clip {
    type Error = Error;

    fn try_from(clip: v1::Clip) -> Result<Self, Error> {
        Ok(Self { video: id(&clip.video)?, sampling: clip.sampling.unwrap_or_default().into(), index: clip.index })
    }
}

impl From<VideoSampling> for v1::VideoSampling {
    fn from(VideoSampling { fps, max_tokens, timestamp_interval }: VideoSampling) -> Self {
        let timestamp_interval_ms = u32::try_from(timestamp_interval.as_millis()).unwrap_or(u32::MAX);
        Self { fps, max_tokens: max_tokens.0, timestamp_interval_ms }
    }
}

impl From<v1::VideoSampling> for VideoSampling {
    fn from(v1::VideoSampling { fps, max_tokens, timestamp_interval_ms }: v1::VideoSampling) -> Self {
        let timestamp_interval = Duration::from_millis(timestamp_interval_ms.into());
        Self { fps, max_tokens: TokenCount(max_tokens.min(Self::MOST_TOKENS)), timestamp_interval }
    }
}

impl From<Segment> for v1::Segment {
    fn from(segment: Segment) -> Self {
        let kind = match segment {
            Segment::Tokens(tokens) => segment::Kind::Tokens(tokens.into()),
            Segment::Rows(Grid { tokens, columns, bidirectional }) => {
                segment::Kind::Rows(v1::Grid { tokens: tokens.0, columns, bidirectional })
            }
        };
        Self { kind: Some(kind) }
    }
}

impl TryFrom<v1::Segment> for Segment {
    type Error = Error;

    fn try_from(segment: v1::Segment) -> Result<Self, Error> {
        match segment.kind {
            Some(segment::Kind::Tokens(tokens)) => Ok(Self::Tokens(tokens.into())),
            Some(segment::Kind::Rows(v1::Grid { tokens, columns, bidirectional })) if columns != Some(0) => {
                Ok(Self::Rows(Grid { tokens: TokenCount(tokens), columns, bidirectional }))
            }
            _ => Err(Error::Invalid("a picture's layout has an empty segment".into())),
        }
    }
}

impl From<EncodeCost> for v1::EncodeCost {
    fn from(cost: EncodeCost) -> Self {
        Self {
            lease_wait_ms: milliseconds(cost.lease_wait),
            lease_in_ms: milliseconds(cost.lease_in),
            encode_ms: milliseconds(cost.encode),
            lease_out_ms: milliseconds(cost.lease_out),
            uploaded_bytes: cost.uploaded.0,
        }
    }
}

impl From<v1::EncodeCost> for EncodeCost {
    fn from(cost: v1::EncodeCost) -> Self {
        Self {
            lease_wait: duration(cost.lease_wait_ms),
            lease_in: duration(cost.lease_in_ms),
            encode: duration(cost.encode_ms),
            lease_out: duration(cost.lease_out_ms),
            uploaded: Bytes(cost.uploaded_bytes),
        }
    }
}
