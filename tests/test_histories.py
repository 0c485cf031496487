"""An agent resends its whole history and cannot repair it: each is answered, and reaches the model as it was meant."""

import itertools
import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import picture_part, text_part, user
from harness.chat import events
from harness.dialects import (
    ANTHROPIC_PAINT,
    ASK,
    CHAT,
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
    tool_results,
    tool_uses,
    usage,
)
from harness.pictures import data_url, plain
from harness.scripted import CONTEXT, rendered
from models.scripted import only

ROUTES = [CHAT, RESPONSES, MESSAGES]
YES, GO_ON = {"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Go on."}
TOO_LONG = [{"role": "user", "content": "x" * CONTEXT}]


def with_results(route, *results):
    """A history with one call for each letter up to the last that is answered, and the results in the given order."""
    ids = "abc"[: "abc".index(max(id for id, _ in results)) + 1]
    if route == CHAT:
        return [ASK, chat_calls(*ids), *(chat_result(*result) for result in results)]
    if route == RESPONSES:
        return [ASK, *map(function_call, ids), *(function_output(*result) for result in results)]
    return [ASK, tool_uses(*ids), tool_results(**dict(results))]


@pytest.mark.parametrize("streamed", [False, True])
def test_a_full_context_is_reported_in_the_words_that_clients_compact_on(qwen, streamed):
    words = rf"request \(\d+ tokens\) exceeds the available context size \({CONTEXT} tokens\)"
    assert re.match(words, complaint(qwen, CHAT, body_of(CHAT, TOO_LONG, stream=streamed)))
    assert re.match(words, complaint(qwen, "/v1/completions", {"prompt": "x" * CONTEXT, "stream": streamed}))
    message = complaint(qwen, MESSAGES, body_of(MESSAGES, TOO_LONG, stream=streamed))
    assert re.fullmatch(rf"prompt is too long: \d+ tokens > {CONTEXT} maximum", message)
    if streamed:
        last = stream(qwen, RESPONSES, body_of(RESPONSES, TOO_LONG))[-1]
        assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")
    else:
        assert re.match(words, complaint(qwen, RESPONSES, body_of(RESPONSES, TOO_LONG)))


def assert_told_to_compact(route, response, status=400):
    if route == RESPONSES:
        last = list(events(response))[-1]
        assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")
        return
    message = response.json()["error"]["message"]
    assert response.status_code == status and "exceeds the available context size" in message
    assert message.startswith("prompt is too long") == (route == MESSAGES)
    # Hermes would take such a number for the size of the context.
    assert not re.search(r"\d{4}", message)


def test_the_number_of_messages_is_limited_only_by_the_context(qwen):
    body = body_of(CHAT, [GO_ON, YES] * 3000 + [ASK], verbose=True)
    assert answer(qwen, f"{CHAT}/input_tokens", body)["prompt"].count("Go on.") == 3000


@pytest.mark.parametrize("route", ROUTES)
def test_every_limit_that_a_conversation_can_grow_into_has_the_words_that_clients_compact_on(gemma, route):
    # Gemma's template looks back over all messages for each one.
    for turns in (2100, CONTEXT // 2):
        response = gemma.post(route, body_of(route, [GO_ON, YES] * turns + [ASK], stream=True), stream=True)
        assert_told_to_compact(route, response)
    # These are refused unread, so only Codex's header shows that it waits for events.
    for body, status in [(b" " * (129 << 20), 413), (b'{"input": [' + b"0," * 2_000_001 + b"0]}", 400)]:
        response = gemma.post(route, data=body, headers={"Accept": "text/event-stream"}, stream=True)
        assert_told_to_compact(route, response, status)


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        (picture_part(b"no picture"), "picture"),
        ({"type": "image_url", "image_url": {"url": "data:image/png;base64,?"}}, "base64"),
        ({"type": "image_url", "image_url": {"url": "file://gone.png"}}, "--media-path"),
        ({"type": "file", "file": {"file_id": "file-1"}}, "file_id"),
        ({"type": "hologram"}, "hologram"),
    ],
    ids=["damaged", "no base64", "out of reach", "stored", "unknown"],
)
def test_whatever_cannot_be_shown_is_a_note_beside_the_pictures_that_can(qwen, part, cause):
    sent = {"role": "user", "content": [part, picture_part(plain("red"))]}
    assert cause in complaint(qwen, CHAT, body_of(CHAT, [sent]))
    # OpenCode sends a tool's file in a user's message after the result.
    for history in [sent, YES, GO_ON], [*with_results(CHAT, ("a", "Here it is.")), sent]:
        prompt = rendered(qwen, history)
        assert re.search(rf"\[An attachment is left out here: .*{cause}.*\]<__media__>", prompt), prompt
        assert answer(qwen, CHAT, body_of(CHAT, history))["choices"][0]["message"]["content"] == "Good morning!"


def test_a_refused_picture_has_the_words_on_which_claude_code_removes_it(qwen):
    damaged = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    message = complaint(qwen, MESSAGES, body_of(MESSAGES, [{"role": "user", "content": [text_part("See:"), damaged]}]))
    assert message.startswith("messages[0].content[1].image: Could not process image: ")


def test_past_the_limit_the_oldest_pictures_become_notes_many_at_a_time(qwen):
    def shown(count):
        return rendered(qwen, [user(*[plain("red", (8, 8))] * count), YES, GO_ON]).count("<__media__>")

    assert [shown(count) for count in (256, 257, 258)] == [256, 193, 194]


@pytest.mark.parametrize("route", ROUTES)
def test_half_a_surrogate_pair_is_the_replacement_character(qwen, route):
    def history(route, half):
        return [*with_results(route, ("a", f"Say hi {half}")), YES, {"role": "user", "content": f"{half} 😀"}]

    assert_same_prompt(qwen, route, body_of(route, history(route, "\ud83d")), history(CHAT, "\ufffd"))


def test_half_a_surrogate_pair_inside_earlier_arguments_is_the_replacement_character(qwen):
    history = [ASK, chat_calls("a", arguments=json.dumps({"colour": "red \ud83d"})), chat_result("a", "done")]
    assert "<parameter=colour>\nred \ufffd\n" in rendered(qwen, history)


@pytest.mark.parametrize("route", ROUTES)
def test_two_assistant_messages_at_the_end_are_answered(qwen, route):
    assert usage(qwen, route, body_of(route, [ASK, YES, YES], max_tokens=2))[0] > 0


@pytest.mark.parametrize("route", ROUTES)
def test_results_reach_the_model_in_the_order_of_their_calls(qwen, route):
    results = [("a", "dry"), ("b", "wet"), ("c", "old")]
    for order in itertools.permutations(results):
        assert_same_prompt(qwen, route, body_of(route, with_results(route, *order)), with_results(CHAT, *results))


def test_each_result_stands_at_the_place_of_its_call(qwen):
    def shown(*history):
        return re.findall(r"<tool_response>\n(.*)\n", rendered(qwen, [ASK, *history]))

    dry, wet = chat_result("a", "dry"), chat_result("b", "wet")
    assert shown(chat_calls("a", "b"), wet, GO_ON, dry) == ["dry", "wet"]
    assert shown(chat_calls("a", "b"), wet) == ["[This call has no result.]", "wet"]
    # Some clients number the calls of each turn afresh, and some give them all one id.
    assert shown(chat_calls("a", "b"), wet, dry, chat_calls("b", "a"), dry, wet) == ["dry", "wet", "wet", "dry"]
    assert shown(chat_calls("a", "a"), chat_result("a", "wet"), dry) == ["wet", "dry"]


def test_calls_in_neighbouring_messages_are_one_turn(qwen):
    split = [ASK, tool_uses("a"), tool_uses("b"), YES, tool_results(b="wet", a="dry")]
    whole = [ASK, YES | chat_calls("a", "b"), chat_result("a", "dry"), chat_result("b", "wet")]
    assert_same_prompt(qwen, MESSAGES, body_of(MESSAGES, split), whole)


def test_pictures_move_with_their_results(qwen):
    seen = text_part("." * TAIL)
    red, blue = ("a", [picture_part(plain("red")), seen]), ("b", [picture_part(plain("blue")), seen])
    # A prompt's text does not tell pictures apart, and the cache does.
    usage(qwen, CHAT, body_of(CHAT, with_results(CHAT, blue, red)))
    tokens, cached = usage(qwen, CHAT, body_of(CHAT, with_results(CHAT, red, blue)))
    assert cached > tokens - TAIL


def test_numbers_in_a_messages_call_reach_the_prompt_as_a_chat_s_do(qwen):
    place = {"lat": 48.8583701, "sum": 1234567.89, "near": 0.21291890726713458, "id": 2**70 + 1}
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "paint", "input": place}]}
    chat = [ASK, chat_calls("a", arguments=json.dumps(place)), chat_result("a", "done")]
    assert_same_prompt(qwen, MESSAGES, body_of(MESSAGES, [ASK, call, tool_results(a="done")]), chat)


def test_the_blocks_of_anthropic_s_own_tools_are_taken_back(qwen):
    hit = {"type": "web_search_result", "title": "Paint", "encrypted_content": "AAAA"}
    searched = [
        {"type": "redacted_thinking", "data": "AAAA"},
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": [hit]},
        text_part("Yes."),
    ]
    notes = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Two coats."}}
    history = [ASK, {"role": "assistant", "content": searched}, {"role": "user", "content": [notes]}]
    chat = [
        ASK,
        chat_calls("s", name="web_search"),
        chat_result("s", '[{"type":"web_search_result","title":"Paint"}]'),
        YES,
        {"role": "user", "content": "title: Notes\nTwo coats.\n"},
    ]
    assert_same_prompt(qwen, MESSAGES, body_of(MESSAGES, history), chat)


def test_a_failed_call_says_so(qwen):
    failed = {"role": "user", "content": [tool_results(a="No brush.")["content"][0] | {"is_error": True}]}
    chat = with_results(CHAT, ("a", "[The call failed.]\nNo brush."))
    assert_same_prompt(qwen, MESSAGES, body_of(MESSAGES, [ASK, tool_uses("a"), failed]), chat)


def test_the_items_of_openai_s_own_tools_are_taken_back(qwen):
    history = [
        ASK,
        {"type": "reasoning", "summary": [], "encrypted_content": "AAAA"},
        {"type": "local_shell_call", "call_id": "a", "action": {"command": ["ls"]}},
        {"type": "local_shell_call_output", "id": "a", "output": "wall"},
        {"type": "mcp_call", "id": "b", "name": "paint", "arguments": "{}", "output": "done"},
    ]
    chat = [ASK, chat_calls("a", name="local_shell", arguments='{"command":["ls"]}'), chat_result("a", "wall")]
    assert_same_prompt(qwen, RESPONSES, body_of(RESPONSES, history), [*chat, chat_calls("b"), chat_result("b", "done")])


def test_a_text_file_is_shown_as_text(qwen):
    file = {"filename": "list.txt", "file_data": data_url("Grüße".encode("utf-16"), "text/plain")}
    assert "File: list.txt\nGrüße" in rendered(qwen, [{"role": "user", "content": [{"type": "file", "file": file}]}])


@pytest.mark.parametrize(
    "system",
    [
        [text_part("x-anthropic-billing-header: cc_version=2.1.358.c7c; cc_entrypoint=cli;"), text_part("Be brief.")],
        "x-anthropic-billing-header: cc_version=2.1.358.79a; cch=1a2b3;\nBe brief.",
        "x-anthropic-billing-header: cc_version=2; cch=1a2b3;Be brief.",
    ],
    ids=["a block", "a line", "joined"],
)
def test_claude_code_s_billing_header_never_reaches_the_prompt(qwen, system):
    brief = [{"role": "system", "content": "Be brief."}, ASK]
    assert_same_prompt(qwen, MESSAGES, body_of(MESSAGES, [ASK], system=system), brief)
    assert rendered(qwen, [{"role": "system", "content": system}, ASK]) == rendered(qwen, brief)


def test_a_tool_that_a_search_loads_leaves_the_cache_alone_and_can_be_called(qwen):
    search = {"name": "ToolSearch", "input_schema": {"type": "object"}}
    before, _ = usage(qwen, MESSAGES, body_of(MESSAGES, [ASK], tools=[search]))
    found = with_results(MESSAGES, ("a", [{"type": "tool_reference", "tool_name": "paint"}]))
    body = body_of(MESSAGES, found, "call", tools=[ANTHROPIC_PAINT | {"defer_loading": True}, search])
    message = answer(qwen, MESSAGES, body)
    assert message["usage"]["cache_read_input_tokens"] > before - TAIL
    assert message["content"][-1]["input"] == {"colour": "red", "coats": 2}

    definition = {"name": "paint", "description": "To paint.", "parameters": ANTHROPIC_PAINT["input_schema"]}
    shown = f"This tool can now be called like the others:\n{json.dumps(definition, separators=(',', ':'))}\n"
    listed = [{"type": "function", "function": {"name": "ToolSearch", "parameters": {"type": "object"}}}]
    assert_same_prompt(qwen, MESSAGES, body, with_results(CHAT, ("a", shown)), tools=listed)


def test_a_message_thinks_only_when_it_or_the_flags_ask(qwen):
    def kinds(**fields):
        body = {"messages": [ASK], "max_tokens": 100, "logit_bias": only("thought", "greeting")}
        return [block["type"] for block in answer(qwen, MESSAGES, body | fields)["content"]]

    assert kinds() == kinds(thinking={"type": "disabled"}) == ["text"]
    assert kinds(thinking={"type": "adaptive"}) == ["thinking", "text"]


def test_a_stream_that_waits_gets_real_events(serve_tiny):
    server = serve_tiny("-c", 65536)
    signs = {CHAT: "chat.completion.chunk", RESPONSES: "response.in_progress", MESSAGES: "ping"}

    def first_after_the_opening(route):
        with server.post(route, body_of(route, [ASK], stream=True, logit_bias=None), stream=True) as response:
            return next(itertools.islice(events(response), {CHAT: 0, RESPONSES: 2, MESSAGES: 1}[route], None))

    # It holds the only slot.
    with server.try_chat("Go on", max_tokens=None, ignore_eos=True, stream=True) as busy, ThreadPoolExecutor() as pool:
        held = events(busy)
        next(held)
        firsts = dict(zip(signs, pool.map(first_after_the_opening, signs), strict=True))
    assert {route: event.get("type") or event["object"] for route, event in firsts.items()} == signs
    assert firsts[CHAT]["choices"] == [{"index": 0, "delta": {}, "finish_reason": None}]
