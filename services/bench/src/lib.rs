//! `sublet bench`: measures any OpenAI-compatible chat server by the client's clock, alone or against a second one.

mod address;
mod args;
mod error;
mod inputs;
mod measure;
mod prompts;
mod reply;
mod report;
mod runner;
mod sse;
mod statistics;
mod table;
mod target;
mod trial;
mod workload;

use std::io::{self, Write};

pub use args::Args;
pub use error::Error;

/// Takes the measures, with progress on standard error, and prints the report on standard output.
pub async fn run(args: Args) -> Result<(), Error> {
    let measures = measure::select(&args)?;
    let prompts = args.prompts.as_deref().map(prompts::read).transpose()?.unwrap_or_default();
    let targets = target::Target::all(&args)?;
    let report = runner::measure_all(&args, &targets, &measures, prompts).await?;
    let mut out = io::stdout().lock();
    let written = if args.json {
        serde_json::to_writer_pretty(&mut out, &report).map_err(io::Error::from).and_then(|()| writeln!(out))
    } else {
        write!(out, "{report}")
    };
    written.map_err(Error::Output)
}

/// Property tests take the same cases on every run, and write no files.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
