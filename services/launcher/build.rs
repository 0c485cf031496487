//! Lets the binary find llama.cpp's shared libraries beside itself.

fn main() {
    // DT_RPATH, unlike the newer DT_RUNPATH, also serves the libraries' own dependencies.
    println!("cargo::rustc-link-arg=-Wl,--disable-new-dtags,-rpath,$ORIGIN");
    println!("cargo::rerun-if-changed=build.rs");
}
