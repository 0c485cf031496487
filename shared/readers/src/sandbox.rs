//! Confines a thread and the programs that it starts: they reach no address, and open no file but installed software.

use std::io;
use std::path::Path;
use std::sync::Once;

use landlock::{
    ABI, Access, AccessFs, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetError, RulesetStatus, Scope,
    path_beneath_rules,
};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

/// An older kernel enforces the part that it knows.
const LANDLOCK: ABI = ABI::V6;
const SOFTWARE: [&str; 6] = ["/bin", "/lib", "/lib64", "/usr", "/nix/store", "/etc/ld.so.cache"];
/// Poppler asks Fontconfig for the fonts that a PDF names and does not hold.
const SETTINGS: [&str; 4] = ["/etc/ImageMagick-6", "/etc/ImageMagick-7", "/etc/fonts", "/var/cache/fontconfig"];

/// For the rest of the thread's life. It may still run `program`, and do as it likes in `folder`.
pub(crate) fn confine(program: &Path, folder: &Path) -> io::Result<()> {
    static WARNING: Once = Once::new();
    if confine_files(program, folder).map_err(io::Error::other)? == RulesetStatus::NotEnforced {
        WARNING.call_once(|| {
            tracing::warn!("this kernel has no Landlock, so programs that read callers' files can open other files");
        });
    }
    bar_sockets().map_err(io::Error::other)
}

fn confine_files(program: &Path, folder: &Path) -> Result<RulesetStatus, RulesetError> {
    // A program outside the system's folders has its libraries beside its `bin`.
    let own = [program.to_owned(), program.with_file_name("../lib")];
    let restricted = Ruleset::default()
        .handle_access(AccessFs::from_all(LANDLOCK))?
        .scope(Scope::from_all(LANDLOCK))?
        .create()?
        .add_rules(path_beneath_rules(SOFTWARE.iter().chain(&SETTINGS), AccessFs::from_read(LANDLOCK)))?
        .add_rules(path_beneath_rules(own, AccessFs::from_read(LANDLOCK)))?
        .add_rules(path_beneath_rules([folder], AccessFs::from_all(LANDLOCK)))?
        .restrict_self()?;
    Ok(restricted.ruleset)
}

/// Landlock's own rules would cover only TCP. A socket of a pair could still be aimed at another by its path.
fn bar_sockets() -> Result<(), seccompiler::Error> {
    use libc::{SYS_connect, SYS_io_uring_setup, SYS_sendmmsg, SYS_sendmsg, SYS_sendto, SYS_socket};
    let calls = [SYS_socket, SYS_connect, SYS_sendto, SYS_sendmsg, SYS_sendmmsg, SYS_io_uring_setup];
    let calls = calls.map(|call| (call, Vec::new()));
    let refuse = SeccompAction::Errno(libc::EACCES.unsigned_abs());
    let filter = SeccompFilter::new(calls.into(), SeccompAction::Allow, refuse, std::env::consts::ARCH.try_into()?)?;
    seccompiler::apply_filter(&BpfProgram::try_from(filter)?)
}
