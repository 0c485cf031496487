//! What both runners are told: how to load a model, how to keep its cache, and what a row holds.

use std::path::PathBuf;

use sublet_domain::{Position, Token};
use sublet_llama_sys as sys;

use crate::{RopeSettings, Type};

/// How a model is loaded.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ModelSettings {
    /// The GGUF file, or the first part of a split one.
    pub path: PathBuf,
    /// More files of its tensors, such as its n-gram table.
    pub shards: Vec<PathBuf>,
    /// How many layers go to the GPU. By default, all.
    pub gpu_layers: Option<u32>,
    /// Patterns (ECMAScript) for the names of tensors that stay in host memory.
    pub host_tensors: Vec<String>,
    /// How the file is read.
    pub load_mode: LoadMode,
    /// Whether to load the MTP head, if the file has one.
    pub mtp: bool,
    /// The files of its LoRA adapters.
    pub adapters: Vec<PathBuf>,
    /// How its positions are scaled.
    pub rope: RopeSettings,
}

/// How a model's file is read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LoadMode {
    /// Mapped where the device allows it.
    #[default]
    Auto,
    /// Read.
    Read,
    /// Mapped.
    Map,
    /// Read, and locked in RAM.
    Lock,
    /// Mapped, and locked in RAM.
    MapAndLock,
    /// Read past the page cache.
    Direct,
}

/// The number format of a key or value cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs, non_camel_case_types)]
pub enum CacheType {
    F32,
    #[default]
    F16,
    Bf16,
    Q8_0,
    Q4_0,
    Q4_1,
    Iq4Nl,
    Q5_0,
    Q5_1,
}

impl CacheType {
    /// Every type, with llama.cpp's name for it.
    pub const NAMES: [(&str, Self); 9] = [
        ("f32", Self::F32),
        ("f16", Self::F16),
        ("bf16", Self::Bf16),
        ("q8_0", Self::Q8_0),
        ("q4_0", Self::Q4_0),
        ("q4_1", Self::Q4_1),
        ("iq4_nl", Self::Iq4Nl),
        ("q5_0", Self::Q5_0),
        ("q5_1", Self::Q5_1),
    ];

    /// ggml's type.
    pub fn kind(self) -> Type {
        Type(self.raw())
    }

    /// ggml's number.
    pub fn raw(self) -> sys::ggml_type {
        match self {
            Self::F32 => sys::GGML_TYPE_F32,
            Self::F16 => sys::GGML_TYPE_F16,
            Self::Bf16 => sys::GGML_TYPE_BF16,
            Self::Q8_0 => sys::GGML_TYPE_Q8_0,
            Self::Q4_0 => sys::GGML_TYPE_Q4_0,
            Self::Q4_1 => sys::GGML_TYPE_Q4_1,
            Self::Iq4Nl => sys::GGML_TYPE_IQ4_NL,
            Self::Q5_0 => sys::GGML_TYPE_Q5_0,
            Self::Q5_1 => sys::GGML_TYPE_Q5_1,
        }
    }
}

/// The formats of both caches.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CacheTypes {
    /// That of the keys.
    pub keys: CacheType,
    /// That of the values.
    pub values: CacheType,
}

/// What a row holds.
#[derive(Clone, Copy, Debug)]
pub enum Row<'a> {
    /// A token, at a position.
    Token(Token, Position),
    /// A row of a picture's embeddings, at its place in time, height and width.
    Embedding(&'a [f32], [Position; 3]),
}
