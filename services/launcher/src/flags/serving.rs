//! Where the server listens, and for whom.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, value_parser};
use sublet_gateway::{Config, GrpcPort, Supervision, TlsFiles};
use sublet_sockets::Sockets;
use tokio::sync::watch;

use super::read_text;
use super::values::Switch;
use crate::Error;

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Serving")]
pub struct ServingFlags {
    /// The addresses to listen on, with commas between
    #[arg(long, env = "LLAMA_ARG_HOST", default_value = "127.0.0.1")]
    host: String,
    /// The HTTP port
    #[arg(long, env = "LLAMA_ARG_PORT", default_value = "8080", value_parser = value_parser!(u16).range(1..))]
    port: u16,
    /// A port for gRPC alone; the HTTP port serves it too [default: that port plus one, while it is free]
    #[arg(long, env = "SUBLET_GRPC_PORT", value_name = "PORT|off", value_parser = grpc_port)]
    grpc_port: Option<GrpcPort>,
    /// The model's names in the API, with commas between [default: its file name]
    #[arg(short, long, env = "LLAMA_ARG_ALIAS", value_name = "NAMES", value_delimiter = ',')]
    alias: Vec<String>,
    /// Keys that callers must present, with commas between
    #[arg(long, env = "LLAMA_API_KEY", value_name = "KEYS", value_delimiter = ',')]
    api_key: Vec<String>,
    /// A file with one key a line
    #[arg(long, env = "LLAMA_ARG_API_KEY_FILE", value_name = "FILE")]
    api_key_file: Option<PathBuf>,
    /// The web pages that may call, with commas between: origins, * for any, or localhost for none
    /// [default: loopback pages, or any if there is a key]
    #[arg(long, env = "LLAMA_ARG_CORS_ORIGINS", value_name = "ORIGINS", value_delimiter = ',')]
    cors_origins: Vec<String>,
    /// Serve TLS with this PEM certificate chain
    #[arg(long, env = "LLAMA_ARG_SSL_CERT_FILE", value_name = "FILE", requires = "ssl_key_file")]
    ssl_cert_file: Option<PathBuf>,
    /// The certificate's PEM private key
    #[arg(long, env = "LLAMA_ARG_SSL_KEY_FILE", value_name = "FILE", requires = "ssl_cert_file")]
    ssl_key_file: Option<PathBuf>,
    /// Allow file:// media from this folder
    #[arg(long, value_name = "FOLDER")]
    media_path: Option<PathBuf>,
    /// Allow media URLs that point to loopback and private networks
    #[arg(long, env = "LLAMA_ARG_MEDIA_ALLOW_PRIVATE_URLS", switch("off"))]
    media_allow_private_urls: bool,
    /// Answer GET /slots
    #[arg(long, env = "LLAMA_ARG_ENDPOINT_SLOTS", switch("on"))]
    slots: bool,
    /// Answer GET /metrics, for Prometheus
    #[arg(long, env = "LLAMA_ARG_ENDPOINT_METRICS", switch("off"))]
    metrics: bool,
    /// Serve the web UI at /
    #[arg(long, visible_alias = "webui", env = "LLAMA_ARG_UI", switch("on"))]
    ui: bool,
    /// How many requests may wait for a slot; more get a 429
    #[arg(long, env = "SUBLET_MAX_QUEUE", value_name = "N", default_value = "256", value_parser = value_parser!(u32).range(1..=65_536))]
    pub max_queue: u32,
    /// Close a connection that makes no progress for this long
    #[arg(long, env = "LLAMA_ARG_TIMEOUT", value_name = "SECONDS", default_value = "600", value_parser = value_parser!(u32).range(1..))]
    timeout: u32,
}

impl ServingFlags {
    pub fn config(&self, sockets: &Sockets, vision: bool, thinking: bool, drain: Duration) -> Result<Config, Error> {
        let grpc_port = self.grpc_port.or(self.port.checked_add(1).map(GrpcPort::Spare));
        let tls = self.ssl_cert_file.clone().zip(self.ssl_key_file.clone());
        Ok(Config {
            host: self.host.clone(),
            port: self.port,
            grpc_port: grpc_port.filter(|port| *port != GrpcPort::Given(self.port)).unwrap_or(GrpcPort::Off),
            vision,
            video: Default::default(),
            thinking,
            aliases: self.aliases(),
            api_keys: self.keys()?,
            cors_origins: filled(self.cors_origins.iter().map(String::as_str)),
            tls: tls.map(|(certificate, key)| TlsFiles { certificate, key }),
            media_path: self.media_path.clone(),
            allow_private_urls: self.media_allow_private_urls,
            slots_endpoint: self.slots,
            metrics: self.metrics,
            page: self.ui,
            supervision: watch::channel(Supervision::default()).1,
            timeout: Duration::from_secs(self.timeout.into()),
            drain,
            sleep: None,
            switchboard: None,
            sockets: sockets.clone(),
        })
    }

    pub fn aliases(&self) -> Vec<String> {
        filled(self.alias.iter().map(String::as_str))
    }

    fn keys(&self) -> Result<Vec<String>, Error> {
        let file = self.api_key_file.as_deref().map(|path| read_text("--api-key-file", path)).transpose()?;
        let lines = file.iter().flat_map(|text| text.lines()).filter(|line| !line.starts_with('#'));
        let keys = filled(self.api_key.iter().map(String::as_str).chain(lines));
        // An unset shell variable or an empty file must not open the server to everyone.
        if keys.is_empty() && (file.is_some() || !self.api_key.is_empty()) {
            return Err(Error::Flags("--api-key or --api-key-file is set, but holds no key".into()));
        }
        Ok(keys)
    }
}

fn grpc_port(text: &str) -> Result<GrpcPort, &'static str> {
    match text.parse() {
        Ok(port @ 1..) => Ok(GrpcPort::Given(port)),
        _ if text.eq_ignore_ascii_case("off") => Ok(GrpcPort::Off),
        _ => Err("expected a port from 1 to 65535, or off"),
    }
}

fn filled<'a>(items: impl Iterator<Item = &'a str>) -> Vec<String> {
    items.map(str::trim).filter(|item| !item.is_empty()).map(String::from).collect()
}
