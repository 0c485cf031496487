//! Random tensors for the self-check.

use sublet_ggml::{Backend, Result, Store, Stored, Type};

/// A tensor repeats this many runs in a random order. Rounding each value to some formats would take seconds.
const RUNS: usize = 61;
/// The longest block of any format.
const RUN: usize = 256;

/// Makes the same tensors every time.
pub struct Random {
    backend: Backend,
    state: u64,
}

impl Random {
    /// For tensors in the memory of `backend`.
    pub fn new(backend: Backend) -> Self {
        Self { backend, state: 1 }
    }

    /// Knuth's linear congruential generator, whose high bits are the good ones.
    fn bits(&mut self) -> u32 {
        self.state = self.state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.state >> 32) as u32
    }

    /// A tensor of values between `low` and `high`.
    pub fn between(&mut self, kind: Type, shape: &[usize], low: f32, high: f32) -> Result<Stored> {
        let store = Store::new(self.backend);
        let tensor = store.add(kind, shape);
        store.allocate()?;
        store.mark_as_weights();
        let values: Vec<_> =
            (0..RUNS * RUN).map(|_| low + (high - low) * self.bits() as f32 / u32::MAX as f32).collect();
        let (runs, run_bytes) = (kind.encode(&values), kind.bytes(RUN));
        let mut bytes = Vec::with_capacity(tensor.bytes() + run_bytes);
        while bytes.len() < tensor.bytes() {
            bytes.extend_from_slice(&runs[self.bits() as usize % RUNS * run_bytes..][..run_bytes]);
        }
        tensor.write(0, &bytes[..tensor.bytes()]);
        Ok(tensor)
    }

    /// Activations.
    pub fn floats(&mut self, shape: &[usize]) -> Result<Stored> {
        self.between(Type::F32, shape, -2.0, 2.0)
    }

    /// Integers from zero to before `end`.
    pub fn integers(&mut self, count: usize, end: u32) -> Result<Stored> {
        let store = Store::new(self.backend);
        let tensor = store.add(Type::I32, &[count]);
        store.allocate()?;
        store.mark_as_weights();
        tensor.write(0, bytemuck::cast_slice(&(0..count).map(|_| self.bits() % end).collect::<Vec<_>>()));
        Ok(tensor)
    }

    /// Floats in no order, of which no two in a row are equal.
    pub fn distinct(&mut self, shape: &[usize]) -> Result<Stored> {
        // The largest prime up to which floats can count, and a step of about its golden section.
        const PRIME: usize = 16_777_213;
        const STEP: usize = 10_368_889;
        let tensor = self.floats(shape)?;
        let value = |index: usize| (index * STEP % PRIME) as f32 - (PRIME / 2) as f32;
        tensor.write(0, bytemuck::cast_slice(&(0..tensor.elements()).map(value).collect::<Vec<_>>()));
        Ok(tensor)
    }

    /// Weights whose products are about as large as their inputs.
    pub fn weights(&mut self, kind: Type, shape: &[usize]) -> Result<Stored> {
        let bound = (3.0 / shape[0] as f32).sqrt();
        self.between(kind, shape, -bound, bound)
    }
}
