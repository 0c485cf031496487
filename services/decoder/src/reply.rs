//! From the engine's tokens to a reply's events, off the engine's thread.

use sublet_chat::Reader;
use sublet_domain::{Error, Event, Finish, Options, Summary};
use tokio::sync::mpsc;

use crate::engine::{JobEvent, JobEvents};

/// The most for each token with which a reply that is not streamed still comes as one delta.
const ALTERNATIVES_IN_ONE_DELTA: u32 = 20;

type Events = mpsc::Sender<Result<Event, Error>>;

/// Sends the events of a job until it ends or the caller leaves. Either way, dropping `job` frees its slot.
pub async fn relay(job: JobEvents, reader: Reader, options: &Options, out: &Events) {
    tokio::select! {
        outcome = run(job, reader, options, out) => drop(out.send(outcome.map(Event::Done)).await),
        () = out.closed() => {}
    }
}

async fn run(mut job: JobEvents, mut reader: Reader, options: &Options, out: &Events) -> Result<Summary, Error> {
    // If the caller has left, `relay` sees that too.
    let send = move |event: Event| async move { drop(out.send(Ok(event)).await) };
    // In one delta, both services would hold a reply's many alternatives in three forms at once.
    let stream = options.stream || options.logprobs > Some(ALTERNATIVES_IN_ONE_DELTA);
    let mut slot = 0;
    let ended = loop {
        match job.recv().await {
            None => return Err(Error::Unavailable("the decoder stopped during the request".into())),
            Some(JobEvent::Failed(error)) => return Err(error),
            Some(JobEvent::Finished { finish, timings }) => break Some((finish, timings)),
            Some(JobEvent::Started { slot: index }) => slot = index as u32,
            Some(JobEvent::Progress(progress)) if options.report_progress => send(Event::Progress(progress)).await,
            Some(JobEvent::Progress(_) | JobEvent::Embedding(_)) => {}
            Some(JobEvent::Token { sampled, timings }) => reader.push(sampled, timings),
        }
        if reader.stop().is_some() {
            break None;
        }
        if let Some(delta) = stream.then(|| reader.delta(false)).flatten() {
            send(Event::Delta(delta)).await;
        }
    };
    drop(job);

    reader.finish();
    if let Some(delta) = reader.delta(true) {
        send(Event::Delta(delta)).await;
    }
    let (finish, timings) = match (reader.stop(), ended) {
        (None, Some((Finish::EndOfTurn, timings))) if reader.has_calls() => (Finish::ToolCalls, timings),
        (None, Some(ended)) => ended,
        (stop, _) => (stop.cloned().unwrap_or(Finish::MaxTokens), reader.timings()),
    };
    Ok(Summary { finish, slot, timings })
}
