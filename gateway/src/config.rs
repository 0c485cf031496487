//! What the gateway is told at start.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use sublet_domain::TokenCount;
use sublet_sockets::Sockets;
use tokio::sync::watch;

use crate::Switchboard;

/// What the launcher knows of the services. The default stands for having no launcher.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Supervision {
    /// Whether it has yet to see every service healthy. Until then a death ends the instance, so health fails.
    pub starting: bool,
    /// How often each service has been restarted, by its name.
    pub restarts: BTreeMap<String, u64>,
}

/// The gateway's settings.
#[derive(Clone, Debug)]
pub struct Config {
    /// Where the decoder and the encoder listen.
    pub sockets: Sockets,
    /// The address or host name to listen on.
    pub host: String,
    /// The HTTP port.
    pub port: u16,
    /// The port for gRPC alone.
    pub grpc_port: GrpcPort,
    /// Whether an encoder runs.
    pub vision: bool,
    /// How videos are sampled, unless a request says otherwise.
    pub video: Video,
    /// Whether the flags turn thinking on, also in a dialect whose requests must ask for it.
    pub thinking: bool,
    /// The model's names in the API; replies carry the first. Without any, the model's file name.
    pub aliases: Vec<String>,
    /// The keys that callers may present. Without any, none is asked for.
    pub api_keys: Vec<String>,
    /// The origins of the web pages that may call. `*` is any, and `localhost` is none but the server's own.
    /// Without any, those on the browser's own machine may, or all if a key is asked for.
    pub cors_origins: Vec<String>,
    /// Serve both ports over TLS.
    pub tls: Option<TlsFiles>,
    /// The folder that `file://` pictures may come from.
    pub media_path: Option<PathBuf>,
    /// Whether picture URLs may point to loopback and private networks.
    pub allow_private_urls: bool,
    /// Whether `/slots` answers.
    pub slots_endpoint: bool,
    /// Whether `/metrics` answers.
    pub metrics: bool,
    /// Whether `/` serves the web page.
    pub page: bool,
    /// The launcher's latest word.
    pub supervision: watch::Receiver<Supervision>,
    /// How long a connection may make no progress in sending a request or taking a reply.
    pub timeout: Duration,
    /// How long replies under way may run on after a shutdown begins.
    pub drain: Duration,
    /// Whether, and how, the models are stopped while nobody uses them.
    pub sleep: Option<Sleep>,
    /// With several models, the way to them. The settings of a single model then count for nothing here.
    pub switchboard: Option<Switchboard>,
}

/// The flags for videos. What is not set follows Qwen's processor.
#[derive(Clone, Copy, Debug, Default)]
pub struct Video {
    /// Frames a second. Zero takes every frame.
    pub fps: Option<f64>,
    /// The most tokens of a video's frames.
    pub max_tokens: Option<TokenCount>,
    /// The time between timestamps, for a model that has no form of its own for them.
    pub timestamp_interval: Duration,
}

/// The gateway's way to have an idle decoder and encoder stopped.
#[derive(Clone, Debug)]
pub struct Sleep {
    /// How long they must have been idle.
    pub after: Duration,
    /// The launcher stops them when this turns true, and starts them when it turns false.
    pub wanted: watch::Sender<bool>,
}

/// Where gRPC is served, besides the HTTP port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GrpcPort {
    /// Nowhere.
    Off,
    /// On the port that the user has named.
    Given(u16),
    /// On this one, if it is free, and until another Sublet needs it.
    Spare(u16),
}

/// A server certificate, as PEM files.
#[derive(Clone, Debug)]
pub struct TlsFiles {
    /// The certificate chain.
    pub certificate: PathBuf,
    /// Its private key.
    pub key: PathBuf,
}
