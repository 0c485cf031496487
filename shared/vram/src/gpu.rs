//! The card: whether there is one, how much memory it has, and what a process pays to use it.

use std::path::Path;
use std::{env, fmt, fs};

use cudarc::driver::result::device;
use cudarc::driver::sys::{self, CUlimit, CUresult};
use sublet_domain::Bytes;

use crate::Error;
use crate::driver::{self, check};

/// The oldest CUDA that the plug-in can be built with.
const OLDEST: CudaVersion = CudaVersion(12_000);

/// By default a context reserves 1 KiB of stack for every thread that the card can run, which is 264 MiB on an H100.
/// The driver raises the limit when a kernel needs more. ggml's kernels neither allocate nor print.
const LIMITS: [(CUlimit, usize); 3] = [
    (CUlimit::CU_LIMIT_STACK_SIZE, 128),
    (CUlimit::CU_LIMIT_MALLOC_HEAP_SIZE, 1 << 20),
    (CUlimit::CU_LIMIT_PRINTF_FIFO_SIZE, 1 << 20),
];

/// A CUDA version as the driver counts it: 12080 is 12.8.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CudaVersion(pub i32);

/// The card that Sublet will use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GpuInfo {
    /// Its product name.
    pub name: String,
    /// All of its memory.
    pub total: Bytes,
    /// The newest CUDA that its driver supports.
    pub cuda: CudaVersion,
}

/// The card's memory, as all processes together leave it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Memory {
    /// What can still be allocated.
    pub free: Bytes,
    /// All of it.
    pub total: Bytes,
}

/// What came of starting the driver.
#[derive(Clone, Debug)]
enum Driver {
    Missing,
    SeesNoCard,
    Broken(String),
    Running(CudaVersion),
}

/// Looks for a card, without creating a context. A card that cannot be used is an error, never `None`, unless
/// `CUDA_VISIBLE_DEVICES` hides it.
pub fn probe() -> Result<Option<GpuInfo>, Error> {
    let visible = env::var("CUDA_VISIBLE_DEVICES").ok();
    let has_card = has_nvidia_card(Path::new("/sys/bus/pci/devices"));
    let Some(cuda) = judge(visible.as_deref(), has_card, start_driver)? else { return Ok(None) };
    let card = driver::card()?;
    let failed = |error: cudarc::driver::DriverError| Error::DriverBroken(driver::describe(error.0));
    // SAFETY: `card` came from the driver.
    let total = Bytes::of(unsafe { device::total_mem(card) }.map_err(failed)?);
    Ok(Some(GpuInfo { name: device::get_name(card).map_err(failed)?, total, cuda }))
}

/// Creates this process's context and shrinks it. Call it before ggml touches the GPU; later calls change nothing.
pub fn prepare_context() -> Result<(), Error> {
    static SHRUNK: std::sync::Once = std::sync::Once::new();
    driver::bind()?;
    SHRUNK.call_once(shrink_current_context);
    Ok(())
}

/// The card's memory now. This creates the process's context if there is none yet.
pub fn memory() -> Result<Memory, Error> {
    driver::bind()?;
    memory_of_current_context()
}

/// What one more process pays for its context, measured by creating one. What other processes allocate at that
/// moment counts too.
pub fn context_cost() -> Result<Bytes, Error> {
    let before = memory()?.free;
    let card = driver::card()?;
    let mut context = std::ptr::null_mut();
    // SAFETY: `card` came from the driver. The new context becomes current on this thread only.
    check("create a second CUDA context", unsafe { sys::cuCtxCreate_v2(&mut context, 0, card) })?;
    shrink_current_context();
    let during = memory_of_current_context();
    // SAFETY: the context was made above, and nothing else knows of it.
    check("destroy the second CUDA context", unsafe { sys::cuCtxDestroy_v2(context) })?;
    driver::bind()?;
    Ok(before.saturating_sub(during?.free))
}

fn memory_of_current_context() -> Result<Memory, Error> {
    let (mut free, mut total) = (0, 0);
    // SAFETY: the callers have made a context current, and both places outlive the call.
    check("read the GPU's free memory", unsafe { sys::cuMemGetInfo_v2(&mut free, &mut total) })?;
    Ok(Memory { free: Bytes::of(free), total: Bytes::of(total) })
}

fn shrink_current_context() {
    for (limit, size) in LIMITS {
        // SAFETY: the callers have made a context current.
        if let Err(error) = check("shrink the CUDA context", unsafe { sys::cuCtxSetLimit(limit, size) }) {
            tracing::debug!(?limit, "{error}");
        }
    }
}

fn start_driver() -> Driver {
    if !driver::is_installed() {
        return Driver::Missing;
    }
    let mut version = 0;
    // SAFETY: the library is present, and `version` outlives the call.
    match unsafe { sys::cuInit(0).result().and_then(|()| sys::cuDriverGetVersion(&mut version).result()) } {
        Ok(()) => Driver::Running(CudaVersion(version)),
        Err(error) if error.0 == CUresult::CUDA_ERROR_NO_DEVICE => Driver::SeesNoCard,
        Err(error) => Driver::Broken(driver::describe(error.0)),
    }
}

/// The driver's version if the GPU is to be used. WSL has a working driver and no card on its PCI bus.
fn judge(visible: Option<&str>, has_card: bool, start: impl FnOnce() -> Driver) -> Result<Option<CudaVersion>, Error> {
    if matches!(visible, Some("" | "-1")) {
        return Ok(None);
    }
    match start() {
        Driver::Running(found) if found < OLDEST => Err(Error::DriverTooOld { found, needed: OLDEST }),
        Driver::Running(found) => Ok(Some(found)),
        _ if !has_card => Ok(None),
        Driver::Missing => Err(Error::DriverMissing),
        Driver::SeesNoCard if visible.is_some() => {
            Err(Error::DriverBroken("CUDA_VISIBLE_DEVICES names no card that it has".into()))
        }
        Driver::SeesNoCard => Err(Error::DriverBroken("it sees no card".into())),
        Driver::Broken(reason) => Err(Error::DriverBroken(reason)),
    }
}

/// NVIDIA also makes audio and network devices; class 03 is a display or 3D controller.
fn has_nvidia_card(pci_devices: &Path) -> bool {
    fs::read_dir(pci_devices).into_iter().flatten().flatten().any(|device| {
        let starts = |file, prefix| fs::read_to_string(device.path().join(file)).is_ok_and(|id| id.starts_with(prefix));
        starts("vendor", "0x10de") && starts("class", "0x03")
    })
}

impl fmt::Display for CudaVersion {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}.{}", self.0 / 1000, self.0 % 1000 / 10)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(visible: Option<&str>, driver: Driver) -> String {
        judge(visible, true, || driver).unwrap_err().to_string()
    }

    #[test]
    fn a_machine_without_a_card_runs_on_the_cpu_whatever_is_installed() {
        for driver in [Driver::Missing, Driver::SeesNoCard, Driver::Broken("stub library".into())] {
            assert_eq!(judge(None, false, || driver).unwrap(), None);
        }
    }

    #[test]
    fn a_card_that_cannot_be_used_is_an_error_that_names_the_cause() {
        assert!(refusal(None, Driver::Missing).contains("no driver"));
        assert!(refusal(None, Driver::Running(CudaVersion(11_040))).contains("CUDA 11.4, and Sublet needs 12.0"));
        assert!(refusal(None, Driver::Broken("version mismatch".into())).contains("version mismatch"));
        assert!(refusal(None, Driver::SeesNoCard).contains("sees no card"));
        assert!(refusal(Some("7"), Driver::SeesNoCard).contains("CUDA_VISIBLE_DEVICES"));
    }

    #[test]
    fn a_hidden_card_leaves_the_driver_alone() {
        for visible in ["", "-1"] {
            assert_eq!(judge(Some(visible), true, || panic!("the driver was started")).unwrap(), None);
        }
    }

    #[test]
    fn a_working_driver_is_used_even_with_no_card_on_the_bus() {
        let version = CudaVersion(13_000);
        assert_eq!(judge(None, false, || Driver::Running(version)).unwrap(), Some(version));
    }

    #[test]
    fn only_nvidia_display_controllers_count_as_cards() {
        let bus = tempfile::tempdir().unwrap();
        let plug_in = |slot: &str, vendor: &str, class: &str| {
            let device = bus.path().join(slot);
            fs::create_dir(&device).unwrap();
            fs::write(device.join("vendor"), vendor).unwrap();
            fs::write(device.join("class"), class).unwrap();
            has_nvidia_card(bus.path())
        };
        assert!(!plug_in("0", "0x8086\n", "0x030000\n"));
        assert!(!plug_in("1", "0x10de\n", "0x040300\n"));
        assert!(plug_in("2", "0x10de\n", "0x030200\n"));
    }
}
