//! The command line.

use std::path::PathBuf;

use clap::builder::RangedU64ValueParser;

use crate::address::Address;

/// The longest side of a picture, which is held uncompressed while it is made.
pub const LARGEST_PICTURE: usize = 8192;
/// The longest prompt or reply.
pub const MOST_TOKENS: usize = 1 << 24;

/// Measure an OpenAI-compatible chat server, or compare two
#[derive(clap::Args, Debug)]
pub struct Args {
    /// The server: host:port, or a URL with or without /v1
    #[arg(value_name = "URL")]
    pub(crate) url: Address,
    /// A second server, which takes turns with the first on the same inputs
    #[arg(value_name = "URL2", conflicts_with = "compare_drafts")]
    pub(crate) second_url: Option<Address>,
    /// Take only these measures: decode-greedy, decode-sampled, clients, prompt, picture-SIZE, seen-picture,
    /// gap-prompt, gap-pictures, agents-cold, agents-warm, read, deep-greedy, deep-sampled, beside, unrelated,
    /// late-picture, or the groups decode, picture, gap, agents, deep. Those from read on may end in a depth of their
    /// own, as in read-131072
    #[arg(long, value_name = "MEASURES", value_delimiter = ',')]
    pub(crate) only: Vec<String>,
    /// Counted runs of each measure
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = between(1, 10_000))]
    pub(crate) runs: usize,
    /// Tokens in each reply of the decode, deep and clients measures
    #[arg(long, value_name = "N", default_value_t = 800, value_parser = between(2, MOST_TOKENS))]
    pub(crate) tokens: usize,
    /// Tokens in the long conversation, for the measures from read on
    #[arg(long, value_name = "N", default_value_t = 65_536, value_parser = between(1, MOST_TOKENS))]
    pub(crate) depth: usize,
    /// Requests at once in the clients and agents measures
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = between(1, 512))]
    pub(crate) clients: usize,
    /// Tokens in the prompts of the prompt and gap-prompt measures
    #[arg(long, value_name = "N", default_value_t = 8192, value_parser = between(1, MOST_TOKENS))]
    pub(crate) prompt_tokens: usize,
    /// Tokens in the system prompt that the agents share
    #[arg(long, value_name = "N", default_value_t = 24_000, value_parser = between(1, MOST_TOKENS))]
    pub(crate) system_tokens: usize,
    /// Sides of the new images, one measure for each
    #[arg(long, value_name = "PIXELS", value_delimiter = ',', default_value = "64,1024,2048")]
    #[arg(value_parser = between(1, LARGEST_PICTURE))]
    pub(crate) picture_sizes: Vec<usize>,
    /// Side of the image in the seen-picture measure
    #[arg(long, value_name = "PIXELS", default_value_t = 1024, value_parser = between(1, LARGEST_PICTURE))]
    pub(crate) seen_picture_size: usize,
    /// Side of the 16 images in the gap-pictures measure
    #[arg(long, value_name = "PIXELS", default_value_t = 512, value_parser = between(1, LARGEST_PICTURE))]
    pub(crate) gap_picture_size: usize,
    /// Your own prompts for the decode, deep and clients measures: one on each line, or JSON strings or chat bodies
    /// as lines or in an array
    #[arg(long, value_name = "FILE")]
    pub(crate) prompts: Option<PathBuf>,
    /// Alternate speculative decoding on and off, to learn whether it pays
    #[arg(long)]
    pub(crate) compare_drafts: bool,
    /// The bearer key; give it twice if the two servers differ
    #[arg(long, value_name = "KEY")]
    pub(crate) api_key: Vec<String>,
    /// The model to ask for; give it twice if the two servers differ
    #[arg(long, value_name = "NAME")]
    pub(crate) model: Vec<String>,
    /// Give up on a request after this long a silence
    #[arg(long, value_name = "SECONDS", default_value_t = 600, value_parser = between(1, 86_400))]
    pub(crate) timeout: usize,
    /// Print JSON with every sample, in place of the table
    #[arg(long)]
    pub(crate) json: bool,
}

fn between(least: usize, most: usize) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(least as u64..=most as u64)
}

#[cfg(test)]
impl Args {
    pub(crate) fn of(line: &str) -> Self {
        use clap::{Args, FromArgMatches};
        let command = Self::augment_args(clap::Command::new("bench").no_binary_name(true));
        Self::from_arg_matches(&command.try_get_matches_from(line.split(' ')).unwrap()).unwrap()
    }
}
