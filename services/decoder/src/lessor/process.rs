//! An encoder's process, held by a descriptor, which unlike a pid can never come to mean another process.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{Pid, Signal, kill_process, pidfd_send_signal};
use sublet_lease::Proof;

#[derive(Debug)]
pub(super) enum Process {
    Pidfd(OwnedFd),
    StatFile(File),
}

impl Process {
    pub(super) fn new(proof: Proof, descriptor: OwnedFd) -> Self {
        match proof {
            Proof::Pidfd => Self::Pidfd(descriptor),
            Proof::StatFile => Self::StatFile(descriptor.into()),
        }
    }

    /// Whether all its threads have ended, and with them its hold on the GPU. In doubt, they have not.
    pub(super) fn has_ended(&self) -> bool {
        match self {
            Self::Pidfd(pidfd) => {
                let mut watched = [PollFd::new(pidfd, PollFlags::IN)];
                poll(&mut watched, Some(&Timespec::default())).is_ok() && watched[0].revents().contains(PollFlags::IN)
            }
            Self::StatFile(stat) => matches!(living_pid(stat), Ok(None)),
        }
    }

    pub(super) fn kill(&self) {
        let killed = match self {
            Self::Pidfd(pidfd) => pidfd_send_signal(pidfd, Signal::KILL).map_err(io::Error::from),
            Self::StatFile(stat) => {
                living_pid(stat).and_then(|pid| pid.map_or(Ok(()), |pid| Ok(kill_process(pid, Signal::KILL)?)))
            }
        };
        if let Err(error) = killed {
            tracing::error!("cannot kill the encoder, so the arena stays lent until it ends: {error}");
        }
    }
}

/// The pid in a `/proc/PID/stat`, unless the process has ended.
fn living_pid(stat: &File) -> io::Result<Option<Pid>> {
    let mut line = [0; 1024];
    let line = match stat.read_at(&mut line, 0) {
        Ok(length) => String::from_utf8_lossy(&line[..length]),
        Err(error) if Errno::from_io_error(&error) == Some(Errno::SRCH) => return Ok(None),
        Err(error) => return Err(error),
    };
    let parse = || {
        // The second field is the process's name in brackets, and may hold anything.
        let mut fields = line.rsplit_once(") ")?.1.split(' ');
        let (state, threads) = (fields.next()?, fields.nth(16)?.parse::<u32>().ok()?);
        // The main thread is a zombie as soon as it has ended itself.
        let ended = matches!(state, "Z" | "X") && threads <= 1;
        Some(Pid::from_raw(line.split(' ').next()?.parse().ok()?).filter(|_| !ended))
    };
    parse().ok_or_else(|| io::Error::other("its stat file cannot be read"))
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;
    use std::process::{Command, Stdio};

    use rustix::process::{PidfdFlags, WaitId, WaitIdOptions, pidfd_open, waitid};

    use super::*;

    #[test]
    fn a_frozen_process_has_not_ended_and_a_killed_one_has_whether_reaped_or_not() {
        for proof in [Proof::Pidfd, Proof::StatFile] {
            let mut child = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
            let pid = Pid::from_child(&child);
            let descriptor = match proof {
                Proof::Pidfd => pidfd_open(pid, PidfdFlags::empty()).unwrap(),
                Proof::StatFile => File::open(format!("/proc/{}/stat", child.id())).unwrap().into(),
            };
            let process = Process::new(proof, descriptor);
            kill_process(pid, Signal::STOP).unwrap();
            waitid(WaitId::Pid(pid), WaitIdOptions::STOPPED).unwrap();
            assert!(!process.has_ended(), "{proof:?}");
            process.kill();
            waitid(WaitId::Pid(pid), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT).unwrap();
            assert!(process.has_ended(), "{proof:?}");
            assert_eq!(child.wait().unwrap().signal(), Some(Signal::KILL.as_raw()));
            assert!(process.has_ended(), "{proof:?}");
        }
    }
}
