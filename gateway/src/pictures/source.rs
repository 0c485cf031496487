//! Where a request says that a picture is.

use bytes::Bytes;
use sublet_domain::{Error, MediaFile};

use super::inline;

/// A picture that a request holds or points to.
#[derive(Clone, Debug, PartialEq)]
pub struct Picture {
    pub source: Source,
    /// Where the request holds it: `messages[1].content[0]`.
    pub origin: String,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    Inline(Bytes),
    /// What follows `file://`.
    File(String),
    /// An http(s) URL.
    Web(String),
}

impl Picture {
    /// Takes a data URL, bare base64, or an http(s) or file URL.
    pub fn from_url(url: &str, origin: &str) -> Result<Self, Error> {
        let url = url.trim_ascii();
        let after = |scheme: &str| url.split_at_checked(scheme.len()).filter(|(a, _)| a.eq_ignore_ascii_case(scheme));
        let source = if let Some((_, path)) = after("file://") {
            Source::File(path.to_owned())
        } else if after("http://").or_else(|| after("https://")).is_some() {
            Source::Web(url.to_owned())
        } else {
            Source::Inline(inline::decode(url).map_err(|cause| refusal(origin, cause))?.into())
        };
        Ok(Self { source, origin: origin.to_owned() })
    }
}

impl From<MediaFile> for Picture {
    fn from(file: MediaFile) -> Self {
        Self { source: Source::Inline(file.data), origin: file.origin }
    }
}

pub(super) fn refusal(origin: &str, cause: &str) -> Error {
    Error::Invalid(format!("{origin}: {cause}"))
}
