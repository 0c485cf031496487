//! Lets the binary find llama.cpp's shared libraries beside itself, and tells it its commit.

use std::env;
use std::process::Command;

fn main() {
    // DT_RPATH, unlike the newer DT_RUNPATH, also serves the libraries' own dependencies.
    println!("cargo::rustc-link-arg=-Wl,--disable-new-dtags,-rpath,$ORIGIN");
    println!("cargo::rerun-if-changed=build.rs");

    // The variable is for a build that has no repository, such as the image's.
    println!("cargo::rerun-if-env-changed=SUBLET_COMMIT");
    let given = env::var("SUBLET_COMMIT").ok().filter(|commit| !commit.is_empty());
    let commit = given.or_else(|| git(&["rev-parse", "--short=9", "HEAD"]));
    println!("cargo::rustc-env=SUBLET_COMMIT={}", commit.as_deref().unwrap_or("unknown"));
    if let Some(moves_of_head) = git(&["rev-parse", "--git-path", "logs/HEAD"]) {
        println!("cargo::rerun-if-changed={moves_of_head}");
    }
}

fn git(arguments: &[&str]) -> Option<String> {
    let output = Command::new("git").args(arguments).output().ok().filter(|output| output.status.success())?;
    Some(String::from_utf8(output.stdout).ok()?.trim().to_owned())
}
