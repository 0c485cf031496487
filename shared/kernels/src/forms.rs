//! The self-check's verdicts: which operations run on a kernel, and why the others have their plain form.

use std::collections::BTreeMap;
use std::os::unix::process::CommandExt;
use std::process::Command;

use cudarc::driver::sys as cuda;
use serde::{Deserialize, Serialize};
use sublet_ggml::{Backend, Computer, Error, Handle, HostBuffer, Program, Read, Result};

/// Set to `1`, it gives every operation its plain form.
const STOCK_KERNELS_VARIABLE: &str = "SUBLET_STOCK_KERNELS";
/// The operations whose kernels have wrecked the CUDA context in this process's earlier lives, one a line.
const FAULTED_VARIABLE: &str = "SUBLET_FAULTED_KERNELS";

/// Rounding inputs to 8 bits, which both forms do in ways of their own, moves a result by up to 0.02. One misread
/// block in a hundred moves it by 0.1.
const TOLERANCE: f64 = 0.05;

/// Why an operation has its plain form when no kernel takes its weights.
const NO_KERNEL: &str = "no kernel serves this format, shape or placement";
const NO_GPU: &str = "no GPU";
const STOCK_KERNELS: &str = "SUBLET_STOCK_KERNELS is set";

pub(crate) const TOWER: &str = "vision tower";

/// One of an operation's two forms.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// A kernel of ours.
    Kernel,
    /// ggml's public operations.
    Plain,
}

/// The form of each operation. One that was not checked is plain.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Forms {
    /// By operation: why it is plain, if it is.
    reasons: BTreeMap<String, Option<String>>,
}

pub(crate) fn are_all_plain() -> bool {
    std::env::var_os(STOCK_KERNELS_VARIABLE).is_some_and(|value| value == "1")
}

fn faulted() -> String {
    std::env::var(FAULTED_VARIABLE).unwrap_or_default()
}

impl Forms {
    /// Gives some operations their kernels, unchecked.
    pub fn only(operations: &[&str]) -> Self {
        Self { reasons: operations.iter().map(|&operation| (operation.into(), None)).collect() }
    }

    /// Whether an operation runs on a kernel.
    pub fn has_kernel(&self, operation: &str) -> bool {
        self.reasons.get(operation).is_some_and(Option::is_none)
    }

    /// Each operation, with its form in words.
    pub fn list(&self) -> Vec<(String, String)> {
        let words = |reason: &Option<_>| reason.as_ref().map_or("kernel".into(), |reason| format!("plain: {reason}"));
        self.reasons.iter().map(|(operation, reason)| (operation.clone(), words(reason))).collect()
    }

    /// Whether an operation is plain because its kernel has failed, which it may not do another time.
    pub fn has_failures(&self) -> bool {
        self.reasons.values().flatten().any(|reason| ![NO_KERNEL, NO_GPU, STOCK_KERNELS].contains(&reason.as_str()))
    }

    /// Whether the language model was checked, as it is only on Sublet's own runner.
    pub fn cover_a_model(&self) -> bool {
        self.reasons.keys().any(|operation| operation != TOWER)
    }

    /// Takes in the verdicts of `other`.
    pub fn merge(&mut self, mut other: Self) {
        self.reasons.append(&mut other.reasons);
    }

    /// Gives `operation` its kernel if one `fits`, and `trial` gives the same results in both forms.
    pub fn check(
        &mut self,
        backend: Backend,
        operation: &str,
        fits: bool,
        trial: impl FnMut(Form) -> Result<Vec<Vec<f32>>>,
    ) {
        let reason = match fits {
            false if !backend.is_gpu() => Some(NO_GPU.into()),
            _ if are_all_plain() => Some(STOCK_KERNELS.into()),
            false => Some(NO_KERNEL.into()),
            true if faulted().lines().any(|line| line == operation) => Some("its kernel faulted on this card".into()),
            true => compare(trial)
                .inspect(|reason| tracing::warn!("{operation} falls back to ggml's slower kernels: {reason}")),
        };
        self.reasons.insert(operation.into(), reason);
    }
}

/// Why the kernel is not to be used.
fn compare(mut trial: impl FnMut(Form) -> Result<Vec<Vec<f32>>>) -> Option<String> {
    let (found, wanted) = match trial(Form::Kernel).and_then(|found| Ok((found, trial(Form::Plain)?))) {
        Ok(both) => both,
        Err(error) => return Some(error.to_string()),
    };
    let mut distances = found.iter().zip(&wanted).map(|(found, wanted)| distance(found, wanted));
    let far = distances.find(|distance| distance.is_nan() || *distance > TOLERANCE)?;
    Some(format!("its kernel disagrees, by {far:.3} of the result"))
}

/// NaN if either has one, or there is nothing to compare.
fn distance(found: &[f32], wanted: &[f32]) -> f64 {
    assert_eq!(found.len(), wanted.len());
    let misses: f64 = found.iter().zip(wanted).map(|(&found, &wanted)| f64::from(found - wanted).powi(2)).sum();
    (misses / wanted.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>()).sqrt()
}

/// Runs a program that tries the kernels of `operation`, and reads its result.
///
/// A kernel that faults wrecks the CUDA context for good, and ggml would abort at its next call. So the process then
/// starts again with its own arguments, and passes over that operation.
pub fn run_trial(operation: &str, computer: &mut Computer, program: &mut Program, result: Handle) -> Result<Vec<f32>> {
    let mut values = HostBuffer::new(computer.backend());
    let Err(error) = computer.run(program, 4, &mut [Read { from: result, bytes: None, into: &mut values }]) else {
        return Ok(values.values().to_vec());
    };
    // SAFETY: the run above has made the context current.
    if !computer.backend().is_gpu() || unsafe { cuda::cuCtxSynchronize() }.result().is_ok() {
        return Err(error);
    }
    tracing::warn!("{operation} falls back to ggml's slower kernels: {error}");
    let this = std::env::current_exe().map_err(|cause| Error::new("cannot check the kernels again", cause))?;
    let faulted = format!("{}{operation}\n", faulted());
    let cause = Command::new(this).args(std::env::args_os().skip(1)).env(FAULTED_VARIABLE, faulted).exec();
    Err(Error::new("cannot check the kernels again", cause))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(kernel: Result<Vec<f32>>) -> Option<String> {
        let plain = vec![1.0, -2.0, 3.0];
        compare(|form| Ok(vec![plain.clone(), if form == Form::Kernel { kernel.clone()? } else { plain.clone() }]))
    }

    #[test]
    fn a_kernel_that_only_rounds_differently_is_kept() {
        assert_eq!(verdict(Ok(vec![1.01, -2.0, 2.98])), None);
    }

    #[test]
    fn a_kernel_that_is_wrong_in_any_pass_is_dropped() {
        for wrong in [[1.0, -2.0, 0.0], [1.0, f32::NAN, 3.0], [f32::INFINITY, -2.0, 3.0]] {
            assert!(verdict(Ok(wrong.to_vec())).unwrap().contains("disagrees"));
        }
    }

    #[test]
    fn a_kernel_that_fails_is_dropped_with_the_cause() {
        assert_eq!(verdict(Err(Error::new("cannot launch", "no memory"))).unwrap(), "cannot launch: no memory");
    }

    #[test]
    fn results_that_are_all_zero_prove_nothing() {
        assert!(compare(|_| Ok(vec![vec![0.0; 3]])).is_some());
    }
}
