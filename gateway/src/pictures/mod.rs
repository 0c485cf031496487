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
use crate::{Config, memory};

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

    pub async fn load(&self, source: Source) -> Result<Bytes, Error> {
        let came_in_the_body = matches!(source, Source::Inline(_));
        let data = match (source, &self.folder) {
            (Source::Inline(data), _) => Ok(data),
            (Source::File(path), Some(folder)) => folder.read(&path).await,
            (Source::File(_), None) => Err("file:// URLs need a server started with --media-path".to_owned()),
            (Source::Web(url), _) => self.web.fetch(&url).await,
            (Source::Unshowable(cause), _) => Err(cause),
        };
        let data = data.map_err(Error::Invalid)?;
        if !came_in_the_body {
            memory::charge(data.len())?;
        }
        Ok(data)
    }
}

fn too_large() -> String {
    format!("the picture is larger than the limit of {} MiB", crate::limits::FETCHED_PICTURE_BYTES >> 20)
}
