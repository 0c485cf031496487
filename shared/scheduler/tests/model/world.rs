//! Drives a scheduler on the model of a device, and checks each step.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use sublet_domain::{Bytes, Grid, Media, MediaId, Segment, Token, TokenCount};
use sublet_scheduler::{
    Cell, Config, Export, Facts, Layout, Pages, Request, RequestId, Scheduler, Sequence, SlotSize, Source, Work,
};

use crate::device::{Device, PAGE, STATE};

/// A prompt, in a form that tests can cut and join.
#[derive(Clone, Default)]
pub struct Prompt {
    pub parts: Vec<Part>,
    pub adapter: u8,
}

#[derive(Clone, Copy, Hash)]
pub enum Part {
    Token(i32),
    EndOfTurn,
    Picture(u8),
}

impl Part {
    pub fn cells(self) -> usize {
        if let Self::Picture(id) = self { 30 + 50 * usize::from(id % 3) } else { 1 }
    }
}

fn chain(before: u64, next: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    (before, next).hash(&mut hasher);
    hasher.finish()
}

impl Prompt {
    /// With a turn of `length` cells more, which has nothing in common with one of another `topic`.
    pub fn turn(mut self, topic: i32, length: usize) -> Self {
        self.parts.extend((1..length as i32).map(|index| Part::Token(topic * 1000 + index % 1000)));
        self.parts.push(Part::EndOfTurn);
        self
    }

    pub fn cells(&self) -> usize {
        self.parts.iter().map(|part| part.cells()).sum()
    }

    pub fn request(&self, max_tokens: usize) -> Request {
        let (mut prompt, mut turn_ends) = (Sequence::new(vec![self.adapter.into()]), Vec::new());
        for &part in &self.parts {
            match part {
                Part::Token(token) => prompt.add_tokens(&[Token(token)]),
                Part::EndOfTurn => {
                    prompt.add_tokens(&[Token(0)]);
                    turn_ends.push(prompt.len());
                }
                Part::Picture(id) => {
                    let grid = Grid { tokens: TokenCount::of(part.cells()), columns: Some(10), bidirectional: false };
                    let layout = vec![Segment::Rows(grid)];
                    prompt.add_media(&Media { id: MediaId([id; 32]), layout, data: Default::default(), clip: None });
                }
            }
        }
        Request { prompt, max_tokens: Some(max_tokens), turn_ends, ..Request::default() }
    }

    fn hashes(&self) -> Vec<u64> {
        let mut last = u64::from(self.adapter);
        let cells = self.parts.iter().flat_map(|&part| std::iter::repeat_n(part, part.cells()));
        cells
            .map(|part| {
                last = chain(last, part);
                last
            })
            .collect()
    }
}

/// A request, and what has become of it.
pub struct Client {
    /// With the reply so far.
    pub prompt: Prompt,
    pub hashes: Vec<u64>,
    tokens_left: usize,
    /// The cells of prompts that passes have read for it.
    pub read: usize,
    pub starts: usize,
    pub has_ended: bool,
}

pub struct World {
    pub config: Config,
    pub scheduler: Scheduler,
    pub device: Device,
    pub clients: BTreeMap<RequestId, Client>,
    pub rng: StdRng,
    pub encoder_waits: bool,
    pub pictures_are_late: bool,
    pub has_storage: bool,
    /// Those that have not been written yet.
    pub exports: Vec<Export>,
}

/// With whether the encoder waits, and whether pictures are late.
pub struct View<'a>(pub &'a Device, pub bool, pub bool);

impl Facts for View<'_> {
    fn encoder_waits(&self) -> bool {
        self.1
    }

    fn is_encoded(&self, _: RequestId, _: usize) -> bool {
        !self.2
    }

    fn size(&self, slot: usize) -> SlotSize {
        self.0.size(slot)
    }
}

/// The paged layout, and the unified one with and without a recurrent state.
pub fn configs(context: usize, slots: usize) -> [Config; 3] {
    let count = context.div_ceil(PAGE);
    let pages = Pages { count, cells: PAGE, lent: count / 2, page_size: Bytes::of(PAGE), state_size: STATE };
    [Layout::Paged(pages), Layout::Unified { reversible: false }, Layout::Unified { reversible: true }].map(|layout| {
        Config {
            layout,
            context,
            slots,
            rows: 512,
            rows_beside_replies: 128,
            mixes_rows: true,
            draft_depth: 15,
            checkpoints: 32,
            cache_ram: Bytes::mib(1),
        }
    })
}

impl World {
    pub fn new(config: Config, seed: u64) -> Self {
        Self {
            config,
            scheduler: Scheduler::new(config),
            device: Device::new(config),
            clients: BTreeMap::new(),
            rng: StdRng::seed_from_u64(seed),
            encoder_waits: false,
            pictures_are_late: false,
            has_storage: false,
            exports: Vec::new(),
        }
    }

    pub fn submit(&mut self, prompt: &Prompt, max_tokens: usize) -> RequestId {
        self.submit_as(prompt, prompt.request(max_tokens))
    }

    pub fn submit_as(&mut self, prompt: &Prompt, request: Request) -> RequestId {
        let tokens_left = request.max_tokens.unwrap_or(usize::MAX).min(self.config.context - prompt.cells());
        let (prompt, hashes) = (prompt.clone(), prompt.hashes());
        let source = if self.has_storage { Source::Storage } else { Source::Prefill };
        let id = self.scheduler.submit(Request { source, ..request });
        self.clients.insert(id, Client { prompt, hashes, tokens_left, read: 0, starts: 0, has_ended: false });
        id
    }

    /// Runs a request to its end, and any others with it.
    pub fn ask(&mut self, prompt: &Prompt, max_tokens: usize) -> &Client {
        let id = self.submit(prompt, max_tokens);
        self.drain();
        &self.clients[&id]
    }

    pub fn end(&mut self, id: RequestId) {
        self.scheduler.finish(id);
        self.clients.entry(id).and_modify(|client| client.has_ended = true);
    }

    pub fn run_until(&mut self, done: impl Fn(&Self) -> bool) {
        for _ in 0..20_000 {
            if done(self) {
                return;
            }
            self.step();
        }
        panic!("a request never ends");
    }

    pub fn drain(&mut self) {
        self.run_until(|world| world.clients.values().all(|client| client.has_ended));
    }

    pub fn step(&mut self) -> Work {
        self.step_with_moves(usize::MAX)
    }

    /// A step in which the move after the first `working` fails.
    pub fn step_with_moves(&mut self, working: usize) -> Work {
        if self.has_storage {
            self.tend_storage();
        }
        let step = self.scheduler.plan(&View(&self.device, self.encoder_waits, self.pictures_are_late));
        for (index, &next) in step.moves.iter().enumerate() {
            if index < working || matches!(next, sublet_scheduler::Move::Drop(_)) {
                self.device.apply(next);
            }
        }
        if step.moves.len() > working {
            self.scheduler.start_over();
            return Work::Wait;
        }
        let beyond_limit = (self.config.slots * self.config.checkpoints) as u64 * (STATE.0 + PAGE as u64);
        assert!(self.device.host_memory() <= self.config.cache_ram + Bytes(beyond_limit) || !self.exports.is_empty());
        for start in &step.started {
            self.clients.entry(start.request).and_modify(|client| client.starts += 1);
        }
        match &step.work {
            Work::Read { slot, cells } => {
                let sequence = self.scheduler.sequence(*slot);
                let tokens = cells.clone().filter(|&cell| matches!(sequence.cell(cell), Cell::Token(..))).count();
                assert!(tokens == cells.len() || !self.pictures_are_late);
                assert!(self.config.mixes_rows || tokens == 0 || tokens == cells.len());
                assert!((1..=self.config.rows).contains(&cells.len()) && cells.start == self.scheduler.cached(*slot));
                self.pass(*slot, cells.len(), usize::from(cells.end == sequence.len()), 0);
            }
            Work::Decode { slots, depth } => {
                for &slot in slots {
                    let left = self.clients[&self.scheduler.request(slot).unwrap()].tokens_left;
                    let kept = left.min(1 + self.rng.random_range(depth / 2..=*depth));
                    self.pass(slot, kept, kept, depth + 1 - kept);
                }
            }
            Work::Lend { live } => self.device.lend(live),
            Work::Wait => {}
        }
        self.scheduler.spent(Duration::from_millis(10));
        step.work
    }

    fn pass(&mut self, slot: usize, cells: usize, tokens: usize, rejected: usize) {
        let id = self.scheduler.request(slot).unwrap();
        let client = self.clients.get_mut(&id).unwrap();
        let (start, pages) = (self.scheduler.cached(slot), self.scheduler.pages(slot));
        let samples = tokens > 0;
        client.read += if client.hashes.len() > self.scheduler.sequence(slot).prompt_len() { 0 } else { cells };
        let sample = |_| {
            let last = client.hashes[client.hashes.len() - 1];
            let token = 1 + (last % 999) as i32;
            client.prompt.parts.push(Part::Token(token));
            client.hashes.push(chain(last, Part::Token(token)));
            Token(token)
        };
        let tokens: Vec<_> = (0..tokens.min(client.tokens_left)).map(sample).collect();
        client.tokens_left -= tokens.len();
        for page in pages.get(start / PAGE..).unwrap_or_default() {
            let holders = (0..self.config.slots).filter(|&other| self.scheduler.pages(other).contains(page));
            assert_eq!(holders.count(), 1, "a shared page is written");
        }
        self.device.run(slot, pages, &client.hashes[..start], &client.hashes[start..start + cells], rejected);
        self.scheduler.advance(slot, cells, &tokens);
        if samples && client.tokens_left == 0 {
            self.end(id);
        }
    }
}
