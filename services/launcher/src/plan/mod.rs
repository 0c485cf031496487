//! The memory plan: measures the services, and chooses the sizes that fit.

mod advice;
mod host;
mod meter;
mod paging;
mod placement;
mod search;
mod table;
mod usage;

pub use host::available as available_on_host;
use meter::Meter;
pub use placement::Process;
use placement::{Freedom, Placement};
use search::Options;
use serde::{Deserialize, Serialize};
use sublet_decoder::{Forms, ModelConfig, Planner, Sizes};
use sublet_domain::{Bytes, DrafterKind, Modality, TokenCount};
use sublet_encoder::Mode;
use sublet_llama::{Backend, DeviceChoice};
use sublet_vram::{Arena, gpu};
use usage::{Fixed, Usage};

use crate::flags::{EncoderProcess, Flags, MmprojMode};
use crate::settings::Settings;
use crate::{Error, device};

/// The sizes that an instance runs with, and the memory that they take.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    /// The GPU's name, or None for the CPU.
    pub card: Option<String>,
    pub trained_context: TokenCount,
    pub sizes: Sizes,
    /// None if this instance runs no encoder.
    pub mmproj_mode: Option<Mode>,
    /// None if this instance runs no encoder.
    pub encoder_process: Option<Process>,
    /// What the mmproj takes.
    pub vision: bool,
    pub audio: bool,
    /// The first layers whose experts the plan has moved to host memory.
    pub host_experts: u32,
    /// The pinned host memory that holds the cells of the sizes' host context.
    pub host_cache: Bytes,
    /// What the self-check found, for the language model and for the encoder.
    pub forms: Forms,
    pub usage: Usage,
    pub spare: Bytes,
    pub free: Bytes,
    /// What is free before `--memory-limit`.
    pub available: Bytes,
    /// Whether more memory would change nothing.
    pub is_ample: bool,
}

impl Plan {
    /// Measures and chooses. On a GPU the calling process is left with a CUDA context.
    ///
    /// If a kernel faults in the self-check, the process is executed again with its own arguments and environment.
    pub fn make(settings: &Settings) -> Result<Self, Error> {
        let flags = &settings.flags;
        let card = device::find_card(flags.compute.device())?;
        let device = device::choice(card.as_deref())?;
        let backend = Backend::init(&device)?;
        let (free, context_cost) = free_memory(card.is_some())?;
        let available = settings.assumed_free.unwrap_or(free);
        let free = flags.memory.within_limit(available);
        let spare = Bytes::mib(flags.memory.fit_target.into());

        let planner = Planner::open(&settings.model(&device, 0))?;
        let is_missing = |kind| flags.drafting.names(kind) && !planner.drafters().contains(&kind);
        if is_missing(DrafterKind::Head) {
            return Err(Error::NoHead(settings.files.draft.as_ref().unwrap_or(&settings.files.model).clone()));
        }
        if is_missing(DrafterKind::Model) {
            return Err(Error::Flags(
                "--spec-type draft-simple needs a whole model to draft with, from --model-draft".into(),
            ));
        }
        let modes = if settings.has_own_encoder() { settings.mmproj_modes() } else { &[Mode::Cpu] };
        let processes = processes(settings, modes, backend)?;
        // A remote encoder takes none of this memory, but its largest picture may still decide the micro-batch.
        let backend = if modes == [Mode::Cpu] { Backend::init(&DeviceChoice::Cpu)? } else { backend };
        let encoder = settings.encoder(&device, modes[0]);
        let encoder = encoder.map(|config| sublet_encoder::footprint(backend, &config)).transpose()?;
        let takes = |modality| encoder.as_ref().is_some_and(|encoder| encoder.modalities.contains(&modality));
        let (vision, audio) = (takes(Modality::Vision), takes(Modality::Audio));
        let grid = encoder.as_ref().and_then(|encoder| encoder.largest_bidirectional_grid);
        let options = options(flags, &planner, card.is_some(), grid);
        let may_move = card.is_some() && flags.memory.fit;
        let freedom = Freedom {
            modes,
            processes,
            encoder_may_leave: may_move && flags.vision.mmproj_mode == MmprojMode::Auto,
            movable_layers: if may_move && !flags.compute.places_weights() { planner.expert_layers() } else { 0 },
        };
        let fixed = Fixed {
            encoder: encoder.filter(|_| settings.has_own_encoder()),
            context: context_cost,
            on_host: card.is_none(),
        };

        let trained_context = planner.trained_context();
        let forms = planner.forms();
        let far_token = planner.far_token_bytes(options.leanest(options.least_context)).filter(|_| may_move);
        let most_far = far_token.map(most_far).transpose()?.unwrap_or(TokenCount(0));
        let checked =
            |host_experts| ModelConfig { forms: Some(forms.clone()), ..settings.model(&device, host_experts) };
        let mut meter = Meter::new(planner, checked, fixed);
        let smallest = (freedom.leanest(), options.leanest(options.least_context));
        // If even this cannot be measured, the settings are at fault, and not their size.
        meter.usage(smallest.0, smallest.1)?;
        let budget = free.saturating_sub(spare);
        let chosen =
            paging::choose(&freedom, &options, most_far, budget, &mut |placement, sizes| meter.cost(placement, sizes));

        let (placement @ Placement { mode, process, host_experts }, sizes) = chosen.unwrap_or(smallest);
        let (mmproj_mode, encoder_process) = settings.has_own_encoder().then_some((mode, process)).unzip();
        // A screen gets only the memory that nothing else has use for.
        let is_fastest = (sizes, mode, process, host_experts) == (options.fastest(), modes[0], processes[0], 0);
        let screens = chosen.is_some() && meter.cost(placement, Sizes { screens: true, ..sizes }) <= budget;
        let sizes = Sizes { screens, ..sizes };
        let usage = meter.usage(placement, sizes)?;
        let mut forms = forms.clone();
        if let Some(encoder) = mmproj_mode.and_then(|mode| settings.encoder(&device, mode)) {
            forms.merge(encoder.self_check()?);
        }
        let plan = Self {
            card,
            trained_context,
            sizes,
            mmproj_mode,
            encoder_process,
            vision,
            audio,
            host_experts,
            host_cache: Bytes(far_token.unwrap_or_default().0 * u64::from(sizes.host_context.0)),
            forms,
            usage,
            spare,
            free,
            available,
            is_ample: is_fastest && screens,
        };
        if process == Process::Decoder && processes.len() > 1 && chosen.is_some() {
            tracing::info!(
                "the encoder runs in the decoder's process, since a second CUDA context would cost context length"
            );
        }
        if mmproj_mode == Some(Mode::Cpu) && !modes.contains(&Mode::Cpu) {
            tracing::warn!("the GPU has no room for the mmproj, so images are encoded on the CPU, and slowly");
        }
        if chosen.is_none() {
            let smaller = Options { least_context: sizes.context.min(TokenCount(256)), ..options };
            let fitting = search::largest_context(&smaller, budget, &mut |sizes| meter.cost(placement, sizes));
            let refusal = advice::refusal(&plan, fitting, flags);
            if flags.memory.fit {
                return Err(Error::DoesNotFit(refusal));
            }
            tracing::warn!("going on because of --fit off, although {refusal}");
        }
        if sizes.context > trained_context {
            tracing::warn!("the context is longer than the {trained_context} tokens that the model was trained for");
        }
        Ok(plan)
    }
}

/// How many tokens of this size may have their cells in host memory. Pinned memory cannot be swapped out, so half of what
/// is available is left for the prefix cache, the n-gram table's rows and other programs.
fn most_far(token: Bytes) -> Result<TokenCount, Error> {
    let available = host::available().map_err(Error::system("read the free memory"))?;
    Ok(TokenCount(u32::try_from(available.0 / 2 / token.0).unwrap_or(u32::MAX)))
}

/// The processes that the plan may choose from for the encoder.
fn processes(settings: &Settings, modes: &[Mode], backend: Backend) -> Result<&'static [Process], Error> {
    let Flags { process, vision, .. } = &settings.flags;
    let (unshared, lends) = (Arena::why_unshared(backend.device()), modes.iter().any(|mode| mode.borrows()));
    if let Some(why) = unshared {
        let lessee = if lends { ", and a lease needs the encoder in the decoder's process" } else { "" };
        tracing::info!("the arena is a plain allocation that processes cannot share{lessee}: {why}");
    }
    match (vision.encoder_process, unshared.filter(|_| lends)) {
        _ if !settings.has_own_encoder() => Ok(&[Process::Own]),
        _ if process.single_process => Ok(&[Process::Decoder]),
        (EncoderProcess::Own, Some(why)) => Err(Error::Flags(format!(
            "an encoder in a process of its own needs --mmproj-mode resident here, since processes cannot share the arena: {why}"
        ))),
        (EncoderProcess::Decoder, _) | (_, Some(_)) => Ok(&[Process::Decoder]),
        (EncoderProcess::Auto, None) => Ok(&[Process::Own, Process::Decoder]),
        (EncoderProcess::Own, None) => Ok(&[Process::Own]),
    }
}

/// What the instance may use, and what each process pays for a CUDA context. This process's own context counts as free:
/// it either ends before the services start, or becomes theirs.
fn free_memory(on_gpu: bool) -> Result<(Bytes, Bytes), Error> {
    if !on_gpu {
        return Ok((host::available().map_err(Error::system("read the free memory"))?, Bytes(0)));
    }
    let context = gpu::context_cost()?;
    Ok((gpu::memory()?.free + context, context))
}

/// `grid` is the largest picture whose tokens attend to each other, and so must share a pass.
fn options(flags: &Flags, planner: &Planner, on_gpu: bool, grid: Option<TokenCount>) -> Options {
    let Flags { memory, drafting, .. } = flags;
    let given_or = |given: Option<u32>, open: &[u32]| given.map_or_else(|| open.to_vec(), |given| vec![given]);
    let trained = search::whole_steps(planner.trained_context());
    let (least_context, most_context) = match memory.ctx_size.0 {
        Some(given) => (TokenCount(given), TokenCount(given)),
        None if memory.fit => (search::whole_steps(TokenCount(memory.fit_ctx)).min(trained), trained),
        None => (trained, trained),
    };

    let ceiling = memory.batch_size.and_then(|size| size.0).unwrap_or(u32::MAX);
    let floor = grid.map_or(1, |grid| grid.0);
    let micro_batches = given_or(memory.ubatch_size.0, if on_gpu { &[512, 1024, 2048] } else { &[512] });
    let mut micro_batches: Vec<_> = micro_batches.into_iter().map(|size| size.min(ceiling).max(floor)).collect();
    micro_batches.dedup();

    let draft_depths = drafting.depths(&planner.drafters());
    Options { least_context, most_context, micro_batches, draft_depths, slots: given_or(memory.parallel.0, &[1, 2, 4]) }
}
