//! Hugging Face's standard cache, which llama-server and the `hf` command share.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::{env, io};

/// The variables that place the cache, strongest first, each with the path below it.
const PLACES: [(&str, &str); 6] = [
    ("LLAMA_CACHE", ""),
    ("HF_HUB_CACHE", ""),
    ("HUGGINGFACE_HUB_CACHE", ""),
    ("HF_HOME", "hub"),
    ("XDG_CACHE_HOME", "huggingface/hub"),
    ("HOME", ".cache/huggingface/hub"),
];

/// One repository's folder.
pub(super) struct Cache(PathBuf);

/// The downloaded files of one commit, by name.
pub(super) type Snapshot = BTreeMap<String, PathBuf>;

fn first_of(places: &[(&str, &str)]) -> Option<PathBuf> {
    places.iter().find_map(|(variable, below)| {
        std::path::absolute(Path::new(&env::var_os(variable).filter(|base| !base.is_empty())?).join(below)).ok()
    })
}

/// The token of `hf auth login`. It stays under `HF_HOME` when only the cache is moved.
pub(super) fn saved_token() -> Option<String> {
    let text = fs::read_to_string(first_of(&PLACES[3..])?.with_file_name("token")).ok()?;
    Some(text.trim().to_owned()).filter(|token| !token.is_empty())
}

impl Cache {
    pub fn of(repo: &str) -> Option<Self> {
        Some(Self(first_of(&PLACES)?.join(format!("models--{}", repo.replace('/', "--")))))
    }

    /// The repositories that have a folder.
    pub fn repos() -> Vec<String> {
        let folders = first_of(&PLACES).map(|place| entries(&place)).unwrap_or_default();
        let repo =
            |folder: &PathBuf| Some(folder.file_name()?.to_str()?.strip_prefix("models--")?.replacen("--", "/", 1));
        folders.iter().filter_map(repo).collect()
    }

    pub fn folder(&self) -> &Path {
        &self.0
    }

    /// Where the content with this tag lies.
    pub fn blob(&self, etag: &str) -> PathBuf {
        self.0.join("blobs").join(etag)
    }

    /// Keeps other processes from writing that blob until it is dropped. Calls `on_wait` if it must wait for one.
    pub fn lock(&self, etag: &str, on_wait: impl FnOnce()) -> io::Result<File> {
        fs::create_dir_all(self.0.join("blobs"))?;
        let lock = File::create(self.blob(etag).with_extension("lock"))?;
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            on_wait();
            lock.lock()?;
        }
        Ok(lock)
    }

    /// Puts a blob into a commit's snapshot. Any commit makes a new one, in which an unchanged file needs only this.
    pub fn link(&self, commit: &str, file: &str, etag: &str) -> io::Result<PathBuf> {
        let path = self.0.join("snapshots").join(commit).join(file);
        if !path.exists() {
            fs::create_dir_all(path.parent().unwrap_or(&path))?;
            let up = "../".repeat(2 + file.matches('/').count());
            // Another process may have made the same link meanwhile.
            std::os::unix::fs::symlink(format!("{up}blobs/{etag}"), &path)
                .or_else(|cause| if path.exists() { Ok(()) } else { Err(cause) })?;
            fs::create_dir_all(self.0.join("refs"))?;
            fs::write(self.0.join("refs/main"), commit)?;
        }
        Ok(path)
    }

    /// The latest first.
    pub fn snapshots(&self) -> Vec<Snapshot> {
        let mut folders = entries(&self.0.join("snapshots"));
        folders.sort_by_key(|folder| Reverse(folder.metadata().and_then(|metadata| metadata.modified()).ok()));
        folders.iter().map(|folder| snapshot(folder)).collect()
    }
}

fn snapshot(folder: &Path) -> Snapshot {
    let (mut found, mut open) = (Snapshot::new(), entries(folder));
    while let Some(path) = open.pop() {
        if !path.is_file() {
            open.extend(entries(&path));
        } else if let Some(name) = path.strip_prefix(folder).ok().and_then(Path::to_str) {
            found.insert(name.to_owned(), path.clone());
        }
    }
    found
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}
