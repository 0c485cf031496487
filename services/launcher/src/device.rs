//! Which device computes. A GPU that cannot be used is an error, never a reason to use the CPU.

use std::env;
use std::path::PathBuf;

use sublet_llama::DeviceChoice;
use sublet_vram::gpu;

use crate::Error;
use crate::flags::WantedDevice;

/// The card's name, or None for the CPU. This starts the driver, so the launcher leaves it to a child.
pub fn find_card(wanted: WantedDevice) -> Result<Option<String>, Error> {
    let card = if wanted == WantedDevice::Cpu { None } else { gpu::probe()? };
    match card {
        None if wanted == WantedDevice::Cuda => Err(Error::NoCard),
        card => Ok(card.map(|card| card.name)),
    }
}

/// How llama.cpp reaches `card`.
pub fn choice(card: Option<&str>) -> Result<DeviceChoice, Error> {
    let Some(card) = card else { return Ok(DeviceChoice::Cpu) };
    let plugin = match env::var_os("SUBLET_CUDA_PLUGIN").filter(|path| !path.is_empty()) {
        Some(path) => std::path::absolute(PathBuf::from(path)),
        None => env::current_exe().map(|program| program.with_file_name("libggml-cuda.so")),
    };
    through_plugin(card, plugin.map_err(Error::system("look for the CUDA plug-in"))?)
}

fn through_plugin(card: &str, plugin: PathBuf) -> Result<DeviceChoice, Error> {
    if plugin.is_file() {
        Ok(DeviceChoice::Cuda { plugin })
    } else {
        Err(Error::NoPlugin { card: card.to_owned(), plugin })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_card_without_the_plug_in_is_refused_with_the_way_to_the_cpu() {
        let refusal = through_plugin("RTX 3090", "/no/such/plugin.so".into()).unwrap_err().to_string();
        assert!(
            ["RTX 3090", "/no/such/plugin.so", "--device none"].iter().all(|part| refusal.contains(part)),
            "{refusal}"
        );
    }
}
