//! Domain values come back unchanged from a trip through their encoded messages.

use std::time::Duration;

use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};
use sublet_domain::*;
use sublet_proto::{from_status, to_status, v1};
use tonic::Status;

const TEXT: &str = "[a\"\\\\\n\0é🦩]{0,5}";

fn through<W: prost::Message + Default>(value: impl Into<W>) -> W {
    W::decode(&*value.into().encode_to_vec()).expect("an encoded message decodes")
}

fn count() -> impl Strategy<Value = TokenCount> {
    any::<u32>().prop_map(TokenCount)
}

fn duration() -> impl Strategy<Value = Duration> {
    (0..1_u64 << 48).prop_map(Duration::from_nanos)
}

fn tokens() -> impl Strategy<Value = Vec<Token>> {
    vec(any::<i32>().prop_map(Token), 0..4)
}

prop_compose! {
    /// Each setting is absent or differs from the others, so a swapped or forgotten one shows.
    fn sampling()(present in any::<u64>(), start in 0..100_u32, text in TEXT) -> SamplingChanges {
        let Value::Object(defaults) = json!(Sampling::default()) else { unreachable!() };
        let changed = defaults.into_iter().zip(start..).filter(|(_, n)| present >> (n - start) & 1 == 1);
        let changed = changed.map(|((name, default), n)| {
            let value = match (name.as_str(), default) {
                ("logit_bias", _) => json!([{ "target": n, "bias": f32::MIN }, { "target": text, "bias": 0.5 }]),
                (_, Value::Array(items)) => items.into_iter().take(n as usize % 10).collect(),
                (_, Value::Bool(_)) => json!(n % 2 == 0),
                _ => json!(n),
            };
            (name, value)
        });
        serde_json::from_value(changed.collect()).expect("the settings have their types")
    }
}

prop_compose! {
    fn options()(
        sampling in sampling(), max_tokens in option::of(count()), stop in vec(TEXT, 0..3),
        constraint in option::of(prop_oneof![
            TEXT.prop_map(Constraint::Grammar),
            TEXT.prop_map(|text| Constraint::JsonSchema(json!({ "const": text }))),
        ]),
        (logprobs, post_sampling_probs, cache_prompt, slot, stream, report_progress, max_draft) in
            any::<(Option<u32>, bool, Option<bool>, Option<u32>, bool, bool, Option<u32>)>(),
        time_limit in option::of(any::<u32>().prop_map(|ms| std::time::Duration::from_millis(ms.into()))),
        drafters in option::of(prop::sample::subsequence(&sublet_domain::DrafterKind::ALL, 0..=3)),
        adapters in vec((any::<u32>(), -4.0..4.0_f32).prop_map(|(id, scale)| sublet_domain::AdapterScale { id, scale }), 0..3),
        (model, least_indent, video_fps, video_max_tokens) in
            (TEXT, any::<u32>(), option::of(0.0..60.0), option::of(count())),
    ) -> Options {
        Options {
            sampling, max_tokens, stop, constraint, logprobs, post_sampling_probs, cache_prompt, slot, stream,
            report_progress, max_draft, time_limit, drafters, adapters, model, least_indent, video_fps,
            video_max_tokens,
        }
    }
}

prop_compose! {
    fn message()(
        role in select(&[Role::System, Role::User, Role::Assistant, Role::Tool][..]),
        content in vec(prop_oneof![TEXT.prop_map(Part::Text), (0..2_usize).prop_map(Part::Media)], 0..4),
        tool_calls in vec([TEXT; 3].prop_map(|[id, name, arguments]| ToolCall { id, name, arguments }), 0..3),
        [reasoning, tool_call_id, name] in [TEXT; 3],
    ) -> Message {
        Message { role, content, reasoning, tool_calls, tool_call_id, name }
    }
}

fn tool() -> impl Strategy<Value = Tool> {
    ([TEXT; 3], any::<bool>()).prop_map(|([name, description, key], deferred)| Tool {
        name,
        description,
        parameters: json!({ key: 1 }),
        deferred,
    })
}

prop_compose! {
    fn chat()(
        messages in vec(message(), 0..4),
        tools in vec(tool(), 0..3),
        tool_choice in prop_oneof![
            select(vec![ToolChoice::Auto, ToolChoice::None, ToolChoice::Required]),
            TEXT.prop_map(ToolChoice::Named),
        ],
        allowed_tools in vec(TEXT, 0..3),
        variables in vec((TEXT, TEXT.prop_map(Value::String)), 0..3),
        effort in option::of(TEXT),
        format in option::of(select(&[ReasoningFormat::Separate, ReasoningFormat::Inline, ReasoningFormat::Legacy][..])),
        (enabled, budget, parallel_tool_calls, add_generation_prompt, continue_final_message) in
            any::<(Option<bool>, Option<i32>, Option<bool>, Option<bool>, Option<bool>)>(),
    ) -> Chat {
        let template_variables = variables.into_iter().collect();
        let reasoning = Reasoning { enabled, effort, budget, format };
        Chat {
            messages, tools, tool_choice, parallel_tool_calls, template_variables, reasoning, add_generation_prompt,
            continue_final_message, allowed_tools,
        }
    }
}

fn media() -> impl Strategy<Value = Media> {
    let grid = (count(), option::of(1..99_u32), any::<bool>());
    let grid = grid.prop_map(|(tokens, columns, bidirectional)| Segment::Rows(Grid { tokens, columns, bidirectional }));
    (any::<[u8; 32]>(), vec(prop_oneof![tokens().prop_map(Segment::Tokens), grid], 0..4), TEXT)
        .prop_map(|(id, layout, data)| Media { id: MediaId(id), layout, data: data.into(), clip: None })
}

fn input() -> impl Strategy<Value = Input> {
    let part = prop_oneof![
        TEXT.prop_map(RawPart::Text),
        tokens().prop_map(RawPart::Tokens),
        (0..2_usize).prop_map(RawPart::Media)
    ];
    let infill = ([TEXT; 3], vec((TEXT, TEXT), 0..3));
    let infill =
        infill.prop_map(|([prefix, prompt, suffix], extra)| sublet_domain::Infill { prefix, prompt, suffix, extra });
    prop_oneof![
        chat().prop_map(Input::Chat),
        vec(part, 0..5).prop_map(Input::Raw),
        infill.prop_map(Input::Infill),
        (message(), message()).prop_map(|(query, document)| Input::Pair([query.content, document.content])),
    ]
}

prop_compose! {
    fn timings()(
        counts in vec(count(), 5), times in vec(duration(), 6), uploaded in option::of(any::<u64>().prop_map(Bytes)),
    ) -> Timings {
        Timings {
            cached: counts[0], read: counts[1], generated: counts[2], drafted: counts[3], drafts_accepted: counts[4],
            prompt_time: times[0], generation_time: times[1],
            encode: uploaded.map(|uploaded| {
                EncodeCost { lease_wait: times[2], lease_in: times[3], encode: times[4], lease_out: times[5], uploaded }
            }),
        }
    }
}

prop_compose! {
    fn scored()(id: i32, bytes in vec(any::<u8>(), 0..3), logprob in -99.0..0_f32) -> ScoredToken {
        ScoredToken { token: Token(id), bytes, logprob }
    }
}

prop_compose! {
    fn delta()(
        [reasoning, content] in [TEXT; 2], calls in vec((any::<u32>(), [TEXT; 3]), 0..3),
        tokens in vec((scored(), vec(scored(), 0..3)), 0..3), timings in timings(),
    ) -> Delta {
        let calls = calls.into_iter().map(|(index, [id, name, arguments])| ToolCallDelta { index, id, name, arguments });
        let tokens = tokens.into_iter().map(|(chosen, alternatives)| ChosenToken { chosen, alternatives });
        Delta { reasoning, content, tool_calls: calls.collect(), tokens: tokens.collect(), timings }
    }
}

fn event() -> impl Strategy<Value = Event> {
    let plain = select(vec![Finish::EndOfTurn, Finish::ToolCalls, Finish::MaxTokens, Finish::ContextFull]);
    prop_oneof![
        count().prop_map(|prompt_tokens| Event::Accepted { prompt_tokens }),
        (count(), count(), count(), duration()).prop_map(|(total, cached, processed, elapsed)| Event::Progress(
            Progress { total, cached, processed, elapsed }
        )),
        delta().prop_map(Event::Delta),
        (prop_oneof![plain, TEXT.prop_map(Finish::Stop)], any::<u32>(), timings())
            .prop_map(|(finish, slot, timings)| Event::Done(Summary { finish, slot, timings })),
    ]
}

prop_compose! {
    fn model()(
        [path, runner, chat_template, bos_token, eos_token] in [TEXT; 5], context in count(), trained_context in count(),
        [slots, vocabulary, width, draft_depth] in any::<[u32; 4]>(), [parameters, size] in any::<[u64; 2]>(),
        template_capabilities in prop::collection::btree_map(TEXT, any::<bool>(), 0..3), changes in sampling(),
        adapters in vec((TEXT, -2.0f32..2.0), 0..3), forms in prop::collection::btree_map(TEXT, TEXT, 0..3),
    ) -> ModelInfo {
        let adapter = |(path, scale): (_, f32)| sublet_domain::Adapter { path, scale, named_scale: -scale };
        let adapters = adapters.into_iter().map(adapter).collect();
        let (size, sampling) = (Bytes(size), Sampling::default().with(&changes));
        ModelInfo {
            path, context, trained_context, slots, vocabulary, width, parameters, size, draft_depth, chat_template,
            runner, forms,
            template_capabilities, bos_token, eos_token, sampling, adapters, vision: slots % 2 == 0, audio: width % 2 == 0,
        }
    }
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 128, ..Config::default() })]

    #[test]
    fn a_request_survives(input in input(), media in vec(media(), 2), options in options()) {
        let request = Request { input, media, options };
        prop_assert_eq!(through::<v1::PreparedRequest>(request.clone()).try_into(), Ok(request));
    }

    #[test]
    fn an_event_survives(event in event()) {
        prop_assert_eq!(through::<v1::Event>(event.clone()).try_into(), Ok(event));
    }

    #[test]
    fn a_model_s_description_survives(model in model()) {
        prop_assert_eq!(through::<v1::ModelInfo>(model.clone()).try_into(), Ok(model));
    }

    #[test]
    fn an_error_survives_its_headers(text in TEXT, prompt in count(), context in count()) {
        let worded = [Error::Invalid, Error::TooLarge, Error::Unsupported, Error::Busy, Error::Unavailable, Error::Internal];
        for error in worded.map(|kind| kind(text.clone())).into_iter().chain([Error::ContextExceeded { prompt, context }]) {
            let response = to_status(error.clone()).into_http::<()>();
            prop_assert_eq!(from_status(Status::from_header_map(response.headers()).unwrap(), "decoder"), error);
        }
    }
}

#[test]
fn a_part_that_points_past_the_media_is_refused() {
    let request =
        Request::<Media> { input: Input::Raw(vec![RawPart::Media(0)]), media: vec![], options: Options::default() };
    let refusal = Request::<Media>::try_from(v1::PreparedRequest::from(request));
    assert_eq!(refusal, Err(Error::Invalid("prompt[0] points to no picture".into())));
}

#[test]
fn a_broken_connection_means_that_the_service_is_unavailable() {
    let broken = Status::from_error(Box::new(std::io::Error::from(std::io::ErrorKind::BrokenPipe)));
    assert!(matches!(from_status(broken, "encoder"), Error::Unavailable(message) if message.contains("encoder")));
}
