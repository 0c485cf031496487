//! The OTLP exporter, set up by the standard `OTEL_*` variables.

use std::time::Duration;

use opentelemetry::KeyValue;
use opentelemetry::trace::TracerProvider;
use opentelemetry_otlp::SpanExporter;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider};
use tokio::runtime::{Builder, Runtime};

use crate::variables::{otlp, variable};
use crate::{Error, tls};

/// A dead collector may delay the exit by this much.
const LAST_EXPORT: Duration = Duration::from_secs(1);

/// Batches spans in a bounded queue, which drops what a slow or dead collector leaves in it.
pub(crate) struct Exporter {
    provider: SdkTracerProvider,
    /// Drives the gRPC connection, so that it outlives the service's runtime.
    runtime: Option<Runtime>,
}

impl Exporter {
    /// An exporter, if the environment names an endpoint.
    pub(crate) fn from_environment(service: &str) -> Result<Option<Self>, Error> {
        let Some(endpoint) = otlp("ENDPOINT") else { return Ok(None) };
        let is = |name, value: &str| variable(name).is_some_and(|set| set.eq_ignore_ascii_case(value));
        if is("OTEL_SDK_DISABLED", "true") || is("OTEL_TRACES_EXPORTER", "none") {
            return Ok(None);
        }
        // reqwest panics without a provider. An error only means that one is installed already.
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds without aws-lc")]
        let _ = rustls::crypto::ring::default_provider().install_default();

        let mut resource =
            Resource::builder().with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")));
        if variable("OTEL_SERVICE_NAME").is_none() {
            resource = resource.with_service_name(service.to_owned());
        }
        let runtime = Builder::new_multi_thread().worker_threads(1).thread_name("otlp").enable_all().build()?;
        let built = {
            let _inside = runtime.enter();
            match endpoint.to_ascii_lowercase().starts_with("https://") {
                true => tls::exporter(endpoint).map_err(|cause| cause.to_string()),
                false => SpanExporter::builder().build().map_err(|cause| cause.to_string()),
            }
        };
        match built {
            Ok(spans) => {
                let provider = SdkTracerProvider::builder().with_resource(resource.build()).with_batch_exporter(spans);
                Ok(Some(Self { provider: provider.build(), runtime: Some(runtime) }))
            }
            Err(error) => {
                runtime.shutdown_background();
                Err(Error::Exporter(error))
            }
        }
    }

    pub(crate) fn tracer(&self) -> SdkTracer {
        self.provider.tracer("sublet")
    }
}

impl Drop for Exporter {
    fn drop(&mut self) {
        if let Err(error) = self.provider.shutdown_with_timeout(LAST_EXPORT) {
            tracing::debug!("the last spans were not exported: {error}");
        }
        // A plain drop would panic inside another runtime.
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}
