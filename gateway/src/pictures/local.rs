//! Pictures from the folder named by `--media-path`.

use std::path::{Path, PathBuf};

use bytes::Bytes;
use reqwest::Url;
use sublet_domain::Error;
use tokio::fs;

use super::too_large;
use crate::memory;

/// A folder that no path or link leads out of.
pub struct Folder(PathBuf);

impl Folder {
    pub fn open(path: &Path) -> Result<Self, crate::Error> {
        let unusable = |cause| crate::Error::File { flag: "--media-path", path: path.to_owned(), cause };
        let root = path.canonicalize().map_err(|cause| unusable(cause.to_string()))?;
        if root.is_dir() { Ok(Self(root)) } else { Err(unusable("it is not a folder".to_owned())) }
    }

    /// Reads `reference`, which is percent-encoded, and absolute or relative to the folder.
    pub async fn read(&self, reference: &str, limit: usize) -> Result<Bytes, Error> {
        // One message for all, so that a caller learns nothing about files outside.
        let found = match self.find(reference).await {
            // llama-server takes every path from the folder, also one that begins with a slash.
            None => self.find(reference.trim_start_matches('/')).await,
            found => found,
        };
        let (path, size) = found.ok_or_else(|| Error::Invalid("there is no such file under --media-path".into()))?;
        if size > limit as u64 {
            return Err(too_large(limit));
        }
        memory::charge(size as usize)?;
        fs::read(path).await.map(Bytes::from).map_err(|cause| Error::Invalid(format!("cannot read the file: {cause}")))
    }

    async fn find(&self, reference: &str) -> Option<(PathBuf, u64)> {
        let path = Url::from_directory_path(&self.0).ok()?.join(reference).ok()?.to_file_path().ok()?;
        let path = fs::canonicalize(path).await.ok().filter(|path| path.starts_with(&self.0))?;
        let file = fs::metadata(&path).await.ok().filter(|file| file.is_file())?;
        Some((path, file.len()))
    }
}
