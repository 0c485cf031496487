//! Logs, traces and their propagation between services.
