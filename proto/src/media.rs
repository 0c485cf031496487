//! Laid-out pictures and the cost of encoding them.

use sublet_domain::{Bytes, EncodeCost, Error, Grid, Media, MediaId, Segment, TokenCount};

use crate::scalar::{duration, each, milliseconds};
use crate::v1::{self, segment};

impl From<Media> for v1::Media {
    fn from(media: Media) -> Self {
        Self { id: media.id.0.to_vec().into(), layout: each(media.layout), data: media.data }
    }
}

impl TryFrom<v1::Media> for Media {
    type Error = Error;

    fn try_from(media: v1::Media) -> Result<Self, Error> {
        let id = media.id[..].try_into().map_err(|_| Error::Invalid("a media id must have 32 bytes".into()))?;
        let layout = media.layout.into_iter().map(Segment::try_from).collect::<Result<_, _>>()?;
        Ok(Self { id: MediaId(id), layout, data: media.data })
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
