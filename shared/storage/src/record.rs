//! A record's bytes: a header, and parts.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use blake3::Hasher;

use crate::buffer::{Buffer, Buffers};
use crate::key::Key;
use crate::{Error, Result, VERSION};

pub const MAGIC: &[u8; 8] = b"SUBLETKV";
/// The magic, the version, the number of parts, the key and the checksum. The parts' lengths follow.
const HEADER: usize = 8 + 4 + 4 + 32 + 32;
const MOST_PARTS: u32 = 64;

/// One that is to be written.
pub struct Record<'a> {
    pub key: Key,
    pub parts: Vec<&'a [u8]>,
}

fn checksum<'a>(key: &[u8], lengths: &[u8], parts: impl Iterator<Item = &'a [u8]>) -> [u8; 32] {
    let mut hasher = Hasher::new();
    hasher.update(key).update(lengths);
    for part in parts {
        hasher.update(part);
    }
    hasher.finalize().into()
}

impl<'a> Record<'a> {
    pub fn new<P: AsRef<[u8]> + 'a>(key: Key, parts: impl IntoIterator<Item = &'a P>) -> Self {
        Self { key, parts: parts.into_iter().map(AsRef::as_ref).collect() }
    }

    pub fn size(&self) -> u64 {
        (HEADER + self.parts.iter().map(|part| 8 + part.len()).sum::<usize>()) as u64
    }

    pub fn write(&self, file: &File, mut offset: u64) -> io::Result<()> {
        let lengths: Vec<_> = self.parts.iter().flat_map(|part| (part.len() as u64).to_le_bytes()).collect();
        let checksum = checksum(&self.key.0, &lengths, self.parts.iter().copied());
        let counts = [VERSION, self.parts.len() as u32].map(u32::to_le_bytes);
        let header = [&MAGIC[..], counts.as_flattened(), &self.key.0, &checksum, &lengths].concat();
        for part in [&header[..]].into_iter().chain(self.parts.iter().copied()) {
            file.write_all_at(part, offset)?;
            offset += part.len() as u64;
        }
        Ok(())
    }
}

/// The parts of the record with this key at the start of `within`, which is left to start after it.
pub fn read(file: &File, within: &mut Range<u64>, key: Key, buffers: &Buffers) -> Result<Vec<Buffer>> {
    let mut next = |size: u64| {
        if size > within.end.saturating_sub(within.start) {
            return Err(Error::Damaged("it is cut short"));
        }
        let mut buffer = buffers.take(size as usize);
        file.read_exact_at(&mut buffer, within.start)?;
        within.start += size;
        Ok(buffer)
    };
    let header = next(HEADER as u64)?.into_vec();
    let number = |at: usize| u32::from_le_bytes([header[at], header[at + 1], header[at + 2], header[at + 3]]);
    if !header.starts_with(MAGIC) || number(12) > MOST_PARTS {
        return Err(Error::Damaged("it is not a record of Sublet's cache"));
    } else if number(8) != VERSION {
        return Err(Error::Version(number(8)));
    }
    let lengths = next(8 * u64::from(number(12)))?.into_vec();
    let parts = lengths.as_chunks().0.iter().map(|&length| next(u64::from_le_bytes(length)));
    let parts = parts.collect::<Result<Vec<_>>>()?;
    if checksum(&header[16..48], &lengths, parts.iter().map(|part| &part[..])) != header[48..] {
        return Err(Error::Damaged("its checksum is wrong"));
    }
    if header[16..48] == key.0 { Ok(parts) } else { Err(Error::Foreign) }
}
