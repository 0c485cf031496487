//! Copies of parts of a cache in host memory.

use std::ops::{Deref, Range};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, OnceLock};

use memmap2::{Advice, MmapMut};
use sublet_domain::Bytes;

use crate::{Backend, Error, HostBuffer, Result, Stored};

/// A prompt's checkpoint often follows the eviction that made room for it.
const BUFFERS: usize = 2;

/// Some bytes of a tensor.
#[derive(Clone)]
pub struct Span<'a> {
    /// The tensor.
    pub tensor: &'a Stored,
    /// Which of its bytes.
    pub bytes: Range<usize>,
}

impl Span<'_> {
    /// The bytes of all of them.
    pub fn total(spans: &[Self]) -> usize {
        spans.iter().map(|span| span.bytes.len()).sum()
    }
}

fn gather(spans: &[Span<'_>], mut to: &mut [u8]) {
    for span in spans {
        let part = to.split_off_mut(..span.bytes.len()).expect("the copy is as long as its spans");
        span.tensor.read(span.bytes.start, part);
    }
}

fn scatter(mut from: &[u8], spans: &[Span<'_>]) {
    assert_eq!(from.len(), Span::total(spans), "the copy was taken from other spans");
    for span in spans {
        span.tensor.write(span.bytes.start, from.split_off(..span.bytes.len()).expect("the lengths agree"));
    }
}

type Data = OnceLock<Box<dyn Deref<Target = [u8]> + Send + Sync>>;

/// Bytes that its clones share. A stager gives each a mapping of its own, so that dropping returns the memory to the system.
#[derive(Clone)]
pub struct HostCopy {
    /// Set once the bytes have left the staging buffer.
    data: Arc<Data>,
    size: Bytes,
}

impl AsRef<[u8]> for HostCopy {
    fn as_ref(&self) -> &[u8] {
        self.bytes()
    }
}

impl HostCopy {
    /// With the bytes that another copy has had.
    pub fn new(bytes: impl Deref<Target = [u8]> + Send + Sync + 'static) -> Self {
        let (size, data) = (Bytes::of(bytes.len()), Arc::new(Data::new()));
        drop(data.set(Box::new(bytes)));
        Self { data, size }
    }

    /// Its size.
    pub fn size(&self) -> Bytes {
        self.size
    }

    /// Its contents.
    pub fn bytes(&self) -> &[u8] {
        self.data.wait()
    }

    /// Writes it over spans as long as those that it was taken from.
    pub fn restore(&self, spans: &[Span<'_>]) {
        scatter(self.bytes(), spans);
    }
}

/// Takes copies through pinned buffers. A GPU fills one ten times as fast as it fills fresh pageable memory, and another
/// thread can then move the bytes on.
pub struct Stager {
    free: Receiver<HostBuffer>,
    home: Sender<HostBuffer>,
    size: Bytes,
}

impl Stager {
    /// Buffers of this size hold the recurrent state of a 27B model, or a short conversation.
    pub const FOR_STATES: Bytes = Bytes::mib(192);
    /// These hold the sliding windows of most models.
    pub const FOR_WINDOWS: Bytes = Bytes::mib(512);

    /// One with no buffers, whose copies go straight to their place.
    pub fn direct() -> Self {
        let (home, free) = channel();
        Self { free, home, size: Bytes(0) }
    }

    /// One with buffers of this size, if `backend` is a GPU. Pinning is slow, so another thread brings them while the start goes on.
    pub fn new(backend: Backend, size: Bytes) -> Self {
        let stager = Self { size, ..Self::direct() };
        let home = stager.home.clone();
        let pin = move || {
            for _ in 0..BUFFERS {
                let mut buffer = HostBuffer::new(backend);
                match buffer.resize(size.get()) {
                    Ok(()) => drop(home.send(buffer)),
                    Err(error) => return tracing::warn!("copies of the cache will be slower: {error}"),
                }
            }
        };
        if backend.is_gpu() {
            std::thread::spawn(pin);
        }
        stager
    }

    /// One copy of each list of spans.
    pub fn save(&self, lists: &[Vec<Span<'_>>]) -> Result<Vec<HostCopy>> {
        let sizes: Vec<_> = lists.iter().map(|spans| Span::total(spans)).collect();
        self.capture(&sizes, |index, bytes| {
            gather(&lists[index], bytes);
            Ok(())
        })
    }

    /// Copies of these sizes. `fill` writes each, by its index.
    pub fn capture(
        &self,
        sizes: &[usize],
        mut fill: impl FnMut(usize, &mut [u8]) -> Result<()>,
    ) -> Result<Vec<HostCopy>> {
        let failed = |cause| Error::new("cannot copy the cache to host memory", cause);
        let total: usize = sizes.iter().sum();
        let mut staging = (total <= self.size.get()).then(|| self.free.try_recv().ok()).flatten();
        let (mut copies, mut staged, mut start) = (Vec::new(), Vec::new(), 0);
        let filled = sizes.iter().enumerate().try_for_each(|(index, &size)| {
            let mut data = MmapMut::map_anon(size).map_err(failed)?;
            // Only a hint: with small pages, faulting them in takes longer than the copy.
            let _ = data.advise(Advice::HugePage);
            let cell = Arc::new(Data::new());
            match &mut staging {
                Some(buffer) => {
                    fill(index, &mut buffer.bytes_mut()[start..][..size])?;
                    staged.push((start, data, Arc::clone(&cell)));
                    start += size;
                }
                None => {
                    fill(index, &mut data)?;
                    drop(cell.set(Box::new(data)));
                }
            }
            copies.push(HostCopy { data: cell, size: Bytes::of(size) });
            Ok(())
        });
        if let Some(buffer) = staging {
            let home = self.home.clone();
            let move_out = move || {
                for (start, mut data, cell) in staged {
                    let size = data.len();
                    data.copy_from_slice(&buffer.values()[start..][..size]);
                    drop(cell.set(Box::new(data)));
                }
                // If the stager has gone, the buffer is freed.
                drop(home.send(buffer));
            };
            std::thread::Builder::new().spawn(move_out).map_err(failed)?;
        }
        filled.map(|()| copies)
    }
}

/// Holds ranges of one tensor for a moment, in memory that is ready beforehand.
pub struct Stash {
    tensor: Stored,
    ranges: Vec<Range<usize>>,
    buffer: HostBuffer,
}

impl Stash {
    /// With room for `size` bytes of `tensor`.
    pub fn new(tensor: Stored, size: Bytes) -> Result<Self> {
        let mut buffer = HostBuffer::new(tensor.backend());
        buffer.resize(size.get())?;
        Ok(Self { tensor, ranges: Vec::new(), buffer })
    }

    /// Copies the ranges out, neighbours as one.
    pub fn take(&mut self, mut ranges: Vec<Range<usize>>) -> Result<()> {
        ranges.sort_unstable_by_key(|range| range.start);
        ranges.dedup_by(|next, last| (last.end == next.start).then(|| last.end = next.end).is_some());
        let spans: Vec<_> = ranges.iter().map(|bytes| Span { tensor: &self.tensor, bytes: bytes.clone() }).collect();
        self.buffer.resize(Span::total(&spans))?;
        gather(&spans, self.buffer.bytes_mut());
        self.ranges = ranges;
        Ok(())
    }

    /// Copies back what was taken last, once.
    pub fn put_back(&mut self) {
        let spans: Vec<_> = self.ranges.drain(..).map(|bytes| Span { tensor: &self.tensor, bytes }).collect();
        if !spans.is_empty() {
            scatter(self.buffer.values(), &spans);
        }
    }
}
