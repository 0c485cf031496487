//! Where and how the model computes.

use std::collections::HashSet;
use std::{fs, thread};

use clap::{Args, ValueEnum, value_parser};
use sublet_llama::LoadMode;

use super::values::{Auto, Switch, count, on_off_auto};

/// The names of a layer's expert weights, after `blk.N`.
const EXPERTS: &str = r"\.ffn_(up|down|gate|gate_up)_(ch)?exps";

/// Scripts say `-ngl 99` for all.
const ALL_LAYERS: u32 = 99;

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Device")]
pub struct ComputeFlags {
    /// `none` is the CPU; CUDA_VISIBLE_DEVICES says which GPU CUDA0 is [default: the GPU, if there is one]
    #[arg(long, env = "LLAMA_ARG_DEVICE", value_name = "none|CUDA0", value_parser = device)]
    device: Option<WantedDevice>,
    /// How many layers go to the GPU; 0 runs everything on the CPU
    #[arg(long, alias = "n-gpu-layers", env = "LLAMA_ARG_N_GPU_LAYERS", value_name = "N", default_value = "all", value_parser = layers)]
    pub gpu_layers: Auto<u32>,
    /// Offload all MoE experts to RAM
    #[arg(long, env = "LLAMA_ARG_CPU_MOE", switch("off"))]
    cpu_moe: bool,
    /// Offload the experts of the first N layers to RAM [default: as few as make the model fit]
    #[arg(long, env = "LLAMA_ARG_N_CPU_MOE", value_name = "N", value_parser = value_parser!(u32).range(..=1024))]
    n_cpu_moe: Option<u32>,
    /// Offload the tensors whose names match to RAM, with commas between
    #[arg(long, env = "LLAMA_ARG_OVERRIDE_TENSOR", value_name = "REGEX=CPU", value_delimiter = ',', value_parser = on_host)]
    override_tensor: Vec<String>,
    /// Use flash attention; alone, the flag means on
    #[arg(long, env = "LLAMA_ARG_FLASH_ATTN", value_name = "on|off|auto", default_value = "auto", value_parser = on_off_auto)]
    #[arg(num_args = 0..=1, default_missing_value = "on")]
    pub flash_attn: Auto<bool>,
    /// CPU threads for decode [default: one for each core]
    #[arg(short, long, env = "LLAMA_ARG_THREADS", value_name = "N", value_parser = count::<512>)]
    threads: Option<Auto<u32>>,
    /// CPU threads for prefill and images [default: --threads]
    #[arg(long, value_name = "N", value_parser = count::<512>)]
    threads_batch: Option<Auto<u32>>,
    /// How the model's file is read
    #[arg(long, env = "LLAMA_ARG_LOAD_MODE", value_name = "MODE")]
    load_mode: Option<Load>,
    /// Map the file; the older form of --load-mode
    #[arg(long, env = "LLAMA_ARG_MMAP", switch("on"))]
    mmap: bool,
    /// Lock the weights in RAM; the older form of --load-mode
    #[arg(long, env = "LLAMA_ARG_MLOCK", switch("off"))]
    mlock: bool,
}

/// The device that the user asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WantedDevice {
    Any,
    Cpu,
    Cuda,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Load {
    Auto,
    None,
    Mmap,
    Mlock,
    #[value(name = "mmap+mlock")]
    MmapMlock,
    Dio,
}

impl ComputeFlags {
    pub fn device(&self) -> WantedDevice {
        if self.gpu_layers.0 == Some(0) { WantedDevice::Cpu } else { self.device.unwrap_or(WantedDevice::Any) }
    }

    /// Whether the user has said where weights go, which the plan then leaves as it is.
    pub fn places_weights(&self) -> bool {
        let leaves_layers = self.gpu_layers.0.is_some_and(|layers| layers < ALL_LAYERS);
        leaves_layers || self.cpu_moe || self.n_cpu_moe.is_some() || !self.override_tensor.is_empty()
    }

    /// `host_experts` is the plan's choice in place of --n-cpu-moe.
    pub fn host_tensors(&self, host_experts: u32) -> Vec<String> {
        let first_layers = (0..self.n_cpu_moe.unwrap_or(host_experts)).map(|layer| format!(r"blk\.{layer}{EXPERTS}"));
        first_layers.chain(self.cpu_moe.then(|| EXPERTS.to_owned())).chain(self.override_tensor.clone()).collect()
    }

    pub fn threads(&self) -> u32 {
        self.threads.and_then(|threads| threads.0).unwrap_or_else(cores)
    }

    pub fn prompt_threads(&self) -> u32 {
        self.threads_batch.and_then(|threads| threads.0).unwrap_or_else(|| self.threads())
    }

    pub fn load_mode(&self) -> LoadMode {
        match (self.load_mode, self.mmap, self.mlock) {
            (Some(Load::Auto), ..) | (None, true, false) => LoadMode::Auto,
            (Some(Load::None), ..) | (None, false, false) => LoadMode::Read,
            (Some(Load::Mlock), ..) | (None, false, true) => LoadMode::Lock,
            (Some(Load::MmapMlock), ..) | (None, true, true) => LoadMode::MapAndLock,
            (Some(Load::Mmap), ..) => LoadMode::Map,
            (Some(Load::Dio), ..) => LoadMode::Direct,
        }
    }
}

/// The physical cores that this process may use. ggml's threads spin, so two on one core slow each other down.
fn cores() -> u32 {
    let allowed = thread::available_parallelism().map_or(1, usize::from);
    let cpus = fs::read_dir("/sys/devices/system/cpu").into_iter().flatten().flatten();
    let cores: HashSet<_> = cpus.filter_map(|cpu| fs::read(cpu.path().join("topology/thread_siblings")).ok()).collect();
    (if cores.is_empty() { allowed } else { cores.len().min(allowed) }) as u32
}

fn device(text: &str) -> Result<WantedDevice, &'static str> {
    match text.to_ascii_lowercase().as_str() {
        "none" | "cpu" => Ok(WantedDevice::Cpu),
        "cuda0" => Ok(WantedDevice::Cuda),
        _ => Err("expected none or CUDA0; Sublet uses one card, which CUDA_VISIBLE_DEVICES chooses"),
    }
}

fn layers(text: &str) -> Result<Auto<u32>, &'static str> {
    match text {
        "auto" | "all" | "-1" | "-2" => Ok(Auto(None)),
        _ => text.parse().map(|layers| Auto(Some(layers))).map_err(|_| "expected a whole number, or all"),
    }
}

fn on_host(text: &str) -> Result<String, &'static str> {
    text.strip_suffix("=CPU").map(String::from).ok_or("expected REGEX=CPU; all other tensors follow --gpu-layers")
}
