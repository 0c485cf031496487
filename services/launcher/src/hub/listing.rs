//! The models that are already on this machine: in the cache, or in a folder.

use std::collections::BTreeMap;
use std::path::Path;

use super::cache::Cache;
use super::choice::{self, Reference};
use super::{Bundle, Wanted, bundle};

/// Each downloaded model under llama-server's name for it, `USER/REPO:QUANT`, with the name of its file.
pub fn downloaded() -> Vec<(Reference, String)> {
    let mut found = BTreeMap::new();
    for repo in Cache::repos() {
        for snapshot in Cache::of(&repo).iter().flat_map(Cache::snapshots) {
            let names = Vec::from_iter(snapshot.into_keys());
            for quant in choice::models(&names).filter_map(|file| Some(stem(file).rsplit_once(['-', '.'])?.1)) {
                let file = choice::model(&names, Some(quant));
                if let Some(file) = file.filter(|file| choice::parts(file).iter().all(|part| names.contains(part))) {
                    found.entry(format!("{repo}:{}", quant.to_ascii_uppercase())).or_insert_with(|| file.to_owned());
                }
            }
        }
    }
    found.into_iter().filter_map(|(name, file)| Some((name.parse().ok()?, file))).collect()
}

/// Those of a folder's files that are models.
pub fn models_among(names: &[String]) -> impl Iterator<Item = &str> {
    choice::models(names)
}

/// The model of a `folder` with these files, if it holds one.
pub fn model_in(folder: &Path, names: &[String]) -> Option<Bundle> {
    let model = choice::model(names, None)?;
    let paths = |name: &str| Ok(choice::parts(name).iter().map(|part| folder.join(part)).collect());
    bundle(Wanted { table: true, head: true }, names, model, choice::mmproj(names, model), &paths).ok()
}

/// A model's file name without its extension and the number of its part.
pub fn stem(file: &str) -> &str {
    file.rsplit_once("-00001-of-").or_else(|| file.rsplit_once('.')).map_or(file, |(stem, _)| stem)
}
