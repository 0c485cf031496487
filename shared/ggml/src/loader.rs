//! Puts the tensors of GGUF files in the memory that computes with them.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use memmap2::MmapOptions;
use sublet_domain::Bytes;
use sublet_llama_sys as sys;

use crate::node::Records;
use crate::{Backend, Error, HostBuffer, LoadMode, Result, Source, Store, Stored, Type};

/// One thread reads the page cache at a few GB/s, and a GPU takes several times that.
const READERS: usize = 12;
/// Each reader pins a buffer of this size, which takes the longer the larger it is.
const PIECE: usize = 8 << 20;
/// Reads that pass the page cache start and end on a multiple of this, in the file and in memory.
const SECTOR: usize = 4096;

/// Whether a tensor goes to the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    /// The device's memory, which on the CPU is the host's.
    Device,
    /// The host's memory.
    Host,
}

/// What a graph does with a tensor. The CPU may rearrange those that are only multiplied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    /// The weights of `matmul`.
    Matmul,
    /// The weights of `expert_matmul`.
    Experts,
    /// A table whose rows a kernel reads from host memory, which must so be pinned.
    Pinned,
    /// Anything else.
    Other,
}

/// Whether the weights are read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loading {
    /// They are.
    Weights,
    /// They are placed, but take no memory. Graphs of them can only be measured.
    Outline,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Home {
    Gpu,
    Mapped(Arc<Path>),
    Host,
    /// A buffer type in which the CPU rearranges weights for its kernels.
    Repacked(sys::ggml_backend_buffer_type_t),
}

type Tensors = Vec<(Stored, Source)>;

/// Collects the tensors to load, and then loads them together.
pub struct Loader {
    backend: Backend,
    mode: LoadMode,
    homes: BTreeMap<Home, (Arc<Store>, Tensors)>,
}

impl Loader {
    /// A loader for `backend`.
    pub fn new(backend: Backend, mode: LoadMode) -> Self {
        Self { backend, mode, homes: BTreeMap::new() }
    }

    /// The tensor that will hold `source`.
    pub fn add(&mut self, source: &Source, place: Place, usage: Use) -> Stored {
        let backend = self.backend;
        let maps = matches!(self.mode, LoadMode::Auto | LoadMode::Map | LoadMode::MapAndLock);
        let home = match repacking(backend, source, usage) {
            _ if backend.is_gpu() && place == Place::Device => Home::Gpu,
            Some(memory) => Home::Repacked(memory),
            None if maps && !(usage == Use::Pinned && backend.is_gpu()) => Home::Mapped(Arc::clone(&source.file)),
            None => Home::Host,
        };
        let (store, tensors) = self.homes.entry(home).or_insert_with_key(|home| {
            let store = match home {
                Home::Gpu => Store::new(backend),
                Home::Mapped(_) => Store::new(backend.host()),
                Home::Host => Store::in_memory(backend.host(), backend.host_memory()),
                Home::Repacked(memory) => Store::in_memory(backend, *memory),
            };
            (store, Vec::new())
        });
        // A tied output matrix is the embedding table.
        if let Some((tensor, _)) = tensors.iter().find(|(_, known)| known == source) {
            return tensor.clone();
        }
        let tensor = store.add(source.kind, &source.shape);
        tensors.push((tensor.clone(), source.clone()));
        tensor
    }

    /// Gives the tensors their memory and values. The result is what they take of the device.
    pub fn finish(self, loading: Loading) -> Result<Bytes> {
        let (mut on_device, began) = (Bytes(0), Instant::now());
        for (home, (store, tensors)) in &self.homes {
            match home {
                _ if loading == Loading::Outline => store.pretend(),
                Home::Mapped(path) => map(path, store, tensors)?,
                _ => {
                    store.allocate()?;
                    self.read(tensors, matches!(home, Home::Repacked(_)))?;
                }
            }
            store.mark_as_weights();
            if store.backend().device() == self.backend.device() {
                on_device += store.size();
            }
            let locks = matches!(self.mode, LoadMode::Lock | LoadMode::MapAndLock);
            if locks && loading == Loading::Weights && *home != Home::Gpu {
                lock(tensors);
            }
        }
        if loading == Loading::Weights {
            tracing::info!("loaded {on_device} of weights in {:.2?}", began.elapsed());
        }
        Ok(on_device)
    }

    /// Repacking takes a tensor `whole`; others are read in pieces.
    fn read(&self, tensors: &[(Stored, Source)], whole: bool) -> Result<()> {
        let pieces: Vec<_> = tensors
            .iter()
            .flat_map(|(tensor, source)| {
                let (size, step) = (source.bytes(), if whole { source.bytes().max(1) } else { PIECE });
                (0..size).step_by(step).map(move |start| (tensor, source, start..size.min(start + step)))
            })
            .collect();
        let (next, backend, direct) = (AtomicUsize::new(0), self.backend, self.mode == LoadMode::Direct);
        let work = || {
            let mut buffer = HostBuffer::new(backend);
            buffer.resize(PIECE + 3 * SECTOR)?;
            while let Some((tensor, source, bytes)) = pieces.get(next.fetch_add(1, Ordering::Relaxed)) {
                buffer.resize(bytes.len() + 3 * SECTOR)?;
                let in_file = source.offset + bytes.start..source.offset + bytes.end;
                let read = read_sectors(&source.file, in_file, direct, buffer.bytes_mut());
                tensor.write(bytes.start, read.map_err(|cause| failure(&source.file, cause))?);
            }
            Ok(())
        };
        // A whole tensor may be large, so few are in flight.
        let cores = std::thread::available_parallelism().map_or(2, usize::from);
        let readers = pieces.len().min(if whole { 2 } else { cores.clamp(4, READERS) });
        std::thread::scope(|scope| {
            let threads: Vec<_> = (0..readers).map(|_| scope.spawn(work)).collect();
            threads.into_iter().try_for_each(|thread| thread.join().expect("a reader does not panic"))
        })
    }
}

fn failure(path: &Path, cause: std::io::Error) -> Error {
    Error::new(format!("cannot read {}", path.display()), cause)
}

/// Reads `bytes` of a file into a part of `buffer`, which has three sectors to spare.
fn read_sectors<'a>(path: &Path, bytes: Range<usize>, direct: bool, buffer: &'a mut [u8]) -> std::io::Result<&'a [u8]> {
    let flags = if direct { libc::O_DIRECT } else { 0 };
    // Some file systems have no way past their cache.
    let file = File::options().read(true).custom_flags(flags).open(path).or_else(|_| File::open(path))?;
    let (lead, aligned) = (bytes.start % SECTOR, buffer.as_ptr().align_offset(SECTOR));
    let sectors = &mut buffer[aligned..][..(lead + bytes.len()).next_multiple_of(SECTOR)];
    let mut done = 0;
    while done < lead + bytes.len() {
        match file.read_at(&mut sectors[done..], (bytes.start - lead + done) as u64)? {
            0 => return Err(std::io::ErrorKind::UnexpectedEof.into()),
            count => done += count,
        }
    }
    Ok(&sectors[lead..][..bytes.len()])
}

fn map(path: &Path, store: &Store, tensors: &[(Stored, Source)]) -> Result<()> {
    let file = File::open(path).map_err(|cause| failure(path, cause))?;
    // SAFETY: as with any mapped model, the file must not be changed in place while it is served.
    let mapping = unsafe { MmapOptions::new().map(&file) }.map_err(|cause| failure(path, cause))?;
    for (_, source) in tensors {
        if source.offset + source.bytes() > mapping.len() {
            return Err(failure(path, std::io::ErrorKind::UnexpectedEof.into()));
        }
        // Only a hint. Page faults would hold up the first prompts.
        let _ = mapping.advise_range(memmap2::Advice::PopulateRead, source.offset, source.bytes());
    }
    let start = mapping.as_ptr() as usize;
    // SAFETY: the store keeps the mapping, and nothing writes to weights.
    let buffer = unsafe { sys::ggml_backend_cpu_buffer_from_ptr(start as *mut _, mapping.len()) };
    store.adopt(buffer, Some(Arc::new(mapping)), |index| start + tensors[index].1.offset);
    Ok(())
}

fn lock(tensors: &[(Stored, Source)]) {
    // SAFETY: each range is a tensor's own host memory.
    if tensors.iter().any(|(tensor, _)| unsafe { libc::mlock(tensor.address() as *const _, tensor.bytes()) } != 0) {
        tracing::warn!("the weights are not locked in RAM: {}; raise `ulimit -l`", std::io::Error::last_os_error());
    }
}

/// The memory in which the CPU multiplies `source` fastest, if that is not as the file has it. Beside a GPU, weights stay
/// as they are, so that a prompt can borrow them.
fn repacking(backend: Backend, source: &Source, usage: Use) -> Option<sys::ggml_backend_buffer_type_t> {
    const ROWS: usize = 512;
    if backend.is_gpu() || !matches!(usage, Use::Matmul | Use::Experts) {
        return None;
    }
    let records = Records::new(4, 0);
    let weights = records.tensor(source.kind, &source.shape);
    // SAFETY: the extension has this type and gives a list that ends in null; the records and buffers live to the end.
    unsafe {
        let list: sys::ggml_backend_dev_get_extra_bufts_t =
            std::mem::transmute(backend.extension(c"ggml_backend_dev_get_extra_bufts"));
        let list = list?(backend.raw());
        let product = if usage == Use::Matmul {
            sys::ggml_mul_mat(records.as_ptr(), weights, records.tensor(Type::F32, &[source.shape[0], ROWS]))
        } else {
            let input = records.tensor(Type::F32, &[source.shape[0], 1, ROWS]);
            sys::ggml_mul_mat_id(records.as_ptr(), weights, input, records.tensor(Type::I32, &[1, ROWS]))
        };
        (0..).map(|index| *list.add(index)).take_while(|memory| !memory.is_null()).find(|&memory| {
            (*weights).buffer = sys::ggml_backend_buft_alloc_buffer(memory, 0);
            let supported = sys::ggml_backend_dev_supports_op(backend.raw(), product);
            sys::ggml_backend_buffer_free((*weights).buffer);
            supported
        })
    }
}
