//! The limits on what callers send. `docs/limits.md` states them.

use std::time::Duration;

/// A request's body or gRPC message, and also the sum of its pictures.
pub const BODY_BYTES: usize = 128 << 20;
/// The bodies and fetched pictures of all requests, HTTP and gRPC, whose replies have not ended.
pub const ALL_BODIES_BYTES: usize = 1 << 30;
/// The responses that are kept for `previous_response_id`, of all keys together.
pub const STORED_BYTES: usize = 256 << 20;
/// Values in one JSON body or gRPC message. A value takes 72 bytes or more in memory, and as few as two in the body.
pub const JSON_VALUES: usize = 2_000_000;
/// Nesting in one JSON body. llama.cpp walks schemas and template variables recursively.
pub const JSON_DEPTH: usize = 100;
/// Fields of a form.
pub const FORM_FIELDS: usize = 256;
/// A text to tokenize. That is several times the longest context.
pub const TOKENIZED_BYTES: usize = 8 << 20;
/// A reply that the web page has rendered. A longer one is shown as plain text.
pub const MARKDOWN_BYTES: usize = 1 << 20;
/// Pictures in one request.
pub const PICTURES: usize = 256;
/// Pictures of one request that are fetched and decoded at once.
pub const PICTURES_AT_ONCE: usize = 4;
/// Pages of one PDF, as Anthropic and OpenAI have it.
pub const PAGES: usize = 100;
/// A picture behind a URL or in a file.
pub const FETCHED_PICTURE_BYTES: usize = 32 << 20;
/// A video behind a URL or in a file. A phone writes 32 MiB in less than half a minute.
pub const FETCHED_VIDEO_BYTES: usize = BODY_BYTES;
/// The frames a second that a request may take from a video.
pub const VIDEO_FPS: f64 = 1000.0;
/// Fetching one picture, redirects included.
pub const FETCH_TIME: Duration = Duration::from_secs(10);
/// Redirects on the way to one picture.
pub const REDIRECTS: usize = 5;
/// Replies to one request: its prompts times `n`.
pub const REPLIES: usize = 32;
/// Inputs of one embeddings request, as OpenAI has it, and documents of one to rerank.
pub const EMBEDDING_INPUTS: usize = 2048;
/// Alternatives reported for each token.
pub const ALTERNATIVES: u32 = 1000;
/// Alternatives in the replies to one request that is not streamed. These are about 300 MB, in memory and as JSON.
pub const HELD_ALTERNATIVES: usize = 4_000_000;
/// The wait for a request's head, on a new or an idle connection.
pub const HEAD_TIME: Duration = Duration::from_secs(30);
/// The wait for a service's answer to a health check.
pub const HEALTH_TIME: Duration = Duration::from_secs(2);
/// How long a service may ignore pings before the requests in it fail.
pub const FROZEN_TIME: Duration = Duration::from_secs(20);
/// How long a picture waits for an encoder that is being restarted.
pub const RESTART_TIME: Duration = Duration::from_secs(20);

/// How far a LoRA adapter's scale may be from zero. Useful ones are near one, and far larger ones overflow.
pub const ADAPTER_SCALE: f32 = 100.0;
