//! The conversations that `previous_response_id` continues, in bounded memory and apart for each API key.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde_json::Value;

/// About what the tables and the allocator add to an entry.
const OVERHEAD_BYTES: usize = 256;

/// Whose a response is: the hash of a key, or nobody's on a server that has none.
pub type Owner = Option<blake3::Hash>;

/// The stored responses.
#[derive(Clone)]
pub struct Store {
    shelves: Arc<Mutex<HashMap<Owner, Shelf>>>,
    capacity: usize,
}

/// One owner's responses.
#[derive(Default)]
struct Shelf {
    histories: HashMap<String, (History, Counted)>,
    /// Their ids, oldest first. A conversation's newest response holds all of it.
    order: VecDeque<String>,
    bytes: Arc<AtomicUsize>,
}

/// The items of a conversation, turn by turn. Its responses share their earlier turns.
#[derive(Clone, Default)]
pub struct History(Vec<Arc<Turn>>);

struct Turn {
    /// JSON texts with commas between, which take a tenth of what parsed values would.
    items: Box<str>,
    _counted: Counted,
}

/// Bytes that count against a shelf until this is dropped.
struct Counted(usize, Arc<AtomicUsize>);

impl Store {
    pub fn new(capacity: usize) -> Self {
        Self { shelves: Arc::default(), capacity }
    }

    /// The conversation up to the end of the response `id`.
    pub fn get(&self, owner: Owner, id: &str) -> Option<History> {
        Some(self.lock().get(&owner)?.histories.get(id)?.0.clone())
    }

    /// Keeps the response `id`, which added `items` to `history`. Room is made at the cost of whoever holds the most.
    pub fn put(&self, owner: Owner, id: &str, mut history: History, items: String) {
        let mut shelves = self.lock();
        let shelf = shelves.entry(owner).or_default();
        if !items.is_empty() {
            history.0.push(Arc::new(Turn { _counted: shelf.count(items.len()), items: items.into() }));
        }
        let counted = shelf.count(history.0.capacity() * size_of::<Arc<Turn>>());
        shelf.histories.insert(id.into(), (history, counted));
        shelf.order.push_back(id.into());
        while shelves.values().map(Shelf::bytes).sum::<usize>() > self.capacity {
            let filled = shelves.values_mut().filter(|shelf| !shelf.order.is_empty());
            let Some(largest) = filled.max_by_key(|shelf| shelf.bytes()) else { break };
            largest.order.pop_front().and_then(|oldest| largest.histories.remove(&oldest));
        }
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<Owner, Shelf>> {
        self.shelves.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Shelf {
    fn bytes(&self) -> usize {
        self.bytes.load(Ordering::Relaxed)
    }

    fn count(&self, bytes: usize) -> Counted {
        self.bytes.fetch_add(bytes + OVERHEAD_BYTES, Ordering::Relaxed);
        Counted(bytes + OVERHEAD_BYTES, Arc::clone(&self.bytes))
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.1.fetch_sub(self.0, Ordering::Relaxed);
    }
}

impl History {
    pub fn bytes(&self) -> usize {
        self.0.iter().map(|turn| turn.items.len()).sum()
    }

    /// The JSON array of its items.
    pub fn json(&self) -> String {
        format!("[{}]", self.0.iter().map(|turn| &*turn.items).collect::<Vec<_>>().join(","))
    }
}

/// Adds `more` to the `items` of a turn.
pub fn append(items: &mut String, more: &[Value]) {
    for item in more {
        items.extend((!items.is_empty()).then_some(','));
        *items += &item.to_string();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TURN: usize = 100_000;

    fn put(store: &Store, owner: Owner, id: usize, previous: Option<usize>) {
        let history = previous.map(|id| store.get(owner, &id.to_string()).expect("it is kept")).unwrap_or_default();
        store.put(owner, &id.to_string(), history, "1".repeat(TURN));
    }

    fn kept(store: &Store, owner: Owner) -> Vec<usize> {
        (0..100).filter(|id| store.get(owner, &id.to_string()).is_some()).collect()
    }

    #[test]
    fn the_responses_of_a_conversation_share_its_turns() {
        let store = Store::new(11 * TURN);
        (0..10).for_each(|id| put(&store, None, id, id.checked_sub(1)));
        assert_eq!(kept(&store, None), Vec::from_iter(0..10));
        assert_eq!(store.get(None, "9").map(|history| history.bytes()), Some(10 * TURN));
    }

    #[test]
    fn a_flood_drops_its_own_oldest_responses_and_not_those_of_another_key() {
        let (store, [quiet, busy]) = (Store::new(TURN * 11 / 2), [b"a", b"b"].map(|key| Some(blake3::hash(key))));
        put(&store, quiet, 0, None);
        (1..100).for_each(|id| put(&store, busy, id, None));
        assert_eq!((kept(&store, quiet), kept(&store, busy)), (vec![0], vec![96, 97, 98, 99]));
    }
}
