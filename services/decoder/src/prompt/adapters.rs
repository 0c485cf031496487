//! Which LoRA adapters a request gets.

use sublet_domain::{Adapter, Error, Options};

/// The scale of each of `adapters`: as the request lists them, else by its model's name, else as the server has them.
pub fn scales(adapters: &[Adapter], options: &Options) -> Result<Vec<f32>, Error> {
    let mut scales = vec![0.0; adapters.len()];
    for wanted in &options.adapters {
        let unknown =
            || format!("there is no adapter {}: the server has {}, counted from 0", wanted.id, adapters.len());
        *scales.get_mut(wanted.id as usize).ok_or_else(|| Error::Invalid(unknown()))? = wanted.scale;
    }
    if !options.adapters.is_empty() {
        return Ok(scales);
    }
    let name = options.model.trim_end_matches(".gguf");
    let Some(named) = adapters.iter().position(|adapter| adapter.name() == name) else {
        return Ok(adapters.iter().map(|adapter| adapter.scale).collect());
    };
    scales[named] = adapters[named].named_scale;
    Ok(scales)
}
