//! An arena in VRAM: a physical allocation that a descriptor names, mapped with CUDA's virtual memory calls.

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use cudarc::driver::sys::{self, CUresult};
use sublet_domain::Bytes;

use crate::driver::{self, check};
use crate::{Error, Region};

const DESCRIPTOR: sys::CUmemAllocationHandleType =
    sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
const CARD: sys::CUmemLocation =
    sys::CUmemLocation { type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: driver::ORDINAL };
const PROPERTIES: sys::CUmemAllocationProp = sys::CUmemAllocationProp {
    type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
    requestedHandleTypes: DESCRIPTOR,
    location: CARD,
    win32HandleMetaData: std::ptr::null_mut(),
    allocFlags: sys::CUmemAllocationProp_st__bindgen_ty_1 {
        compressionType: 0,
        gpuDirectRDMACapable: 0,
        usage: 0,
        reserved: [0; 4],
    },
};

/// A reference to a physical allocation, which lives until its last handle, descriptor and mapping are gone.
#[derive(Debug)]
struct Handle(sys::CUmemGenericAllocationHandle);

/// Addresses that are ours, mapped or not.
#[derive(Debug)]
struct Reservation {
    start: sys::CUdeviceptr,
    size: usize,
}

/// The allocation, mapped into this process.
#[derive(Debug)]
pub(crate) struct Mapping {
    addresses: Reservation,
    _handle: Handle,
}

impl Mapping {
    pub(crate) fn create(size: Bytes) -> Result<(Self, OwnedFd), Error> {
        driver::bind()?;
        let size = whole_pages(size)?;
        let mut handle = 0;
        // SAFETY: a context is current, the size is whole pages, and both pointers outlive the call.
        match unsafe { sys::cuMemCreate(&mut handle, size, &PROPERTIES, 0) } {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => return Err(Error::OutOfMemory(Bytes::of(size))),
            code => check("allocate the arena", code)?,
        }
        let handle = Handle(handle);
        let mut raw: libc::c_int = -1;
        // SAFETY: for this handle type the driver writes one `int`: a new descriptor, which is ours to close.
        let descriptor = unsafe {
            check(
                "export the arena",
                sys::cuMemExportToShareableHandle((&raw mut raw).cast(), handle.0, DESCRIPTOR, 0),
            )?;
            OwnedFd::from_raw_fd(raw)
        };
        rustix::io::fcntl_setfd(&descriptor, rustix::io::FdFlags::CLOEXEC)
            .map_err(Error::system("export the arena"))?;
        Ok((Self::map(handle, size)?, descriptor))
    }

    pub(crate) fn import(descriptor: BorrowedFd<'_>, size: Bytes) -> Result<Self, Error> {
        driver::bind()?;
        let size = whole_pages(size)?;
        let mut handle = 0;
        // Unlike the export, the import takes the descriptor itself in place of a pointer.
        let raw = std::ptr::without_provenance_mut(descriptor.as_raw_fd() as usize);
        // SAFETY: the descriptor is open, and the driver refuses one that it did not export.
        check("import the arena", unsafe { sys::cuMemImportFromShareableHandle(&mut handle, raw, DESCRIPTOR) })?;
        Self::map(Handle(handle), size)
    }

    fn map(handle: Handle, size: usize) -> Result<Self, Error> {
        let mut start = 0;
        // SAFETY: `start` outlives the call; alignment 0 asks for the default.
        check("reserve addresses for the arena", unsafe { sys::cuMemAddressReserve(&mut start, size, 0, 0, 0) })?;
        let addresses = Reservation { start, size };
        // SAFETY: the range was just reserved, and the driver checks the size against the allocation.
        check("map the arena", unsafe { sys::cuMemMap(start, size, 0, handle.0, 0) })?;
        let mapping = Self { addresses, _handle: handle };
        let access =
            sys::CUmemAccessDesc { location: CARD, flags: sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE };
        // SAFETY: the range is mapped, and `access` is one entry.
        check("open the arena to the GPU", unsafe { sys::cuMemSetAccess(start, size, &access, 1) })?;
        Ok(mapping)
    }

    pub(crate) fn region(&self) -> Region {
        Region { address: self.addresses.start as usize, size: Bytes::of(self.addresses.size) }
    }

    pub(crate) fn fill(&self, byte: u8) -> Result<(), Error> {
        driver::bind()?;
        // SAFETY: the range is mapped and writable.
        check("fill the arena", unsafe { sys::cuMemsetD8_v2(self.addresses.start, byte, self.addresses.size) })?;
        // ggml's streams do not wait for the default stream, which the fill runs on. Waiting for the whole context
        // would break a graph capture on another thread.
        // SAFETY: the null stream always exists.
        check("fill the arena", unsafe { sys::cuStreamSynchronize(std::ptr::null_mut()) })
    }
}

fn whole_pages(size: Bytes) -> Result<usize, Error> {
    let mut page = 0;
    let least = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
    // SAFETY: both pointers outlive the call.
    check("read the GPU's page size", unsafe { sys::cuMemGetAllocationGranularity(&mut page, &PROPERTIES, least) })?;
    size.get().max(1).checked_next_multiple_of(page).ok_or(Error::OutOfMemory(size))
}

fn warn_on(result: Result<(), Error>) {
    if let Err(error) = result {
        tracing::warn!("{error}");
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // The fields are dropped next, on this thread, and need the context too.
        warn_on(driver::bind());
        // SAFETY: this is exactly the range that was mapped.
        warn_on(check("unmap the arena", unsafe { sys::cuMemUnmap(self.addresses.start, self.addresses.size) }));
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        // SAFETY: this is exactly the range that was reserved, and nothing is mapped there any more.
        warn_on(check("free the arena's addresses", unsafe { sys::cuMemAddressFree(self.start, self.size) }));
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and is released once.
        warn_on(check("release the arena", unsafe { sys::cuMemRelease(self.0) }));
    }
}
