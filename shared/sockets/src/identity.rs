//! Mutual TLS in which both ends hold one self-signed certificate, and trust no other.

use std::error::Error as StdError;
use std::path::Path;
use std::sync::Arc;

use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::ServerCertVerifier;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio::io;
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector, client, server};

use crate::Error;

/// The certificate names the role and no machine, so that one file serves wherever the encoder runs.
const NAME: &str = "sublet-encoder";

/// What a remote encoder and its users show each other.
#[derive(Clone, Debug)]
pub struct Identity {
    client: Arc<ClientConfig>,
    server: Arc<ServerConfig>,
    name: ServerName<'static>,
}

impl Identity {
    /// Reads a PEM file with a certificate and its key. Ends whose `terms` differ do not connect; they go by ALPN.
    pub fn read(path: &Path, terms: &str) -> Result<Self, Error> {
        Self::try_read(path, terms).map_err(|cause| Error::Identity { path: path.to_owned(), cause: cause.to_string() })
    }

    fn try_read(path: &Path, terms: &str) -> Result<Self, Box<dyn StdError>> {
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds without aws-lc")]
        let crypto = Arc::new(rustls::crypto::ring::default_provider());
        let (certificate, key) = (CertificateDer::from_pem_file(path)?, PrivateKeyDer::from_pem_file(path)?);
        let mut trusted = RootCertStore::empty();
        trusted.add(certificate.clone())?;
        let (trusted, name) = (Arc::new(trusted), ServerName::try_from(NAME)?);

        let servers = WebPkiServerVerifier::builder_with_provider(trusted.clone(), crypto.clone()).build()?;
        // What the other end would refuse is refused now.
        servers.verify_server_cert(&certificate, &[], &name, &[], UnixTime::now())?;
        let mut client = ClientConfig::builder_with_provider(crypto.clone())
            .with_safe_default_protocol_versions()?
            .with_webpki_verifier(servers)
            .with_client_auth_cert(vec![certificate.clone()], key.clone_key())?;
        let clients = WebPkiClientVerifier::builder_with_provider(trusted, crypto.clone()).build()?;
        let mut server = ServerConfig::builder_with_provider(crypto)
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(clients)
            .with_single_cert(vec![certificate], key)?;
        client.alpn_protocols = vec![terms.into()];
        server.alpn_protocols = vec![terms.into()];
        Ok(Self { client: Arc::new(client), server: Arc::new(server), name })
    }

    pub(crate) async fn connect(&self, stream: TcpStream) -> io::Result<client::TlsStream<TcpStream>> {
        TlsConnector::from(self.client.clone()).connect(self.name.clone(), stream).await.map_err(explain)
    }

    pub(crate) async fn accept(&self, stream: TcpStream) -> io::Result<server::TlsStream<TcpStream>> {
        TlsAcceptor::from(self.server.clone()).accept(stream).await
    }
}

fn explain(error: io::Error) -> io::Error {
    match error.get_ref().and_then(|cause| cause.downcast_ref()) {
        Some(rustls::Error::AlertReceived(rustls::AlertDescription::NoApplicationProtocol)) => io::Error::other(
            "it has another mmproj, other --image-min-tokens or --image-max-tokens, or another version",
        ),
        Some(rustls::Error::InvalidCertificate(cause)) => {
            io::Error::other(format!("it does not show this --encoder-identity ({cause})"))
        }
        _ => error,
    }
}
