//! Keeps what a start has worked out for the next one, in the user's cache folder. Losing any of it costs only time.

use std::cmp::Reverse;
use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{env, io, process};

/// Names the folder. If it is empty, nothing is kept.
const FOLDER_VARIABLE: &str = "SUBLET_CACHE_DIR";
/// Of each kind, so many of the most recently used stay.
const KEPT: usize = 64;

/// The place of one result. Its file holds a checksum, and then the result.
#[derive(Clone, Debug)]
pub struct Memo {
    folder: PathBuf,
    name: String,
}

impl Memo {
    /// The place among those of its `kind` for the result that follows from `inputs`, if there is a folder.
    pub fn of(kind: &str, inputs: &[&str]) -> Option<Self> {
        let mut hash = blake3::Hasher::new();
        for input in inputs {
            hash.update(&input.len().to_le_bytes()).update(input.as_bytes());
        }
        Some(Self { folder: folder()?.join(kind), name: hash.finalize().to_string() })
    }

    /// The result, if it is there and whole.
    pub fn read(&self) -> Option<Vec<u8>> {
        let file = fs::read(self.path()).ok()?;
        let (checksum, result) = file.split_at_checked(blake3::OUT_LEN)?;
        let _ = File::open(self.path()).and_then(|file| file.set_modified(SystemTime::now()));
        (blake3::hash(result) == *checksum).then(|| result.to_vec())
    }

    /// Keeps `result`, if the folder can be written.
    pub fn write(&self, result: &[u8]) {
        if let Err(error) = self.try_write(result) {
            tracing::info!("the next start will be slower, since {} cannot be written: {error}", self.folder.display());
        }
    }

    /// Removes the result.
    pub fn forget(&self) {
        let _ = fs::remove_file(self.path());
    }

    fn path(&self) -> PathBuf {
        self.folder.join(&self.name)
    }

    fn try_write(&self, result: &[u8]) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
        let unfinished = self.path().with_extension(process::id().to_string());
        fs::write(&unfinished, [blake3::hash(result).as_bytes(), result].concat())?;
        fs::rename(unfinished, self.path())?;
        let mut files: Vec<_> = fs::read_dir(&self.folder)?.flatten().filter(|file| is_memo(&file.path())).collect();
        files.sort_by_cached_key(|file| Reverse(file.metadata().and_then(|status| status.modified()).ok()));
        files.iter().skip(KEPT).for_each(|file| _ = fs::remove_file(file.path()));
        Ok(())
    }
}

/// The user may have named a folder that holds other files too.
fn is_memo(path: &Path) -> bool {
    path.file_stem().is_some_and(|stem| blake3::Hash::from_hex(stem.as_encoded_bytes()).is_ok())
}

fn folder() -> Option<PathBuf> {
    let filled = |path: &PathBuf| !path.as_os_str().is_empty();
    let below = |variable, below| Some(env::var_os(variable).map(PathBuf::from).filter(filled)?.join(below));
    match env::var_os(FOLDER_VARIABLE) {
        Some(folder) => Some(PathBuf::from(folder)).filter(filled),
        None => below("XDG_CACHE_HOME", "sublet").or_else(|| below("HOME", ".cache/sublet")),
    }
}
