//! Where the tensors of a GGUF file lie.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use bytemuck::Pod;

use crate::Type;

/// The one tensor that ggml never sees, and that may therefore be in F8_E4M3.
pub const NGRAM_TABLE: &str = "per_layer_token_embd.weight";
/// That type's number in later versions of ggml.
const F8_E4M3: u32 = 43;
const CUT_SHORT: &str = "the file is cut short, in its list of tensors";

/// Where a tensor lies in a file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Source {
    /// Its number format.
    pub kind: Type,
    /// Its lengths, the innermost first.
    pub shape: [usize; 4],
    /// Whether its bytes are floats in F8_E4M3.
    pub(crate) is_fp8: bool,
    pub(crate) file: Arc<Path>,
    pub(crate) offset: usize,
}

impl Source {
    /// Its size.
    pub fn bytes(&self) -> usize {
        self.kind.bytes(self.shape.iter().product())
    }

    /// Some rows of a matrix.
    pub fn rows(&self, rows: Range<usize>) -> Self {
        assert!(self.shape[2..] == [1, 1] && rows.end <= self.shape[1]);
        let offset = self.offset + rows.start * self.kind.bytes(self.shape[0]);
        Self { shape: [self.shape[0], rows.len(), 1, 1], offset, ..self.clone() }
    }
}

fn take<T: Pod>(rest: &mut &[u8]) -> Result<T, &'static str> {
    rest.split_off(..size_of::<T>()).map(bytemuck::pod_read_unaligned).ok_or(CUT_SHORT)
}

/// Reads the `count` entries from byte `start` of a file on.
pub(crate) fn list(
    path: &Path,
    file: &[u8],
    start: usize,
    count: u64,
    alignment: usize,
) -> Result<BTreeMap<String, Source>, String> {
    let (path, mut rest, mut tensors) = (Arc::from(path), &file[start..], BTreeMap::new());
    for _ in 0..count {
        let (name, source) = entry(&path, &mut rest, alignment)?;
        if tensors.insert(name.clone(), source).is_some() {
            return Err(format!("it has the tensor {name} twice"));
        }
    }
    let data = (file.len() - rest.len()).next_multiple_of(alignment);
    for (name, source) in &mut tensors {
        source.offset = source.offset.saturating_add(data);
        if source.offset.saturating_add(source.bytes()) > file.len() {
            return Err(format!("the file is cut short, before the end of {name}"));
        }
    }
    Ok(tensors)
}

fn entry(path: &Arc<Path>, rest: &mut &[u8], alignment: usize) -> Result<(String, Source), String> {
    /// No real tensor comes near this, and its size in any format fits a word.
    const MOST_VALUES: usize = 1 << 48;
    const LONGEST_NAME: usize = 256;
    let length = Some(take::<u64>(rest)? as usize).filter(|&length| length <= LONGEST_NAME);
    let name = rest.split_off(..length.ok_or("its list of tensors is damaged")?).ok_or(CUT_SHORT)?;
    let (name, mut shape) = (name.escape_ascii().to_string(), [1; 4]);
    let impossible = || format!("its tensor {name} has an impossible shape or place");
    for length in shape.get_mut(..take::<u32>(rest)? as usize).ok_or_else(impossible)? {
        *length = take::<u64>(rest)? as usize;
    }
    let (number, offset) = (take::<u32>(rest)?, take::<u64>(rest)? as usize);
    let kind = match number {
        F8_E4M3 if name == NGRAM_TABLE => Type::I8,
        F8_E4M3 => return Err(format!("its tensor {name} is in F8_E4M3, which Sublet reads only in an n-gram table")),
        _ => Type::numbered(number)
            .ok_or_else(|| format!("its tensor {name} has the type {number}, which Sublet does not know"))?,
    };
    let values = shape.iter().fold(1_usize, |values, &length| values.saturating_mul(length.max(1)));
    if values > MOST_VALUES || !shape[0].is_multiple_of(kind.block()) || !offset.is_multiple_of(alignment) {
        return Err(impossible());
    }
    Ok((name, Source { kind, shape, is_fp8: number == F8_E4M3, file: Arc::clone(path), offset }))
}
