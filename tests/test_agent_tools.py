"""Tools that are no plain functions, and the fields of each dialect: honoured, or refused by name."""

import json
import re

import pytest
from anthropic.types.beta import message_create_params as messages_fields
from openai.types import completion_create_params as completion_fields
from openai.types.chat import completion_create_params as chat_fields
from openai.types.responses import response_create_params as responses_fields

from harness.cache import ROOT
from harness.dialects import (
    ANTHROPIC_PAINT,
    ASK,
    CHAT,
    FLAT_PAINT,
    MESSAGES,
    RESPONSES,
    TAIL,
    answer,
    assert_same_prompt,
    body_of,
    chat_calls,
    chat_result,
    complaint,
    function_call,
    function_output,
    stream,
    usage,
)
from harness.scripted import PAINT, SAND, rendered
from models.scripted import IDS

RED = {"colour": "red", "coats": 2}
FLAT_SAND = {"type": "function", **SAND["function"]}
PATCH = {"name": "apply_patch", "description": "To patch."}
SEARCH = {"type": "tool_search", "execution": "client", "description": "To find.", "parameters": {"type": "object"}}


def wiki(*tools):
    return {"type": "namespace", "name": "mcp__wiki", "description": "", "tools": list(tools)}


def output(server, body):
    """A response's items without their ids, after checking that streaming does not change them."""
    events = stream(server, RESPONSES, body)
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]
    streamed, whole = (
        [{key: value for key, value in item.items() if key not in ("id", "call_id")} for item in items]
        for items in (done, answer(server, RESPONSES, body)["output"])
    )
    assert streamed == whole
    return whole


def test_a_namespace_s_tools_are_offered_called_and_taken_back(qwen):
    tools = [FLAT_PAINT, wiki(FLAT_PAINT)]
    (call,) = output(qwen, body_of(RESPONSES, [ASK], "wiki call", tools=tools))
    assert (call["type"], call["namespace"], call["name"]) == ("function_call", "mcp__wiki", "paint")
    assert json.loads(call["arguments"]) == RED
    assert "namespace" not in output(qwen, body_of(RESPONSES, [ASK], "call", tools=tools))[0]

    history = [ASK, function_call("a", namespace="mcp__wiki"), function_output("a", "done")]
    flat = {"type": "function", "function": PAINT["function"] | {"name": "mcp__wiki__paint"}}
    chat = [ASK, chat_calls("a", name="mcp__wiki__paint"), chat_result("a", "done")]
    assert_same_prompt(qwen, RESPONSES, body_of(RESPONSES, history, tools=tools), chat, tools=[PAINT, flat])


def test_a_custom_tool_is_offered_called_and_taken_back(qwen):
    grammar = {"syntax": "lark", "definition": "start: PATCH"}
    tools = [{"type": "custom", **PATCH, "format": {"type": "grammar", **grammar}}]
    (call,) = output(qwen, body_of(RESPONSES, [ASK], "patch call", tools=tools))
    assert call == {"type": "custom_tool_call", "name": "apply_patch", "input": '+"a"\n+b', "status": "completed"}

    nested = [{"type": "custom", "custom": PATCH | {"format": {"type": "grammar", "grammar": grammar}}}]
    body = body_of(CHAT, [ASK], "patch call", tools=nested)
    message = answer(qwen, CHAT, body)["choices"][0]["message"]
    pieces = [
        piece for chunk in stream(qwen, CHAT, body) for piece in chunk["choices"][0]["delta"].get("tool_calls", [])
    ]
    for (entry,) in message["tool_calls"], pieces:
        assert entry["custom"] == {"name": "apply_patch", "input": call["input"]}

    chat = [ASK, message, chat_result(message["tool_calls"][0]["id"], "done")]
    prompt = rendered(qwen, chat, tools=nested)
    assert "start: PATCH" in prompt and f"<parameter=input>\n{call['input']}\n" in prompt
    history = [ASK, call | {"call_id": "a"}, {"type": "custom_tool_call_output", "call_id": "a", "output": "done"}]
    assert_same_prompt(qwen, RESPONSES, body_of(RESPONSES, history, tools=tools), chat, tools=nested)


def test_the_tools_that_a_search_finds_can_be_called_and_leave_the_cache_alone(qwen):
    body = body_of(RESPONSES, [ASK], "search call", tools=[SEARCH | {"parameters": FLAT_PAINT["parameters"]}])
    (call,) = output(qwen, body)
    assert call == {"type": "tool_search_call", "execution": "client", "arguments": RED, "status": "completed"}
    before, _ = usage(qwen, RESPONSES, body)
    found = {"type": "tool_search_output", "call_id": "a", "tools": [wiki(FLAT_PAINT | {"defer_loading": True})]}
    body = body_of(RESPONSES, [ASK, call | {"call_id": "a"}, found], "wiki call", tools=body["tools"])
    assert usage(qwen, RESPONSES, body)[1] > before - TAIL
    assert [(call["namespace"], call["name"]) for call in output(qwen, body)] == [("mcp__wiki", "paint")]


@pytest.mark.parametrize(("script", "tool"), [("call", FLAT_PAINT), ("patch call", {"type": "custom", **PATCH})])
def test_a_call_that_the_token_limit_cuts_is_never_completed(qwen, script, tool):
    body = body_of(RESPONSES, [ASK], script, tools=[tool])
    (whole,), cut = output(qwen, body), 0
    for limit in range(1, answer(qwen, RESPONSES, body)["usage"]["output_tokens"] - 1):
        limited = body | {"max_output_tokens": limit}
        calls = [item for item in output(qwen, limited) if item["type"] != "message"]
        *events, last = stream(qwen, RESPONSES, limited)
        # Codex goes on after this event alone.
        assert (last["type"], last["response"]["status"]) == ("response.completed", "incomplete")
        if calls and calls != [whole]:
            cut += 1
            assert (calls[0]["status"], calls[0].get("input", "")) == ("incomplete", "")
            assert not [event for event in events if re.search("(arguments|input).done", event["type"])]
    assert cut > 1


def test_a_message_that_is_not_streamed_leaves_out_a_call_that_was_cut(qwen):
    message = answer(qwen, MESSAGES, body_of(MESSAGES, [ASK], "call", tools=[ANTHROPIC_PAINT], max_tokens=4))
    assert ([block for block in message["content"] if block["type"] != "text"], message["stop_reason"]) == (
        [],
        "max_tokens",
    )


def test_a_response_that_fills_the_context_tells_codex_to_go_on(serve_tiny):
    last = stream(serve_tiny(), RESPONSES, {"input": "x" * 4000, "ignore_eos": True})[-1]
    assert (last["type"], last["response"]["end_turn"]) == ("response.completed", False)


def test_functions_are_answered_with_a_function_call(qwen):
    body = body_of(CHAT, [ASK], "call", functions=[PAINT["function"]])
    (choice,) = answer(qwen, CHAT, body)["choices"]
    assert (json.loads(choice["message"]["function_call"]["arguments"]), choice["finish_reason"]) == (
        RED,
        "function_call",
    )
    deltas = [chunk["choices"][0]["delta"] for chunk in stream(qwen, CHAT, body)]
    assert json.loads("".join(delta.get("function_call", {}).get("arguments", "") for delta in deltas)) == RED
    prompt = rendered(qwen, [ASK, choice["message"], {"role": "function", "name": "paint", "content": "dry"}])
    assert "<function=paint>" in prompt and "<tool_response>\ndry" in prompt


def allowing(*names, mode="auto"):
    return {"type": "allowed_tools", "mode": mode, "tools": [{"type": "function", "name": name} for name in names]}


def test_tools_that_are_not_allowed_stay_in_the_prompt_and_cannot_be_called(qwen):
    def called(choice):
        body = body_of(RESPONSES, [ASK], "call", "bare call", tools=[FLAT_PAINT, FLAT_SAND], tool_choice=choice)
        assert_same_prompt(qwen, RESPONSES, body, [ASK], tools=[PAINT, SAND])
        # Left to itself, the model paints.
        body["logit_bias"][str(IDS[b"\n<function=paint"])] = 1
        return [item["name"] for item in answer(qwen, RESPONSES, body)["output"] if item["type"] == "function_call"]

    assert called(allowing("paint", "sand")) == ["paint"]
    assert called(allowing("sand")) == called(allowing("sand", mode="required")) == ["sand"]
    assert called(allowing()) == []
    body = body_of(RESPONSES, [ASK], tools=[FLAT_PAINT], tool_choice=allowing("sand", mode="required"))
    assert "allows none" in complaint(qwen, RESPONSES, body)


def test_a_request_to_warm_the_cache_writes_nothing(qwen):
    body = body_of(RESPONSES, [ASK], prompt_cache_options={"prewarm": True})
    assert answer(qwen, RESPONSES, body)["output"] == []


@pytest.mark.parametrize(
    ("route", "paint", "hosted"),
    [(RESPONSES, FLAT_PAINT, "code_interpreter"), (MESSAGES, ANTHROPIC_PAINT, "web_search_20250305")],
)
def test_a_tool_that_only_the_vendor_can_run_is_left_out_and_logged(qwen, route, paint, hosted):
    logged = len(qwen.log)
    assert_same_prompt(qwen, route, body_of(route, [ASK], tools=[{"type": hosted}, paint]), [ASK], tools=[PAINT])
    assert hosted in qwen.log[logged:]


@pytest.mark.parametrize(
    ("route", "fields", "named"),
    [
        (CHAT, {"modalities": ["text", "audio"]}, "modalities[1]"),
        (CHAT, {"moderation": {"model": "any"}}, "moderation"),
        (CHAT, {"tools": [{"type": "web_search"}]}, "tools[0].type"),
        (RESPONSES, {"conversation": "conv_1"}, "conversation"),
        (RESPONSES, {"prompt": {"id": "pmpt_1"}}, "prompt"),
        (RESPONSES, {"background": True}, "background"),
        (RESPONSES, {"top_logprobs": 3}, "top_logprobs"),
        (RESPONSES, {"include": ["message.output_text.logprobs"]}, "include[0]"),
        (RESPONSES, {"input": [{"id": "msg_1"}]}, "input[0].type item_reference"),
        (RESPONSES, {"input": [ASK, {"type": "compaction_trigger"}]}, "input[1].type compaction_trigger"),
        (RESPONSES, {"tools": [{"type": "local_shell"}]}, 'tools[0].type is "local_shell"'),
        (RESPONSES, {"tools": [{"type": "video_read", "execution": "client"}]}, 'tools[0].type is "video_read"'),
        (RESPONSES, {"tool_choice": {"type": "file_search"}}, "tool_choice.type"),
        (MESSAGES, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, 'tools[0].type is "bash_20250124"'),
        (MESSAGES, {"compaction": {"type": "summarize"}}, "compaction"),
        (MESSAGES, {"thread": {"type": "continue", "previous_message_id": "m"}}, "thread.previous_message_id"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_is_refused_by_name(qwen, route, fields, named):
    assert complaint(qwen, route, body_of(route, [ASK]) | fields).startswith(named)


@pytest.mark.parametrize(
    ("heading", "fields"),
    [
        ("Chat completions", chat_fields.CompletionCreateParamsBase),
        ("Completions", completion_fields.CompletionCreateParamsBase),
        ("Responses", responses_fields.ResponseCreateParamsBase),
        ("Messages", messages_fields.MessageCreateParamsBase),
    ],
)
def test_the_manual_says_what_becomes_of_every_field_that_the_sdks_know(heading, fields):
    manual = (ROOT / "docs/api.md").read_text()
    sections = [manual.split(f"# {title}\n")[1].split("\n#")[0] for title in ("Requests", heading)]
    assert set(fields.__annotations__) - set(re.findall(r"`(\w+)", "".join(sections))) == set()
