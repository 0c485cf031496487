//! A cache by content, which forgets the least recently used entries to stay within a number of bytes.

use std::sync::{Mutex, MutexGuard, PoisonError};

use lru::LruCache;
use sublet_domain::{Bytes, MediaId};

/// What an entry costs beside its value, so that tiny values cannot pile up without bound.
const ENTRY: Bytes = Bytes(256);

/// Values by the hash of the file that they come from.
pub struct Cache<Value> {
    limit: Bytes,
    entries: Mutex<Entries<Value>>,
}

struct Entries<Value> {
    by_age: LruCache<MediaId, (Value, Bytes)>,
    used: Bytes,
}

impl<Value: Clone> Cache<Value> {
    /// An empty one, for values of `limit` in all.
    pub fn new(limit: Bytes) -> Self {
        Self { limit, entries: Mutex::new(Entries { by_age: LruCache::unbounded(), used: Bytes(0) }) }
    }

    /// Counts as a use.
    pub fn get(&self, id: MediaId) -> Option<Value> {
        self.lock().by_age.get(&id).map(|(value, _)| value.clone())
    }

    /// A value larger than the whole cache is not kept, and pushes nothing out.
    pub fn insert(&self, id: MediaId, value: Value, size: Bytes) {
        let size = size + ENTRY;
        let mut entries = self.lock();
        entries.remove(id);
        if size > self.limit {
            return;
        }
        while entries.used + size > self.limit
            && let Some((&oldest, _)) = entries.by_age.peek_lru()
        {
            entries.remove(oldest);
        }
        entries.by_age.put(id, (value, size));
        entries.used += size;
    }

    /// Frees a value that will not be needed again.
    pub fn remove(&self, id: MediaId) {
        self.lock().remove(id);
    }

    fn lock(&self) -> MutexGuard<'_, Entries<Value>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<Value> Entries<Value> {
    fn remove(&mut self, id: MediaId) {
        if let Some((_, size)) = self.by_age.pop(&id) {
            self.used = self.used.saturating_sub(size);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const LIMIT: u64 = 4000;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn it_holds_the_most_recently_used_entries_that_fit(
            steps in prop::collection::vec((0..4u8, 0..12u8, 0..LIMIT), 0..200),
        ) {
            let cache = Cache::new(Bytes(LIMIT));
            let mut newest_first: Vec<(u8, u64)> = Vec::new();
            for (action, key, size) in steps {
                let id = MediaId([key; 32]);
                let known = newest_first.iter().position(|&(other, _)| other == key).map(|at| newest_first.remove(at));
                match action {
                    0 => cache.remove(id),
                    1 => {
                        prop_assert_eq!(cache.get(id), known.map(|(_, size)| size));
                        newest_first.splice(..0, known);
                    }
                    _ => {
                        cache.insert(id, size, Bytes(size));
                        newest_first.splice(..0, (size + ENTRY.0 <= LIMIT).then_some((key, size)));
                    }
                }
                let used = |entries: &[(u8, u64)]| entries.iter().map(|(_, size)| size + ENTRY.0).sum::<u64>();
                while used(&newest_first) > LIMIT {
                    newest_first.pop();
                }
                prop_assert_eq!(cache.lock().used, Bytes(used(&newest_first)));
            }
        }
    }
}
