//! Getting a picture's bytes from where a request says they are. The encoder reads them.

mod address;
mod inline;
mod local;
mod remote;

use bytes::Bytes;
use sublet_domain::{Error, MediaFile};

use self::local::Folder;
use self::remote::Web;
use crate::Config;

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

/// Loads pictures from the places that the flags allow.
pub struct Loader {
    folder: Option<Folder>,
    web: Web,
}

impl Loader {
    pub fn new(config: &Config) -> Result<Self, crate::Error> {
        let folder = config.media_path.as_deref().map(Folder::open).transpose()?;
        Ok(Self { folder, web: Web::new(config.allow_private_urls) })
    }

    pub async fn load(&self, Picture { source, origin }: Picture) -> Result<MediaFile, Error> {
        let data = match (source, &self.folder) {
            (Source::Inline(data), _) => Ok(data),
            (Source::File(path), Some(folder)) => folder.read(&path).await,
            (Source::File(_), None) => Err("file:// URLs need a server started with --media-path".to_owned()),
            (Source::Web(url), _) => self.web.fetch(&url).await,
        };
        Ok(MediaFile { data: data.map_err(|cause| refusal(&origin, &cause))?, origin })
    }
}

fn refusal(origin: &str, cause: &str) -> Error {
    Error::Invalid(format!("{origin}: {cause}"))
}

fn too_large() -> String {
    format!("the picture is larger than the limit of {} MiB", crate::limits::FETCHED_PICTURE_BYTES >> 20)
}
