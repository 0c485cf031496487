//! llama-server's way of writing flags, rewritten to the `--name=value` words that clap reads.

use std::ffi::OsString;

use clap::{Arg, Command};

use super::foreign;
use crate::Error;

/// Several letters behind one dash, which clap would read as a bundle of short flags.
pub(super) const SINGLE_DASH: &[(&str, &str)] = &[
    ("-cmoe", "cpu-moe"),
    ("-cram", "cache-ram"),
    ("-ctk", "cache-type-k"),
    ("-ctkd", "cache-type-k-draft"),
    ("-ctv", "cache-type-v"),
    ("-ctvd", "cache-type-v-draft"),
    ("-ctxcp", "ctx-checkpoints"),
    ("-dev", "device"),
    ("-fa", "flash-attn"),
    ("-fit", "fit"),
    ("-fitc", "fit-ctx"),
    ("-fitt", "fit-target"),
    ("-hf", "hf-repo"),
    ("-hff", "hf-file"),
    ("-hfr", "hf-repo"),
    ("-hft", "hf-token"),
    ("-lm", "load-mode"),
    ("-lv", "verbosity"),
    ("-md", "model-draft"),
    ("-mm", "mmproj"),
    ("-ncmoe", "n-cpu-moe"),
    ("-ngl", "gpu-layers"),
    ("-np", "parallel"),
    ("-ot", "override-tensor"),
    ("-rea", "reasoning"),
    ("-tb", "threads-batch"),
    ("-to", "timeout"),
    ("-ub", "ubatch-size"),
];

/// Words that stand for another flag with a value: older spellings, and those of forks.
pub(super) const SHORTHANDS: &[(&str, &str)] = &[
    ("--completion-bash", "--completion=bash"),
    ("--completion-fish", "--completion=fish"),
    ("--completion-zsh", "--completion=zsh"),
    ("--direct-io", "--load-mode=dio"),
    ("--log-disable", "--verbosity=0"),
    ("--log-verbose", "--verbosity=5"),
    ("--mmproj-gpu-swap", "--mmproj-mode=lease"),
    ("--mmproj-host-weights", "--mmproj-mode=stream"),
    ("--mmproj-offload", "--mmproj-mode=resident"),
    ("--mmproj-vram-swap", "--mmproj-mode=lease"),
    ("--no-mmproj", "--mmproj-auto=off"),
    ("--no-mmproj-offload", "--mmproj-mode=cpu"),
    ("--usage", "--help"),
    ("--verbose", "--verbosity=5"),
    ("-dio", "--load-mode=dio"),
    ("-v", "--verbosity=5"),
];

/// A command line as clap reads it.
pub(super) struct Rewritten {
    pub words: Vec<OsString>,
    /// The flags that were dropped because they change nothing here.
    pub ignored: Vec<String>,
}

/// Rewrites `words` for `command`. `variable` reads the environment.
pub(super) fn rewrite(
    command: &Command,
    words: &[OsString],
    variable: impl Fn(&str) -> Option<String>,
) -> Result<Rewritten, Error> {
    let first = negated_by_environment(command, |name| variable(name).is_some());
    let mut out = Rewritten { words: first, ignored: foreign::in_environment(&variable)? };
    let mut words = words.iter().peekable();
    while let Some(word) = words.next() {
        let Some(text) = word.to_str().filter(|text| text.starts_with('-')) else {
            out.words.push(word.clone());
            continue;
        };
        let (name, attached) = text.split_once('=').map_or((text, None), |(name, value)| (name, Some(value)));
        let name = if name.starts_with("--") { name.replace('_', "-") } else { name.to_owned() };

        if let Some(flag) = find(command, &name) {
            let value = match attached {
                Some(value) => Some(value.into()),
                None if !flag.get_action().takes_values() || is_switch(flag) => None,
                None if has_optional_value(flag) => {
                    words.next_if(|next| !next.as_encoded_bytes().starts_with(b"-")).cloned()
                }
                // Whatever follows is the value, even `-1`. If nothing does, clap says what is missing.
                None => words.next().cloned(),
            };
            out.words.push(spell(flag, value));
        } else if let Some((_, meaning)) = SHORTHANDS.iter().find(|(short, _)| *short == text.replace('_', "-")) {
            out.words.push(meaning.into());
        } else if let Some(flag) = negated(command, &name).filter(|_| attached.is_none()) {
            out.words.push(spell(flag, Some("off".into())));
        } else if let Some(flag) = foreign::by_name(&name) {
            let follows = flag.takes_value && attached.is_none();
            let value = if follows { words.next().and_then(|value| value.to_str()) } else { attached };
            flag.allow(&name, value)?;
            out.ignored.push(name);
        } else if name.starts_with("--") {
            // Clap suggests the nearest flag.
            out.words.push(name.into());
        } else {
            return Err(Error::Flags(format!("unknown flag {name:?}; see --help")));
        }
    }
    Ok(out)
}

pub(super) fn find<'a>(command: &'a Command, name: &str) -> Option<&'a Arg> {
    let single_dash = SINGLE_DASH.iter().find(|(short, _)| *short == name).map(|(_, long)| *long);
    let long = single_dash.or(name.strip_prefix("--"));
    command.get_arguments().find(|flag| match long {
        Some(long) => flag.get_long() == Some(long) || flag.get_all_aliases().is_some_and(|all| all.contains(&long)),
        None => flag.get_short().is_some_and(|letter| name == format!("-{letter}")),
    })
}

/// The switch that `--no-NAME` turns off.
pub(super) fn negated<'a>(command: &'a Command, name: &str) -> Option<&'a Arg> {
    find(command, &format!("--{}", name.strip_prefix("--no-")?)).filter(|flag| is_switch(flag))
}

/// `LLAMA_ARG_NO_X` turns a switch off whatever its value. These go first, so the command line still wins.
fn negated_by_environment(command: &Command, is_set: impl Fn(&str) -> bool) -> Vec<OsString> {
    let is_negated = |flag: &&Arg| {
        let name = flag.get_env().and_then(|name| name.to_str()?.strip_prefix("LLAMA_ARG_"));
        is_switch(flag) && name.is_some_and(|name| is_set(&format!("LLAMA_ARG_NO_{name}")))
    };
    command.get_arguments().filter(is_negated).map(|flag| spell(flag, Some("off".into()))).collect()
}

pub(super) fn is_switch(flag: &Arg) -> bool {
    flag.is_require_equals_set()
}

fn has_optional_value(flag: &Arg) -> bool {
    flag.get_num_args().is_some_and(|range| range.min_values() == 0)
}

fn spell(flag: &Arg, value: Option<OsString>) -> OsString {
    let mut word = OsString::from(format!("--{}", flag.get_long().unwrap_or_default()));
    if let Some(value) = value {
        word.push("=");
        word.push(value);
    }
    word
}
