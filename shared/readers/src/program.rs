//! Has another program read a file, in a confined process whose failure harms nobody else.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::num::NonZero;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;
use std::{env, thread};

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, kill_process_group, prlimit};
use sublet_domain::Error;

use crate::sandbox;

/// Four times what the largest picture's pixels take in 16-bit RGBA.
const MEMORY_BYTES: u64 = 4 << 30;
const PATIENCE: Duration = Duration::from_secs(60);
const THREADS: u64 = 2;
const MOST_CORES: usize = 16;
/// The end of a program's messages has the cause of its failure.
const COMPLAINT_BYTES: u64 = 2048;

/// A program that takes a file on its standard input, and writes to its standard output.
pub struct Program {
    /// Its name on the `PATH`.
    pub name: &'static str,
    /// Its package in Debian and Ubuntu.
    pub package: &'static str,
}

/// One run of a program.
pub struct Run<'a> {
    /// What runs.
    pub program: Program,
    /// What follows its name.
    pub arguments: &'a [&'a str],
    /// The names and contents of files to put in its working directory.
    pub beside: &'a [(&'a str, &'a [u8])],
    /// What it reads, such as "the HEIC picture".
    pub subject: &'a str,
    /// It is stopped once it has written more bytes than this.
    pub most: u64,
}

/// The most cores that reading one file should use.
pub fn cores() -> usize {
    thread::available_parallelism().map_or(1, NonZero::get).min(MOST_CORES)
}

enum Outcome<T> {
    Output(T, String),
    Failed(ExitStatus, String),
    TooSlow,
}

impl Run<'_> {
    /// What the program makes of `file`.
    pub fn output(&self, file: &[u8]) -> Result<Vec<u8>, Error> {
        let mut whole = Vec::new();
        self.stream(file, |output| output.read_to_end(&mut whole))?;
        Ok(whole)
    }

    /// What `read` makes of the program's output as it comes, and the program's last complaint, which may be empty.
    pub fn stream<T: Send>(
        &self,
        file: &[u8],
        read: impl FnOnce(&mut dyn Read) -> io::Result<T> + Send,
    ) -> Result<(T, String), Error> {
        let (Program { name, package }, subject) = (&self.program, self.subject);
        let Some(path) = find(name) else {
            return Err(Error::Invalid(format!(
                "reading {subject} takes the program {name}, which the server lacks; install the package {package}"
            )));
        };
        let outcome =
            self.run(&path, file, read).map_err(|cause| Error::Internal(format!("cannot run {name}: {cause}")))?;
        let cause = match outcome {
            Outcome::Output(output, complaint) => return Ok((output, complaint)),
            Outcome::Failed(status, complaint) if status.code().is_some() && !complaint.is_empty() => complaint,
            Outcome::Failed(status, _) => format!("it stopped its reader ({status})"),
            Outcome::TooSlow => format!("it takes longer than the limit of {} s", PATIENCE.as_secs()),
        };
        Err(Error::Invalid(format!("cannot read {subject}: {cause}")))
    }

    fn run<T: Send>(
        &self,
        program: &Path,
        file: &[u8],
        read: impl FnOnce(&mut dyn Read) -> io::Result<T> + Send,
    ) -> io::Result<Outcome<T>> {
        let folder = tempfile::tempdir()?;
        self.beside.iter().try_for_each(|(name, content)| fs::write(folder.path().join(name), content))?;
        let mut child = self.start(program, folder.path(), file)?;
        let (output, messages) = child.stdout.take().zip(child.stderr.take()).expect("both are piped");
        let group = Pid::from_child(&child);
        let (output, messages) = thread::scope(|scope| {
            let (done, wait) = std::sync::mpsc::channel();
            let messages = scope.spawn(|| end_of(messages));
            scope.spawn(move || {
                let mut output = output.take(self.most.saturating_add(1));
                let made = read(&mut output).and_then(|made| io::copy(&mut output, &mut io::sink()).map(|_| made));
                let is_too_long = output.limit() == 0;
                done.send(made.map(|made| (made, is_too_long))).ok();
            });
            let output = wait.recv_timeout(PATIENCE).ok();
            if !matches!(&output, Some(Ok((_, false)))) {
                kill_process_group(group, Signal::KILL).ok();
            }
            (output, messages.join().unwrap_or_default())
        });
        let (status, complaint) = (child.wait()?, complaint(&messages, folder.path()));
        Ok(match output.transpose()? {
            None => Outcome::TooSlow,
            Some((made, is_too_long)) if status.success() || is_too_long => Outcome::Output(made, complaint),
            Some(_) => Outcome::Failed(status, complaint),
        })
    }

    fn start(&self, program: &Path, folder: &Path, file: &[u8]) -> io::Result<Child> {
        // Not a pipe: a phone's M4A has its index at the end.
        let mut input = File::from(memfd_create("input", MemfdFlags::CLOEXEC)?);
        input.write_all(file)?;
        input.rewind()?;
        let mut command = Command::new(program);
        command.arg0(self.program.name).args(self.arguments).process_group(0);
        command.stdin(input).stdout(Stdio::piped()).stderr(Stdio::piped());
        // It sees none of the server's keys.
        command.env_clear().current_dir(folder).env("TMPDIR", folder).env("VIPS_WARNING", "0");
        command.envs(["OMP_NUM_THREADS", "VIPS_CONCURRENCY"].map(|name| (name, THREADS.to_string())));
        // A thread cannot leave its confinement, so one is spent on the start.
        let spawn = || sandbox::confine(program, folder).and_then(|()| command.spawn());
        let child = thread::scope(|scope| scope.spawn(spawn).join()).expect("starting a program does not panic")?;
        limit(&child);
        Ok(child)
    }
}

fn find(name: &str) -> Option<PathBuf> {
    let folders = env::var_os("PATH")?;
    env::split_paths(&folders).find_map(|folder| folder.join(name).canonicalize().ok().filter(|path| path.is_file()))
}

/// These calls fail only if the child has ended already. The limit on CPU time ends one whose parent has died.
fn limit(child: &Child) {
    for (resource, wanted) in [
        (Resource::Data, MEMORY_BYTES),
        (Resource::Fsize, MEMORY_BYTES),
        (Resource::Cpu, PATIENCE.as_secs() * cores() as u64),
        (Resource::Core, 0),
    ] {
        let most = Some(getrlimit(resource).maximum.map_or(wanted, |most| most.min(wanted)));
        prlimit(Some(Pid::from_child(child)), resource, Rlimit { current: most, maximum: most }).ok();
    }
    // If memory runs out, the kernel should end this process and not one that holds a model.
    fs::write(format!("/proc/{}/oom_score_adj", child.id()), "1000").ok();
}

/// Reads `messages` to their end, and keeps only that.
fn end_of(mut messages: impl Read) -> String {
    let mut end = Vec::new();
    while messages.by_ref().take(COMPLAINT_BYTES).read_to_end(&mut end).is_ok_and(|read| read > 0) {
        end.drain(..end.len().saturating_sub(COMPLAINT_BYTES as usize));
    }
    String::from_utf8_lossy(&end).into_owned()
}

/// The last two lines, without the paths, addresses and places in source code that programs put around them.
fn complaint(messages: &str, folder: &Path) -> String {
    let folder = folder.to_string_lossy();
    let lines = messages.lines().map(|line| {
        let line = line.strip_prefix('[').and_then(|rest| rest.split_once("] ")).map_or(line, |(_, rest)| rest);
        let words = line.split(" @ ").next().unwrap_or(line).split_whitespace();
        Vec::from_iter(words.filter(|word| !word.contains(&*folder) && !word.contains("/dev/stdin"))).join(" ")
    });
    let lines: Vec<_> = lines.filter(|line| !line.is_empty()).collect();
    lines[lines.len().saturating_sub(2)..].join("; ")
}
