//! An arena in host memory, so that a machine without a GPU runs the same protocol across real processes.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{self, MemfdFlags};
use rustix::mm::{self, MapFlags, ProtFlags};
use sublet_domain::Bytes;

use crate::{Error, Region};

/// The file, mapped into this process.
#[derive(Debug)]
pub(crate) struct Mapping(Region);

impl Mapping {
    pub(crate) fn create(size: Bytes) -> Result<(Self, OwnedFd), Error> {
        let size = size.max(Bytes(1));
        let file = fs::memfd_create("sublet-arena", MemfdFlags::CLOEXEC).map_err(Error::system("create the arena"))?;
        fs::ftruncate(&file, size.0).map_err(Error::system("size the arena"))?;
        Ok((Self::import(file.as_fd(), size)?, file))
    }

    pub(crate) fn import(file: BorrowedFd<'_>, size: Bytes) -> Result<Self, Error> {
        // The kernel would map past the file's end, and kill the process at the first touch there.
        if fs::fstat(file).map_err(Error::system("map the arena"))?.st_size.unsigned_abs() < size.0 {
            return Err(Error::system("map the arena")(rustix::io::Errno::INVAL));
        }
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let start = unsafe { mm::mmap(std::ptr::null_mut(), size.get(), access, MapFlags::SHARED, file, 0) }
            .map_err(Error::system("map the arena"))?;
        Ok(Self(Region { address: start as usize, size }))
    }

    pub(crate) fn region(&self) -> Region {
        self.0
    }

    pub(crate) fn fill(&self, byte: u8) {
        // SAFETY: the range is mapped and writable, and no Rust reference points into it.
        unsafe { std::ptr::write_bytes(self.0.as_ptr().cast::<u8>(), byte, self.0.size.get()) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is exactly the range that was mapped.
        if let Err(error) = unsafe { mm::munmap(self.0.as_ptr(), self.0.size.get()) } {
            tracing::warn!("cannot unmap the arena: {error}");
        }
    }
}
