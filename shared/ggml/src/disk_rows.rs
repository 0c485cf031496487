//! A matrix that stays in its file, and is read row by row.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;

use crate::{Error, Result, Source};

/// What each byte of F8_E4M3 stands for: a sign, four bits of exponent with a bias of 7, and three of mantissa.
static FP8: LazyLock<[f32; 256]> = LazyLock::new(|| {
    std::array::from_fn(|byte| {
        let (exponent, mantissa) = ((byte >> 3 & 15) as i32, (byte & 7) as f32);
        let magnitude = match exponent {
            0 => mantissa * 2_f32.powi(-9),
            15 if mantissa == 7.0 => f32::NAN,
            _ => (8.0 + mantissa) * 2_f32.powi(exponent - 10),
        };
        if byte < 128 { magnitude } else { -magnitude }
    })
});

/// It takes no memory but the page cache's, for the rows that have been read.
pub struct DiskRows {
    file: File,
    source: Source,
    row_bytes: usize,
}

impl DiskRows {
    /// Fails unless the tensor holds real numbers.
    pub fn open(source: &Source) -> Result<Self> {
        let step = || format!("cannot read {}", source.file.display());
        if !source.is_fp8 && !source.kind.is_real() {
            return Err(Error::new(step(), format!("a table cannot be in {}", source.kind)));
        }
        let file = File::open(&source.file).map_err(|cause| Error::new(step(), cause))?;
        let rows = Self { file, source: source.clone(), row_bytes: source.kind.bytes(source.shape[0]) };
        rows.advise(0, 0, libc::POSIX_FADV_RANDOM);
        Ok(rows)
    }

    fn advise(&self, offset: usize, length: usize, advice: i32) {
        // SAFETY: the file is open. It is only a hint, so a failure costs no more than time.
        unsafe { libc::posix_fadvise(self.file.as_raw_fd(), offset as i64, length as i64, advice) };
    }

    fn offset(&self, row: usize) -> usize {
        assert!(row < self.source.shape[1]);
        self.source.offset + row * self.row_bytes
    }

    /// Has the system start to fetch a row from the disk.
    pub fn prefetch(&self, row: usize) {
        self.advise(self.offset(row), self.row_bytes, libc::POSIX_FADV_WILLNEED);
    }

    /// Fills `values` with `rows`, one after another.
    pub fn read(&self, rows: &[usize], values: &mut [f32]) -> Result<()> {
        let mut bytes = vec![0; self.row_bytes];
        for (&row, values) in rows.iter().zip(values.chunks_exact_mut(self.source.shape[0])) {
            let read = self.file.read_exact_at(&mut bytes, self.offset(row) as u64);
            read.map_err(|cause| Error::new(format!("cannot read {}", self.source.file.display()), cause))?;
            if self.source.is_fp8 {
                values.iter_mut().zip(&bytes).for_each(|(value, &byte)| *value = FP8[usize::from(byte)]);
            } else {
                self.source.kind.decode(&bytes, values);
            }
        }
        Ok(())
    }
}
