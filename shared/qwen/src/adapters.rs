//! The files of LoRA adapters.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use sublet_ggml::{Error, Gguf, Result, Source};

/// What one adapter adds to one matrix: `b(a(x)) * scale`.
#[derive(Clone)]
pub(crate) struct Pair {
    pub a: Source,
    pub b: Source,
    pub scale: f32,
}

/// An adapter's pairs, by the name of the matrix that each is for.
pub(crate) struct AdapterFile {
    path: PathBuf,
    pub pairs: BTreeMap<String, Pair>,
}

impl AdapterFile {
    pub fn open(path: &Path, architecture: &str) -> Result<Self> {
        let mut adapter = Self { path: path.into(), pairs: BTreeMap::new() };
        let file = Gguf::open_part(path).map_err(|error| adapter.refusal(error.cause))?;
        for (key, wanted) in
            [("general.type", "adapter"), ("general.architecture", architecture), ("adapter.type", "lora")]
        {
            let found = file.text(key).unwrap_or_default();
            if found != wanted {
                return Err(adapter.refusal(format!("its {key} is {found:?}, not {wanted:?}")));
            }
        }
        if file.has("adapter.alora.invocation_tokens") {
            return Err(adapter.refusal("it is an activated LoRA, which Sublet does not run"));
        }
        let alpha = file.float("adapter.lora.alpha").filter(|&alpha| alpha != 0.0);
        // Converters copy the norms along, and llama.cpp passes over them too.
        for name in file.tensors().keys().filter(|name| !name.ends_with("_norm.weight")) {
            let matrix = name.strip_suffix(".lora_a").or_else(|| name.strip_suffix(".lora_b"));
            let half = |ending: &str| file.tensors().get(&format!("{}{ending}", matrix?)).cloned();
            let (Some(matrix), Some(a), Some(b)) = (matrix, half(".lora_a"), half(".lora_b")) else {
                return Err(adapter.refusal(format!("its tensor {name} is not half of a pair")));
            };
            if !a.kind.is_real() || !b.kind.is_real() || b.shape[0] == 0 {
                return Err(adapter.refusal(format!("its pair for {matrix} holds no weights")));
            }
            let scale = alpha.map_or(1.0, |alpha| alpha / b.shape[0] as f32);
            adapter.pairs.insert(matrix.into(), Pair { a, b, scale });
        }
        Ok(adapter)
    }

    pub fn refusal(&self, cause: impl ToString) -> Error {
        Error::new(format!("cannot load the adapter {}", self.path.display()), cause)
    }
}
