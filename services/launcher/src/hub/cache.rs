//! Hugging Face's standard cache, which llama-server and the `hf` command share.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{env, fs};

use hf_hub::{Cache, Repo};

/// The variables that place the cache, strongest first, each with the path below it.
const PLACES: [(&str, &str); 6] = [
    ("LLAMA_CACHE", ""),
    ("HF_HUB_CACHE", ""),
    ("HUGGINGFACE_HUB_CACHE", ""),
    ("HF_HOME", "hub"),
    ("XDG_CACHE_HOME", "huggingface/hub"),
    ("HOME", ".cache/huggingface/hub"),
];

fn first_of(places: &[(&str, &str)]) -> Option<Cache> {
    let place = |(variable, below): &(&str, &str)| {
        std::path::absolute(Path::new(&env::var_os(variable).filter(|base| !base.is_empty())?).join(below)).ok()
    };
    places.iter().find_map(place).map(Cache::new)
}

pub(super) fn find() -> Option<Cache> {
    first_of(&PLACES)
}

/// The token of `hf auth login`. It stays under `HF_HOME` when only the cache is moved.
pub(super) fn saved_token() -> Option<String> {
    first_of(&PLACES[3..])?.token()
}

/// The downloaded files of `repo` by name, each from the latest snapshot that has it.
pub(super) fn files(cache: &Cache, repo: &Repo) -> BTreeMap<String, PathBuf> {
    let mut snapshots = entries(&cache.path().join(repo.folder_name()).join("snapshots"));
    snapshots.sort_by_key(|snapshot| snapshot.metadata().and_then(|metadata| metadata.modified()).ok());
    let mut found = BTreeMap::new();
    for snapshot in snapshots {
        let mut open = entries(&snapshot);
        while let Some(path) = open.pop() {
            if !path.is_file() {
                open.extend(entries(&path));
            } else if let Some(name) = path.strip_prefix(&snapshot).ok().and_then(Path::to_str) {
                found.insert(name.to_owned(), path.clone());
            }
        }
    }
    found
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}
