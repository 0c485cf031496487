//! Any command line is rewritten or refused in one line, and what is rewritten needs no more rewriting.
//!
//! It has the groups of flags whose files do not name llama.cpp's types.
#![no_main]

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::sync::LazyLock;

use libfuzzer_sys::fuzz_target;

#[derive(Debug)]
pub enum Error {
    Flags(String),
}

#[path = "../../../services/launcher/src/hub"]
mod hub {
    mod choice;
    pub use choice::Reference;
}

#[path = "../../../services/launcher/src/flags"]
mod flags {
    mod foreign;
    mod process;
    mod sampling;
    mod source;
    mod spelling;
    mod values;
    mod vision;

    use clap::{Command, CommandFactory, FromArgMatches, Parser};

    use super::{Error, LazyLock, OsString};

    #[derive(Parser)]
    #[command(args_override_self = true, no_binary_name = true)]
    struct Flags {
        #[command(flatten)]
        source: source::SourceFlags,
        #[command(flatten)]
        vision: vision::VisionFlags,
        #[command(flatten)]
        sampling: sampling::SamplingFlags,
        #[command(flatten)]
        process: process::ProcessFlags,
    }

    static COMMAND: LazyLock<Command> = LazyLock::new(|| {
        let mut command = Flags::command();
        command.build();
        command
    });

    pub fn check(words: &[OsString]) {
        let words = match spelling::rewrite(&COMMAND, words, |_| None) {
            Ok(rewritten) => rewritten.words,
            Err(Error::Flags(line)) => return assert!(!line.contains('\n'), "{line}"),
        };
        if let Ok(matches) = COMMAND.clone().try_get_matches_from(&words) {
            Flags::from_arg_matches(&matches).expect("what clap accepts can be read").sampling.changes();
            let again = spelling::rewrite(&COMMAND, &words, |_| None).expect("accepted once");
            assert_eq!(again.words, words);
        }
    }
}

fuzz_target!(|line: &[u8]| {
    flags::check(&line.split(|&byte| byte == 0).map(|word| OsString::from_vec(word.to_vec())).collect::<Vec<_>>());
});
