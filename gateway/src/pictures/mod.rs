//! Getting a picture's bytes from where a request says they are. The encoder reads them.

mod address;
mod inline;
mod local;
mod remote;
mod source;

use bytes::Bytes;
use sublet_domain::Error;

use self::local::Folder;
use self::remote::Web;
pub use self::source::{Kind, Picture, Source, as_text, is_pdf};
use crate::{Config, limits};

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

    /// What does not come in the body is charged to the request as it arrives.
    pub async fn load(&self, source: Source, kind: &Kind) -> Result<Bytes, Error> {
        let limit = if *kind == Kind::Video { limits::FETCHED_VIDEO_BYTES } else { limits::FETCHED_PICTURE_BYTES };
        match (source, &self.folder) {
            (Source::Inline(data), _) => Ok(data),
            (Source::File(path), Some(folder)) => folder.read(&path, limit).await,
            (Source::File(_), None) => {
                Err(Error::Invalid("file:// URLs need a server started with --media-path".into()))
            }
            (Source::Web(url), _) => self.web.fetch(&url, limit).await,
            (Source::Unshowable(cause), _) => Err(Error::Invalid(cause)),
        }
    }
}

fn too_large(limit: usize) -> Error {
    Error::Invalid(format!("the file is larger than the limit of {} MiB", limit >> 20))
}
