//! Counts what the decoder does, as it happens, so that cancelled and running replies count too.

mod histogram;

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use sublet_domain::{Bytes, EncodeCost, MemoryUse};
use sublet_proto::v1;
use sublet_scheduler::CacheUse;

use self::histogram::Histogram;

/// Who computes in the arena. All encoders count as one.
#[derive(Clone, Copy)]
pub enum Holder {
    Target,
    Drafter,
    Encoder,
}

/// In the order of [`Holder`].
const HOLDERS: [&str; 3] = ["target", "drafter", "encoder"];

const RECENT_LEASES: usize = 5;

/// The totals since the decoder started.
pub struct Meter {
    started: SystemTime,
    memory: MemoryUse,
    totals: Mutex<Totals>,
}

#[derive(Default)]
struct Totals {
    prompt_tokens: usize,
    cached_tokens: usize,
    prompt_time: Duration,
    passes: u64,
    busy_slots: usize,
    longest_sequence: usize,
    drafts: u64,
    draft_tokens: usize,
    accepted_by_position: Vec<u64>,
    cached_pictures: u64,
    swapped: Bytes,
    first_token: Histogram,
    between_tokens: Histogram,
    lease_wait: Histogram,
    swap: Histogram,
    encode: Histogram,
    /// In the order of [`HOLDERS`].
    arena_times: [Duration; 3],
    /// How much of the target's next time is the drafter's.
    drafting: Duration,
    /// Who computes now, and since when that has not been counted.
    holder: Option<(Holder, Instant)>,
    cache: CacheUse,
    leases: VecDeque<v1::RecentLease>,
}

impl Totals {
    fn settle_arena(&mut self) {
        if let Some((holder, since)) = &mut self.holder {
            let now = Instant::now();
            let time = now - std::mem::replace(since, now);
            let drafting = if matches!(holder, Holder::Target) { time.min(self.drafting) } else { Duration::ZERO };
            self.drafting -= drafting;
            self.arena_times[Holder::Drafter as usize] += drafting;
            self.arena_times[*holder as usize] += time - drafting;
            if let Some(lease) = self.leases.back_mut().filter(|lease| lease.is_held) {
                lease.seconds += time.as_secs_f64();
            }
        }
    }
}

impl Meter {
    pub fn new(memory: MemoryUse) -> Self {
        Self { started: SystemTime::now(), memory, totals: Mutex::default() }
    }

    fn totals(&self) -> MutexGuard<'_, Totals> {
        self.totals.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn found_in_cache(&self, tokens: usize) {
        self.totals().cached_tokens += tokens;
    }

    /// A step begins, which reads `prompt_tokens` or advances the replies.
    pub fn pass(&self, prompt_tokens: usize, busy_slots: usize) {
        let mut totals = self.totals();
        totals.passes += 1;
        totals.prompt_tokens += prompt_tokens;
        totals.busy_slots += busy_slots;
    }

    pub fn read_for(&self, time: Duration) {
        self.totals().prompt_time += time;
    }

    /// A token has made its sequence `length` long, `wait` after the last one or after the request's arrival.
    pub fn token(&self, is_first: bool, wait: Duration, length: usize) {
        let totals = &mut *self.totals();
        if is_first { &mut totals.first_token } else { &mut totals.between_tokens }.add(wait);
        totals.longest_sequence = totals.longest_sequence.max(length);
    }

    pub fn draft(&self, tokens: usize) {
        let mut totals = self.totals();
        totals.drafts += u64::from(tokens > 0);
        totals.draft_tokens += tokens;
        let positions = totals.accepted_by_position.len().max(tokens);
        totals.accepted_by_position.resize(positions, 0);
    }

    /// The model has confirmed a token of a [`Self::draft`].
    pub fn accepted(&self, position: usize) {
        self.totals().accepted_by_position[position] += 1;
    }

    /// A picture's embeddings have come: from the encoder's cache if they had no cost.
    pub fn picture(&self, cost: Option<EncodeCost>) {
        let mut totals = self.totals();
        let Some(cost) = cost else { return totals.cached_pictures += 1 };
        totals.encode.add(cost.encode);
        // Only an encoder that leases has an arena to hand back.
        if !cost.lease_out.is_zero() {
            totals.lease_wait.add(cost.lease_wait);
            totals.swap.add(cost.lease_in + cost.lease_out);
            totals.swapped += cost.uploaded;
        }
    }

    /// From now on `holder` computes in the arena, or nobody.
    pub fn arena(&self, holder: Option<Holder>) {
        let mut totals = self.totals();
        totals.settle_arena();
        totals.holder = holder.map(|holder| (holder, Instant::now()));
        let last = totals.leases.back_mut().map_or(0, |last| {
            last.is_held = false;
            last.number
        });
        if matches!(holder, Some(Holder::Encoder)) {
            if totals.leases.len() == RECENT_LEASES {
                totals.leases.pop_front();
            }
            totals.leases.push_back(v1::RecentLease { number: last + 1, seconds: 0.0, is_held: true });
        }
    }

    /// So much of the target's next time in the arena is the drafter's.
    pub fn count_as_drafting(&self, time: Duration) {
        let mut totals = self.totals();
        totals.settle_arena();
        totals.drafting = time;
    }

    pub fn cache(&self, cache: CacheUse) {
        self.totals().cache = cache;
    }

    pub fn read(&self) -> v1::Activity {
        let mut totals = self.totals();
        totals.settle_arena();
        let arena_seconds =
            HOLDERS.into_iter().map(String::from).zip(totals.arena_times.map(|time| time.as_secs_f64()));
        let CacheUse { used, shared, total } = totals.cache;
        v1::Activity {
            started_unix_seconds: self.started.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs(),
            prompt_tokens: totals.prompt_tokens as u64,
            cached_tokens: totals.cached_tokens as u64,
            prompt_seconds: totals.prompt_time.as_secs_f64(),
            passes: totals.passes,
            busy_slots: totals.busy_slots as u64,
            longest_sequence: totals.longest_sequence as u64,
            drafts: totals.drafts,
            draft_tokens: totals.draft_tokens as u64,
            accepted_by_position: totals.accepted_by_position.clone(),
            cached_pictures: totals.cached_pictures,
            swapped_bytes: totals.swapped.0,
            first_token: Some((&totals.first_token).into()),
            between_tokens: Some((&totals.between_tokens).into()),
            lease_wait: Some((&totals.lease_wait).into()),
            swap: Some((&totals.swap).into()),
            encode: Some((&totals.encode).into()),
            arena_seconds: arena_seconds.collect(),
            memory: Some(self.memory.clone().into()),
            cache: Some(v1::CacheUse { used: used as u64, shared: shared as u64, total: total as u64 }),
            leases: totals.leases.iter().copied().collect(),
        }
    }
}
