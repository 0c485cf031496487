//! Where a request says that a picture is.

use bytes::Bytes;
use sublet_domain::MediaFile;

use super::inline;

/// A picture or another file that a request holds or points to.
#[derive(Clone, Debug, PartialEq)]
pub struct Picture {
    pub source: Source,
    /// Where the request holds it: `messages[1].content[0]`.
    pub origin: String,
    pub kind: Kind,
}

/// What a request sends a file as. Within that, the file's bytes decide.
#[derive(Clone, Debug, PartialEq)]
pub enum Kind {
    /// A picture, a sound or a PDF. A video counts for its sound.
    Unstated,
    /// One of those, but a video counts for its frames if the model has vision.
    Visual,
    /// One of those, but a video always counts for its frames, and a GIF is a video.
    Video,
    /// A sound, and nothing else.
    Sound,
    /// As `Visual`, or a text. The lines of the heading name it to the model.
    Document { heading: String },
}

#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    Inline(Bytes),
    /// What follows `file://`.
    File(String),
    /// An http(s) URL.
    Web(String),
    /// Nothing that a model could be shown, for this reason.
    Unshowable(String),
}

impl Source {
    /// Takes a data URL, bare base64, or an http(s) or file URL.
    pub fn from_url(url: &str) -> Self {
        let url = url.trim_ascii();
        let after = |scheme: &str| url.split_at_checked(scheme.len()).filter(|(a, _)| a.eq_ignore_ascii_case(scheme));
        if let Some((_, path)) = after("file://") {
            return Self::File(path.to_owned());
        }
        if after("http://").or_else(|| after("https://")).is_some() {
            return Self::Web(url.to_owned());
        }
        match inline::decode(url) {
            Ok(data) => Self::Inline(data.into()),
            Err(cause) => Self::Unshowable(cause.to_owned()),
        }
    }
}

impl From<MediaFile> for Picture {
    fn from(file: MediaFile) -> Self {
        let kind = if file.is_video { Kind::Video } else { Kind::Unstated };
        Self { source: Source::Inline(file.data), origin: file.origin, kind }
    }
}

pub fn is_pdf(file: &[u8]) -> bool {
    file.strip_prefix(b"\xef\xbb\xbf").unwrap_or(file).trim_ascii_start().starts_with(b"%PDF-")
}

/// A text file below its heading, if it is one: UTF-8, or UTF-16 with a byte order mark.
pub fn as_text(file: &[u8], heading: &str) -> Option<String> {
    let (text, _, malformed) = (!is_pdf(file)).then(|| encoding_rs::UTF_8.decode(file))?;
    (!malformed && !text.contains('\0')).then(|| format!("\n{heading}{text}\n"))
}
