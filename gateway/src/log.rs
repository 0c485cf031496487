//! The log's line for each request. It holds numbers and Sublet's own words, and nothing that the caller has sent.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use sublet_domain::{Error, Event, Finish, Progress, Timings, TokenCount};

/// How often a long prompt's progress is logged.
const PROGRESS_PERIOD: Duration = Duration::from_secs(2);
const CLIENT_LEFT: &str = "the client left";

tokio::task_local! {
    static CURRENT: Arc<Call>;
}

/// One request. Its line is written when it is dropped, unless it has replies, which each write their own.
pub struct Call {
    name: String,
    began: Instant,
    has_replies: AtomicBool,
    embedded: AtomicU64,
    ending: OnceLock<String>,
}

impl Call {
    /// `route` is one of the server's own.
    pub fn begin(route: &str) -> Arc<Self> {
        static CALLS: AtomicU64 = AtomicU64::new(1);
        Arc::new(Self {
            name: format!("#{} {route}", CALLS.fetch_add(1, Ordering::Relaxed)),
            began: Instant::now(),
            has_replies: AtomicBool::new(false),
            embedded: AtomicU64::new(0),
            ending: OnceLock::new(),
        })
    }

    /// Runs the request's handler. The replies that it starts belong to this call.
    pub async fn around<T>(self: &Arc<Self>, handler: impl Future<Output = T>) -> T {
        CURRENT.scope(Arc::clone(self), handler).await
    }

    pub fn end(&self, refusal: Option<String>) {
        let _ = self.ending.set(refusal.map_or_else(|| "answered".into(), |why| format!("refused with {why}")));
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        if !*self.has_replies.get_mut() {
            let read = Some(*self.embedded.get_mut()).filter(|&tokens| tokens > 0);
            let read = read.map(|tokens| format!("prefill {tokens} tokens; ")).unwrap_or_default();
            let ending = self.ending.get().map_or(CLIENT_LEFT, String::as_str);
            tracing::info!("{}: {read}{ending} after {:.2?}", self.name, self.began.elapsed());
        }
    }
}

/// Counts tokens that the running request has had read without a reply.
pub fn count_embedded(tokens: TokenCount) {
    let _ = CURRENT.try_with(|call| call.embedded.fetch_add(tokens.0.into(), Ordering::Relaxed));
}

/// Follows one reply, and writes its line at its end.
pub struct ReplyLine {
    call: Arc<Call>,
    model: String,
    /// Set from the reply's acceptance until its line is written.
    prompt: Option<TokenCount>,
    timings: Timings,
    last_progress: Instant,
}

impl ReplyLine {
    pub fn new(model: &str) -> Self {
        let call = CURRENT.try_with(Arc::clone).unwrap_or_else(|_| Call::begin("reply"));
        Self { call, model: model.into(), prompt: None, timings: Timings::default(), last_progress: Instant::now() }
    }

    pub fn note(&mut self, event: &Result<Event, Error>) {
        match event {
            Ok(Event::Accepted { prompt_tokens }) => {
                self.call.has_replies.store(true, Ordering::Relaxed);
                self.prompt = Some(*prompt_tokens);
            }
            Ok(Event::Progress(progress)) => self.progress(progress),
            Ok(Event::Delta(delta)) => self.timings = delta.timings,
            Ok(Event::Done(summary)) => {
                self.timings = summary.timings;
                self.end(match summary.finish {
                    Finish::EndOfTurn => "end of turn",
                    Finish::ToolCalls => "tool calls",
                    Finish::Stop(_) => "stop string",
                    Finish::MaxTokens => "max tokens",
                    Finish::ContextFull => "context full",
                });
            }
            Err(error) => self.end(&format!("failed ({})", kind(error))),
        }
    }

    fn progress(&mut self, &Progress { total, cached, processed, elapsed }: &Progress) {
        let read = TokenCount(processed.0.saturating_sub(cached.0));
        self.timings = Timings { cached, read, prompt_time: elapsed, ..self.timings };
        if read.0 > 0 && processed < total && self.last_progress.elapsed() >= PROGRESS_PERIOD {
            self.last_progress = Instant::now();
            let (percent, speed) = (percent(processed, total), speed(read.0, elapsed));
            tracing::info!("{}: prefill at {percent}%, {processed} of {total} tokens{speed}", self.call.name);
        }
    }

    fn end(&mut self, ending: &str) {
        let Some(prompt) = self.prompt.take() else { return };
        let Timings { cached, read, generated, drafted, drafts_accepted, .. } = self.timings;
        let mut parts = vec![format!("prompt {prompt} tokens, cached {cached}")];
        parts.push(format!("prefill {read}{}", speed(read.0, self.timings.prompt_time)));
        // The first token comes out of the prefill. Of a reply that is not streamed, nothing is known before its end.
        let writing = speed(generated.0.saturating_sub(1), self.timings.generation_time);
        parts.extend((generated.0 > 0).then(|| format!("decode {generated}{writing}")));
        let accepted = percent(drafts_accepted, drafted);
        parts.extend((drafted.0 > 0).then(|| format!("drafts accepted {drafts_accepted} of {drafted} ({accepted}%)")));
        let swap = |cost: sublet_domain::EncodeCost| (cost.encode, cost.lease_in + cost.lease_out);
        parts.extend(
            self.timings.encode.map(swap).map(|(encode, swap)| format!("encode {encode:.1?}, swap {swap:.1?}")),
        );
        let Call { name, began, .. } = &*self.call;
        tracing::info!("{name} {:?}: {}; {ending} after {:.2?}", self.model, parts.join(", "), began.elapsed());
    }
}

impl Drop for ReplyLine {
    fn drop(&mut self) {
        self.end(CLIENT_LEFT);
    }
}

/// An error's kind. Its message may quote the request.
pub fn kind(error: &Error) -> &'static str {
    match error {
        Error::Invalid(_) => "invalid",
        Error::ContextExceeded { .. } | Error::TooLarge(_) => "context_exceeded",
        Error::Unsupported(_) => "unsupported",
        Error::Busy(_) => "busy",
        Error::Unavailable(_) => "unavailable",
        Error::Internal(_) => "internal",
    }
}

fn speed(tokens: u32, time: Duration) -> String {
    let is_known = tokens > 0 && !time.is_zero();
    if is_known { format!(" at {:.1} tok/s", f64::from(tokens) / time.as_secs_f64()) } else { String::new() }
}

fn percent(part: TokenCount, whole: TokenCount) -> u64 {
    100 * u64::from(part.0) / u64::from(whole.0.max(1))
}
