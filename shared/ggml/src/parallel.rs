//! Shares a few milliseconds of work among the cores, while the device waits for it.

use std::num::NonZero;
use std::sync::LazyLock;

/// With more, memory is the limit.
const MOST_THREADS: usize = 16;
/// With fewer for each, starting a thread takes a good part of the time.
const LEAST_VALUES: usize = 1 << 19;

static CORES: LazyLock<usize> = LazyLock::new(|| std::thread::available_parallelism().map_or(1, NonZero::get));

/// The threads that are worth starting to write so many floats.
pub fn threads_for(values: usize) -> usize {
    (values / LEAST_VALUES).clamp(1, CORES.min(MOST_THREADS))
}

/// Cuts `values` into a band of whole rows for each thread, and calls `work` with each band and the number of its first row.
pub fn in_bands<T: Send>(
    values: &mut [f32],
    row_length: usize,
    threads: usize,
    work: impl Fn(usize, &mut [f32]) -> T + Sync,
) -> Vec<T> {
    let (rows, work) = ((values.len() / row_length).div_ceil(threads.max(1)).max(1), &work);
    let mut bands = values.chunks_mut(rows * row_length).enumerate();
    let own = bands.next();
    std::thread::scope(|scope| {
        let others: Vec<_> = bands.map(|(index, band)| scope.spawn(move || work(index * rows, band))).collect();
        let others = others.into_iter().map(|thread| thread.join().expect("the work does not panic"));
        own.map(|(_, band)| work(0, band)).into_iter().chain(others).collect()
    })
}
