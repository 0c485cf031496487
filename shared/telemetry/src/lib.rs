//! Logs, traces and their propagation between services.

mod export;
mod propagation;
mod tls;
mod variables;

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::sync::OnceLock;

use opentelemetry::{Array, Value};
pub use propagation::{TRACE_ID_HEADER, follow_headers, name_trace, server_span, traced};
use tracing::{Level, Span};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::filter::{FilterExt, LevelFilter, Targets, filter_fn};
use tracing_subscriber::prelude::*;
use tracing_subscriber::{EnvFilter, fmt};

use crate::export::Exporter;

/// The variable that filters the log, in the syntax of `RUST_LOG`.
pub const LOG_VARIABLE: &str = "SUBLET_LOG";

static LOG_FILE: OnceLock<File> = OnceLock::new();

/// Libraries add only warnings. A failing export is retried in the background, and is no reason to fill the log.
fn default_filter(level: LevelFilter) -> String {
    format!("{},sublet={level},llama.cpp={level},opentelemetry=off", level.min(LevelFilter::WARN))
}

/// Telemetry could not start.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The log filter is wrong.
    #[error("{LOG_VARIABLE} is not a log filter such as `debug` or `info,sublet_decoder=trace`: {0}")]
    Filter(#[from] tracing_subscriber::filter::ParseError),
    /// The `OTEL_*` variables are wrong.
    #[error("cannot export traces as the OTEL_* variables ask: {0}")]
    Exporter(String),
    /// The exporter's thread could not start.
    #[error("cannot start the trace exporter: {0}")]
    Thread(#[from] io::Error),
    /// [`init`] was called twice.
    #[error("telemetry is already set up")]
    Repeated(#[from] tracing_subscriber::util::TryInitError),
}

/// Sends the last spans when dropped.
#[must_use = "dropping the guard stops the export of traces"]
pub struct Guard {
    _exporter: Option<Exporter>,
}

/// Logs to stderr and to `file` and, if an OTLP endpoint is set, exports spans as `service`, such as `sublet-decoder`.
///
/// [`LOG_VARIABLE`] overrides `level`. Call it once, inside or outside a tokio runtime.
pub fn init(service: &str, level: LevelFilter, file: Option<File>) -> Result<Guard, Error> {
    let filter = std::env::var(LOG_VARIABLE).ok().filter(|filter| !filter.is_empty());
    let filter = EnvFilter::try_new(filter.unwrap_or_else(|| default_filter(level)))?;
    // The log takes no spans, so without an endpoint they are disabled and cost nothing.
    let shown = fmt::layer().with_writer(io::stderr).with_ansi(io::stderr().is_terminal()).log_internal_errors(false);
    let file = file.map(|file| LOG_FILE.get_or_init(|| file));
    let filed = file.map(|file| fmt::layer().with_writer(move || file).with_ansi(false).log_internal_errors(false));
    let log = shown.and_then(filed).with_filter(filter.and(filter_fn(|item| item.is_event())));

    let exporter = Exporter::from_environment(service)?;
    // Only our own spans leave, and no log lines: those of the transport would trace the export itself.
    let spans = exporter.as_ref().map(|exporter| {
        tracing_opentelemetry::layer()
            .with_tracer(exporter.tracer())
            .with_location(false)
            .with_threads(false)
            .with_tracked_inactivity(false)
            .with_filter(Targets::new().with_target("sublet", Level::INFO).and(filter_fn(|item| item.is_span())))
    });
    tracing_subscriber::registry().with(log).with(spans).try_init()?;
    Ok(Guard { _exporter: exporter })
}

/// Writes the error that ends the process, whatever the log's level.
pub fn last_words(error: &dyn std::fmt::Display) {
    // One write, so that the line stays whole among those of other processes.
    let line = format!("error: {error}\n");
    let _ = io::stderr().write_all(line.as_bytes());
    let _ = LOG_FILE.get().map(|mut file| file.write_all(line.as_bytes()));
}

/// Sets an attribute that is a list, which `tracing`'s own fields cannot be.
pub fn record_list(span: &Span, name: &'static str, items: &[&'static str]) {
    span.set_attribute(name, Value::Array(Array::String(items.iter().map(|&item| item.into()).collect())));
}
