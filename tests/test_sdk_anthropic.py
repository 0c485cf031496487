"""The official `anthropic` SDK, which checks the shape of each reply."""

import base64

import anthropic
import pydantic
import pytest

from harness import Server, user
from harness.pictures import card, encode
from harness.scripted import PAINT, options
from models.scripted import IDS, SCRIPTS, only, raw

THOUGHT = "Let me see: Tuesday, Wednesday."
RED, BLUE = {"colour": "red", "coats": 2}, {"colour": "blue", "coats": 1}
TOOL = {"name": "paint", "description": "To paint.", "input_schema": PAINT["function"]["parameters"]}
SAND = {"name": "sand", "input_schema": {"type": "object"}}
CARD = {
    "type": "image",
    "source": {"type": "base64", "media_type": "image/png", "data": base64.b64encode(encode(card())).decode()},
}
HELLO = [{"role": "user", "content": "Hello"}]


class Number(pydantic.BaseModel):
    n: int


def messages(server):
    return anthropic.Anthropic(
        base_url=server.url, api_key="none", max_retries=0, _strict_response_validation=True
    ).messages


def saying(*scripts, think=True):
    thinking = {"type": "enabled", "budget_tokens": 1024} if think else {"type": "disabled"}
    steering = {"logit_bias": only(*scripts), "temperature": 0}
    return {"model": "any", "max_tokens": 100, "thinking": thinking, "extra_body": steering}


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_a_message_is_the_same_whole_and_streamed(qwen):
    request = {"messages": HELLO, "tools": [TOOL], **saying("thought", "two calls")}
    whole = messages(qwen).create(**request)
    with messages(qwen).stream(**request) as stream:
        streamed = stream.get_final_message()
    for message in whole, streamed:
        thinking, text, *calls = message.content
        assert (thinking.thinking.strip(), text.text, message.stop_reason) == (THOUGHT, "On it.", "tool_use")
        assert [(call.name, call.input) for call in calls] == [("paint", RED), ("paint", BLUE)]
    assert (prompt_tokens(streamed), streamed.usage.output_tokens) == (prompt_tokens(whole), whole.usage.output_tokens)
    assert streamed.usage.cache_read_input_tokens > 0


def test_a_tool_round_trip_with_pictures_gives_the_prompt_of_the_same_chat(qwen):
    shared = {"system": [{"type": "text", "text": "Be "}, {"type": "text", "text": "brief."}], "tools": [TOOL]}
    asked = [{"role": "user", "content": [{"type": "text", "text": "Paint it as"}, CARD]}]
    first = messages(qwen).create(messages=asked, **shared, **saying("thought", "call"))
    thinking, call = first.content
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "done"}, CARD]}
    history = [*asked, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = messages(qwen).create(messages=history, **shared, **saying("thought", "greeting"))
    assert (second.content[-1].text, second.stop_reason) == ("Good morning!", "end_turn")

    calls = [{"id": call.id, "function": {"name": "paint", "arguments": call.input}}]
    chat = [
        {"role": "system", "content": "Be brief."},
        user("Paint it as", card()),
        {"role": "assistant", "reasoning_content": thinking.thinking, "tool_calls": calls},
        user("done", card()) | {"role": "tool", "tool_call_id": call.id},
    ]
    usage = qwen.chat(chat, **options(("thought", "greeting"), tools=[PAINT])).usage
    assert usage["prompt_tokens"] == prompt_tokens(second)
    # What the cache holds past the first turn was put there by the message.
    assert usage["prompt_tokens_details"]["cached_tokens"] > prompt_tokens(first)
    counted = messages(qwen).count_tokens(model="any", messages=history, thinking=saying()["thinking"], **shared)
    assert counted.input_tokens == prompt_tokens(second)


def test_a_named_tool_is_called_by_a_model_that_wants_another(qwen):
    choice = {"type": "tool", "name": "sand"}
    message = messages(qwen).create(messages=HELLO, tools=[TOOL, SAND], tool_choice=choice, **saying("thought", "call"))
    assert (message.content[-1].name, message.content[-1].input) == ("sand", {})


def test_structured_output_is_parsed(qwen):
    steering = saying("thought", "json", "fenced json")
    steering["extra_body"]["logit_bias"][str(IDS[raw(SCRIPTS["fenced json"][1])])] = 5
    assert messages(qwen).create(messages=HELLO, **steering).content[-1].text.startswith("```")
    message = messages(qwen).parse(messages=HELLO, output_format=Number, **steering)
    assert message.parsed_output == Number(n=41)


def test_a_message_says_why_it_stopped(qwen):
    request = {"messages": HELLO, **saying("days", think=False)}
    message = messages(qwen).create(**request, stop_sequences=["day, Wed"])
    assert [block.text for block in message.content] == ["Monday, Tues"]
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "day, Wed")
    assert messages(qwen).create(**request | {"max_tokens": 2}).stop_reason == "max_tokens"


def test_claude_code_s_changing_checksum_leaves_the_cache_alone(server):
    def cached(checksum):
        system = f"x-anthropic-billing-header: cc_version=2; cch={checksum}; " + "Be brief. " * 30
        return messages(server).create(model="any", max_tokens=1, system=system, messages=HELLO).usage

    cached("1a2b3")
    assert cached("9f8e7").cache_read_input_tokens > 300


def test_errors_have_anthropic_s_shape(serve_small, server):
    broken = CARD | {"source": CARD["source"] | {"data": "AAAA"}}
    for content, cause in ([broken], r"messages\[0\].content\[0\]"), ("x" * 5000, "4096"):
        with pytest.raises(anthropic.BadRequestError, match=cause) as refusal:
            messages(server).create(model="any", max_tokens=1, messages=[{"role": "user", "content": content}])
        assert (refusal.value.body["type"], refusal.value.body["error"]["type"]) == ("error", "invalid_request_error")
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        messages(serve_small("--api-key", "other")).create(model="any", max_tokens=1, messages=HELLO)
    assert (refusal.value.body["type"], refusal.value.body["error"]["type"]) == ("error", "authentication_error")


def test_a_fault_in_mid_stream_is_raised(small_flags):
    with Server(*small_flags) as server:
        stream = messages(server).create(model="any", max_tokens=4000, messages=HELLO, stream=True)
        next(stream)
        server.services()["decoder"].kill()
        with pytest.raises(anthropic.APIStatusError, match="the decoder is not running"):
            list(stream)
