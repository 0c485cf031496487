//! The `sublet` binary.

fn main() {
    sublet_llama::exit_now(sublet::main(&std::env::args_os().skip(1).collect::<Vec<_>>()))
}
