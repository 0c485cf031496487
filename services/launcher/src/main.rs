//! The `sublet` binary.

fn main() -> std::process::ExitCode {
    sublet::main(&std::env::args_os().skip(1).collect::<Vec<_>>())
}
