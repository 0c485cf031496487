//! A model's command line, put together from its files, its preset and the server's own flags.

use std::ffi::OsString;

use clap::{Arg, Command, CommandFactory};

use super::spelling::{self, Rewritten};
use super::values::on_off;
use super::{Cli, foreign};
use crate::Error;

/// The flags that all models share, and that a preset therefore cannot set.
const OF_THE_SERVER: &str = "host port grpc-port api-key api-key-file ssl-cert-file ssl-key-file cors-origins metrics ui \
                             single-process models-dir models-preset models-max models-autoload";

/// Flags, each as the one word `--name=value`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Layer(pub Vec<OsString>);

/// Reads the other ways of writing flags.
pub struct Speller {
    command: Command,
    /// The settings that have been dropped, since they have no effect.
    pub ignored: Vec<String>,
}

impl Layer {
    pub fn with(mut self, flag: &str, value: impl Into<OsString>) -> Self {
        self.0.push([format!("--{flag}=").into(), value.into()].into_iter().collect());
        self
    }

    /// A flag of `upper` takes the place of the same one here, even if it is a list.
    pub fn under(mut self, upper: &Self) -> Self {
        self.0.retain(|word| upper.0.iter().all(|other| name_in(other) != name_in(word)));
        self.0.extend_from_slice(&upper.0);
        self
    }

    /// For callers to see.
    pub fn without_secrets(&self) -> Vec<String> {
        let shown = self.0.iter().filter(|word| name_in(word) != "hf-token");
        shown.map(|word| word.to_string_lossy().into_owned()).collect()
    }
}

fn name_in(word: &OsString) -> String {
    word.to_string_lossy().trim_start_matches('-').split('=').next().unwrap_or_default().to_owned()
}

impl Speller {
    pub fn new() -> Self {
        let mut command = Cli::command();
        command.build();
        Self { command, ignored: Vec::new() }
    }

    pub fn command_line(&self, words: &[OsString]) -> Result<Layer, Error> {
        Ok(Layer(spelling::rewrite(&self.command, words, |_| None)?.words))
    }

    /// A preset's `key = value`. The key is a flag's name without its dashes, or its variable.
    pub fn setting(&mut self, key: &str, value: &str) -> Result<Layer, Error> {
        let unknown = || Error::Flags(format!("unknown setting {key:?}; see --help"));
        let spelled = [format!("--{}", key.replace('_', "-")), format!("-{key}")];
        let mut names = self.flag_of_variable(key).into_iter().chain(spelled);
        let (name, takes_value) =
            names.find_map(|name| self.takes_value(&name).map(|takes| (name, takes))).ok_or_else(unknown)?;
        let word = if takes_value {
            Some(format!("{name}={value}"))
        } else if on_off(value).map_err(|problem| Error::Flags(format!("{key}: {problem}")))? {
            Some(name)
        } else {
            let opposite =
                name.strip_prefix("--no").map_or_else(|| format!("--no{}", &name[1..]), |on| format!("-{on}"));
            Some(opposite).filter(|opposite| self.takes_value(opposite) == Some(false) || self.is_switch(opposite))
        };
        let words = Vec::from_iter(word.map(OsString::from));
        let Rewritten { mut words, ignored } = spelling::rewrite(&self.command, &words, |_| None)?;
        let is_shared = |word: &mut OsString| OF_THE_SERVER.split(' ').any(|flag| flag == name_in(word));
        self.ignored.extend(ignored.into_iter().chain(words.extract_if(.., is_shared).map(|word| name_in(&word))));
        Ok(Layer(words))
    }

    fn flag_of_variable(&self, variable: &str) -> Option<String> {
        let has = |flag: &&Arg, variable: &str| flag.get_env().is_some_and(|name| name == variable);
        let long = |variable: &str| self.command.get_arguments().find(|flag| has(flag, variable))?.get_long();
        let negated = || long(&format!("LLAMA_ARG_{}", variable.strip_prefix("LLAMA_ARG_NO_")?));
        let foreign =
            || foreign::all().find(|flag| flag.variable().is_some_and(|name| name == variable))?.names().next();
        let ours = long(variable).map(|long| format!("--{long}")).or_else(|| Some(format!("--no-{}", negated()?)));
        ours.or_else(|| foreign().map(String::from))
    }

    /// None if no flag has this name.
    fn takes_value(&self, name: &str) -> Option<bool> {
        let is_shorthand = spelling::SHORTHANDS.iter().any(|(short, _)| *short == name);
        match spelling::find(&self.command, name) {
            Some(flag) => flag.get_action().takes_values().then_some(true),
            None if is_shorthand || spelling::negated(&self.command, name).is_some() => Some(false),
            None => foreign::by_name(name).map(|flag| flag.takes_value),
        }
    }

    fn is_switch(&self, name: &str) -> bool {
        spelling::find(&self.command, name).is_some_and(spelling::is_switch)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_setting_is_a_long_name_or_a_short_one_or_a_variable() {
        let mut speller = Speller::new();
        for (key, value, words) in [
            ("n-gpu-layers", "8", "--gpu-layers=8"),
            ("ngl", "8", "--gpu-layers=8"),
            ("c", "512", "--ctx-size=512"),
            ("rope-scale", "4", "--rope-scale=4"),
            ("LLAMA_ARG_CACHE_RAM", "0", "--cache-ram=0"),
            ("LLAMA_ARG_NO_MMAP", "1", "--mmap=off"),
            ("jinja", "false", "--jinja=false"),
            ("no-mmap", "true", "--mmap=off"),
            ("no-mmap", "false", "--mmap"),
            ("mmproj-offload", "false", "--mmproj-mode=cpu"),
            ("no-mmproj", "false", ""),
            ("cont-batching", "true", ""),
            ("port", "9", ""),
        ] {
            assert_eq!(speller.setting(key, value).unwrap().without_secrets().join(" "), words, "{key}");
        }
        assert_eq!(speller.ignored, ["--cont-batching", "port"]);
        for (key, value) in [("ctx-sise", "5"), ("help", "1"), ("no-mmap", "perhaps"), ("rpc", "host:1")] {
            assert!(speller.setting(key, value).unwrap_err().to_string().contains(key), "{key}");
        }
    }
}
