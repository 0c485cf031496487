//! A job from its arrival to its end: its sampler, its counts and its spans. Its cells are the scheduler's.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use sublet_chat::PromptPart;
use sublet_chat::sampling::{Sampled, Sampler};
use sublet_domain::{DrafterKind, Error, Finish, Progress, Timings, TokenCount};
use sublet_llama::Vocabulary;
use sublet_scheduler::{Caching, Request, Sequence, Source};
use tokio::sync::mpsc;
use tracing::field::Empty;
use tracing::{Span, info_span};

use super::drafter::Records;
use super::job::{Job, JobEvent};
use super::pictures::Pictures;
use super::pooling::Pool;
use super::queue::Place;
use crate::meter::Meter;

/// What all tasks have in common.
pub struct Setting {
    pub vocabulary: Vocabulary,
    pub context: TokenCount,
    /// The width of a picture's row.
    pub row_width: usize,
    pub meter: Arc<Meter>,
}

/// A job that the engine has taken.
pub struct Task {
    pub pictures: Pictures,
    pub sampler: Sampler,
    pub acceptance: Records,
    pub max_draft: usize,
    pub drafters: Vec<DrafterKind>,
    /// The request's span.
    pub span: Span,
    prompt: TokenCount,
    /// Set if it makes an embedding.
    pool: Option<Pool>,
    timings: Timings,
    max_tokens: Option<TokenCount>,
    time_limit: Option<Duration>,
    setting: Arc<Setting>,
    /// `queue`, then `prefill`, then `decode`.
    phase: Span,
    /// Until it first gets a slot.
    place_in_queue: Option<Place>,
    started: Instant,
    first_token: Option<Instant>,
    /// Its last token, or its arrival.
    waits_since: Instant,
    events: mpsc::UnboundedSender<JobEvent>,
}

/// The scheduler's part of a job.
fn request(job: &Job, vocabulary: &Vocabulary) -> Request {
    let mut prompt = Sequence::new(job.adapters.clone());
    for part in &job.prompt {
        match part {
            PromptPart::Tokens(tokens) => prompt.add_tokens(tokens),
            PromptPart::Media(media) => prompt.add_media(media),
        }
    }
    let ends = vocabulary.ends_of_generation();
    let turn_ends = prompt.tokens().iter().zip(1..).filter(|(token, _)| ends.contains(token));
    Request {
        turn_ends: turn_ends.map(|(_, length)| length).collect(),
        prompt,
        max_tokens: job.max_tokens.map(TokenCount::get),
        slot: job.slot,
        caching: match job.cache_prompt {
            _ if job.pooling.is_some() => Caching::Off,
            true => Caching::On,
            false => Caching::Fresh,
        },
        source: Source::Prefill,
        ends_with_user: job.ends_with_user,
    }
}

impl Task {
    /// Splits a job, whose prompt is not empty, into the scheduler's part and the rest.
    pub fn new(
        job: Job,
        place: Place,
        events: mpsc::UnboundedSender<JobEvent>,
        setting: Arc<Setting>,
    ) -> (Request, Self) {
        let request = request(&job, &setting.vocabulary);
        let media = job.prompt.into_iter().filter_map(|part| match part {
            PromptPart::Media(media) => Some(media),
            PromptPart::Tokens(_) => None,
        });
        let task = Self {
            pictures: Pictures::new(media, setting.row_width),
            sampler: job.sampler,
            acceptance: Records::default(),
            max_draft: job.max_draft.unwrap_or(usize::MAX),
            drafters: job.drafters.unwrap_or_else(|| DrafterKind::ALL.into()),
            prompt: TokenCount::of(request.prompt.len()),
            pool: job.pooling.map(|pooling| Pool::new(pooling, request.prompt.len())),
            timings: Timings::default(),
            max_tokens: job.max_tokens,
            time_limit: job.time_limit,
            setting,
            phase: info_span!(parent: &job.span, "queue"),
            span: job.span,
            place_in_queue: Some(place),
            started: Instant::now(),
            first_token: None,
            waits_since: Instant::now(),
            events,
        };
        (request, task)
    }

    fn send(&self, event: JobEvent) {
        // If the caller has left, the next step notices.
        let _ = self.events.send(event);
    }

    /// Takes in the pictures that have come, and fails if the task cannot go on.
    pub fn tend(&mut self) -> Result<(), Error> {
        if self.events.is_closed() {
            return Err(Error::Unavailable("the caller has left".into()));
        }
        self.pictures.receive(&self.setting.meter)
    }

    /// Whether it makes an embedding.
    pub fn pools(&self) -> bool {
        self.pool.is_some()
    }

    pub fn wants_tokens(&self) -> bool {
        self.max_tokens != Some(TokenCount(0))
    }

    /// Whether its prompt has been read once.
    pub fn is_replying(&self) -> bool {
        self.first_token.is_some()
    }

    pub fn generated(&self) -> TokenCount {
        self.timings.generated
    }

    /// Notes that it got `slot` at `now`, and found `cached` cells there. Only the first time counts: it comes back if it
    /// had to make way.
    pub fn start(&mut self, slot: usize, cached: usize, now: Instant, acceptance: Records) {
        if self.place_in_queue.take().is_none() {
            return;
        }
        (self.started, self.acceptance) = (now, acceptance);
        self.timings.cached = TokenCount::of(cached);
        self.timings.read = TokenCount::of(self.prompt.get() - cached);
        self.setting.meter.found_in_cache(cached);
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
                total: self.prompt,
                cached: self.timings.cached,
                processed: TokenCount::of(read),
                elapsed: self.timings.prompt_time,
            }));
        }
    }

    /// Takes in the states of the prompt's next `cells`. After the last it sends the vector, and has an outcome.
    pub fn pool(&mut self, cells: Range<usize>, states: &[f32]) -> Option<Result<Finish, Error>> {
        let vector = self.pool.as_mut()?.add(cells, states)?;
        Some(vector.map(|vector| self.send(JobEvent::Embedding(vector))).map(|()| Finish::MaxTokens))
    }

    /// A draft of so many tokens is verified.
    pub fn count_draft(&mut self, tokens: usize) {
        self.timings.drafted += TokenCount::of(tokens);
        self.setting.meter.draft(tokens);
    }

    /// The model has confirmed the draft's token at `index`.
    pub fn count_accepted(&mut self, index: usize) {
        self.timings.drafts_accepted += TokenCount(1);
        self.setting.meter.accepted(index);
    }

    /// Adds a token to the reply, and says whether it is the last.
    pub fn emit(&mut self, sampled: Sampled) -> Option<Finish> {
        let (now, token) = (Instant::now(), sampled.token);
        let wait = now - std::mem::replace(&mut self.waits_since, now);
        let length = self.prompt + self.timings.generated + TokenCount(1);
        self.setting.meter.token(self.first_token.is_none(), wait, length.get());
        if self.first_token.is_none() {
            self.timings.prompt_time = now - self.started;
            self.phase =
                info_span!(parent: &self.span, "decode", tokens = Empty, draft.tokens = Empty, draft.accepted = Empty);
        }
        self.timings.generation_time = now - *self.first_token.get_or_insert(now);
        self.timings.generated += TokenCount(1);
        self.send(JobEvent::Token { sampled, timings: self.timings });
        let Setting { vocabulary, context, .. } = &*self.setting;
        let is_overdue = self.time_limit.is_some_and(|limit| self.timings.generation_time > limit);
        if vocabulary.is_end_of_generation(token) {
            Some(Finish::EndOfTurn)
        } else if self.max_tokens.is_some_and(|most| self.timings.generated >= most) {
            Some(Finish::MaxTokens)
        } else if length >= *context {
            Some(Finish::ContextFull)
        } else {
            (is_overdue && vocabulary.piece(token).contains(&b'\n')).then_some(Finish::MaxTokens)
        }
    }

    /// Tells the caller, if it is still there, how the job ended.
    pub fn end(self, outcome: Result<Finish, Error>) {
        self.phase.record("tokens", i64::from(self.timings.generated.0));
        self.phase.record("draft.tokens", i64::from(self.timings.drafted.0));
        self.phase.record("draft.accepted", i64::from(self.timings.drafts_accepted.0));
        self.send(outcome.map_or_else(JobEvent::Failed, |finish| JobEvent::Finished { finish, timings: self.timings }));
    }
}
