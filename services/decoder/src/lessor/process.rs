//! An encoder's process, held by a pidfd, which unlike a pid can never come to mean another process.

use std::os::fd::OwnedFd;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Signal, pidfd_send_signal};

#[derive(Debug)]
pub(super) struct Process(pub(super) OwnedFd);

impl Process {
    /// Whether all its threads have ended, and with them its hold on the GPU.
    pub(super) fn has_ended(&self) -> bool {
        let mut watched = [PollFd::new(&self.0, PollFlags::IN)];
        poll(&mut watched, Some(&Timespec::default())).is_ok() && watched[0].revents().contains(PollFlags::IN)
    }

    pub(super) fn kill(&self) {
        if let Err(error) = pidfd_send_signal(&self.0, Signal::KILL) {
            tracing::error!("cannot kill the encoder, so the arena stays lent until it ends: {error}");
        }
    }
}
