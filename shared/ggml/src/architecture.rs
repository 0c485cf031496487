//! The architectures that Sublet runs on a graph of its own.

use crate::Gguf;

/// One of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Architecture {
    /// Qwen3.5 and Qwen3.6 without experts.
    Qwen35,
    /// The same with experts.
    Qwen35Moe,
    /// Qwen4, which the stock runner cannot run.
    Qwen4,
}

impl Architecture {
    /// That of a file, if it is one of them.
    pub fn of(file: &Gguf) -> Option<Self> {
        let name = file.text("general.architecture")?;
        [Self::Qwen35, Self::Qwen35Moe, Self::Qwen4].into_iter().find(|architecture| architecture.name() == name)
    }

    /// llama.cpp's name for it, with which its keys begin.
    pub fn name(self) -> &'static str {
        match self {
            Self::Qwen35 => "qwen35",
            Self::Qwen35Moe => "qwen35moe",
            Self::Qwen4 => "qwen4exp",
        }
    }
}
