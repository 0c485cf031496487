"""JSON schemas and GBNF grammars bind the content, leave the thinking free, and keep drafts on."""

import json
import re

import pytest

from harness import scripted
from harness.chat import events
from harness.scripted import PAINT, options, refusal, say, whole
from models.scripted import END, IDS, only

NUMBER = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"], "additionalProperties": False}
THOUGHT = "Let me see: Tuesday, Wednesday."


def of(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def test_the_thinking_is_free_and_the_content_matches_the_schema(qwen):
    said = say(qwen, "A number?", "thought", "json", response_format=of(NUMBER))
    assert (said.reasoning.strip(), said.content, said.finish) == (THOUGHT, '{"n": 41}', "stop")
    timings = qwen.chat("A number?", **options(("thought", "json"), response_format=of(NUMBER))).timings
    assert timings["draft_n_accepted"] > 0


def test_gemma_gives_the_json_without_its_code_fence(gemma):
    said = say(gemma, "A number?", "gemma thought", "gemma json", response_format=of(NUMBER))
    assert (said.reasoning, said.content) == ("Two walls.", '{"n": 41}')


def test_a_model_that_wants_a_code_block_still_matches_the_schema_under_thirty_seeds(qwen):
    fields = options(("thought", "fenced json"), temperature=1, max_tokens=400)
    assert qwen.chat("Put the answer in a code block", **fields).text.startswith("```")
    replies = [
        qwen.chat("Put the answer in a code block", response_format=of(NUMBER), seed=seed, **fields)
        for seed in range(30)
    ]
    for reply in replies:
        value = json.loads(reply.text)
        assert list(value) == ["n"] and isinstance(value["n"], int), reply.text
    assert sum(reply.accepted for reply in replies) > 0


@pytest.mark.parametrize("constraint", [{"response_format": of(NUMBER)}, {"grammar": r'root ::= "{\"n\": 41}"'}])
def test_a_model_that_would_stop_within_its_thinking_is_led_to_the_answer(qwen, constraint):
    said = say(qwen, "A number?", "hasty thought", "closed", "json", **constraint)
    assert (said.reasoning.strip(), said.content) == ('Easy: {"n": 1}', '{"n": 41}')


@pytest.mark.parametrize("think", [True, False])
def test_a_grammar_binds_the_content_alone(qwen, think):
    said = say(qwen, "Yes or no?", "thought", "greeting", think=think, grammar='root ::= ("yes" | "no") " 龘"')
    assert said.content in ("yes 龘", "no 龘")
    assert said.reasoning.strip() == (THOUGHT if think else "")


def test_inline_thinking_does_not_spoil_a_schema(qwen):
    said = say(qwen, "A number?", "thought", "json", response_format=of(NUMBER), reasoning_format="none")
    assert said.content == '{"n": 41}'


def test_with_tools_and_a_schema_the_model_calls_or_answers_in_the_schema(qwen):
    both = {"tools": [PAINT], "response_format": of(NUMBER)}
    assert [name for name, _ in say(qwen, "Go.", "thought", "call", **both).calls] == ["paint"]
    assert say(qwen, "Go.", "thought", "json", **both).content == '{"n": 41}'
    brace_first = only("thought", "greeting") | {str(ord("{")): 1}
    assert whole(qwen, "Go.", logit_bias=brace_first, tools=[PAINT]).content == "Good morning!"
    assert "n" in json.loads(whole(qwen, "Go.", logit_bias=brace_first, **both).content)


def test_a_raw_prompt_and_a_plain_template_obey_a_schema_too(server):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    schema["additionalProperties"] = False
    raw = server.post("/completion", {"prompt": "Well?", "json_schema": schema, "n_predict": 200, "seed": 1})
    assert isinstance(json.loads(raw.json()["content"])["ok"], bool)
    assert isinstance(json.loads(server.chat("Well?", response_format=of(schema), max_tokens=200).text)["ok"], bool)


def test_a_template_whose_format_has_no_place_for_a_schema_still_gives_the_json(serve):
    server = serve(*scripted.flags("meetkai-functionary-medium-v3.2.jinja"))
    assert json.loads(whole(server, "Go.", response_format=of({"const": [1]})).content) == [1]


TREE = {"type": "object", "properties": {"left": {"anyOf": [{"type": "null"}, {"$ref": "#"}]}}, "required": ["left"]}
CLOSED = {"additionalProperties": False}
MATCHES = {
    "a pattern with a class": ({"type": "string", "pattern": r"^\d{3}-[^a-y]\.\w?$"}, r"\d{3}-[^a-y]\.\w?"),
    "a pattern with quotes": ({"type": "string", "pattern": '^"(a|\\\\)"$'}, r'"(a|\\)"'),
    "lengths": ({"type": "string", "minLength": 2, "maxLength": 3}, r"(?s).{2,3}"),
    "whole bounds": ({"type": "integer", "exclusiveMinimum": 4, "maximum": 6}, r"5|6"),
    "bounds of a fraction": ({"type": "number", "minimum": 0.25, "exclusiveMaximum": 0.3}, r"0\.2[5-9]\d*"),
    "a control token": ({"enum": ["<|im_end|>"]}, r"<\|im_end\|>"),
    "a recursive schema": (TREE | CLOSED, r"(\{'left': )+None\}+"),
    "a choice beside properties": (
        {"properties": {"a": {"const": 1}, "b": {"const": 2}}, "anyOf": [{"required": ["a"]}, {"required": ["b"]}]}
        | CLOSED,
        r"\{'[ab]': [12](, '[ab]': [12])?\}",
    ),
    "merged schemas": (
        {"allOf": [{"$ref": "#/$defs/a%20b"}, {"maximum": 3}], "$defs": {"a b": {"type": "integer", "minimum": 3}}},
        r"3",
    ),
}


@pytest.mark.parametrize("name", MATCHES)
def test_a_model_that_writes_at_random_is_held_to(qwen, name):
    schema, form = MATCHES[name]
    for seed in range(4):
        fields = {"response_format": of(schema), "temperature": 1, "top_k": 0, "seed": seed, "max_tokens": 2000}
        content = whole(qwen, "Go.", think=False, **fields).content
        assert re.fullmatch(form, str(json.loads(content))), content


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


DOUBLING = {f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(50)} | {"d50": {"type": "null"}}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"properties": {"n": {"not": {"type": "string"}}}}, "properties/n has `not`"),
        ({"$ref": "https://example.com/elsewhere"}, "not in the schema"),
        ({"type": "text"}, "unknown `type`"),
        ({"type": "string", "pattern": "^(?=a)"}, "`pattern`"),
        ({"type": "array", "minItems": 5, "maxItems": 2}, "minItems"),
        ({"$ref": "#"}, "defined by itself"),
        (nested(100), "nested"),
        ({"$ref": "#/$defs/d0", "$defs": DOUBLING}, "schema"),
        ({"properties": {f"p{n}": {} for n in range(5000)}}, "too large"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_schema_that_cannot_be_enforced_is_refused_with_the_cause(qwen, schema, cause):
    assert cause in refusal(qwen, "Go.", response_format=of(schema))


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ('root ::= "a"\nnext ::= [', "line 2"),
        ('root ::= root "a" | "b"', "left-recursive"),
        ("root ::= " + "(" * 100_000, "nested"),
        ('root ::= "a"{5,2}', "repetitions"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_grammar_is_refused_with_the_cause(qwen, grammar, cause):
    assert cause in refusal(qwen, "Go.", grammar=grammar)


def test_a_grammar_that_turns_ambiguous_fails_its_own_request_alone(qwen):
    grammar = 'root ::= "a" root "b" | "a" root "c"'
    assert "ambiguous" in refusal(qwen, "Go.", **options((), think=False, grammar=grammar))
    with qwen.try_chat("Go.", **options((), think=False, grammar=grammar, stream=True)) as response:
        sent = [event for event in events(response) if isinstance(event, dict)]
    assert (response.status_code, "choices" in sent[0]) == (200, True)
    assert "ambiguous" in sent[-1]["error"]["message"]
    assert say(qwen, "Hi", "greeting", think=False).content == "Good morning!"


@pytest.mark.parametrize(
    ("value", "keyword", "size"),
    [("<tool_response|>" * 6300, "maxLength", 100_800), (2**52, "maximum", 2**52)],
    ids=["length", "number"],
)
def test_a_bound_that_is_too_large_for_a_grammar_is_checked_at_the_end(qwen, value, keyword, size):
    messages = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": json.dumps(value)}]
    fields = options((), think=False, logit_bias={str(IDS[END.encode()]): 100})
    assert qwen.chat(messages, response_format=of({keyword: size}), **fields).finish_reason == "stop"
    assert "too large for a grammar" in refusal(qwen, messages, response_format=of({keyword: size - 1}), **fields)


def test_json_nested_thousands_deep_is_parsed(qwen):
    schema = {"type": "array", "items": {"$ref": "#"}}
    said = whole(qwen, "Go.", "brackets", think=False, response_format=of(schema), max_tokens=200)
    assert said.content == "[" * 10100
