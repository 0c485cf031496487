//! Where the keys and values, the recurrent states and the MTP head's hidden states lie.
//!
//! A *page* holds [`PAGE`] cells of every attention layer, one layer after another, so it moves as one span. A *cell* is
//! a token's keys and then its values. An indexer's keys have rows of their own, one for each page. A *row* of states
//! holds what every layer keeps of the last tokens: a delta net's window and memory, and the windows of the n-grams and
//! the indexers. Layers that compute on the host beside a GPU have pages and rows of their own, under the same numbers.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;

use sublet_domain::Bytes;
use sublet_ggml::{Backend, CacheType, CacheTypes, HostBuffer, Place, Result, Span, Store, Stored, Type};
use sublet_vram::Arena;

use crate::frames::{Exchange, Frames};
use crate::sizes::{PAGE, Sizes};
use crate::trail::Trails;

/// Values are rotated in runs of this size before they are quantized.
const VALUE_ROTATION: usize = 64;

/// What a layer keeps.
#[derive(Clone, Copy)]
pub(crate) struct Keeps {
    pub place: Place,
    pub cells: Option<CacheTypes>,
    /// The floats of its state.
    pub state: usize,
    /// The head's state lies with the hidden states, which also have rows for its guesses.
    pub is_head: bool,
}

/// How much there is of each.
#[derive(Clone, Copy)]
pub(crate) struct Capacity {
    pub pages: usize,
    /// How many of them have their cells in pinned host memory.
    pub far_pages: usize,
    pub state_rows: usize,
    /// The rows that follow them in the hidden states.
    pub guess_rows: usize,
    /// The cells of each trail.
    pub trail: usize,
}

/// The memory that a cache is given.
pub(crate) enum Backing {
    /// None: its graphs can only be measured.
    Pretended,
    Own,
    /// The device's pages lie in the arena, from this byte on.
    Arena(Arc<Arena>, Bytes),
}

/// One layer's part of each row of a tensor.
#[derive(Clone)]
pub(crate) struct Columns {
    pub rows: Stored,
    /// The value at which it starts in a row.
    pub offset: usize,
}

/// One attention layer's part of a pool.
pub(crate) struct Cells {
    pub pool: Stored,
    /// The far frames, laid out alike.
    pub far: Option<Stored>,
    /// Where it starts in a page.
    pub offset: usize,
    pub cell_bytes: usize,
    pub types: CacheTypes,
    /// The Hadamard matrices that spread the outliers of quantized keys and values.
    pub rotations: [Option<Stored>; 2],
    /// Its indexer's keys.
    pub index: Option<Columns>,
}

impl Cells {
    pub fn page_bytes(&self) -> usize {
        self.pool.strides()[1]
    }
}

pub(crate) struct Cache {
    cells: Vec<Option<Cells>>,
    states: Vec<Option<Columns>>,
    /// The device's, if it has one, and then the host's.
    pools: Vec<Stored>,
    far: Option<Stored>,
    index_keys: Vec<Stored>,
    state_rows: Vec<Stored>,
    pub hidden: Option<Stored>,
    pub trails: Option<Trails>,
    /// With room for two pages on their way.
    frames: RefCell<(Frames, HostBuffer)>,
    pub pages: usize,
    /// What the pages take of the device.
    pub pool_bytes: Bytes,
    /// What the rest takes of it.
    pub other_bytes: Bytes,
}

pub(crate) fn cell_bytes(sizes: &Sizes, types: CacheTypes) -> usize {
    let values = sizes.kv_heads * sizes.head_size;
    (types.keys.kind().bytes(values) + types.values.kind().bytes(values)).next_multiple_of(16)
}

/// A tensor of `count` rows with a part for each of `widths`, which are by layer.
fn columns(store: &Arc<Store>, kind: Type, count: usize, widths: &[usize]) -> (Option<Stored>, Vec<Option<Columns>>) {
    let (total, mut end) = (widths.iter().sum::<usize>(), 0);
    let rows = (total > 0).then(|| store.add(kind, &[total, count]));
    let part = |&width: &usize| {
        end += width;
        rows.clone().filter(|_| width > 0).map(|rows| Columns { rows, offset: end - width })
    };
    let parts = widths.iter().map(part).collect();
    (rows, parts)
}

impl Cache {
    pub fn new(
        backend: Backend,
        sizes: &Sizes,
        layers: &[Keeps],
        capacity: Capacity,
        backing: &Backing,
    ) -> Result<Self> {
        let Capacity { pages, far_pages, state_rows, guess_rows, trail } = capacity;
        let mut cache = Self {
            cells: layers.iter().map(|_| None).collect(),
            states: vec![None; layers.len()],
            pools: Vec::new(),
            far: None,
            index_keys: Vec::new(),
            state_rows: Vec::new(),
            hidden: None,
            trails: (trail > 0).then(|| Trails::new(backend, trail, state_rows + guess_rows)).transpose()?,
            frames: RefCell::new((Frames::new(pages, pages - far_pages), HostBuffer::new(backend))),
            pages,
            pool_bytes: Bytes(0),
            other_bytes: Bytes(0),
        };
        for (home, device) in [(Place::Device, backend), (Place::Host, backend.host())] {
            let is_here = |layer: &Keeps| home == if backend.is_gpu() { layer.place } else { Place::Device };
            let layers: Vec<_> = layers.iter().map(|&layer| Some(layer).filter(is_here)).collect();
            let (pool_store, store) = (Store::new(device), Store::new(device));
            cache.add_states(sizes, &layers, capacity, &store);
            let rotations = cache.add_cells(sizes, &layers, capacity, [&pool_store, &store]);
            match backing {
                Backing::Pretended => [&pool_store, &store].into_iter().for_each(|store| store.pretend()),
                Backing::Arena(arena, start) if home == Place::Device && !cache.pools.is_empty() => {
                    pool_store.lay_over(Arc::clone(arena), *start)?
                }
                _ => pool_store.allocate()?,
            }
            if !matches!(backing, Backing::Pretended) {
                store.allocate()?;
                rotations.iter().for_each(|matrix| matrix.write(0, &hadamard(matrix.shape()[0])));
            }
            if home == Place::Device {
                (cache.pool_bytes, cache.other_bytes) = (pool_store.size(), store.size());
            }
        }
        if far_pages > 0 {
            cache.add_far_frames(backend, far_pages, backing)?;
        }
        Ok(cache)
    }

    /// For those of the layers that are given.
    fn add_states(&mut self, sizes: &Sizes, layers: &[Option<Keeps>], capacity: Capacity, store: &Arc<Store>) {
        let width = |layer: &Option<Keeps>| layer.filter(|it| !it.is_head).map_or(0, |it| it.state.next_multiple_of(4));
        let (rows, parts) = columns(store, Type::F32, capacity.state_rows, &Vec::from_iter(layers.iter().map(width)));
        self.state_rows.extend(rows);
        self.states.iter_mut().zip(parts).for_each(|(state, part)| *state = part.or(state.take()));
        if let Some(head) = layers.last().copied().flatten().filter(|layer| layer.is_head) {
            let count = capacity.state_rows + capacity.guess_rows;
            let (rows, mut parts) = columns(store, Type::F32, count, &[sizes.residual(), head.state]);
            (self.hidden, self.states[layers.len() - 1]) = (rows, parts.remove(1));
        }
    }

    /// The result is the matrices that are yet to be filled.
    fn add_cells(
        &mut self,
        sizes: &Sizes,
        layers: &[Option<Keeps>],
        capacity: Capacity,
        [pool_store, store]: [&Arc<Store>; 2],
    ) -> Vec<Stored> {
        let types: Vec<_> = layers.iter().map(|layer| layer.and_then(|layer| layer.cells)).collect();
        let widths = |width: &dyn Fn(CacheTypes) -> usize| Vec::from_iter(types.iter().map(|it| it.map_or(0, width)));
        let words = widths(&|types| PAGE * cell_bytes(sizes, types) / 4);
        let (Some(pool), parts) = columns(pool_store, Type::I32, capacity.pages - capacity.far_pages, &words) else {
            return Vec::new();
        };
        // A pool is chosen or not, so rounding its key to 4 bits would cost more than rounding a cell's does.
        let is_exact = types.iter().flatten().any(|types| types.keys == CacheType::F32);
        let keys = widths(&|_| sizes.indexer.map_or(0, |indexer| PAGE / indexer.pool * indexer.size));
        let (index_keys, indices) = columns(store, if is_exact { Type::F32 } else { Type::F16 }, capacity.pages, &keys);
        let matrices = [1 << sizes.head_size.trailing_zeros(), VALUE_ROTATION];
        let matrices = matrices.map(|size| store.add(Type::F32, &[size, size]));
        for (((cells, types), part), index) in self.cells.iter_mut().zip(&types).zip(parts).zip(indices) {
            let (Some(types), Some(Columns { rows: pool, offset })) = (*types, part) else { continue };
            let rotations = [(types.keys, &matrices[0]), (types.values, &matrices[1])];
            let rotations = rotations.map(|(kind, matrix)| kind.kind().is_quantized().then(|| matrix.clone()));
            let cell_bytes = cell_bytes(sizes, types);
            *cells = Some(Cells { pool, far: None, offset: 4 * offset, cell_bytes, types, rotations, index });
        }
        self.pools.push(pool);
        self.index_keys.extend(index_keys);
        matrices.into()
    }

    fn add_far_frames(&mut self, backend: Backend, count: usize, backing: &Backing) -> Result<()> {
        let ([pool], store) = (&self.pools[..], Store::beside(backend)) else {
            unreachable!("only a cache that is all on the device has far frames")
        };
        let far = store.add(Type::I32, &[pool.shape()[0], count]);
        if let Backing::Pretended = backing {
            store.pretend();
        } else {
            store.allocate_pinned()?;
            self.frames.get_mut().1.resize(2 * pool.strides()[1])?;
        }
        self.cells.iter_mut().flatten().for_each(|cells| cells.far = Some(far.clone()));
        self.far = Some(far);
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.cells.is_empty()
    }

    pub fn cells(&self, layer: usize) -> &Cells {
        self.cells[layer].as_ref().expect("the layer attends")
    }

    /// The layers that attend.
    pub fn attending(&self) -> impl Iterator<Item = usize> {
        (0..self.cells.len()).filter(|&layer| self.cells[layer].is_some())
    }

    pub fn state(&self, layer: usize) -> &Columns {
        self.states[layer].as_ref().expect("the layer has a state")
    }

    /// The pool that lies on the device.
    pub fn device_pool(&self) -> Option<&Stored> {
        self.pools.first().filter(|_| self.pool_bytes > Bytes(0))
    }

    pub fn has_far_frames(&self) -> bool {
        self.far.is_some()
    }

    /// Where the cells of each of `pages` are.
    pub fn frames(&self, pages: &[u32]) -> Vec<u32> {
        let (frames, _) = &*self.frames.borrow();
        pages.iter().map(|&page| frames.of(page)).collect()
    }

    fn frame(&self, frame: u32) -> Vec<Span<'_>> {
        let past_near =
            self.far.as_ref().and_then(|far| Some((far, (frame as usize).checked_sub(self.pools[0].shape()[1])?)));
        match past_near {
            Some((far, row)) => vec![row_of(far, row)],
            None => self.pools.iter().map(|pool| row_of(pool, frame as usize)).collect(),
        }
    }

    /// Brings the pages of `cells` to the device, to be written. The device must be idle.
    pub fn open_for_writing(&self, pages: &[u32], cells: Range<usize>) {
        let (frames, buffer) = &mut *self.frames.borrow_mut();
        for (index, &page) in pages[..cells.end.div_ceil(PAGE)].iter().enumerate().skip(cells.start / PAGE) {
            let Some(Exchange { near, far, has_cells }) = frames.bring_near(page) else { continue };
            let [near, far] = [near, far].map(|frame| self.frame(frame).remove(0));
            let (leaving, coming) = buffer.bytes_mut().split_at_mut(near.bytes.len());
            let is_begun = index * PAGE < cells.start;
            if is_begun {
                far.tensor.read(far.bytes.start, coming);
            }
            if has_cells {
                near.tensor.read(near.bytes.start, leaving);
                far.tensor.write(far.bytes.start, leaving);
            }
            if is_begun {
                near.tensor.write(near.bytes.start, coming);
            }
        }
    }

    /// A page's cells, and its indexers' keys.
    pub fn page(&self, page: u32) -> Vec<Span<'_>> {
        let keys = self.index_keys.iter().map(|keys| row_of(keys, page as usize));
        self.frame(self.frames(&[page])[0]).into_iter().chain(keys).collect()
    }

    /// The same, to be overwritten.
    pub fn page_to_fill(&self, page: u32) -> Vec<Span<'_>> {
        self.frames.borrow_mut().0.fill(page);
        self.page(page)
    }

    /// A row of states, with the hidden state and the trail that go with it.
    pub fn state_row(&self, row: usize) -> Vec<Span<'_>> {
        let trails = self.trails.iter().map(|trails| &trails.0);
        self.state_rows.iter().chain(&self.hidden).chain(trails).map(|rows| row_of(rows, row)).collect()
    }
}

pub(crate) fn row_of(tensor: &Stored, row: usize) -> Span<'_> {
    let size = tensor.strides()[1];
    assert!(row < tensor.shape()[1], "the cache has no row {row}");
    Span { tensor, bytes: row * size..(row + 1) * size }
}

/// Sylvester's matrix over the root of its size, which is its own inverse.
fn hadamard(size: usize) -> Vec<u8> {
    let magnitude = (size as f32).sqrt().recip();
    let entry =
        |at: usize| if ((at / size) & (at % size)).count_ones().is_multiple_of(2) { magnitude } else { -magnitude };
    (0..size * size).flat_map(|at| entry(at).to_ne_bytes()).collect()
}
