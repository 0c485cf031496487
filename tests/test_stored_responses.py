"""`previous_response_id`."""

import openai
import pytest

from harness import scripted
from harness.dialects import (
    ASK,
    COUNTING,
    FLAT_PAINT,
    RESPONSES,
    answer,
    body_of,
    complaint,
    function_output,
    stream,
)
from harness.pictures import data_url, plain
from harness.usage import MIB

GO_ON = {"role": "user", "content": "Go on."}


def prompt(server, items, **fields):
    return answer(server, COUNTING[RESPONSES], body_of(RESPONSES, items, verbose=True, **fields))["prompt"]


def test_a_chain_of_responses_gives_the_prompt_of_the_whole_history(qwen):
    asked = [{"role": "user", "content": [{"type": "input_image", "image_url": data_url(plain("green"))}]}, ASK]
    thinking = {"chat_template_kwargs": {"enable_thinking": True}, "tools": [FLAT_PAINT]}
    first = answer(qwen, RESPONSES, body_of(RESPONSES, asked, "thought", "call", instructions="Hurry.", **thinking))
    assert [item["type"] for item in first["output"]] == ["reasoning", "function_call"]
    result = [function_output(first["output"][1]["call_id"], "dry")]
    second = stream(qwen, RESPONSES, body_of(RESPONSES, result, previous_response_id=first["id"]))[-1]["response"]
    assert (second["previous_response_id"], second["store"]) == (first["id"], True)

    # The instructions are not carried over, and an earlier response can be continued again.
    history = [*asked, *first["output"], *result]
    assert prompt(qwen, result, previous_response_id=first["id"]) == prompt(qwen, history)
    whole = prompt(qwen, [*history, *second["output"], GO_ON])
    assert prompt(qwen, "Go on.", previous_response_id=second["id"]) == whole
    assert "Good morning!" in whole and "<__media__>" in whole and "Hurry." not in whole


def test_a_response_with_store_false_continues_a_stored_one_and_is_not_kept(qwen):
    first = answer(qwen, RESPONSES, body_of(RESPONSES, "Hello"))
    body = body_of(RESPONSES, "Go on.", previous_response_id=first["id"], store=False)
    for second in (answer(qwen, RESPONSES, body), stream(qwen, RESPONSES, body)[-1]["response"]):
        assert second["store"] is False and second["usage"]["input_tokens"] > first["usage"]["total_tokens"]
        body_after = body_of(RESPONSES, "And?", previous_response_id=second["id"])
        assert "previous_response_id is not found" in complaint(qwen, RESPONSES, body_after)


def test_a_key_cannot_continue_another_s_response(serve):
    server = serve(*scripted.flags(scripted.QWEN), "--api-key", "first,second")

    def create(key, **fields):
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0)
        return client.responses.create(model="any", input="Hello", max_output_tokens=2, **fields)

    first = create("first")
    assert create("first", previous_response_id=first.id).usage.input_tokens > first.usage.total_tokens
    with pytest.raises(openai.BadRequestError, match="not found"):
        create("second", previous_response_id=first.id)
    # A key that is only offered beside a valid one opens nothing.
    with pytest.raises(openai.BadRequestError, match="not found"):
        create("wrong", previous_response_id=first.id, extra_headers={"X-Api-Key": "second"})


def test_a_stored_conversation_counts_towards_the_limit_on_a_body(qwen):
    first = answer(qwen, RESPONSES, body_of(RESPONSES, [ASK | {"id": "x" * MIB}]))
    body = body_of(RESPONSES, [GO_ON], previous_response_id=first["id"], user="x" * 127 * MIB)
    assert "exceeds the available context size" in complaint(qwen, RESPONSES, body)
