//! A job from its arrival to its end: its cells, its counts and its spans.

use std::sync::Arc;
use std::time::{Duration, Instant};

use sublet_domain::{DrafterKind, Error, Finish, Progress, Timings, TokenCount};
use tokio::sync::{OwnedSemaphorePermit, mpsc};
use tracing::field::Empty;
use tracing::{Span, info_span};

use super::drafter::Records;
use super::pictures::Pictures;
use super::pooling::Pool;
use super::sequence::Sequence;
use super::{Job, JobEvent, PromptPart};
use crate::meter::Meter;
use crate::sampling::{Sampled, Sampler};

/// A job that the engine has taken.
pub struct Task {
    /// The prompt and the reply so far.
    pub sequence: Sequence,
    pub pictures: Pictures,
    pub sampler: Sampler,
    /// Set if it makes an embedding.
    pub pool: Option<Pool>,
    pub acceptance: Records,
    pub timings: Timings,
    pub max_tokens: Option<TokenCount>,
    pub time_limit: Option<Duration>,
    pub max_draft: usize,
    pub drafters: Vec<DrafterKind>,
    pub cache_prompt: bool,
    pub wanted_slot: Option<usize>,
    /// The lengths at which to save a checkpoint, the nearest last.
    pub checkpoints_due: Vec<usize>,
    /// The request's span.
    pub span: Span,
    pub meter: Arc<Meter>,
    /// `queue`, then `prefill`, then `decode`.
    phase: Span,
    place_in_queue: Option<OwnedSemaphorePermit>,
    started: Instant,
    first_token: Option<Instant>,
    /// Its last token, or its arrival.
    waits_since: Instant,
    events: mpsc::UnboundedSender<JobEvent>,
}

impl Task {
    pub fn new(
        job: Job,
        width: usize,
        place: OwnedSemaphorePermit,
        events: mpsc::UnboundedSender<JobEvent>,
        meter: Arc<Meter>,
    ) -> Self {
        let sequence = Sequence::new(&job.prompt).adapted(job.adapters);
        let media = job.prompt.into_iter().filter_map(|part| match part {
            PromptPart::Media(media) => Some(media),
            PromptPart::Tokens(_) => None,
        });
        Self {
            sequence,
            pictures: Pictures::new(media, width),
            sampler: job.sampler,
            pool: job.pooling.map(Pool::new),
            acceptance: Records::default(),
            timings: Timings::default(),
            max_tokens: job.max_tokens,
            time_limit: job.time_limit,
            max_draft: job.max_draft.unwrap_or(usize::MAX),
            drafters: job.drafters.unwrap_or_else(|| DrafterKind::ALL.into()),
            cache_prompt: job.cache_prompt,
            wanted_slot: job.slot,
            checkpoints_due: Vec::new(),
            phase: info_span!(parent: &job.span, "queue"),
            span: job.span,
            place_in_queue: Some(place),
            started: Instant::now(),
            first_token: None,
            waits_since: Instant::now(),
            meter,
            events,
        }
    }

    pub fn send(&self, event: JobEvent) {
        // If the caller has left, the next step notices.
        let _ = self.events.send(event);
    }

    pub fn is_abandoned(&self) -> bool {
        self.events.is_closed()
    }

    /// Whether it has had a slot before. It has lost it if the cache ran full.
    pub fn has_started(&self) -> bool {
        self.place_in_queue.is_none()
    }

    /// Whether its prompt has been read once.
    pub fn is_replying(&self) -> bool {
        self.first_token.is_some()
    }

    /// Notes that it got `slot` at `now`, and found `cached` cells there.
    pub fn start(&mut self, slot: usize, cached: usize, now: Instant) {
        if self.place_in_queue.take().is_none() {
            return;
        }
        self.started = now;
        self.timings.cached = TokenCount::of(cached);
        self.timings.read = TokenCount::of(self.sequence.prompt_len() - cached);
        self.meter.found_in_cache(cached);
        // OTLP has no unsigned numbers, and would get them as text.
        self.phase = info_span!(
            parent: &self.span,
            "prefill",
            slot = slot as i64,
            tokens.cached = cached as i64,
            tokens.read = i64::from(self.timings.read.0),
        );
        self.send(JobEvent::Started { slot });
        self.report_progress(cached);
    }

    pub fn report_progress(&mut self, read: usize) {
        if !self.is_replying() {
            self.timings.prompt_time = self.started.elapsed();
            self.timings.encode = self.pictures.cost;
            self.send(JobEvent::Progress(Progress {
                total: TokenCount::of(self.sequence.prompt_len()),
                cached: self.timings.cached,
                processed: TokenCount::of(read),
                elapsed: self.timings.prompt_time,
            }));
        }
    }

    /// Adds a token to the reply, and says whether that reaches `max_tokens` or the end of the context.
    pub fn emit(&mut self, sampled: Sampled, context: usize) -> Option<Finish> {
        let now = Instant::now();
        let wait = now - std::mem::replace(&mut self.waits_since, now);
        self.meter.token(self.first_token.is_none(), wait, self.sequence.len() + 1);
        if self.first_token.is_none() {
            self.timings.prompt_time = now - self.started;
            self.phase =
                info_span!(parent: &self.span, "decode", tokens = Empty, draft.tokens = Empty, draft.accepted = Empty);
        }
        self.timings.generation_time = now - *self.first_token.get_or_insert(now);
        self.timings.generated += TokenCount(1);
        self.sequence.push(sampled.token);
        self.send(JobEvent::Token { sampled, timings: self.timings });
        if self.max_tokens.is_some_and(|most| self.timings.generated >= most) {
            Some(Finish::MaxTokens)
        } else {
            (self.sequence.len() >= context).then_some(Finish::ContextFull)
        }
    }

    /// Tells the caller, if it is still there, how the job ended. Gives back the cells.
    pub fn end(self, outcome: Result<Finish, Error>) -> Sequence {
        self.phase.record("tokens", i64::from(self.timings.generated.0));
        self.phase.record("draft.tokens", i64::from(self.timings.drafted.0));
        self.phase.record("draft.accepted", i64::from(self.timings.drafts_accepted.0));
        self.send(outcome.map_or_else(JobEvent::Failed, |finish| JobEvent::Finished { finish, timings: self.timings }));
        self.sequence
    }
}
