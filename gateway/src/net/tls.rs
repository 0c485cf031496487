//! TLS through rustls.

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use rustls::ServerConfig;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::TlsAcceptor;

use super::Protocol;
use crate::{Error, TlsFiles};

#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds without aws-lc")]
pub fn crypto() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

pub(super) fn acceptor(files: &TlsFiles, protocol: Protocol) -> Result<TlsAcceptor, Error> {
    let bad_certificate = |cause: &dyn Display| unusable("--ssl-cert-file", &files.certificate, cause);
    let bad_key = |cause: &dyn Display| unusable("--ssl-key-file", &files.key, cause);
    let chain: Vec<_> = CertificateDer::pem_file_iter(&files.certificate)
        .and_then(Iterator::collect)
        .map_err(|cause| bad_certificate(&cause))?;
    if chain.is_empty() {
        return Err(bad_certificate(&"it holds no PEM certificate"));
    }
    let key = PrivateKeyDer::from_pem_file(&files.key).map_err(|cause| bad_key(&cause))?;
    let mut config = ServerConfig::builder_with_provider(Arc::new(crypto()))
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key))
        .map_err(|cause| bad_key(&cause))?;
    config.alpn_protocols = match protocol {
        // The first that the client offers is taken. Browsers offer HTTP/1.1 too, and gRPC's clients only HTTP/2.
        Protocol::Http => vec![b"http/1.1".into(), b"http/1.0".into(), b"h2".into()],
        Protocol::Grpc => vec![b"h2".into()],
    };
    Ok(TlsAcceptor::from(Arc::new(config)))
}

fn unusable(flag: &'static str, path: &Path, cause: &dyn Display) -> Error {
    Error::File { flag, path: path.to_owned(), cause: cause.to_string() }
}
