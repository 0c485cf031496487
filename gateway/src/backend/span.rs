//! A reply's span, by OpenTelemetry's semantic conventions for generative AI. It holds numbers, and none of the text.

use sublet_domain::{Error, Event, Finish, Input, Media, Request};
use tracing::Span;
use tracing::field::Empty;

pub fn begin(request: &Request<Media>, model: &str) -> Span {
    let operation = if matches!(request.input, Input::Chat(_)) { "chat" } else { "text_completion" };
    let sampling = &request.options.sampling;
    tracing::info_span!(
        "reply",
        otel.name = format!("{operation} {model}"),
        otel.status_code = Empty,
        "error.type" = Empty,
        gen_ai.operation.name = operation,
        gen_ai.provider.name = "sublet",
        gen_ai.request.model = model,
        gen_ai.request.max_tokens = request.options.max_tokens.map(|most| i64::from(most.0)),
        gen_ai.request.seed = sampling.seed,
        gen_ai.request.temperature = sampling.temperature,
        gen_ai.request.top_p = sampling.top_p,
        gen_ai.response.model = model,
        gen_ai.usage.input_tokens = Empty,
        gen_ai.usage.cache_read.input_tokens = Empty,
        gen_ai.usage.output_tokens = Empty,
    )
}

pub fn note(span: &Span, event: &Event) {
    match event {
        Event::Accepted { prompt_tokens } => {
            span.record("gen_ai.usage.input_tokens", i64::from(prompt_tokens.0));
        }
        Event::Done(summary) => {
            span.record("gen_ai.usage.cache_read.input_tokens", i64::from(summary.timings.cached.0));
            span.record("gen_ai.usage.output_tokens", i64::from(summary.timings.generated.0));
            let reason = match summary.finish {
                Finish::ToolCalls => "tool_calls",
                Finish::MaxTokens | Finish::ContextFull => "length",
                _ => "stop",
            };
            sublet_telemetry::record_list(span, "gen_ai.response.finish_reasons", &[reason]);
        }
        Event::Progress(_) | Event::Delta(_) => {}
    }
}

pub fn fail(span: &Span, error: &Error) {
    span.record("otel.status_code", "error").record("error.type", crate::log::kind(error));
}
