//! LoRA adapters.

use clap::Args;
use sublet_domain::Adapter;

use super::values::Switch;

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "LoRA adapters")]
pub struct AdapterFlags {
    /// LoRA adapters to load, with commas between; a request chooses among them by its `lora` or `model` field
    #[arg(long, value_name = "FILE", value_delimiter = ',')]
    lora: Vec<String>,
    /// The same, each with its scale
    #[arg(long, value_name = "FILE:SCALE", value_delimiter = ',', value_parser = scaled)]
    lora_scaled: Vec<Adapter>,
    /// Apply an adapter only in a request that chooses it
    #[arg(long, switch("off"))]
    lora_init_without_apply: bool,
}

impl AdapterFlags {
    /// By id.
    pub fn all(&self) -> Vec<Adapter> {
        let plain = self.lora.iter().map(|path| Adapter { path: path.clone(), scale: 1.0, named_scale: 1.0 });
        let apply = |it: Adapter| if self.lora_init_without_apply { Adapter { scale: 0.0, ..it } } else { it };
        plain.chain(self.lora_scaled.clone()).map(apply).collect()
    }
}

fn scaled(text: &str) -> Result<Adapter, &'static str> {
    let parts = text.rsplit_once(':').and_then(|(path, scale)| Some((path, scale.parse::<f32>().ok()?)));
    let (path, scale) =
        parts.filter(|(_, scale)| scale.is_finite()).ok_or("expected FILE:SCALE, such as style.gguf:0.5")?;
    // Scripts give a scale of zero to load an adapter without applying it.
    Ok(Adapter { path: path.into(), scale, named_scale: if scale == 0.0 { 1.0 } else { scale } })
}
