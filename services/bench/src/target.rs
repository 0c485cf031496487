//! A server under test, and the sending of requests to it.

use std::collections::VecDeque;
use std::iter;
use std::time::{Duration, Instant};

use reqwest::header::CONTENT_TYPE;
use reqwest::redirect::Policy;
use reqwest::{Client, RequestBuilder, Response};
use serde_json::json;

use crate::address::Address;
use crate::prompts::Body;
use crate::reply::{self, Miss, Reply};
use crate::sse::EventReader;
use crate::{Args, Error};

pub const DRAFT_LIMIT_FIELD: &str = "speculative.n_max";
const LARGEST_EVENT: usize = 16 << 20;

/// One column of the report: a server, with drafting left alone or turned off.
pub struct Target {
    pub name: &'static str,
    pub address: Address,
    pub model: Option<String>,
    pub drafts_off: bool,
    api_key: Option<String>,
    client: Client,
}

impl Target {
    /// The one or two targets that the flags name.
    pub fn all(args: &Args) -> Result<Vec<Self>, Error> {
        let urls = 1 + usize::from(args.second_url.is_some());
        if args.api_key.len().max(args.model.len()) > urls {
            return Err(Error::Flags("give --api-key and --model once, or once for each URL".into()));
        }
        let columns = match &args.second_url {
            Some(second) => vec![("first", &args.url), ("second", second)],
            None if args.compare_drafts => vec![("drafts on", &args.url), ("drafts off", &args.url)],
            None => vec![("server", &args.url)],
        };
        let target = |(index, (name, address)): (usize, (&'static str, &Address))| {
            let own = |values: &[String]| values.get(index).or(values.first()).cloned();
            Ok(Self {
                name,
                address: address.clone(),
                model: own(&args.model),
                drafts_off: args.compare_drafts && index == 1,
                api_key: own(&args.api_key),
                client: client(address, Duration::from_secs(args.timeout as u64))?,
            })
        };
        columns.into_iter().enumerate().map(target).collect()
    }

    /// Does all the work that can be done before the clock starts.
    pub fn prepare(&self, body: &Body) -> Call {
        let mut body = body.clone();
        body.insert("stream".into(), true.into());
        body.insert("stream_options".into(), json!({"include_usage": true}));
        if let Some(model) = &self.model {
            body.insert("model".into(), model.as_str().into());
        }
        if self.drafts_off {
            body.insert(DRAFT_LIMIT_FIELD.into(), 0.into());
        }
        let request = self.client.post(self.address.url().clone()).json(&body);
        Call(match &self.api_key {
            Some(key) => request.bearer_auth(key),
            None => request,
        })
    }
}

fn client(address: &Address, silence: Duration) -> Result<Client, Error> {
    // It fails only if a provider is there already.
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds without aws-lc")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    // Servers close idle connections at different ages, so a new one for each request treats them alike.
    let mut builder =
        Client::builder().pool_max_idle_per_host(0).no_proxy().redirect(Policy::none()).read_timeout(silence);
    if address.url().scheme() == "http" {
        // Plain HTTP should work on a machine without root certificates.
        builder = builder.tls_certs_only([]);
    }
    builder.build().map_err(|cause| Error::Server { url: address.to_string(), problem: root_cause(cause) })
}

/// A request that is ready to go.
pub struct Call(RequestBuilder);

impl Call {
    /// Starts the clock, and returns when the server has accepted the request.
    pub async fn open(self) -> Result<Stream, Miss> {
        let sent = Instant::now();
        let mut response = self.0.send().await.map_err(broken)?;
        let status = response.status();
        if !status.is_success() {
            let mut body = Vec::new();
            while body.len() < LARGEST_EVENT
                && let Ok(Some(bytes)) = response.chunk().await
            {
                body.extend(bytes);
            }
            return Err(Miss::Refused(format!("{} (HTTP {status})", reply::reason(&body)).trim_start().to_owned()));
        }
        if !response.headers().get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream")) {
            return Err(Miss::failed("the answer is not a stream of events; is this an OpenAI-compatible server?"));
        }
        Ok(Stream { response, sent, reader: EventReader::default(), events: VecDeque::new(), reply: Reply::default() })
    }

    /// Reads the whole reply.
    pub async fn complete(self) -> Result<Reply, Miss> {
        let mut stream = self.open().await?;
        while stream.advance().await? {}
        match stream.reply {
            Reply { finished: None, .. } => Err(Miss::failed("the stream ended before the reply did")),
            reply if reply.counts.prompt_tokens == 0 => {
                Err(Miss::failed("the server streams no usage to count tokens by"))
            }
            reply => Ok(reply),
        }
    }
}

/// A reply under way. Dropping it cancels the request.
pub struct Stream {
    pub reply: Reply,
    response: Response,
    sent: Instant,
    reader: EventReader,
    events: VecDeque<(Vec<u8>, Duration)>,
}

impl Stream {
    /// Adds the next event to the reply, or returns false at the end. Nothing is lost if the future is dropped.
    pub async fn advance(&mut self) -> Result<bool, Miss> {
        loop {
            if let Some((data, at)) = self.events.pop_front() {
                self.reply.record(&data, at)?;
                return Ok(!data.starts_with(b"[DONE]"));
            }
            let Some(bytes) = self.response.chunk().await.map_err(broken)? else { return Ok(false) };
            let at = self.sent.elapsed();
            self.events.extend(self.reader.read(&bytes).into_iter().map(|data| (data, at)));
            if self.reader.pending() > LARGEST_EVENT {
                return Err(Miss::failed("the server sent an event of more than 16 MiB"));
            }
        }
    }
}

fn broken(error: reqwest::Error) -> Miss {
    if error.is_timeout() {
        return Miss::failed("the server was silent for longer than --timeout");
    }
    Miss::Failed(root_cause(error))
}

fn root_cause(error: reqwest::Error) -> String {
    let error = error.without_url();
    let causes = iter::successors(Some(&error as &dyn std::error::Error), |cause| cause.source());
    causes.last().map(ToString::to_string).unwrap_or_default()
}
