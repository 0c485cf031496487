//! A body is read by every dialect as a request or refused as the caller's fault, and never panics.
#![no_main]

use std::sync::LazyLock;

use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use sublet_domain::Error;
use tokio::runtime::{Builder, Runtime};

#[path = "../../../gateway/src/backend/check.rs"]
mod check;
#[path = "../../../gateway/src/limits.rs"]
mod limits;

#[path = "../../../gateway/src/http"]
mod http {
    #[path = "anthropic/request.rs"]
    pub mod anthropic;
    pub mod arguments;
    pub mod body;
    pub mod conversation;
    pub mod field;
    pub mod openai {
        mod messages;
        pub use messages::{part as content_part, request};
    }
    pub mod options;
    pub mod prompt;
    #[path = "responses/request.rs"]
    pub mod responses;
    pub mod surrogates;
    pub mod tools;
}

#[path = "../../../gateway/src/pictures"]
mod pictures {
    mod inline;
    mod source;
    pub use source::{Kind, Picture, Source, as_text, is_pdf};
}

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Builder::new_current_thread().build().expect("a runtime"));
static WORDS: LazyLock<Vec<&str>> = LazyLock::new(|| {
    sublet_fuzz::words(&[
        include_str!("../../../gateway/src/http/anthropic/request.rs"),
        include_str!("../../../gateway/src/http/conversation.rs"),
        include_str!("../../../gateway/src/http/openai/messages.rs"),
        include_str!("../../../gateway/src/http/options.rs"),
        include_str!("../../../gateway/src/http/prompt.rs"),
        include_str!("../../../gateway/src/http/responses/request.rs"),
        include_str!("../../../gateway/src/http/tools.rs"),
        r#""prompt" "<__media__>" "data:image/png;base64,AAAA""#,
    ])
});

fn read_in_every_dialect(body: &http::field::Field) -> Result<(), Error> {
    let chats = [
        http::openai::request(body),
        http::anthropic::read(body).map(|read| read.0),
        http::responses::read(body, &serde_json::Value::Null).map(|read| read.0),
    ]
    .map(|request| Ok(vec![request?]));
    let completion = || {
        let requests = http::prompt::requests(&body.at("prompt")?, &http::options::options(body)?, limits::REPLIES)?;
        let choices = http::options::choices(body, requests.len())?;
        assert!((1..=limits::REPLIES).contains(&(choices * requests.len())));
        Ok(requests)
    };
    for requests in chats.into_iter().chain([completion()]) {
        blames_the_caller(requests.and_then(|mut requests| requests.iter_mut().try_for_each(check::check)));
    }
    Ok(())
}

fn blames_the_caller(outcome: Result<(), Error>) {
    assert!(
        matches!(outcome, Ok(()) | Err(Error::Invalid(_) | Error::TooLarge(_) | Error::Unsupported(_))),
        "{outcome:?}"
    );
}

fuzz_target!(|body: &[u8]| {
    blames_the_caller(RUNTIME.block_on(http::body::read(body.to_vec().into(), read_in_every_dialect)));
});

fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    sublet_fuzz::mutate_json(&WORDS, data, size, max_size, seed)
});
