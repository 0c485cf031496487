//! The vision encoder.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use sublet_domain::VideoSampling;

use super::values::{Auto, count};

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Vision")]
pub struct VisionFlags {
    /// `lease` (or --mmproj-gpu-swap) borrows the decoder's memory for each image; `stream` borrows less, and
    /// passes the weights through it; `resident` has its own; `cpu` uses no GPU; `auto` keeps the most context
    #[arg(long, env = "SUBLET_MMPROJ_MODE", value_name = "MODE", default_value = "auto")]
    pub mmproj_mode: MmprojMode,
    /// Whether the encoder has its `own` process, or the `decoder`'s; `auto` takes that if it leaves more context
    #[arg(long, env = "SUBLET_ENCODER_PROCESS", value_name = "WHOSE", default_value = "auto")]
    pub encoder_process: EncoderProcess,
    /// Minimum tokens of an image; auto is the model's own limit
    #[arg(long, env = "LLAMA_ARG_IMAGE_MIN_TOKENS", value_name = "N", default_value = "auto", value_parser = count::<{ 1 << 16 }>)]
    pub image_min_tokens: Auto<u32>,
    /// Maximum tokens of an image; auto is the model's own limit
    #[arg(long, env = "LLAMA_ARG_IMAGE_MAX_TOKENS", value_name = "N", default_value = "auto", value_parser = count::<{ 1 << 16 }>)]
    pub image_max_tokens: Auto<u32>,
    /// The frames a second to take from a video; 0 takes every frame [default: 2]
    #[arg(long, env = "LLAMA_ARG_VIDEO_FPS", value_name = "N", value_parser = frame_rate)]
    pub video_fps: Option<f64>,
    /// Maximum tokens of a video's frames; auto is 12288, or half of the context if that is less
    #[arg(long, env = "SUBLET_VIDEO_MAX_TOKENS", value_name = "N", default_value = "auto", value_parser = count::<{ VideoSampling::MOST_TOKENS }>)]
    pub video_max_tokens: Auto<u32>,
    /// The time between a video's timestamps, or 0 for none. Qwen3-VL and later get one before each pair of frames
    #[arg(long, env = "LLAMA_ARG_VIDEO_TIMESTAMP_INTERVAL", value_name = "MS", default_value = "5000")]
    pub video_timestamp_interval: u32,
    /// RAM for cached image embeddings [default: 512]
    #[arg(long, env = "SUBLET_IMAGE_CACHE", value_name = "MiB")]
    pub image_cache: Option<u32>,
    /// Use the encoder at https://HOST:PORT, and start none
    #[arg(long, env = "SUBLET_ENCODER", value_name = "URL", value_parser = host_and_port)]
    pub encoder: Option<String>,
    /// For `sublet encoder`: serve other machines on this address, with memory of its own and no lease
    #[arg(long, env = "SUBLET_ENCODER_LISTEN", value_name = "HOST:PORT")]
    pub encoder_listen: Option<String>,
    /// The PEM certificate and key that a remote encoder and its users share
    #[arg(long, env = "SUBLET_ENCODER_IDENTITY", value_name = "FILE")]
    pub encoder_identity: Option<PathBuf>,
}

/// llama-server also takes a negative rate for every frame.
fn frame_rate(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|rate: &f64| rate.is_finite()).map(|rate| rate.max(0.0)).ok_or("expected a number")
}

fn host_and_port(url: &str) -> Result<String, &'static str> {
    let url = url.parse::<http::Uri>().ok().filter(|url| url.scheme_str() == Some("https") && url.path() == "/");
    let address = url.and_then(|url| Some(format!("{}:{}", url.host()?, url.port_u16().unwrap_or(443))));
    address.ok_or("expected https://HOST:PORT")
}

/// In whose process the encoder runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum EncoderProcess {
    Auto,
    Own,
    Decoder,
}

/// Where the encoder's weights and scratch live.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum MmprojMode {
    Auto,
    Lease,
    Stream,
    Resident,
    Cpu,
}
