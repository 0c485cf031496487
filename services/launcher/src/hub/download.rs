//! One file from the hub into the cache, resumed where an earlier attempt ended.

use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::time::Duration;
use std::{fs, thread};

use hf_hub::CacheRepo;
use hf_hub::api::sync::{Api, ApiError, ApiRepo, Metadata};
use indicatif::ProgressBar;

/// How many attempts in a row may add nothing to the file.
const FRUITLESS_ATTEMPTS: u32 = 3;

/// The current version of `file`, downloaded unless the cache holds its content.
pub(super) fn fetch(api: &Api, repo: &ApiRepo, cache: &CacheRepo, file: &str) -> Result<PathBuf, ApiError> {
    let metadata = api.metadata(&repo.url(file))?;
    // Both become file names.
    if ![metadata.etag(), metadata.commit_hash()].iter().all(|name| name.chars().all(|c| c.is_ascii_alphanumeric())) {
        return Err(ApiError::InvalidHeader("etag"));
    }
    let blob = cache.blob_path(metadata.etag());
    let partial = blob.with_extension("part");
    let length = |path: &PathBuf| fs::metadata(path).map_or(0, |file| file.len());

    // hf-hub's own retries would start again at byte 0 and append that to a resumed file.
    let mut fruitless = 0;
    while !blob.exists() {
        let before = length(&partial);
        if before > 0 && before == metadata.size() as u64 {
            // The hub refuses an empty range, so the last byte is fetched again.
            fs::File::options().write(true).open(&partial)?.set_len(before - 1)?;
        }
        tracing::info!("downloading {file} ({} MiB to go)", (metadata.size() as u64).saturating_sub(before) >> 20);
        match repo.download_with_progress(file, ProgressBar::new(0)) {
            Ok(path) if length(&path) == metadata.size() as u64 => return Ok(path),
            Ok(path) => {
                fs::remove_file(&path)?;
                fs::remove_file(&blob)?;
                return Err(io::Error::other("the server sent a file of the wrong length").into());
            }
            Err(ApiError::LockAcquisition(_)) => tracing::info!("another process is downloading {file}"),
            Err(ApiError::InvalidResume) => fs::remove_file(&partial)?,
            Err(error) => {
                fruitless = if length(&partial) > before { 0 } else { fruitless + 1 };
                if is_final(&error) || fruitless == FRUITLESS_ATTEMPTS {
                    return Err(error);
                }
                thread::sleep(Duration::from_millis(500) * fruitless);
            }
        }
    }
    Ok(link(cache, &metadata, file)?)
}

/// Any commit to the repository makes a new snapshot, in which an unchanged file needs only a link.
fn link(cache: &CacheRepo, metadata: &Metadata, file: &str) -> io::Result<PathBuf> {
    let path = cache.pointer_path(metadata.commit_hash()).join(file);
    if !path.exists() {
        fs::create_dir_all(path.parent().unwrap_or(&path))?;
        let up = "../".repeat(2 + file.matches('/').count());
        std::os::unix::fs::symlink(format!("{up}blobs/{}", metadata.etag()), &path)?;
        cache.create_ref(metadata.commit_hash())?;
    }
    Ok(path)
}

fn is_final(error: &ApiError) -> bool {
    use ErrorKind::{PermissionDenied, QuotaExceeded, ReadOnlyFilesystem, StorageFull};
    match error {
        ApiError::IoError(cause) => {
            matches!(cause.kind(), StorageFull | QuotaExceeded | PermissionDenied | ReadOnlyFilesystem)
        }
        _ => status(error).is_some_and(|status| status < 500),
    }
}

/// The HTTP status, if the hub answered.
pub(super) fn status(error: &ApiError) -> Option<u16> {
    match error {
        ApiError::RequestError(cause) => match **cause {
            ureq::Error::StatusCode(status) => Some(status),
            _ => None,
        },
        _ => None,
    }
}
