//! Listening on a socket, for our own user alone.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures::Stream;
use tokio::net::{UnixListener, UnixStream};

use crate::address::check_owner;
use crate::{Error, Socket, Sockets};

/// Running out of descriptors passes; without a pause the accept loop would spin until it does.
pub(crate) const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);

/// A bound socket. Its file, if it has one, is removed on drop.
#[derive(Debug)]
pub struct Listener {
    inner: UnixListener,
    file: Option<PathBuf>,
}

impl Sockets {
    /// Binds `socket`, replacing a file left by a dead process. Call it inside a tokio runtime.
    pub fn listen(&self, socket: Socket) -> Result<Listener, Error> {
        let path = self.path(socket);
        let bind = || {
            if let Some(folder) = self.folder() {
                DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
                remove_if_stale(&path)?;
            }
            UnixListener::bind(&path)
        };
        let address = format!("{self}/{socket}");
        match bind() {
            Ok(inner) => Ok(Listener { inner, file: self.folder().map(|_| path) }),
            Err(cause) if cause.kind() == io::ErrorKind::AddrInUse => Err(Error::InUse(address)),
            Err(cause) => Err(Error::Listen { address, cause }),
        }
    }
}

fn remove_if_stale(path: &Path) -> io::Result<()> {
    let is_socket = fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket());
    let refused = |error: io::Error| error.kind() == io::ErrorKind::ConnectionRefused;
    if is_socket && std::os::unix::net::UnixStream::connect(path).is_err_and(refused) {
        fs::remove_file(path)?;
    }
    Ok(())
}

impl Listener {
    /// The next connection from a process of our own user. Others are logged and closed. Cancel safe.
    pub async fn accept(&self) -> UnixStream {
        loop {
            match self.inner.accept().await {
                Ok((stream, _)) => match check_owner(&stream) {
                    Ok(()) => return stream,
                    Err(error) => tracing::warn!("refused a connection: {error}"),
                },
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
                }
            }
        }
    }

    /// The connections, for tonic's `serve_with_incoming_shutdown`.
    pub fn incoming(self) -> impl Stream<Item = io::Result<UnixStream>> + Send + 'static {
        futures::stream::unfold(self, |listener| async { Some((Ok(listener.accept().await), listener)) })
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Some(file) = &self.file
            && let Err(error) = fs::remove_file(file)
        {
            tracing::debug!("cannot remove {}: {error}", file.display());
        }
    }
}
