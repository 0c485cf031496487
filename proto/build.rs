//! Compiles `sublet/v1/*.proto` with protox, so that the build needs no protoc.

use std::error::Error;
use std::path::PathBuf;
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=sublet/v1");
    let mut files = Vec::new();
    for entry in fs::read_dir("sublet/v1")? {
        files.push(entry?.path());
    }
    files.retain(|file| file.extension().is_some_and(|extension| extension == "proto"));
    files.sort();
    tonic_prost_build::configure().bytes(".").btree_map(".").compile_fds(protox::compile(&files, ["."])?)?;

    // Reflection shows the public service alone, with its comments.
    let mut public = protox::Compiler::new(["."])?;
    public.include_imports(true).include_source_info(true).open_file("sublet/v1/inference.proto")?;
    fs::write(PathBuf::from(env::var("OUT_DIR")?).join("inference.bin"), public.encode_file_descriptor_set())?;
    Ok(())
}
