//! `sample-1` was written by the first release with version 1 of the format. It is never written again: every release must
//! open all of it.

use std::fs;
use std::path::Path;

use sublet_storage::{FileName, Folder};

use crate::talk::{LAYOUTS, Talk, files, storage};

fn talk() -> Talk {
    Talk::new(0.5).text(1, 150).picture(7, 8).text(2, 110)
}

#[test]
fn the_sample_of_version_1_opens_whole() {
    let (sample, copy) = (Path::new("tests/sample-1"), tempfile::tempdir().unwrap());
    for file in files(sample) {
        let to = copy.path().join(file.strip_prefix(sample).unwrap());
        fs::create_dir_all(to.parent().unwrap()).unwrap();
        fs::copy(file, to).unwrap();
    }
    let before = files(copy.path());
    for (number, layout) in LAYOUTS.into_iter().enumerate() {
        let storage = storage(copy.path(), layout, 100);
        storage.tidy().unwrap();
        assert_eq!(talk().found_in(&storage), 300);
        assert_eq!(Talk::new(0.5).text(1, 150).found_in(&storage), 150);
        let name = FileName::new(format!("slot-{number}.bin")).unwrap();
        let file = storage.open_file((&Folder::new(copy.path().into()), &name)).unwrap();
        assert_eq!(file.sequence().shared_with(&talk().sequence), 300);
        assert_eq!(talk().follow(|sink| file.load(sink).unwrap()), 300);
        // This release gives the same conversation the same keys.
        talk().store(&storage, layout, &[150]).unwrap();
    }
    assert_eq!((files(copy.path()), before.len()), (before.clone(), 15));
}
