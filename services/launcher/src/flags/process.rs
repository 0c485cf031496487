//! How the services run.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, value_parser};
use tracing::level_filters::LevelFilter;

use super::values::{Auto, Switch, count};

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Processes and logging")]
pub struct ProcessFlags {
    /// Run the three services in one process, in which nothing is restarted
    #[arg(long, env = "SUBLET_SINGLE_PROCESS", switch("off"))]
    pub single_process: bool,
    /// Restart a service that has not answered for this long
    #[arg(long, env = "SUBLET_HEALTH_TIMEOUT", value_name = "SECONDS", default_value = "30", value_parser = value_parser!(u16).range(2..))]
    pub health_timeout: u16,
    /// Kill an encoder that has borrowed the decoder's memory and sends no heartbeat for this long
    #[arg(long, env = "SUBLET_LEASE_TIMEOUT", value_name = "SECONDS", default_value = "10", value_parser = value_parser!(u16).range(1..))]
    pub lease_timeout: u16,
    /// Restart a decoder that has been in one step, or an encoder that has held that memory, for this long
    #[arg(long, env = "SUBLET_STEP_TIMEOUT", value_name = "SECONDS", default_value = "600", value_parser = value_parser!(u16).range(1..))]
    pub step_timeout: u16,
    /// How long running replies may continue after SIGTERM or SIGINT
    #[arg(long, env = "SUBLET_DRAIN_TIMEOUT", value_name = "SECONDS", default_value = "10")]
    drain_timeout: u16,
    /// Unload the models after this long with no request; the next one loads them again. -1 is never
    #[arg(long, env = "SUBLET_SLEEP_IDLE_SECONDS", value_name = "SECONDS", default_value = "-1", value_parser = count::<31_536_000>)]
    sleep_idle_seconds: Auto<u32>,
    /// 0 nothing, 1 errors, 2 warnings, 3 information, 4 and 5 debugging
    #[arg(long, alias = "log-verbosity", env = "LLAMA_ARG_LOG_VERBOSITY", value_name = "N", default_value = "3")]
    verbosity: u32,
    /// Append the log to this file too
    #[arg(long, env = "LLAMA_ARG_LOG_FILE", value_name = "FILE")]
    pub log_file: Option<PathBuf>,
}

impl ProcessFlags {
    pub fn drain(&self) -> Duration {
        Duration::from_secs(self.drain_timeout.into())
    }

    pub fn sleep_after(&self) -> Option<Duration> {
        self.sleep_idle_seconds.0.map(|seconds| Duration::from_secs(seconds.into()))
    }

    pub fn log_level(&self) -> LevelFilter {
        match self.verbosity {
            0 => LevelFilter::OFF,
            1 => LevelFilter::ERROR,
            2 => LevelFilter::WARN,
            3 => LevelFilter::INFO,
            _ => LevelFilter::DEBUG,
        }
    }
}
