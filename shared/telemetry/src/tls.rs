//! The way to an `https` collector, with the certificates that OpenTelemetry's variables name.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use hyper_rustls::HttpsConnector;
use hyper_util::client::legacy::connect::HttpConnector;
use opentelemetry_otlp::{SpanExporter, WithHttpConfig, WithTonicConfig};
use rustls::ClientConfig;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls_platform_verifier::Verifier;
use tonic::transport::Endpoint;

use crate::variables::otlp;

/// The specification's default.
const TIMEOUT_MS: u64 = 10_000;

type Outcome<T> = Result<T, Box<dyn Error>>;

/// Call it inside a tokio runtime.
pub(crate) fn exporter(endpoint: String) -> Outcome<SpanExporter> {
    let timeout = Duration::from_millis(otlp("TIMEOUT").and_then(|ms| ms.parse().ok()).unwrap_or(TIMEOUT_MS));
    let mut config = config()?;
    if !otlp("PROTOCOL").is_some_and(|protocol| protocol.eq_ignore_ascii_case("grpc")) {
        let client = reqwest::blocking::Client::builder().timeout(timeout).tls_backend_preconfigured(config).build()?;
        return Ok(SpanExporter::builder().with_http().with_http_client(client).build()?);
    }
    config.alpn_protocols = vec![b"h2".into()];
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    let endpoint = Endpoint::from_shared(endpoint)?.timeout(timeout);
    let channel = endpoint.connect_with_connector_lazy(HttpsConnector::from((tcp, config)));
    Ok(SpanExporter::builder().with_tonic().with_channel(channel).build()?)
}

fn config() -> Outcome<ClientConfig> {
    let crypto = CryptoProvider::get_default().ok_or("there is no provider of cryptography")?;
    let builder = ClientConfig::builder_with_provider(Arc::clone(crypto)).with_safe_default_protocol_versions()?;
    let trusted = otlp("CERTIFICATE").map(certificates).transpose()?.unwrap_or_default();
    let verifier = Verifier::new_with_extra_roots(trusted, Arc::clone(crypto))?;
    let builder = builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
    let Some((chain, key)) = otlp("CLIENT_CERTIFICATE").zip(otlp("CLIENT_KEY")) else {
        return Ok(builder.with_no_client_auth());
    };
    let key = PrivateKeyDer::from_pem_file(&key).map_err(|cause| format!("{key}: {cause}"))?;
    Ok(builder.with_client_auth_cert(certificates(chain)?, key)?)
}

fn certificates(path: String) -> Outcome<Vec<CertificateDer<'static>>> {
    let found: Result<Vec<_>, _> = CertificateDer::pem_file_iter(&path).and_then(Iterator::collect);
    let found = found.map_err(|cause| format!("{path}: {cause}"))?;
    if found.is_empty() { Err(format!("{path} holds no PEM certificate").into()) } else { Ok(found) }
}
