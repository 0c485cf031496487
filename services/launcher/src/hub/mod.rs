//! Models from Hugging Face, for `--hf-repo`.

mod cache;
mod choice;
mod client;
mod download;
pub mod listing;

use std::collections::BTreeSet;
use std::env;
use std::path::{Component, Path, PathBuf};

use cache::Cache;
pub use choice::{Reference, parts};
use client::{Client, Failure};
use sublet_llama::Gguf;

use crate::Error;
use crate::flags::SourceFlags;

/// A model's first file, and its mmproj.
type Pair<T> = (T, Option<T>);

/// A model's first file, and the files that belong with it.
#[derive(Default)]
pub struct Bundle {
    pub model: PathBuf,
    pub mmproj: Option<PathBuf>,
    /// Every part of its n-gram table, if it lacks that.
    pub table: Vec<PathBuf>,
    /// Its MTP head, if it lacks one.
    pub head: Option<PathBuf>,
}

/// The files on disk, downloaded if need be. Whenever the hub fails, the cache serves if it can.
pub fn fetch(reference: &Reference, flags: &SourceFlags, wants_head: bool) -> Result<Bundle, Error> {
    let fail = |problem: String| Error::Hub { reference: reference.to_string(), problem };
    let cache =
        Cache::of(&reference.repo).ok_or_else(|| fail("there is no place for the cache; set HF_HOME".into()))?;
    let request = Request { reference, flags, wants_head, cache };
    if let Some(switch) = offline_switch(flags) {
        return request.cached(None).map_err(|problem| fail(format!("{switch} is set, and in the cache {problem}")));
    }
    let (problem, listed) = match request.list() {
        Ok((client, names, listed)) => match request.download(&client, &names, &listed) {
            Ok(files) => return Ok(files),
            Err(problem) => (problem, Some((names, listed))),
        },
        Err(problem) => (problem, None),
    };
    let files = request.cached(listed.as_ref()).map_err(|_| fail(problem.clone()))?;
    tracing::warn!("using the cached copy {}: {problem}", files.model.display());
    Ok(files)
}

/// Which companions a model is to get, if it lacks them.
struct Wanted {
    table: bool,
    head: bool,
}

/// Gets `model` and `mmproj`, and then those of `names` that make up for what the model's header shows it to lack.
/// `get` gives the paths of all of a file's parts.
fn bundle(
    wanted: Wanted,
    names: &[String],
    model: &str,
    mmproj: Option<&str>,
    get: &dyn Fn(&str) -> Result<Vec<PathBuf>, String>,
) -> Result<Bundle, String> {
    let first = |name: &str| get(name).map(|mut parts| parts.swap_remove(0));
    let (mmproj, path) = (mmproj.map(first).transpose()?, first(model)?);
    let table = choice::table(names, model).filter(|_| wanted.table);
    let head = choice::head(names, model).filter(|_| wanted.head);
    // A file that cannot be read is refused when it is loaded.
    let header = table.or(head).and_then(|_| Gguf::open(&path, &[]).ok());
    let table = table.filter(|_| header.as_ref().is_some_and(lacks_table)).map(get).transpose()?.unwrap_or_default();
    let head = head.filter(|_| header.as_ref().is_some_and(lacks_head)).map(first).transpose()?;
    Ok(Bundle { model: path, mmproj, table, head })
}

fn offline_switch(flags: &SourceFlags) -> Option<&'static str> {
    const VARIABLE: &str = "HF_HUB_OFFLINE";
    // The words that Hugging Face's own tools take for yes.
    let is_yes = |word: String| ["1", "on", "yes", "true"].iter().any(|yes| word.eq_ignore_ascii_case(yes));
    flags.offline.then_some("--offline").or_else(|| env::var(VARIABLE).is_ok_and(is_yes).then_some(VARIABLE))
}

struct Request<'a> {
    reference: &'a Reference,
    flags: &'a SourceFlags,
    wants_head: bool,
    cache: Cache,
}

impl Request<'_> {
    fn list(&self) -> Result<(Client, Vec<String>, Pair<String>), String> {
        let token = self.flags.hf_token.clone().filter(|token| !token.is_empty()).or_else(cache::saved_token);
        let client = Client::new(&self.reference.repo, token).map_err(|failure| self.explain(failure))?;
        let mut names = client.list().map_err(|failure| self.explain(failure))?;
        names.retain(|name| Path::new(name).components().all(|part| matches!(part, Component::Normal(_))));
        let model = self.model_among(&names)?;
        let chosen = (model.to_owned(), self.mmproj_among(&names, model).map(str::to_owned));
        Ok((client, names, chosen))
    }

    /// The mmproj comes first, so that a download that was cut off leaves no model that would be served without it.
    fn download(&self, client: &Client, names: &[String], (model, mmproj): &Pair<String>) -> Result<Bundle, String> {
        let get = |name: &str| {
            let part = |name: &String| {
                download::fetch(client, &self.cache, name)
                    .map_err(|failure| format!("{name}: {}", self.explain(failure)))
            };
            parts(name).iter().map(part).collect::<Result<Vec<_>, String>>()
        };
        bundle(self.wanted(), names, model, mmproj.as_deref(), &get)
    }

    /// If the hub has `listed` what it has, only that model will do, and only with its mmproj and its table. A head
    /// that is not there costs only speed.
    fn cached(&self, listed: Option<&(Vec<String>, Pair<String>)>) -> Result<Bundle, String> {
        let snapshots = self.cache.snapshots();
        let mut names = Vec::from_iter(BTreeSet::from_iter(snapshots.iter().flat_map(|files| files.keys().cloned())));
        // The parts of a split model must be of one commit.
        let path = |name: &str| {
            let whole = snapshots.iter().find(|files| parts(name).iter().all(|part| files.contains_key(part)));
            whole
                .map(|files| Vec::from_iter(parts(name).iter().map(|part| files[part].clone())))
                .ok_or_else(|| format!("{name} is not downloaded in full"))
        };
        let model = listed.map_or_else(|| self.model_among(&names), |(_, (model, _))| Ok(model.as_str()))?.to_owned();
        names.extend(listed.and_then(|(all, _)| choice::table(all, &model)).map(str::to_owned));
        let mmproj = self.mmproj_among(&names, &model).or(listed.and_then(|(_, (_, mmproj))| mmproj.as_deref()));
        bundle(self.wanted(), &names, &model, mmproj, &path)
    }

    fn wanted(&self) -> Wanted {
        Wanted { table: self.flags.shard.is_empty(), head: self.wants_head }
    }

    fn model_among<'a>(&self, names: &'a [String]) -> Result<&'a str, String> {
        let chosen = match &self.flags.hf_file {
            Some(file) => names.iter().map(String::as_str).find(|name| name == file),
            None => choice::model(names, self.reference.quant.as_deref()),
        };
        chosen.ok_or_else(|| match choice::models(names).collect::<Vec<_>>().join(", ") {
            models if models.is_empty() => "there is no GGUF model".to_owned(),
            models => format!("there is no such model, only {models}"),
        })
    }

    fn mmproj_among<'a>(&self, names: &'a [String], model: &str) -> Option<&'a str> {
        choice::mmproj(names, model).filter(|_| self.flags.mmproj_auto && self.flags.mmproj.is_none())
    }

    fn explain(&self, failure: Failure) -> String {
        match failure {
            Failure::Disk(cause) => format!(
                "{cause}; what has arrived is kept in {}, and the next start resumes",
                self.cache.folder().display()
            ),
            failure => failure.to_string(),
        }
    }
}

fn lacks_table(model: &Gguf) -> bool {
    let architecture = model.text("general.architecture").unwrap_or_default();
    model.has(&format!("{architecture}.ple.layers")) && !model.tensors().contains_key("per_layer_token_embd.weight")
}

fn lacks_head(model: &Gguf) -> bool {
    !model.tensors().keys().any(|name| name.contains(".nextn."))
}
