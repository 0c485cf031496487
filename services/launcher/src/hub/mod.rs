//! Models from Hugging Face, for `--hf-repo`.

mod cache;
mod choice;
mod download;

use std::env;
use std::path::{Component, Path, PathBuf};

pub use choice::Reference;
use hf_hub::api::sync::{Api, ApiBuilder, ApiError};
use hf_hub::{Cache, Repo};

use crate::Error;
use crate::files::Files;
use crate::flags::SourceFlags;

/// The model and its encoder on disk, downloaded if need be. The cache alone serves when the hub cannot be reached.
pub fn fetch(reference: &Reference, flags: &SourceFlags) -> Result<Files, Error> {
    let fail = |problem: String| Error::Hub { reference: reference.to_string(), problem };
    let cache = cache::find().ok_or_else(|| fail("there is no place for the cache; set HF_HOME".into()))?;
    let repo = Repo::model(reference.repo.clone());
    let from_cache = || {
        let files = cache::files(&cache, &repo);
        let names: Vec<_> = files.keys().cloned().collect();
        gather(reference, flags, &names, |name| files.get(name).cloned().ok_or(format!("{name} is not downloaded")))
    };
    if flags.offline {
        return from_cache().map_err(|problem| fail(format!("--offline is set, and in the cache {problem}")));
    }

    let api = client(&cache, flags).map_err(|error| fail(explain(&error, &cache)))?;
    let remote = api.repo(repo.clone());
    let names: Vec<_> = match remote.info() {
        Ok(info) => info.siblings.into_iter().map(|file| file.rfilename).filter(|name| stays_inside(name)).collect(),
        Err(error) => {
            let problem = explain(&error, &cache);
            let files = from_cache().map_err(|_| fail(problem.clone()))?;
            tracing::warn!("using the cached copy of {reference}: {problem}");
            return Ok(files);
        }
    };
    let local = cache.repo(repo.clone());
    let get = |name: &str| {
        download::fetch(&api, &remote, &local, name).map_err(|error| format!("{name}: {}", explain(&error, &cache)))
    };
    gather(reference, flags, &names, get).map_err(fail)
}

/// Chooses among `names`, and has `get` bring each file.
fn gather(
    reference: &Reference,
    flags: &SourceFlags,
    names: &[String],
    get: impl Fn(&str) -> Result<PathBuf, String>,
) -> Result<Files, String> {
    let chosen = match &flags.hf_file {
        Some(file) => names.iter().map(String::as_str).find(|name| name == file),
        None => choice::model(names, reference.quant.as_deref()),
    };
    let chosen = chosen.ok_or_else(|| match choice::models(names).collect::<Vec<_>>().join(", ") {
        models if models.is_empty() => "there is no GGUF model".to_owned(),
        models => format!("there is no such model, only {models}"),
    })?;
    let mut parts = choice::parts(chosen).iter().map(|part| get(part)).collect::<Result<Vec<_>, _>>()?;
    let mmproj = choice::mmproj(names, chosen).filter(|_| flags.mmproj_auto && flags.mmproj.is_none());
    Ok(Files { model: parts.swap_remove(0), mmproj: mmproj.map(get).transpose()? })
}

fn client(cache: &Cache, flags: &SourceFlags) -> Result<Api, ApiError> {
    let token = flags.hf_token.clone().filter(|token| !token.is_empty()).or_else(cache::saved_token);
    let mut builder = ApiBuilder::from_cache(cache.clone()).with_token(token);
    let endpoint =
        ["MODEL_ENDPOINT", "HF_ENDPOINT"].iter().find_map(|name| env::var(name).ok().filter(|url| !url.is_empty()));
    if let Some(endpoint) = endpoint {
        builder = builder.with_endpoint(endpoint.trim_end_matches('/').to_owned());
    }
    builder.build()
}

fn stays_inside(name: &str) -> bool {
    Path::new(name).components().all(|part| matches!(part, Component::Normal(_)))
}

fn explain(error: &ApiError, cache: &Cache) -> String {
    match (download::status(error), error) {
        // The hub answers 401 for a repository that does not exist, too.
        (Some(status @ (401 | 403 | 404)), _) => {
            format!(
                "the hub answers {status}: check the name, and give --hf-token if the repository is private or gated"
            )
        }
        (_, ApiError::IoError(cause)) => {
            format!("{cause}; what has arrived is kept in {}, and the next start resumes", cache.path().display())
        }
        _ => error.to_string(),
    }
}
