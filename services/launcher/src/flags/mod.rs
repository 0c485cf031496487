//! The command line: llama-server's flags and variables, one file for each area.

mod adapters;
mod chat;
mod compute;
mod drafting;
mod embedding;
mod foreign;
mod layers;
mod memory;
mod models;
mod process;
mod rope;
mod sampling;
mod serving;
mod source;
mod spelling;
#[cfg(test)]
mod tests;
mod values;
mod vision;

use std::ffi::OsString;
use std::path::Path;
use std::{env, fs};

use clap::{Arg, ArgAction, Args, Command, CommandFactory, FromArgMatches, Parser, Subcommand};
use clap_complete::Shell;
pub use compute::WantedDevice;
pub use layers::{Layer, Speller};
pub use source::SourceFlags;
use spelling::Rewritten;
use sublet_sockets::Sockets;
pub use values::on_off;
pub use vision::{EncoderProcess, MmprojMode};

use crate::Error;

/// An inference server that fits vision, MTP and a long context on one GPU. It takes llama-server's flags.
#[derive(Parser, Debug)]
#[command(name = "sublet", version = version(), args_conflicts_with_subcommands = true, args_override_self = true)]
#[command(disable_help_subcommand = true, max_term_width = 120)]
#[command(after_help = "A flag shown with [=<on|off>] is a switch: write --jinja or --no-jinja.")]
struct Cli {
    #[command(subcommand)]
    task: Option<Task>,
    /// Print the script that completes flags in a shell; --completion-bash is short for bash, and so for zsh and fish
    #[arg(long, value_name = "SHELL")]
    completion: Option<Shell>,
    #[command(flatten)]
    flags: Flags,
}

fn version() -> String {
    format!("{} (commit {}, llama.cpp {})", env!("CARGO_PKG_VERSION"), env!("SUBLET_COMMIT"), sublet_llama::version())
}

/// What to do in place of launching everything.
#[derive(Subcommand, Debug)]
pub enum Task {
    /// Print the memory plan, and serve nothing
    Plan(PlanFlags),
    /// Measure an OpenAI-compatible chat server, or compare two
    Bench(Box<sublet_bench::Args>),
    /// Run only the HTTP and gRPC front end
    Gateway(ServiceFlags),
    /// Run only the language model
    Decoder(ServiceFlags),
    /// Run only the vision encoder
    Encoder(ServiceFlags),
}

#[derive(Args, Debug)]
pub struct PlanFlags {
    /// Print JSON, with sizes in bytes
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub flags: Flags,
}

#[derive(Args, Debug)]
pub struct ServiceFlags {
    /// Where the three services meet: a folder, or @name in the abstract socket namespace
    #[arg(long, env = "SUBLET_SOCKETS", value_name = "PLACE", required_unless_present = "encoder_listen")]
    pub sockets: Option<Sockets>,
    #[command(flatten)]
    pub flags: Flags,
}

/// The flags that the launcher and every service take.
#[derive(Args, Clone, Debug)]
pub struct Flags {
    #[command(flatten)]
    pub source: SourceFlags,
    #[command(flatten)]
    pub models: models::ModelsFlags,
    #[command(flatten)]
    pub serving: serving::ServingFlags,
    #[command(flatten)]
    pub memory: memory::MemoryFlags,
    #[command(flatten)]
    pub rope: rope::RopeFlags,
    #[command(flatten)]
    pub compute: compute::ComputeFlags,
    #[command(flatten)]
    pub vision: vision::VisionFlags,
    #[command(flatten)]
    pub drafting: drafting::DraftingFlags,
    #[command(flatten)]
    pub adapters: adapters::AdapterFlags,
    #[command(flatten)]
    pub chat: chat::ChatFlags,
    #[command(flatten)]
    pub sampling: sampling::SamplingFlags,
    #[command(flatten)]
    pub embedding: embedding::EmbeddingFlags,
    #[command(flatten)]
    pub process: process::ProcessFlags,
}

/// A parsed command line.
#[derive(Debug)]
pub struct Invocation {
    pub task: Option<Task>,
    launcher: Flags,
    completion: Option<Shell>,
    /// The flags and variables that were given and have no effect.
    pub ignored: Vec<String>,
}

impl Invocation {
    /// Parses the words after the program's name.
    pub fn parse(words: &[OsString]) -> Result<Self, Error> {
        let mut command = Cli::command().mut_args(describe).mut_subcommands(|task| task.mut_args(describe));
        command.build();
        let subcommand = words.first().and_then(|word| command.find_subcommand(word));
        let (task, words) = words.split_at(subcommand.is_some().into());
        let rewritten = match subcommand {
            // Its flags are its own, and the server's variables are nothing to it.
            Some(bench) if bench.get_name() == "bench" => Rewritten { words: words.to_vec(), ignored: Vec::new() },
            _ => spelling::rewrite(subcommand.unwrap_or(&command), words, |name| env::var(name).ok())?,
        };

        let words = ["sublet".into()].into_iter().chain(task.iter().cloned()).chain(rewritten.words);
        let cli = Cli::from_arg_matches(&command.try_get_matches_from(words)?)?;
        Ok(Self { task: cli.task, launcher: cli.flags, completion: cli.completion, ignored: rewritten.ignored })
    }

    /// The completion script, if one is asked for.
    pub fn completions(&self) -> Option<Vec<u8>> {
        let mut script = Vec::new();
        clap_complete::generate(self.completion?, &mut with_negations(Cli::command()), "sublet", &mut script);
        Some(script)
    }

    pub fn flags(&self) -> &Flags {
        match &self.task {
            None | Some(Task::Bench(_)) => &self.launcher,
            Some(Task::Plan(plan)) => &plan.flags,
            Some(Task::Gateway(service) | Task::Decoder(service) | Task::Encoder(service)) => &service.flags,
        }
    }
}

/// Adds the spellings that clap never sees, so that a shell offers them too.
fn with_negations(command: Command) -> Command {
    let switches = command.get_arguments().filter(|flag| flag.is_require_equals_set()).filter_map(Arg::get_long);
    let shorthands = spelling::SHORTHANDS.iter().filter_map(|(name, _)| name.strip_prefix("--"));
    let names: Vec<_> = switches.map(|name| format!("no-{name}")).chain(shorthands.map(String::from)).collect();
    command.args(names.into_iter().map(|name| Arg::new(name.clone()).long(name).action(ArgAction::SetTrue)))
}

/// Adds a flag's single-dash form to its help, and keeps the values of variables, which may be keys, out of it.
fn describe(flag: Arg) -> Arg {
    let short = spelling::SINGLE_DASH.iter().find(|(_, long)| flag.get_long() == Some(long));
    let help = short.zip(flag.get_help()).map(|((short, _), help)| format!("({short}) {help}"));
    let flag = flag.hide_env_values(true);
    match help {
        Some(help) => flag.help(help),
        None => flag,
    }
}

/// The text of the file that `flag` names, without the byte order mark that some editors write.
pub fn read_text(flag: &'static str, path: &Path) -> Result<String, Error> {
    let text = fs::read_to_string(path).map_err(|cause| Error::File { flag, path: path.into(), cause })?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}
