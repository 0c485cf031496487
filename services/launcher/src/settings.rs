//! Flags, files and the plan, put together as each service's configuration.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use sublet_decoder::{EngineConfig, ModelConfig, StorageConfig};
use sublet_domain::{Bytes, TokenCount};
use sublet_encoder::{Limits, Mode, Reader};
use sublet_llama::{DeviceChoice, ModelSettings};
use sublet_sockets::{Socket, Sockets};

use crate::files::Files;
use crate::flags::{Flags, MmprojMode};
use crate::plan::Plan;
use crate::{Error, device};

/// What an instance runs with.
#[derive(Clone, Debug)]
pub struct Settings {
    pub flags: Flags,
    pub files: Files,
    pub sockets: Sockets,
    /// While other models are loaded, what the device would have free without them.
    pub assumed_free: Option<Bytes>,
}

/// A name that no other instance has. Abstract sockets leave no file behind, however their owner ends.
pub fn private_sockets() -> Result<Sockets, Error> {
    Ok(format!("@sublet-{:032x}", rand::random::<u128>()).parse()?)
}

impl Settings {
    pub fn gateway(&self) -> Result<sublet_gateway::Config, Error> {
        let config = self.flags.serving.config(
            &self.sockets,
            self.files.mmproj.is_some(),
            self.flags.chat.thinks(),
            self.flags.process.drain(),
        )?;
        let video = sublet_gateway::Video {
            fps: self.flags.vision.video_fps,
            max_tokens: self.flags.vision.video_max_tokens.0.map(TokenCount),
            timestamp_interval: Duration::from_millis(self.flags.vision.video_timestamp_interval.into()),
        };
        Ok(sublet_gateway::Config { video, ..config })
    }

    /// With the experts of the first `host_experts` layers in host memory.
    pub fn model(&self, device: &DeviceChoice, host_experts: u32) -> ModelConfig {
        let Flags { adapters, compute, drafting, memory, .. } = &self.flags;
        let whole = |path: &PathBuf| ModelSettings {
            path: path.clone(),
            shards: Vec::new(),
            gpu_layers: None,
            host_tensors: Vec::new(),
            load_mode: compute.load_mode(),
            mtp: drafting.allows_mtp(),
            adapters: Vec::new(),
            rope: self.flags.rope.settings(),
        };
        ModelConfig {
            device: device.clone(),
            weights: ModelSettings {
                shards: self.files.shards.clone(),
                gpu_layers: compute.gpu_layers.0,
                host_tensors: compute.host_tensors(host_experts),
                adapters: adapters.all().into_iter().map(|adapter| adapter.path.into()).collect(),
                ..whole(&self.files.model)
            },
            draft_weights: self.files.draft.as_ref().map(whole),
            ngram: drafting.ngram(),
            embeddings: self.flags.embedding.config() != sublet_decoder::Embeddings::Off,
            reranks: self.flags.embedding.config().are_scores(),
            cache: memory.cache(),
            draft_cache: drafting.cache(memory.cache()),
            flash_attention: compute.flash_attn.0,
            forms: None,
            threads: compute.threads(),
            prompt_threads: compute.prompt_threads(),
        }
    }

    /// `host_cache` is the launcher's memory for its conversations.
    pub fn decoder(&self, plan: &Plan, host_cache: Option<File>) -> Result<sublet_decoder::Config, Error> {
        let Flags { chat, drafting, memory, process, sampling, serving, .. } = &self.flags;
        let step_limit = Duration::from_secs(process.step_timeout.into());
        Ok(sublet_decoder::Config {
            sockets: self.sockets.clone(),
            model: ModelConfig {
                forms: Some(plan.forms.clone()),
                ..self.model(&device::choice(plan.card.as_deref())?, plan.host_experts)
            },
            vision: plan.vision,
            audio: plan.audio,
            adapters: self.flags.adapters.all(),
            sizes: plan.sizes,
            arena: plan.usage.arena,
            scratch: plan.usage.tenants.scratch(),
            memory: plan.memory_use(),
            engine: EngineConfig {
                cache_ram: memory.cache_ram.0.map_or(Bytes(u64::MAX), |mib| Bytes::mib(mib.into())),
                checkpoints: memory.ctx_checkpoints,
                min_draft_depth: drafting.spec_draft_n_min.min(plan.sizes.draft_depth),
                max_computed_draft: drafting.longest_computed(),
                max_looked_up_draft: drafting.longest_look_up(),
                queue: serving.max_queue as usize,
                step_limit,
            },
            storage: self.storage(host_cache),
            lease: sublet_lease::Limits {
                silence: Duration::from_secs(process.lease_timeout.into()),
                hold: step_limit,
                // A decoder that is stuck is noticed, and named, before the encoder's wait for it ends.
                wait: 2 * step_limit,
            },
            text: chat.config(
                sampling.changes(),
                self.flags.embedding.config(),
                memory.batch_size.and_then(|size| size.0),
            )?,
        })
    }

    fn storage(&self, host_cache: Option<File>) -> StorageConfig {
        let Flags { memory, vision, .. } = &self.flags;
        // The encoder may go on with an mmproj that has since been replaced, and the decoder would hash the new one.
        let is_usable = |_: &PathBuf| {
            let checked = self.files.check_unchanged(&[Socket::Encoder]);
            checked.inspect_err(|error| tracing::warn!("--slot-save-path is not used: {error}")).is_ok()
        };
        let [fewest, most] = [vision.image_min_tokens.0, vision.image_max_tokens.0].map(|limit| limit.unwrap_or(0));
        StorageConfig {
            folder: memory.slot_save_path.clone().filter(is_usable),
            limit: memory.cache_disk.0.map_or(Bytes(u64::MAX), |mib| Bytes::mib(mib.into())),
            memory: host_cache.map(Arc::new),
            files: self.files.all(),
            stamps: self.files.stamps(),
            vision: format!("{fewest} {most}"),
        }
    }

    /// The modes that the plan may choose from, the preferred first.
    pub fn mmproj_modes(&self) -> &'static [Mode] {
        match self.flags.vision.mmproj_mode {
            MmprojMode::Cpu => &[Mode::Cpu],
            _ if self.flags.vision.encoder_listen.is_some() => &[Mode::Resident],
            // A resident encoder would take over a gigabyte to save a picture a few milliseconds.
            MmprojMode::Auto => &[Mode::Lease, Mode::Stream],
            MmprojMode::Lease => &[Mode::Lease],
            MmprojMode::Stream => &[Mode::Stream],
            MmprojMode::Resident => &[Mode::Resident],
        }
    }

    /// None without an mmproj.
    pub fn encoder(&self, device: &DeviceChoice, mode: Mode) -> Option<sublet_encoder::Config> {
        let Flags { compute, vision, .. } = &self.flags;
        let defaults = Limits::default();
        let embedding_cache = vision.image_cache.map_or(defaults.embedding_cache, |mib| Bytes::mib(mib.into()));
        Some(sublet_encoder::Config {
            sockets: self.sockets.clone(),
            model: self.files.model.clone(),
            mmproj: self.files.mmproj.clone()?,
            mode,
            device: device.clone(),
            threads: compute.prompt_threads(),
            flash_attention: compute.flash_attn.0,
            image_min_tokens: vision.image_min_tokens.0.map(TokenCount),
            image_max_tokens: vision.image_max_tokens.0.map(TokenCount),
            limits: Limits { embedding_cache, ..defaults },
            reader: Reader::Thread,
            forms: None,
        })
    }
}
