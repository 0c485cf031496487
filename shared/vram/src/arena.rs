//! One block of the device's memory that two processes can map.

use std::ffi::c_void;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use sublet_domain::Bytes;

use crate::{Error, cuda, memfd};

/// Every float format reads a run of these bytes as NaN.
const POISON: u8 = 0xff;

/// Where the models compute.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Device {
    /// The host's processors.
    Cpu,
    /// The first visible NVIDIA card.
    Cuda,
}

/// Where an arena lies in this process. On a GPU the host cannot read the address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region {
    /// Its first byte.
    pub address: usize,
    /// Its size.
    pub size: Bytes,
}

/// The block. Its memory is freed when every process has dropped it or died. [`AsFd`] gives the descriptor that
/// another process imports.
#[derive(Debug)]
pub struct Arena {
    mapping: Mapping,
    descriptor: OwnedFd,
}

#[derive(Debug)]
enum Mapping {
    Host(memfd::Mapping),
    Cuda(cuda::Mapping),
}

impl Arena {
    /// Allocates `size` bytes, which a GPU rounds up to its page size.
    pub fn create(device: Device, size: Bytes) -> Result<Self, Error> {
        let (mapping, descriptor) = match device {
            Device::Cpu => memfd::Mapping::create(size).map(|(mapping, file)| (Mapping::Host(mapping), file))?,
            Device::Cuda => cuda::Mapping::create(size).map(|(mapping, file)| (Mapping::Cuda(mapping), file))?,
        };
        Ok(Self { mapping, descriptor })
    }

    /// Maps an arena that another process created, at an address of this process's own.
    pub fn import(device: Device, descriptor: OwnedFd, size: Bytes) -> Result<Self, Error> {
        let mapping = match device {
            Device::Cpu => Mapping::Host(memfd::Mapping::import(descriptor.as_fd(), size)?),
            Device::Cuda => Mapping::Cuda(cuda::Mapping::import(descriptor.as_fd(), size)?),
        };
        Ok(Self { mapping, descriptor })
    }

    /// The device whose memory it is.
    pub fn device(&self) -> Device {
        match self.mapping {
            Mapping::Host(_) => Device::Cpu,
            Mapping::Cuda(_) => Device::Cuda,
        }
    }

    /// Its address and size.
    pub fn region(&self) -> Region {
        match &self.mapping {
            Mapping::Host(mapping) => mapping.region(),
            Mapping::Cuda(mapping) => mapping.region(),
        }
    }

    /// Fills it with NaN and waits until that is done, so that a tenant that relies on old contents shows it at once.
    pub fn poison(&self) -> Result<(), Error> {
        match &self.mapping {
            Mapping::Host(mapping) => mapping.fill(POISON),
            Mapping::Cuda(mapping) => mapping.fill(POISON)?,
        }
        Ok(())
    }
}

impl AsFd for Arena {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

impl Region {
    /// The first byte, for C.
    pub fn as_ptr(self) -> *mut c_void {
        self.address as *mut c_void
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn import(arena: &Arena, size: Bytes) -> Result<Arena, Error> {
        Arena::import(Device::Cpu, arena.as_fd().try_clone_to_owned().unwrap(), size)
    }

    fn last_float(arena: &Arena) -> f32 {
        let region = arena.region();
        // SAFETY: the arena is host memory, mapped while it is borrowed.
        unsafe { region.as_ptr().byte_add(region.size.get() - 4).cast::<f32>().read_volatile() }
    }

    #[test]
    fn an_imported_arena_is_the_same_memory_and_outlives_its_maker() {
        let made = Arena::create(Device::Cpu, Bytes::mib(1)).unwrap();
        let imported = import(&made, Bytes::mib(1)).unwrap();
        assert_eq!(last_float(&imported), 0.0);
        made.poison().unwrap();
        drop(made);
        assert!(last_float(&imported).is_nan());
    }

    #[test]
    fn an_import_larger_than_the_arena_is_refused() {
        let made = Arena::create(Device::Cpu, Bytes::mib(1)).unwrap();
        assert!(import(&made, Bytes::mib(2)).is_err());
    }
}
