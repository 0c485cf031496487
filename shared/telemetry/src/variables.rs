//! OpenTelemetry's environment variables.

/// An empty variable counts as unset.
pub(crate) fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// A setting of the exporter: that for traces, or else the general one.
pub(crate) fn otlp(setting: &str) -> Option<String> {
    let under = |prefix| variable(&format!("OTEL_EXPORTER_OTLP_{prefix}{setting}"));
    under("TRACES_").or_else(|| under(""))
}
