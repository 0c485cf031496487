//! The replies to one request, as events or whole.

use std::future::ready;

use futures::stream::{self, BoxStream, SelectAll};
use futures::{Stream, StreamExt, TryStreamExt};
use sublet_domain::{ChosenToken, Delta, Error, Event, ScoredToken, Summary, TokenCount, ToolCall};
use sublet_proto::{from_status, v1};
use tokio_util::sync::CancellationToken;
use tonic::Streaming;
use tracing::{Instrument, Span};

use super::span;
use crate::log::ReplyLine;
use crate::{limits, memory};

type Events = BoxStream<'static, Result<(usize, Event), Error>>;

/// A reply that the decoder has been asked for.
pub(super) struct Started {
    pub events: Streaming<v1::Event>,
    pub span: Span,
    pub line: ReplyLine,
    pub wants_progress: bool,
}

/// Replies that the decoder has accepted. Dropping them cancels them.
pub struct Replies {
    /// The length of each one's prompt.
    pub prompt_tokens: Vec<TokenCount>,
    /// What follows `Accepted`, with the reply's index. Each reply ends in `Done` or an error.
    pub events: SelectAll<Events>,
}

/// A whole reply.
#[derive(Clone, Debug, PartialEq)]
pub struct Reply {
    pub reasoning: String,
    pub content: String,
    pub tool_calls: Vec<ToolCall>,
    pub tokens: Vec<ChosenToken>,
    pub summary: Summary,
}

impl Replies {
    /// Waits until every reply is accepted, so that a refusal comes before a stream starts.
    pub(super) async fn accept(streams: Vec<Started>, cut_off: &CancellationToken) -> Result<Self, Error> {
        let mut replies = Self { prompt_tokens: Vec::new(), events: SelectAll::new() };
        for (index, Started { events, span, mut line, wants_progress }) in streams.into_iter().enumerate() {
            let events = until_done(events, span.clone(), cut_off.clone()).inspect(move |event| {
                line.note(event);
                match event {
                    Ok(event) => span::note(&span, event),
                    Err(error) => span::fail(&span, error),
                }
            });
            let events = events.try_filter(move |event| ready(wants_progress || !matches!(event, Event::Progress(_))));
            let mut events = events.map_ok(move |event| (index, event)).boxed();
            match events.try_next().await? {
                Some((_, Event::Accepted { prompt_tokens })) => replies.prompt_tokens.push(prompt_tokens),
                _ => return Err(Error::Internal("the decoder began a reply without accepting it".into())),
            }
            replies.events.push(events);
        }
        Ok(replies)
    }

    /// Waits for the end of every reply.
    pub async fn whole(mut self) -> Result<Vec<Reply>, Error> {
        let mut deltas = vec![Vec::new(); self.prompt_tokens.len()];
        let (mut replies, mut alternatives) = (Vec::new(), 0);
        while let Some((index, event)) = self.events.try_next().await? {
            match event {
                Event::Delta(delta) => {
                    hold(&delta, &mut alternatives)?;
                    deltas[index].push(delta);
                }
                Event::Done(summary) => replies.push((index, Reply::join(std::mem::take(&mut deltas[index]), summary))),
                Event::Accepted { .. } | Event::Progress(_) => {}
            }
        }
        replies.sort_by_key(|(index, _)| *index);
        Ok(replies.into_iter().map(|(_, reply)| reply).collect())
    }

    /// Waits for the end of a request's only reply.
    pub async fn single(self) -> Result<Reply, Error> {
        self.whole().await?.pop().ok_or_else(|| Error::Internal("the request had no reply".into()))
    }
}

/// Counts what a delta's alternatives take, which can be a thousand times what its text does.
fn hold(delta: &Delta, alternatives: &mut usize) -> Result<(), Error> {
    /// With the smallest block that the allocator gives for its bytes.
    const ALTERNATIVE_BYTES: usize = size_of::<ScoredToken>() + 32;
    let more: usize = delta.tokens.iter().map(|token| token.alternatives.len()).sum();
    *alternatives += more;
    if *alternatives > limits::HELD_ALTERNATIVES {
        return Err(Error::Invalid(format!(
            "the reply has more top logprobs than the limit of {} in all; stream it, or ask for fewer",
            limits::HELD_ALTERNATIVES
        )));
    }
    memory::charge(more * ALTERNATIVE_BYTES)
}

fn until_done(
    stream: Streaming<v1::Event>,
    reply: Span,
    cut_off: CancellationToken,
) -> impl Stream<Item = Result<Event, Error>> {
    let stream = Box::pin(stream.take_until(cut_off.cancelled_owned()));
    // A span ends when it was last left, so the request's and the reply's are entered for as long as the reply runs.
    stream::try_unfold(Some((stream, Span::current(), reply)), |state| async {
        let Some((mut stream, request, reply)) = state else { return Ok(None) };
        let event = match stream.next().instrument(reply.clone()).instrument(request.clone()).await {
            Some(event) => Event::try_from(event.map_err(|status| from_status(status, "decoder"))?)?,
            None => return Err(Error::Unavailable("the server stopped before the reply ended".into())),
        };
        let rest = (!matches!(event, Event::Done(_))).then_some((stream, request, reply));
        Ok(Some((event, rest)))
    })
}

impl Reply {
    pub fn join(deltas: Vec<Delta>, summary: Summary) -> Self {
        let (mut reasoning, mut content, mut tokens) = (String::new(), String::new(), Vec::new());
        let mut tool_calls: Vec<ToolCall> = Vec::new();
        for delta in deltas {
            reasoning += &delta.reasoning;
            content += &delta.content;
            tokens.extend(delta.tokens);
            for piece in delta.tool_calls {
                match tool_calls.get_mut(piece.index as usize) {
                    Some(call) => call.arguments += &piece.arguments,
                    None => tool_calls.push(ToolCall { id: piece.id, name: piece.name, arguments: piece.arguments }),
                }
            }
        }
        Self { reasoning, content, tool_calls, tokens, summary }
    }
}
