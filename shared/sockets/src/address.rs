//! Where an instance's sockets are, and connecting to one.

use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::{Arc, Mutex};
use std::{fmt, io};

use tokio::net::UnixStream;

use crate::remote::RemoteEncoder;
use crate::{Error, Identity};

/// `sun_path` holds 107 bytes, and the longest socket name takes eight.
pub(crate) const MAX_PLACE_BYTES: usize = 99;

/// One of an instance's three sockets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Socket {
    /// gRPC: `Decoder`, `Lease` and health.
    Decoder,
    /// gRPC: `Encoder` and health.
    Encoder,
    /// Passes the arena's file descriptor.
    Arena,
}

/// The place of an instance's sockets: a folder, or `@name` in Linux's abstract namespace, which leaves no file behind.
#[derive(Clone, Debug)]
pub struct Sockets {
    place: String,
    pub(crate) remote_encoder: Option<Arc<RemoteEncoder>>,
}

impl Sockets {
    /// These sockets, but with the encoder's channel leading to the host and port `address`.
    pub fn with_remote_encoder(&self, address: String, identity: Identity) -> Self {
        let remote = RemoteEncoder { address, identity, last_failure: Mutex::default() };
        Self { place: self.place.clone(), remote_encoder: Some(Arc::new(remote)) }
    }

    /// Connects to `socket`, if a process of our own user listens there.
    pub async fn connect(&self, socket: Socket) -> io::Result<UnixStream> {
        let stream = UnixStream::connect(self.path(socket)).await?;
        check_owner(&stream)?;
        Ok(stream)
    }

    /// The folder, unless the sockets are abstract.
    pub(crate) fn folder(&self) -> Option<&Path> {
        (!self.place.starts_with('@')).then(|| Path::new(&self.place))
    }

    /// The address as tokio takes it: a leading NUL makes it abstract.
    pub(crate) fn path(&self, socket: Socket) -> PathBuf {
        match self.place.strip_prefix('@') {
            Some(name) => format!("\0{name}/{socket}").into(),
            None => format!("{self}/{socket}").into(),
        }
    }
}

/// Abstract sockets have no file permissions, so each end asks the kernel who the other is.
pub(crate) fn check_owner(stream: &UnixStream) -> io::Result<()> {
    let peer = stream.peer_cred()?.uid();
    if peer == rustix::process::geteuid().as_raw() {
        return Ok(());
    }
    Err(io::Error::new(io::ErrorKind::PermissionDenied, format!("the other end belongs to user {peer}")))
}

impl FromStr for Sockets {
    type Err = Error;

    fn from_str(place: &str) -> Result<Self, Error> {
        if matches!(place, "" | "@") || place.len() > MAX_PLACE_BYTES || place.contains('\0') {
            return Err(Error::Place(place.to_owned()));
        }
        Ok(Self { place: place.to_owned(), remote_encoder: None })
    }
}

impl fmt::Display for Sockets {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.place)
    }
}

impl fmt::Display for Socket {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Decoder => "decoder",
            Self::Encoder => "encoder",
            Self::Arena => "arena",
        })
    }
}
