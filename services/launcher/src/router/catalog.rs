//! The models on offer: those in the cache, those in `--models-dir`, and those of `--models-preset`.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::mem::take;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::preset::{self, GLOBAL, Section};
use crate::Error;
use crate::flags::{Flags, Invocation, Layer, SourceFlags, Speller, on_off, read_text};
use crate::hub::{self, Bundle, listing};

/// The models, by name.
pub struct Catalog(pub BTreeMap<String, Entry>);

/// How one model is run.
#[derive(Default)]
pub struct Entry {
    pub aliases: Vec<String>,
    /// By llama-server's names: `cache`, `models_dir` or `preset`.
    pub source: &'static str,
    /// Its files and its preset.
    pub own: Layer,
    /// Those under the server's own flags.
    pub words: Layer,
    /// Why these cannot be used, if they cannot.
    pub problem: Option<String>,
    /// Its file, if that is on this machine.
    pub path: Option<PathBuf>,
    pub has_mmproj: bool,
    pub loads_at_start: bool,
    /// Whether it is a download that a preset stands for.
    pub is_hidden: bool,
    hides_cached_copy: bool,
}

impl Catalog {
    /// `words` are the server's command line, and `flags` the same parsed.
    pub fn read(flags: &Flags, words: &[OsString]) -> Result<Self, Error> {
        let mut catalog = Self(listing::downloaded().into_iter().map(cached).collect());
        if let Some(folder) = &flags.models.models_dir {
            let unreadable = |cause| Error::File { flag: "--models-dir", path: folder.clone(), cause };
            catalog.0.extend(in_folder(folder).map_err(unreadable)?);
        }
        let mut speller = Speller::new();
        if let Some(path) = &flags.models.models_preset {
            let text = read_text("--models-preset", path)?;
            let applied = preset::parse(&text).and_then(|sections| catalog.apply(&sections, &mut speller));
            applied.map_err(|problem| Error::Flags(format!("{} (--models-preset): {problem}", path.display())))?;
        }
        if !speller.ignored.is_empty() {
            speller.ignored.sort();
            speller.ignored.dedup();
            tracing::warn!("these settings have no effect in a preset: {}", speller.ignored.join(", "));
        }
        let command_line = speller.command_line(words)?;
        for (name, entry) in &mut catalog.0 {
            entry.words = entry.own.clone().under(&command_line);
            match entry.flags() {
                Ok(flags) => entry.describe(flags),
                Err(problem) => {
                    tracing::warn!("the model {name:?} cannot be loaded: {problem}");
                    entry.problem = Some(problem);
                }
            }
        }
        let presets = catalog.0.values().filter(|entry| entry.source == "preset" && entry.hides_cached_copy);
        let hidden: Vec<_> = presets.filter_map(|entry| entry.path.clone()).collect();
        for entry in catalog.0.values_mut().filter(|entry| entry.source == "cache") {
            entry.is_hidden = entry.path.as_ref().is_some_and(|path| hidden.contains(path));
        }
        catalog.settle_names().map_err(Error::Flags)?;
        Ok(catalog)
    }

    /// Leaves each name to one model. A download gives way, since it may come long after the preset was written.
    fn settle_names(&mut self) -> Result<(), String> {
        let mut owners = BTreeMap::new();
        for (name, entry) in self.0.iter().filter(|(_, entry)| entry.source != "cache") {
            for called in entry.aliases.iter().chain([name]) {
                if let Some(other) = owners.insert(called.clone(), name.clone()).filter(|other| other != name) {
                    return Err(format!(
                        "the models {other:?} and {name:?} are both called {called:?}; remove an alias"
                    ));
                }
            }
        }
        self.0.retain(|name, entry| entry.source != "cache" || !owners.contains_key(name));
        let downloads = self.0.values_mut().filter(|entry| entry.source == "cache");
        downloads.for_each(|entry| entry.aliases.retain(|alias| !owners.contains_key(alias)));
        Ok(())
    }

    /// The name of the model that is called `wanted`.
    pub fn resolve(&self, wanted: &str) -> Option<&String> {
        let by_alias = || self.0.iter().find(|(_, entry)| entry.aliases.iter().any(|alias| alias == wanted));
        self.0.get_key_value(wanted).or_else(by_alias).map(|(name, _)| name)
    }

    /// A fault in one model's section is that model's alone.
    fn apply(&mut self, sections: &[Section], speller: &mut Speller) -> Result<(), String> {
        let (global, named): (Vec<_>, Vec<_>) = sections.iter().partition(|section| section.name == GLOBAL);
        let named: Vec<_> = named
            .into_iter()
            .map(|section| (self.resolve(section.name).map_or(section.name, String::as_str).to_owned(), section))
            .collect();
        for (name, _) in &named {
            self.0.entry(name.clone()).or_default().source = "preset";
        }
        for (name, entry) in &mut self.0 {
            let files = take(&mut entry.own);
            global
                .iter()
                .try_for_each(|section| entry.apply(section, speller).map_err(|cause| format!("[*]: {cause}")))?;
            entry.own = take(&mut entry.own).under(&files);
            let mut own = named.iter().filter(|(other, _)| other == name);
            entry.problem = own.try_for_each(|(_, section)| entry.apply(section, speller)).err();
        }
        Ok(())
    }
}

impl Entry {
    pub fn flags(&self) -> Result<Flags, String> {
        self.problem.clone().map_or(Ok(()), Err)?;
        // Clap follows its first line with hints for a terminal.
        let first_line = |error: Error| error.to_string().lines().next().unwrap_or_default().replace("error: ", "");
        let flags = Invocation::parse(&self.words.0).map_err(first_line)?.flags().clone();
        if flags.source.names_a_model() { Ok(flags) } else { Err("its preset has no model or hf-repo".into()) }
    }

    fn apply(&mut self, section: &Section, speller: &mut Speller) -> Result<(), String> {
        for &(key, value) in &section.settings {
            let is_on = || on_off(value).map_err(|problem| format!("{key}: {problem}"));
            match key {
                "load-on-startup" => self.loads_at_start = is_on()?,
                "dedup-cache-models" => self.hides_cached_copy = is_on()?,
                "stop-timeout" => speller.ignored.push(key.into()),
                _ => self.own = self.own.clone().under(&speller.setting(key, value).map_err(|it| it.to_string())?),
            }
        }
        Ok(())
    }

    fn describe(&mut self, flags: Flags) {
        self.aliases.extend(flags.serving.aliases());
        let source = SourceFlags { offline: true, ..flags.source };
        let downloaded = source.hf_repo.as_ref().and_then(|reference| hub::fetch(reference, &source, false).ok());
        let (path, mmproj) = downloaded.map(|files| (files.model, files.mmproj)).unzip();
        self.has_mmproj = source.mmproj_auto && source.mmproj.or(mmproj.flatten()).is_some();
        self.path = source.model.or(path);
    }
}

fn cached((reference, file): (hub::Reference, String)) -> (String, Entry) {
    let name = reference.to_string();
    // Unsloth's guides give its files' names with this prefix, which llama-server's list drops.
    let dynamic = reference.quant.filter(|quant| file.to_ascii_uppercase().contains(&format!("UD-{quant}")));
    let aliases = dynamic.map(|quant| format!("{}:UD-{quant}", reference.repo)).into_iter().collect();
    let own = Layer::default().with("hf-repo", &name).with("offline", "on");
    (name, Entry { aliases, source: "cache", own, ..Entry::default() })
}

/// A file is a model under its name. A subfolder is one too, and may hold an mmproj, an MTP head, an n-gram table and further parts.
fn in_folder(folder: &Path) -> io::Result<Vec<(String, Entry)>> {
    let entry = |own| Entry { source: "models_dir", own, ..Entry::default() };
    let (subfolders, files): (Vec<_>, Vec<_>) = names_in(folder)?.into_iter().partition(|it| folder.join(it).is_dir());
    let loose = listing::models_among(&files)
        .map(|file| (listing::stem(file).to_owned(), entry(Layer::default().with("model", folder.join(file)))));
    let bundled = subfolders.into_iter().filter_map(|name| {
        let folder = folder.join(&name);
        let Bundle { model, mmproj, table, head } = listing::model_in(&folder, &names_in(&folder).ok()?)?;
        let flags = [("model", Some(model)), ("mmproj", mmproj), ("model-draft", head)];
        let flags = flags.into_iter().filter_map(|(flag, path)| Some((flag, path?)));
        let flags = flags.chain(table.into_iter().map(|path| ("shard", path)));
        Some((name, entry(flags.fold(Layer::default(), |own, (flag, path)| own.with(flag, path)))))
    });
    Ok(loose.chain(bundled).collect())
}

fn names_in(folder: &Path) -> io::Result<Vec<String>> {
    let names = fs::read_dir(folder)?.flatten().filter_map(|entry| entry.file_name().into_string().ok());
    let mut names: Vec<_> = names.filter(|name| !name.starts_with('.')).collect();
    names.sort();
    Ok(names)
}
