//! Storage on real files. Whatever is done to them, all that comes back is checked against what was stored.
#![allow(clippy::unwrap_used)]

mod sample;
mod talk;

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rustix::fs::{MemfdFlags, memfd_create};
use sublet_domain::Bytes;
use sublet_storage::{Error, FileName, Folder, Key, Memory, Stamp, Storage};
use tempfile::tempdir;

use crate::talk::{GRAIN, LAYOUTS, PAGED, Talk, files, model, storage};

fn system() -> Talk {
    Talk::new(1.0).text(1, 200)
}

#[test]
fn a_prompt_gets_its_longest_prefix_that_has_the_same_tokens_pictures_adapters_and_model() {
    for (layout, inside) in LAYOUTS.into_iter().zip([200, 200, 340]) {
        let folder = tempdir().unwrap();
        let storage = storage(folder.path(), layout, 100);
        let with = |id, columns| system().picture(id, columns).text(2, 200);
        with(1, 8).store(&storage, layout, &[200]).unwrap();
        assert_eq!(with(1, 8).text(3, 500).found_in(&storage), 440);
        assert_eq!(system().picture(1, 8).text(2, 100).text(4, 300).found_in(&storage), inside);
        assert_eq!([with(2, 8), with(1, 4)].map(|other| other.found_in(&storage)), [200; 2]);
        assert_eq!(Talk::new(0.5).text(1, 200).found_in(&storage), 0);
        let other = Storage::on_disk(Folder::new(folder.path().into()), Key::of_model("other"), layout, Bytes::mib(1));
        assert_eq!(with(1, 8).found_in(&other), 0);
    }
}

#[test]
fn a_shared_prefix_is_stored_once_and_only_missing_pages_are_asked_for() {
    let folder = tempdir().unwrap();
    let storage = storage(folder.path(), PAGED, 100);
    system().text(2, 120).store(&storage, PAGED, &[200]).unwrap();
    let (second, mut asked) = (system().text(3, 120), Vec::new());
    let mut pages = |pages: std::ops::Range<usize>| {
        asked.extend(pages.clone());
        second.pages(pages)
    };
    storage.write(&second.conversation(PAGED, &[200]), &mut pages).unwrap();
    assert_eq!((asked, storage.size().unwrap()), (vec![3, 4], Bytes((3 + 1 + 2 * 3) * GRAIN)));
    assert!(files(folder.path()).iter().all(|file| file.metadata().unwrap().mode() & 0o077 == 0));
}

#[test]
fn the_least_recently_used_conversation_is_evicted_and_one_that_cannot_fit_evicts_nothing() {
    for (layout, records) in LAYOUTS.into_iter().zip([5, 2, 2]) {
        let folder = tempdir().unwrap();
        let storage = storage(folder.path(), layout, 3 * records);
        let talks = [1, 2, 3, 4].map(|topic| Talk::new(1.0).text(topic, 300));
        talks[..3].iter().for_each(|talk| talk.store(&storage, layout, &[]).unwrap());
        assert_eq!(talks[0].found_in(&storage), 300);
        talks[3].store(&storage, layout, &[]).unwrap();
        assert!(matches!(Talk::new(1.0).text(5, 9000).store(&storage, layout, &[]), Err(Error::Full(_))));
        assert_eq!(talks.each_ref().map(|talk| talk.found_in(&storage)), [300, 0, 300, 300]);
        assert_eq!(files(folder.path()).len() as u64, 3 * records + 1);
    }
}

#[test]
fn what_a_conversation_has_left_behind_is_evicted_before_an_older_conversation() {
    for (layout, records) in LAYOUTS.into_iter().zip([28, 10, 8]) {
        let folder = tempdir().unwrap();
        let (storage, old) = (storage(folder.path(), layout, records), Talk::new(1.0).text(9, 300));
        old.store(&storage, layout, &[]).unwrap();
        let mut agent = system();
        for turn in 10..20 {
            agent = agent.text(turn, 100);
            agent.store(&storage, layout, &[200]).unwrap();
        }
        assert_eq!([&old, &agent, &system()].map(|talk| talk.found_in(&storage)), [300, 1200, 200]);
    }
}

#[test]
fn erasing_a_conversation_spares_another_that_shares_its_start() {
    for layout in LAYOUTS {
        let folder = tempdir().unwrap();
        let (storage, talks) = (storage(folder.path(), layout, 100), [2, 3].map(|topic| system().text(topic, 200)));
        talks.iter().for_each(|talk| talk.store(&storage, layout, &[200]).unwrap());
        storage.erase(&talks[0].sequence).unwrap();
        assert!(talks[0].found_in(&storage) <= 200 && talks[1].found_in(&storage) == 400);
        storage.erase(&talks[1].sequence).unwrap();
        assert_eq!((storage.size().unwrap(), files(folder.path()).len()), (Bytes(0), 1));
    }
}

#[test]
fn no_damage_to_any_file_gives_wrong_bytes_and_the_cache_recovers_from_it() {
    let (mut rng, mut missed) = (StdRng::seed_from_u64(1), 0);
    for round in 0..150 {
        let (folder, layout) = (tempdir().unwrap(), LAYOUTS[round % 3]);
        let (storage, talks) = (storage(folder.path(), layout, 100), [2, 3].map(|topic| system().text(topic, 200)));
        talks.iter().for_each(|talk| talk.store(&storage, layout, &[200]).unwrap());
        let all = files(folder.path());
        // The index comes first.
        let victim = if round % 4 == 0 { &all[0] } else { all.choose(&mut rng).unwrap() };
        let mut bytes = fs::read(victim).unwrap();
        let at = rng.random_range(0..bytes.len());
        match rng.random_range(0..5) {
            0 => bytes[at] ^= 1 << rng.random_range(0..8),
            1 => bytes.truncate(at),
            2 => bytes[at..].fill(0),
            3 => bytes = fs::read(all.choose(&mut rng).unwrap()).unwrap(),
            _ => rng.fill(&mut bytes[at..]),
        }
        fs::write(victim, bytes).unwrap();
        missed += talks.iter().filter(|talk| talk.found_in(&storage) < 400).count();
        for talk in &talks {
            // A fault may show only when the conversation is stored, or when it is next wanted.
            let has_recovered = |_| talk.store(&storage, layout, &[200]).is_ok() && talk.found_in(&storage) == 400;
            assert!((0..2).any(has_recovered), "round {round}: {victim:?}");
        }
    }
    assert!(missed > 100, "{missed}");
}

#[test]
fn two_users_of_one_folder_keep_to_the_limit_and_leave_no_stray_file() {
    let folder = tempdir().unwrap();
    std::thread::scope(|scope| {
        for user in 0..2 {
            let storage = storage(folder.path(), PAGED, 25);
            scope.spawn(move || {
                for topic in 0..25 {
                    let talk = system().text(10 + topic % (5 + user), 300);
                    // The other may evict what this one is writing.
                    assert!(matches!(talk.store(&storage, PAGED, &[200]), Ok(()) | Err(Error::Gone | Error::Full(_))));
                    talk.found_in(&storage);
                }
            });
        }
    });
    let size = storage(folder.path(), PAGED, 25).size().unwrap();
    assert!(size > Bytes(0) && size <= Bytes(25 * GRAIN) && size.0 / GRAIN + 1 == files(folder.path()).len() as u64);
}

#[test]
fn memory_keeps_what_was_closed_and_gives_back_what_is_evicted_or_was_left_by_a_crash() {
    let file = Arc::new(File::from(memfd_create("test", MemfdFlags::empty()).unwrap()));
    let open = || {
        let memory = Arc::new(Memory::open(Arc::clone(&file)).unwrap());
        (Arc::clone(&memory), Storage::in_memory(memory, model(PAGED), PAGED, Bytes::mib(1)))
    };
    let talks = [1, 2, 3].map(|topic| Talk::new(1.0).text(topic, 3000));
    for talk in &talks {
        let (memory, storage) = open();
        talk.store(&storage, PAGED, &[]).unwrap();
        memory.close().unwrap();
    }
    let (_, storage) = open();
    assert_eq!(talks.each_ref().map(|talk| talk.found_in(&storage)), [3000; 3]);
    storage.trim(Bytes(50 * GRAIN)).unwrap();
    assert_eq!(talks.each_ref().map(|talk| talk.found_in(&storage)), [0, 0, 3000]);
    assert!(file.metadata().unwrap().blocks() * 512 <= 50 * GRAIN);
    assert_eq!((talks[2].found_in(&open().1), file.metadata().unwrap().blocks()), (0, 0));
}

#[test]
fn a_named_file_with_any_byte_changed_or_cut_off_is_refused() {
    for layout in LAYOUTS {
        let folder = tempdir().unwrap();
        let (storage, talk) = (storage(folder.path(), layout, 100), system().picture(1, 8).text(2, 20));
        let place = (&Folder::new(folder.path().into()), &FileName::new("slot".into()).unwrap());
        let size =
            storage.save_file(place, &talk.conversation(layout, &[200]), &mut |pages| talk.pages(pages)).unwrap();
        let (path, load) = (folder.path().join("slot"), || storage.open_file(place)?.load(&|_| true));
        let sound = fs::read(&path).unwrap();
        assert!(Bytes::of(sound.len()) == size && load().is_ok());
        for at in (0..sound.len()).step_by(3) {
            let mut flipped = sound.clone();
            flipped[at] ^= 0x10;
            for bytes in [&flipped[..], &sound[..at]] {
                fs::write(&path, bytes).unwrap();
                assert!(load().is_err(), "{at}");
            }
        }
    }
}

#[test]
fn a_files_hash_follows_every_byte_and_nothing_else() {
    let (place, mut bytes) = (tempdir().unwrap(), vec![1; 3 << 20]);
    let (folder, path) = (Folder::new(place.path().join("cache")), place.path().join("model"));
    let hash_of = |bytes: &[u8]| {
        fs::write(place.path().join("new"), bytes).unwrap();
        fs::rename(place.path().join("new"), &path).unwrap();
        let stamp = Stamp::of(&path).unwrap();
        (folder.hash_of(&path, &stamp, "").unwrap(), stamp)
    };
    let (first, stamp) = hash_of(&bytes);
    assert_eq!(hash_of(&bytes).0, first);
    bytes[1_234_567] = 2;
    assert_ne!(hash_of(&bytes).0, first);
    assert!(matches!(folder.hash_of(&path, &stamp, ""), Err(Error::Changed)));
}
