//! The header of a GGUF file, or of all the parts of a split one.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_void};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::ptr::NonNull;

use memmap2::Mmap;
use sublet_llama_sys as sys;

use crate::source::{self, Source};
use crate::{Error, Result};

/// Where a file gives the number of its tensors.
const TENSOR_COUNT: std::ops::Range<usize> = 8..16;

/// A file's metadata and its list of tensors.
pub struct Gguf {
    raw: NonNull<sys::gguf_context>,
    tensors: BTreeMap<String, Source>,
    missing_part: Option<PathBuf>,
}

impl Gguf {
    /// Reads the header of a file, and those of the other parts if it is the first of several. The tensors of `shards`
    /// are added, in place of those with the same names.
    pub fn open(path: &Path, shards: &[PathBuf]) -> Result<Self> {
        let mut first = Self::open_part(path)?;
        let parts = first.integer("split.count").unwrap_or(1).min(u16::MAX.into());
        let ending = |part: i64| format!("-{part:05}-of-{parts:05}.gguf");
        for part in 2..=parts {
            let name = path.to_string_lossy();
            let cause = || format!("it is split, so name the part that ends in {}", ending(1));
            let stem = name.strip_suffix(&ending(1)).ok_or_else(|| Error::new(step(path), cause()))?;
            match PathBuf::from(stem.to_owned() + &ending(part)) {
                part if part.exists() => first.tensors.append(&mut Self::open_part(&part)?.tensors),
                part => first.missing_part = first.missing_part.take().or(Some(part)),
            }
        }
        for shard in shards {
            first.tensors.append(&mut Self::open_part(shard)?.tensors);
        }
        if first.integer("split.tensors.count").is_some_and(|count| first.tensors.len() as i64 >= count) {
            first.missing_part = None;
        }
        Ok(first)
    }

    /// Reads the header of one file. ggml refuses a whole file for one type that it does not know, so it is shown only the
    /// metadata.
    pub fn open_part(path: &Path) -> Result<Self> {
        unsafe extern "C" fn without_tensors(file: *mut c_void, to: *mut c_void, offset: u64, length: usize) -> usize {
            // SAFETY: the first is the mapping below, and ggml has room for what it asks for.
            let (file, to) =
                unsafe { (&*file.cast::<Mmap>(), std::slice::from_raw_parts_mut(to.cast::<u8>(), length)) };
            let Some(from) = file.get(offset as usize..).and_then(|rest| rest.get(..length)) else { return 0 };
            to.copy_from_slice(from);
            if offset as usize == TENSOR_COUNT.start {
                to.fill(0);
            }
            length
        }

        // SAFETY: as with any mapped model, the file must not be changed in place while it is read.
        let file = File::open(path).and_then(|file| unsafe { Mmap::map(&file) });
        let mut file = file.map_err(|cause| Error::new(step(path), cause))?;
        let (params, length) = (sys::gguf_init_params { no_alloc: true, ctx: std::ptr::null_mut() }, file.len() as u64);
        // SAFETY: the mapping outlives the call.
        let raw =
            unsafe { sys::gguf_init_from_callback(Some(without_tensors), (&raw mut file).cast(), 0, length, params) };
        let raw = NonNull::new(raw).ok_or_else(|| Error::shim(step(path)))?;
        let mut gguf = Self { raw, tensors: BTreeMap::new(), missing_part: None };
        // SAFETY: the context is alive. With no tensors, its data begin where the metadata end.
        let (start, alignment) =
            unsafe { (sys::gguf_get_data_offset(raw.as_ptr()), sys::gguf_get_alignment(raw.as_ptr())) };
        let count = bytemuck::pod_read_unaligned(&file[TENSOR_COUNT]);
        gguf.tensors =
            source::list(path, &file, start, count, alignment).map_err(|cause| Error::new(step(path), cause))?;
        Ok(gguf)
    }

    /// ggml's record of the metadata, valid while `self` lives.
    pub fn as_ptr(&self) -> *mut sys::gguf_context {
        self.raw.as_ptr()
    }

    /// A part of a split file that is not there, unless shards have made up for it.
    pub fn missing_part(&self) -> Option<&Path> {
        self.missing_part.as_deref()
    }

    /// The tensors, by name.
    pub fn tensors(&self) -> &BTreeMap<String, Source> {
        &self.tensors
    }

    /// A key's index, the type of its values, and how many there are if it is an array.
    fn entry(&self, key: &str) -> Option<(i64, sys::gguf_type, Option<usize>)> {
        let raw = self.raw.as_ptr();
        // SAFETY: the context is alive, the key is terminated, and only an index that was found is used.
        unsafe {
            let index = Some(sys::gguf_find_key(raw, CString::new(key).ok()?.as_ptr())).filter(|&index| index >= 0)?;
            Some(match sys::gguf_get_kv_type(raw, index) {
                sys::GGUF_TYPE_ARRAY => {
                    (index, sys::gguf_get_arr_type(raw, index), Some(sys::gguf_get_arr_n(raw, index)))
                }
                kind => (index, kind, None),
            })
        }
    }

    /// Whether it has this key.
    pub fn has(&self, key: &str) -> bool {
        self.entry(key).is_some()
    }

    /// A string.
    pub fn text(&self, key: &str) -> Option<String> {
        let (index, sys::GGUF_TYPE_STRING, None) = self.entry(key)? else { return None };
        // SAFETY: the value is a terminated string, which lives as long as the context.
        Some(unsafe { CStr::from_ptr(sys::gguf_get_val_str(self.raw.as_ptr(), index)) }.to_string_lossy().into_owned())
    }

    /// A float.
    pub fn float(&self, key: &str) -> Option<f32> {
        let (index, sys::GGUF_TYPE_FLOAT32, None) = self.entry(key)? else { return None };
        // SAFETY: the value has this type.
        Some(unsafe { sys::gguf_get_val_f32(self.raw.as_ptr(), index) })
    }

    /// An integer of any width.
    pub fn integer(&self, key: &str) -> Option<i64> {
        self.integers(key).filter(|values| values.len() == 1).map(|values| values[0])
    }

    /// An array of integers or truth values, or a single one.
    pub fn integers(&self, key: &str) -> Option<Vec<i64>> {
        let (index, kind, count) = self.entry(key)?;
        let width = match kind {
            sys::GGUF_TYPE_BOOL | sys::GGUF_TYPE_UINT8 => 1,
            sys::GGUF_TYPE_UINT16 => 2,
            sys::GGUF_TYPE_UINT32 | sys::GGUF_TYPE_INT32 => 4,
            sys::GGUF_TYPE_UINT64 | sys::GGUF_TYPE_INT64 => 8,
            _ => return None,
        };
        // SAFETY: the entry holds so many values of this width, and lives as long as the context.
        let bytes = unsafe {
            let data = match count {
                Some(0) => return Some(Vec::new()),
                Some(_) => sys::gguf_get_arr_data(self.raw.as_ptr(), index),
                None => sys::gguf_get_val_data(self.raw.as_ptr(), index),
            };
            std::slice::from_raw_parts(data.cast::<u8>(), count.unwrap_or(1) * width)
        };
        let value = |bytes: &[u8]| bytes.iter().rfold(0, |value, &byte| value << 8 | i64::from(byte));
        Some(bytes.chunks_exact(width).map(value).collect())
    }
}

impl Drop for Gguf {
    fn drop(&mut self) {
        // SAFETY: the context is ours alone.
        unsafe { sys::gguf_free(self.raw.as_ptr()) }
    }
}

fn step(path: &Path) -> String {
    format!("cannot read {}", path.display())
}
