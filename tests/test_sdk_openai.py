"""The official `openai` SDK: chat completions, responses and completions. It checks each shape that it can."""

import json

import openai
import pydantic
import pytest

from harness import Server, user
from harness.pictures import card, data_url
from harness.scripted import PAINT, rendered
from models.scripted import IDS, SCRIPTS, only, raw

# The SDK marks the older completions route as such.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

THOUGHT = "Let me see: Tuesday, Wednesday."
RED, BLUE = {"colour": "red", "coats": 2}, {"colour": "blue", "coats": 1}
FLAT_PAINT = {"type": "function", **PAINT["function"]}


class Number(pydantic.BaseModel):
    n: int


def client(server, strict=True):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0, _strict_response_validation=strict)


def responses(server):
    # Not strict: the SDK requires counts in `usage` that only OpenAI's servers keep.
    return client(server, strict=False).responses


def saying(*scripts, think=True):
    steering = {"logit_bias": only(*scripts), "chat_template_kwargs": {"enable_thinking": think}, "n_predict": 100}
    return {"model": "any", "temperature": 0, "extra_body": steering}


def test_chat_streams_an_answer_about_a_picture(qwen):
    chat = client(qwen).chat.completions
    request = {"messages": [user("Greet", card())], **saying("thought", "greeting")}
    whole = chat.create(**request, logprobs=True, top_logprobs=2)
    with chat.stream(**request, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    for reply in whole, streamed:
        message = reply.choices[0].message
        assert (message.content, message.reasoning_content.strip()) == ("Good morning!", THOUGHT)
        assert reply.choices[0].finish_reason == "stop"
    assert streamed.usage.total_tokens == whole.usage.total_tokens
    assert whole.usage.prompt_tokens > chat.create(**request | {"messages": [user("Greet")]}).usage.prompt_tokens + 50


def test_chat_makes_a_tool_round_trip_with_the_message_sent_back_unchanged(qwen):
    chat = client(qwen).chat.completions
    messages = [{"role": "user", "content": "Paint two walls."}]
    with chat.stream(messages=messages, tools=[PAINT], **saying("thought", "two calls")) as stream:
        message = stream.get_final_completion().choices[0].message
    assert [json.loads(call.function.arguments) for call in message.tool_calls] == [RED, BLUE]

    results = [{"role": "tool", "tool_call_id": call.id, "content": "It is dry."} for call in message.tool_calls]
    reply = chat.create(messages=[*messages, message, *results], tools=[PAINT], **saying("thought", "greeting"))
    assert reply.choices[0].message.content == "Good morning!"
    prompt = rendered(qwen, [*messages, message.model_dump(), *results], tools=[PAINT])
    assert prompt.count("<function=paint>") == prompt.count("It is dry.") == 2


def test_both_dialects_parse_structured_output(qwen):
    steering = saying("thought", "json", "fenced json")
    steering["extra_body"]["logit_bias"][str(IDS[raw(SCRIPTS["fenced json"][1])])] = 5
    assert responses(qwen).create(input="A number?", **steering).output_text.startswith("```")
    reply = client(qwen).chat.completions.parse(messages=[user("A number?")], response_format=Number, **steering)
    assert reply.choices[0].message.parsed == Number(n=41)
    assert responses(qwen).parse(input="A number?", text_format=Number, **steering).output_parsed == Number(n=41)


def test_a_response_is_the_same_whole_and_streamed(qwen):
    request = {
        "input": "Paint two walls.",
        "tools": [FLAT_PAINT, {"type": "web_search"}],
        **saying("thought", "two calls"),
    }
    with responses(qwen).stream(**request) as stream:
        events = list(stream)
        streamed = stream.get_final_response()
    for response in responses(qwen).create(**request), streamed:
        thinking, _, *calls = response.output
        assert (thinking.content[0].text.strip(), response.output_text) == (THOUGHT, "On it.")
        assert [(call.name, json.loads(call.arguments)) for call in calls] == [("paint", RED), ("paint", BLUE)]
        assert len({item.id for item in response.output}) == 4
        assert (response.status, response.incomplete_details) == ("completed", None)

    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.type for event in events[:2]] == ["response.created", "response.in_progress"]
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert [item.id for item in done] == [item.id for item in streamed.output]
    pieces = [event for event in events if event.type == "response.function_call_arguments.delta"]
    assert "".join(event.delta for event in pieces if event.item_id == done[2].id) == done[2].arguments
    *_, last = responses(qwen).create(**request, stream=True)
    assert last.timings["predicted_n"] == streamed.usage.output_tokens


def test_a_responses_round_trip_gives_the_prompt_of_the_same_chat(qwen):
    image = {"type": "input_image", "image_url": data_url(card()), "detail": "auto"}
    asked = [{"role": "user", "content": [{"type": "input_text", "text": "Paint it like"}, image]}]
    shared = {"instructions": "Be brief.", "tools": [FLAT_PAINT]}
    first = responses(qwen).create(input=asked, **shared, **saying("thought", "call"))
    thinking, call = first.output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": [image]}
    history = [*asked, *first.output, result]
    second = responses(qwen).create(input=history, **shared, **saying("thought", "greeting"))
    assert second.output_text == "Good morning!"

    calls = [{"id": call.call_id, "type": "function", "function": {"name": "paint", "arguments": call.arguments}}]
    messages = [
        {"role": "system", "content": "Be brief."},
        user("Paint it like", card()),
        {"role": "assistant", "reasoning_content": thinking.content[0].text, "tool_calls": calls},
        user(card()) | {"role": "tool", "tool_call_id": call.call_id},
    ]
    as_chat = client(qwen).chat.completions.create(messages=messages, tools=[PAINT], **saying("thought", "greeting"))
    assert as_chat.usage.prompt_tokens == second.usage.input_tokens
    # What the cache holds past the first turn was put there by the response.
    assert as_chat.usage.prompt_tokens_details.cached_tokens > first.usage.input_tokens
    counted = responses(qwen).input_tokens.count(input=history, extra_body=saying()["extra_body"], **shared)
    assert counted.input_tokens == second.usage.input_tokens


def test_a_response_says_when_it_was_cut_off(server):
    response = responses(server).create(model="any", input="Go on", max_output_tokens=3)
    assert (response.usage.output_tokens, response.incomplete_details.reason) == (3, "max_output_tokens")


def test_a_streamed_response_reports_progress_and_timings_when_asked(server):
    asking = {"return_progress": True, "timings_per_token": True}
    events = list(
        responses(server).create(model="any", input="Hi", max_output_tokens=8, stream=True, extra_body=asking)
    )
    progress = [event.prompt_progress for event in events if hasattr(event, "prompt_progress")]
    assert progress[-1]["processed"] == events[-1].response.usage.input_tokens
    assert [event.timings["predicted_n"] for event in events if event.type == "response.output_text.delta"][-1] == 8


def test_completions_continue_each_prompt_whole_and_streamed(server):
    completions = client(server, strict=False).completions
    request = {"model": "any", "prompt": ["Once", "Twice"], "n": 2, "max_tokens": 5, "temperature": 0}
    whole = completions.create(**request)
    native = [server.post("/completion", request | {"prompt": p, "n": 1}).json()["content"] for p in request["prompt"]]
    assert [choice.text for choice in whole.choices] == [native[0], native[0], native[1], native[1]]
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (9, 20)

    texts, chunks = [""] * 4, list(completions.create(**request, stream=True))
    for chunk in chunks:
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [choice.text for choice in whole.choices]
    assert [chunk.usage.total_tokens for chunk in chunks if chunk.usage] == [29]


def test_refusals_are_raised_as_the_sdk_s_own_errors(server):
    sdk = client(server)
    for call, cause in [
        (lambda: sdk.chat.completions.create(model="any", messages=[user("x" * 5000)], stream=True), "4096"),
        (lambda: sdk.responses.create(model="any", input="Hi", previous_response_id="r"), "previous_response_id"),
        (lambda: sdk.responses.create(model="any", input=[{"type": "item_reference", "id": "a"}]), r"input\[0\].type"),
        (lambda: sdk.completions.create(model="any", prompt="Hi", echo=True), "echo"),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause):
            call()
    assert [model.id for model in sdk.models.list()] == ["model.gguf"]


def test_a_fault_in_a_streamed_response_is_raised(small_flags):
    with Server(*small_flags) as server:
        stream = responses(server).create(model="any", input="Go on", stream=True)
        next(stream)
        server.services()["decoder"].kill()
        with pytest.raises(openai.APIError, match="the decoder is not running"):
            list(stream)
