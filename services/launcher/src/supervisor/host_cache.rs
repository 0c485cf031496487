//! The memory in which a model's conversations wait while it has no process.
//!
//! It is a memfd, which each decoder gets as its standard input. It has no name, and ends with the launcher.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::process::Stdio;

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, fcntl_get_seals, memfd_create};

use crate::Error;

pub struct HostCache(File);

impl HostCache {
    pub fn new() -> Result<Self, Error> {
        let made = memfd_create("sublet-conversations", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING);
        made.map(|memory| Self(memory.into())).map_err(Error::system("make room for a sleeping model's conversations"))
    }

    pub(super) fn share(&self) -> Result<Stdio, Error> {
        self.0.try_clone().map(Stdio::from).map_err(Error::system("share a sleeping model's conversations"))
    }

    /// The decoder's side.
    pub fn receive() -> Result<File, Error> {
        io::stdin().as_fd().try_clone_to_owned().map(File::from).map_err(Error::system("take the launcher's memory"))
    }

    /// The model will not start again, so a decoder that stops need not fill it.
    pub fn close(&self) {
        // If this fails, stopping only takes longer.
        let _ = fcntl_add_seals(&self.0, SealFlags::GROW);
    }

    pub(super) fn is_closed(&self) -> bool {
        fcntl_get_seals(&self.0).is_ok_and(|seals| seals.contains(SealFlags::GROW))
    }
}
