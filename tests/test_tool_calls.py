"""Tool calls through the real engine, with Qwen's and Gemma's own templates."""

import json

import pytest

from harness import scripted
from harness.scripted import PAINT, SAND, options, refusal, rendered, say, tool, whole
from models.scripted import IDS, RED_WALL, SURE, only

RED = ("paint", {"colour": "red", "coats": 2})
BLUE = ("paint", {"colour": "blue", "coats": 1})
SAND_IT = {"type": "function", "function": {"name": "sand"}}
PARALLEL = {"qwen": ("thought", "two calls"), "gemma": ("gemma thought", "gemma calls")}


def history(arguments, **assistant):
    call = {"id": "c1", "type": "function", "function": {"name": "paint", "arguments": arguments}}
    return [
        {"role": "user", "content": "Paint it."},
        {"role": "assistant", "tool_calls": [call]} | assistant,
        {"role": "tool", "tool_call_id": "c1", "content": "done"},
    ]


def test_arguments_come_as_json_text_with_the_types_of_the_schema(qwen):
    said = say(qwen, "Paint it.", "thought", "call", tools=[PAINT])
    assert (said.arguments, said.content, said.finish) == ([RED], "", "tool_calls")
    assert said.reasoning.strip() == "Let me see: Tuesday, Wednesday."


@pytest.mark.parametrize("parameters", [{}, {"parameters": {}}, {"parameters": {"type": "object"}}])
def test_a_call_without_arguments_has_an_empty_object(qwen, parameters):
    sand = {"type": "function", "function": {"name": "sand"} | parameters}
    said = say(qwen, "Sand it.", "greeting", "bare call", think=False, tools=[sand], tool_choice="required")
    assert said.calls == [("sand", "{}")]


@pytest.mark.parametrize("family", PARALLEL)
def test_parallel_calls_stream_in_pieces_with_their_own_index_and_id(request, family):
    server, scripts = request.getfixturevalue(family), PARALLEL[family]
    said = say(server, "Paint one red and one blue.", *scripts, tools=[PAINT, SAND])
    assert (said.arguments, said.finish) == ([RED, BLUE], "tool_calls")

    chunks = server.chunks("Paint one red and one blue.", **options(scripts, tools=[PAINT, SAND]))
    deltas = [choice["delta"] for chunk in chunks for choice in chunk["choices"]]
    pieces = [piece for delta in deltas for piece in delta.get("tool_calls") or []]
    firsts = [next(piece for piece in pieces if piece["index"] == index) for index in (0, 1)]
    assert [(piece["type"], piece["function"]["name"]) for piece in firsts] == [("function", "paint")] * 2
    assert len({piece["id"] for piece in firsts}) == 2
    assert [piece for piece in pieces if piece.get("id")] == firsts


@pytest.mark.parametrize("family", PARALLEL)
def test_without_parallel_calls_the_reply_has_one(request, family):
    server = request.getfixturevalue(family)
    said = say(server, "Paint both.", *PARALLEL[family], tools=[PAINT], parallel_tool_calls=False)
    assert said.arguments == [RED]


@pytest.mark.parametrize("think", [True, False])
def test_tool_choice_is_enforced_on_a_qwen_that_only_wants_to_greet(qwen, think):
    def greet(choice, *scripts):
        tools = [PAINT, SAND]
        return say(qwen, "Good morning", "thought", "greeting", *scripts, think=think, tools=tools, tool_choice=choice)

    assert (greet("auto").calls, greet("auto").content) == ([], "Good morning!")
    assert greet("required", "bare call").calls == [("sand", "{}")]
    assert greet("required", "bare call").finish == "tool_calls"
    # This script would paint.
    named = say(qwen, "Good morning", "thought", "call", think=think, tools=[PAINT, SAND], tool_choice=SAND_IT)
    assert named.calls == [("sand", "{}")]


@pytest.mark.parametrize("think", [True, False])
@pytest.mark.parametrize("choice", ["required", SAND_IT])
def test_tool_choice_is_enforced_on_a_gemma_that_only_wants_to_greet(gemma, think, choice):
    reluctant = only("gemma thought", "gemma greeting", "gemma bare call") | {str(IDS[b"<|tool_call>"]): -4}
    fields = {"think": think, "tools": [PAINT, SAND], "logit_bias": reluctant}
    assert say(gemma, "Good morning", **fields).content == "Hello there."
    assert say(gemma, "Good morning", **fields, tool_choice=choice).calls == [("sand", "{}")]


@pytest.mark.parametrize("think", [True, False])
def test_tool_choice_none_makes_no_call_and_keeps_the_tools_in_the_prompt(qwen, think):
    said = say(qwen, "Paint it.", "thought", "call", think=think, tools=[PAINT], tool_choice="none")
    assert (said.calls, said.finish) == ([], "stop")
    messages = [{"role": "user", "content": "Paint it."}]
    prompts = {rendered(qwen, messages, tools=[PAINT, SAND], tool_choice=c) for c in ("none", "auto", SAND_IT)}
    assert len(prompts) == 1


def test_a_tool_choice_that_cannot_be_met_is_refused(qwen, server):
    assert "sand" in refusal(qwen, "Hi", tools=[PAINT], tool_choice=SAND_IT)
    assert "tool" in refusal(qwen, "Hi", tool_choice="required")
    assert "template knows no tool calls" in refusal(server, "Hi", tools=[PAINT], tool_choice="required")


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("script", ["call in thought", "call in closed thought"])
def test_a_whole_call_within_the_thinking_is_a_call(qwen, script, choice):
    said = say(qwen, "Paint it.", script, tools=[PAINT], tool_choice=choice)
    assert (said.arguments, said.content, said.finish) == ([RED], "", "tool_calls")
    assert "<" not in said.reasoning


@pytest.mark.parametrize("tools", [[PAINT], None])
def test_a_mention_of_the_tag_within_the_thinking_is_no_call(qwen, tools):
    said = say(qwen, "Good morning", "mention", "greeting", tools=tools)
    assert said.reasoning.strip() == "I could use <tool_call> here, but no."
    assert (said.calls, said.content, said.finish) == ([], "Good morning!", "stop")


def test_a_mention_of_the_tag_within_the_content_is_no_call(qwen):
    bias = only("two calls", "mention") | {str(IDS[RED_WALL[0].encode()]): -SURE}
    said = say(qwen, "Which tag?", think=False, tools=[PAINT], logit_bias=bias, max_tokens=3)
    assert (said.content, said.calls) == ("On it.<tool_call> here, but no.", [])


def test_a_call_in_the_wrong_form_after_content_is_put_right(qwen):
    bias = only("two calls") | {str(ord("{")): SURE - 1, str(IDS[RED_WALL[0].encode()]): -2}
    said = say(qwen, "Paint it.", think=False, tools=[PAINT], logit_bias=bias)
    assert (said.content, said.arguments) == ("On it.", [RED, BLUE])


def test_a_reply_that_is_cut_within_a_call_says_so_and_can_be_sent_back(qwen):
    for limit in range(1, 8):
        assert say(qwen, "Paint it.", "call", think=False, tools=[PAINT], max_tokens=limit).finish == "length"
        reply = qwen.chat("Paint it.", **options(("call",), think=False, tools=[PAINT], max_tokens=limit))
        messages = [{"role": "user", "content": "Paint it."}, reply.body["choices"][0]["message"]]
        assert "Go on." in rendered(qwen, [*messages, {"role": "user", "content": "Go on."}], tools=[PAINT])


@pytest.mark.parametrize("family", PARALLEL)
def test_every_empty_content_gives_the_same_prompt(request, family):
    server = request.getfixturevalue(family)
    forms = [{}, {"content": None}, {"content": ""}, {"content": []}]
    assert len({rendered(server, history('{"colour":"red"}', **form), tools=[PAINT]) for form in forms}) == 1
    plain = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "Yes?"},
        {"role": "user", "content": "?"},
    ]
    assert rendered(server, [plain[0], plain[1] | {"tool_calls": None}, plain[2]]) == rendered(server, plain)


@pytest.mark.parametrize("family", PARALLEL)
def test_arguments_in_a_history_may_be_an_object_or_empty_or_cut_off(request, family):
    server = request.getfixturevalue(family)

    def prompt(arguments):
        return rendered(server, history(arguments), tools=[PAINT])

    assert prompt({"colour": "red"}) == prompt('{"colour": "red"}')
    assert prompt("") == prompt("{}")
    for broken in ['{"colour":"re', "[1, 2]", "[" * 100_000]:
        assert broken in prompt(broken)


@pytest.mark.parametrize("family", PARALLEL)
def test_a_returned_message_can_be_sent_back_with_the_results(request, family):
    server, scripts = request.getfixturevalue(family), PARALLEL[family]
    first = server.chat("Paint both.", **options(scripts, tools=[PAINT])).body["choices"][0]["message"]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "now dry"} for call in first["tool_calls"]]
    messages = [{"role": "user", "content": "Paint both."}, first, *results]
    prompt = rendered(server, messages, tools=[PAINT])
    assert (prompt.count("now dry"), prompt.count(first["reasoning_content"].strip())) == (2, 1)
    assert server.chat(messages, tools=[PAINT], max_tokens=2).usage["completion_tokens"] > 0


def awkward_tool(name):
    made = tool(name, note={"type": "string", "maxLength": 50000}, code={"type": "string", "pattern": r"\d+"})
    parameters = made["function"]["parameters"]
    parameters["properties"]["wall"] = {"anyOf": [{"$ref": "#/$defs/w"}, {"type": "null"}]}
    parameters["$defs"] = {"w": {"type": "object", "properties": {"next": {"$ref": "#/$defs/w"}}}}
    return made


def test_a_tool_among_eighty_with_awkward_schemas_can_be_called(serve):
    server = serve(*scripted.flags(scripted.QWEN), "-c", 40000)
    tools = [*(awkward_tool(f"t{index}") for index in range(79)), PAINT]
    assert say(server, "Paint it.", "call", think=False, tools=tools).arguments == [RED]


@pytest.mark.parametrize(
    "schema",
    [
        True,
        {"$ref": "https://example.com/elsewhere"},
        {"$ref": "#"},
        {"type": "OBJECT", "properties": {"a": {"type": "any"}}},
        {"type": "array", "items": True, "minItems": 5000, "maxItems": 1e9},
        {"type": "array", "minItems": 5, "maxItems": 2},
        {"type": "object", "properties": {"a": {"type": "string", "pattern": "^(?=.*[a-z])(a$"}}},
        {"type": "integer", "minimum": -1e300, "maximum": 9223372036854775807},
        {"anyOf": [{"$ref": "#/properties/extra"}, {"type": "null"}]},
        {"enum": []},
    ],
    ids=json.dumps,
)
def test_what_a_grammar_cannot_hold_is_loosened_for_a_tool(qwen, schema):
    paint = json.loads(json.dumps(PAINT))
    paint["function"]["parameters"]["properties"]["extra"] = schema
    assert say(qwen, "Paint it.", "call", think=False, tools=[paint]).arguments == [RED]


@pytest.mark.parametrize("parameters", [{"allOf": [{"anyOf": [{}, {}]}] * 40}, {"type": "string"}])
def test_a_tool_whose_schema_has_no_grammar_takes_any_arguments_and_is_named_in_the_log(qwen, parameters):
    paint = {"type": "function", "function": {"name": "paint", "parameters": parameters}}
    assert say(qwen, "Paint it.", "call", think=False, tools=[paint]).arguments == [RED]
    assert 'the tool "paint" are not held to its schema' in qwen.log


@pytest.mark.parametrize("name", ["涂", "paint_", "call"])
def test_names_and_definitions_that_look_alike_stay_apart(qwen, name):
    def with_constants(name, first):
        made = tool(name, 颜色={"$ref": "#/$defs/n"}, 层数={"const": first + 1})
        made["function"]["parameters"] |= {"$defs": {"n": {"const": first}}, "additionalProperties": False}
        return made

    tools = [with_constants("磨", 1), with_constants("paint.", 3), with_constants(name, 5)]
    fields = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 400}
    for called, first in [("磨", 1), ("paint.", 3), (name, 5)]:
        spell_it = only("greeting") | {str(IDS[b"\n<function=paint"]): -100} | {str(b): 1 for b in called.encode()}
        said = whole(qwen, "Go.", think=False, logit_bias=spell_it, **fields)
        assert said.arguments == [(called, {"颜色": first, "层数": first + 1})]


def test_a_high_limit_on_the_length_of_an_argument_holds(qwen):
    paint = tool("paint", colour={"type": "string", "maxLength": 5000})
    # The model would write brackets for ever.
    bias = only("call") | {str(IDS[b"[" * 51]): SURE / 2, str(IDS[RED_WALL[-1].encode()]): -SURE}
    said = whole(qwen, "Paint.", think=False, tools=[paint], logit_bias=bias, max_tokens=180)
    colour, _ = json.JSONDecoder().raw_decode(said.calls[0][1].removeprefix('{"colour":'))
    assert colour.startswith("red[[") and len(colour) == 5000
