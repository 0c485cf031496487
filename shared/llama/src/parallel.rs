//! Shares a few milliseconds of work among the cores, while the device waits for it.

use std::num::NonZero;
use std::sync::LazyLock;

/// With more, memory is the limit.
const MOST_THREADS: usize = 16;
/// With fewer, starting the thread takes a good part of the time.
const LEAST_VALUES: usize = 1 << 19;

static THREADS: LazyLock<usize> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1, NonZero::get).min(MOST_THREADS));

/// Cuts `values` into bands of whole rows, and calls `work` for each at once, with the number of its first row.
pub(crate) fn in_bands(values: &mut [f32], row_length: usize, work: impl Fn(usize, &mut [f32]) + Sync) {
    let threads = (values.len() / LEAST_VALUES).clamp(1, *THREADS);
    let (rows, work) = ((values.len() / row_length).div_ceil(threads).max(1), &work);
    let mut bands = values.chunks_mut(rows * row_length).enumerate();
    let own = bands.next();
    std::thread::scope(|scope| {
        for (index, band) in bands {
            scope.spawn(move || work(index * rows, band));
        }
        if let Some((_, band)) = own {
            work(0, band);
        }
    });
}
