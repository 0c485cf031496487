//! What the encoder needs of the device, for the memory plan.

use std::sync::Arc;

use sublet_domain::{Bytes, TokenCount};
use sublet_llama::{Backend, Model, Projector};
use sublet_vram::Device;

use crate::{Config, Error, Mode};

/// ggml gives cuBLAS a workspace of up to 32 MiB, and a cuBLAS handle keeps about as much of its own.
const CUBLAS: Bytes = Bytes::mib(64);

/// The encoder's share of the device. All sizes are zero in [`Mode::Cpu`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Footprint {
    /// The mmproj's weights.
    pub weights: Bytes,
    /// Graph scratch for the largest picture. Under a lease the arena must hold this and the weights.
    pub scratch: Bytes,
    /// CUDA's temporary buffers and cuBLAS's workspace, which the encoder keeps between leases.
    pub pool: Bytes,
    /// The most tokens that the language model must read in one micro-batch, if pictures attend both ways.
    pub largest_bidirectional_grid: Option<TokenCount>,
}

/// Plans the largest picture without allocating on the device. It also finds a damaged or foreign mmproj.
pub fn footprint(backend: Backend, config: &Config) -> Result<Footprint, Error> {
    let backend = if config.mode == Mode::Cpu { config.backend()? } else { backend };
    let model = Arc::new(Model::outline(backend, &config.model)?);
    let needs = Projector::measure(backend, model, &config.projector())?;
    let largest_bidirectional_grid = needs.bidirectional.then_some(needs.largest_piece);
    if config.mode == Mode::Cpu {
        return Ok(Footprint { largest_bidirectional_grid, ..Footprint::default() });
    }
    Ok(Footprint {
        weights: needs.weights,
        // ggml plans anew for a picture of another shape, and may leave other gaps.
        scratch: needs.scratch + Bytes(needs.scratch.0 / 16) + Bytes::mib(1),
        pool: if backend.device() == Device::Cuda { needs.pool + CUBLAS } else { Bytes(0) },
        largest_bidirectional_grid,
    })
}
