//! The processes that the launcher starts, and what it hands to each.

use std::ffi::OsString;
use std::process::Stdio;
use std::{env, fmt, fs};

use rustix::process::{Pid, Signal};
use serde::{Deserialize, Serialize};
use sublet_domain::Bytes;
use sublet_sockets::Socket;
use tokio::process::Command;

use crate::Error;
use crate::files::Files;
use crate::plan::{Plan, Process};
use crate::settings::Settings;

const BRIEFING_VARIABLE: &str = "SUBLET_BRIEFING";

/// A subcommand that runs as the launcher's child.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Plan,
    Gateway,
    Decoder,
    Encoder,
}

/// What the launcher has settled once, so that its children agree and a restart changes nothing.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Briefing {
    pub launcher: u32,
    pub files: Files,
    pub plan: Option<Plan>,
    pub assumed_free: Option<Bytes>,
}

impl Role {
    /// The services in its process that load the models' files.
    pub fn services(self, plan: Option<&Plan>) -> Vec<Socket> {
        match (self, plan.and_then(|plan| plan.encoder_process)) {
            (Self::Plan | Self::Gateway, _) => vec![],
            (Self::Decoder, Some(Process::Decoder)) => vec![Socket::Decoder, Socket::Encoder],
            (Self::Decoder, _) => vec![Socket::Decoder],
            (Self::Encoder, _) => vec![Socket::Encoder],
        }
    }

    /// The command that runs this role with the user's own `flags`.
    pub fn command(self, flags: &[OsString], settings: &Settings, plan: Option<&Plan>) -> Result<Command, Error> {
        let Settings { files, sockets, assumed_free, .. } = settings.clone();
        let briefing = Briefing { launcher: std::process::id(), files, plan: plan.cloned(), assumed_free };
        // This path stays the running program even after an upgrade has replaced its file.
        let mut command = Command::new("/proc/self/exe");
        command.arg0("sublet").arg(self.to_string());
        match self {
            Self::Plan => command.arg("--json"),
            _ => command.arg("--sockets").arg(sockets.to_string()),
        };
        let briefing = serde_json::to_string(&briefing).map_err(Error::system("brief a service"))?;
        command.args(flags).env(BRIEFING_VARIABLE, briefing).stdin(Stdio::null()).stdout(Stdio::piped());
        // In a group of its own, Ctrl-C reaches a child only through the launcher, which drains replies first.
        command.process_group(0).kill_on_drop(true);
        Ok(command)
    }
}

impl Briefing {
    /// If the launcher started this process as `role`: its briefing, and from now on it dies with the launcher.
    pub fn receive(role: Role) -> Result<Option<Self>, Error> {
        let Ok(text) = env::var(BRIEFING_VARIABLE) else { return Ok(None) };
        let briefing: Self = serde_json::from_str(&text).map_err(Error::system("read the launcher's briefing"))?;
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))
            .map_err(Error::system("follow the launcher"))?;
        // It may have died before the signal was armed.
        if Pid::as_raw(rustix::process::getppid()).cast_unsigned() != briefing.launcher {
            return Err(Error::Child { role, what: "has lost its launcher".into() });
        }
        // `top` would otherwise show "exe". Nothing depends on the name.
        let _ = fs::write("/proc/self/comm", format!("sublet-{role}"));
        Ok(Some(briefing))
    }
}

impl fmt::Display for Role {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Plan => "plan",
            Self::Gateway => "gateway",
            Self::Decoder => "decoder",
            Self::Encoder => "encoder",
        })
    }
}
