"""Against a real validator: the model can write each value that a schema allows, and ends with no other."""

import json
import os
import random

import pytest
from jsonschema import Draft202012Validator

from harness import Server, schemas, scripted
from harness.scripted import refusal, say, whole
from models.parrot import Parrot

# Another seed, or more schemas, for a longer search.
SEED, SCHEMAS = int(os.environ.get("SCHEMA_SEED", "1")), int(os.environ.get("SCHEMA_COUNT", "30"))


def as_json(value):
    return json.dumps(value, ensure_ascii=False)


def hermes(arguments):
    return f'<tool_call>\n{{"name": "f", "arguments": {as_json(arguments)}}}\n</tool_call>'


def xml(arguments):
    def spelt(value):
        return as_json(value) if isinstance(value, dict | list) else str(value)

    parameters = "".join(f"<parameter={key}>\n{spelt(value)}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


def glm(arguments):
    def spelt(value):
        return value if isinstance(value, str) else as_json(value)

    pairs = "".join(
        f"<arg_key>{key}</arg_key><arg_value>{spelt(value)}</arg_value>" for key, value in arguments.items()
    )
    return f"<tool_call>f{pairs}</tool_call>"


def gemma(arguments):
    def spelt(value):
        if isinstance(value, dict):
            return "{" + ",".join(f"{key}:{spelt(field)}" for key, field in value.items()) + "}"
        if isinstance(value, list):
            return "[" + ",".join(map(spelt, value)) + "]"
        return f'<|"|>{value}<|"|>' if isinstance(value, str) else as_json(value)

    return f"<|tool_call>call:f{spelt(arguments)}<tool_call|>"


FORMS = {
    "XML": (scripted.QWEN, xml),
    "response_format": (scripted.QWEN, as_json),
    "JSON": ("Qwen-Qwen3-0.6B.jinja", hermes),
    "Gemma": (scripted.GEMMA, gemma),
}
# Its grammar is nearly that of XML, but the tag that ends an argument can stand in a JSON string.
GLM = {"GLM": ("GLM-4.7-Flash.jinja", glm)}


def of(**properties):
    return {"type": "object", "properties": properties}


def closed(properties):
    return of(**properties) | {"additionalProperties": False}


TEXT, WHOLE, REAL = {"type": "string"}, {"type": "integer"}, {"type": "number"}
EITHER = [{"required": ["city"]}, {"required": ["code"]}]
MANY = [f"k{n}" for n in range(70)]
BOTH = {"type": ["string", "integer"], "maxLength": 3}
BY_TURNS = {key: "1" if place % 2 else 1 for place, key in enumerate(MANY[:8])} | {"last": 1}
GLM_CALL = glm({"b": "c", "d": "e"})
SHORT_EMPTY = xml({"a": "", "b": "x"}).replace("\n\n", "\n")
# Each is a schema with values that it allows and values that it does not.
CHOSEN = [
    (of(city=TEXT, code=TEXT) | {"anyOf": EITHER}, [{"city": "Oslo"}, {"code": "NO"}, {}]),
    ({"anyOf": [of(city=TEXT) | EITHER[0], of(code=WHOLE) | EITHER[1]]}, [{"city": "Oslo"}, {"code": 47}, {}]),
    (of(extra=of()), [{"extra": {"any": [1, {"key": None}]}}, {"extra": []}]),
    (of(a=TEXT, b=WHOLE) | {"required": ["a"]}, [{"b": 1, "a": "late"}, {"b": 1}]),
    (of(a={"enum": ["x", "y"]}, b={"const": "z"}), [{"a": "y", "b": "z"}, {"a": "w"}, {"b": "zz"}]),
    (of(a=TEXT | {"maxLength": 3}), [{"a": "龘龘龘"}, {"a": "four"}]),
    (of(a={"type": ["string", "null"]}, b=TEXT), [{"a": None, "b": "None"}, {"a": "None at all, thanks"}]),
    (of(a=TEXT | {"pattern": r"^(\w+\s?){1,100}$"}), [{"a": " ".join(f"word{n}" for n in range(40))}, {"a": "a-b"}]),
    (of(a=TEXT), [{"a": "\n</parameter> and </tool_call> <tool_call> </think>\n"}]),
    (
        {"anyOf": [of(kind={"const": "n"}, a=WHOLE), of(kind={"const": "s"}, a=TEXT)]},
        [{"a": 5, "kind": "n"}, {"a": "5", "kind": "s"}],
    ),
    (
        of(a={"anyOf": [TEXT | {"maxLength": 2}, WHOLE | {"minimum": 100, "maximum": 500}]}),
        [{"a": "12"}, {"a": 123}, {"a": 999}, {"a": "1234"}],
    ),
    (
        of(a={"anyOf": [TEXT | {"pattern": "^[^a]{5,}$"}, WHOLE, {"type": "array", "items": WHOLE}]}),
        [{"a": 12}, {"a": [1, 2]}, {"a": "[not closed"}, {"a": ["a"]}, {"a": "[a]"}],
    ),
    ({"type": "object", "additionalProperties": BOTH}, [dict.fromkeys(MANY[:8], 1) | {"last": 12345}]),
    # Of the 256 ways to read the first eight arguments, only one lets the last follow.
    (
        {
            "anyOf": [
                closed(dict.fromkeys(MANY[:8], BOTH)),
                closed({key: WHOLE if value == 1 else TEXT for key, value in BY_TURNS.items()}),
            ]
        },
        [BY_TURNS],
    ),
    (of(), [{"a": {"tag": "x</arg_value>y"}}, {"a": [GLM_CALL, None], "b": 1}, {"a": '["open', "b": 1}]),
    (of(a={"type": ["string", "array"], "maxLength": 20}), [{"a": ["</arg_value>"]}, {"a": '["open', "b": "shut"}]),
    (of(a=REAL | {"minimum": 0}), [{"a": 5e-05}, {"a": 2.5e16}, {"a": 1e-120}, {"a": -1e-05}]),
    (of(a=REAL | {"minimum": 1.5e-7, "maximum": 10}), [{"a": one} for one in (1.5e-7, 1.51e-7, 1.49e-7, 9e-8, 1e16)]),
    (
        of(a=REAL | {"minimum": -10, "exclusiveMaximum": -2.5e-7}),
        [{"a": one} for one in (-2.51e-7, -1e-6, -2.5e-7, -2e-7, 1e-6)],
    ),
    (
        {"anyOf": [of(a=WHOLE | {"maximum": 9}, b=TEXT), of(a=TEXT, b={"type": "null"})]},
        [{"a": 5, "b": "text"}, {"a": 50, "b": "text"}],
    ),
    (of(**dict.fromkeys(MANY, WHOLE)) | {"required": MANY}, [dict.fromkeys(MANY, 1), dict.fromkeys(MANY[:-1], 1)]),
    (of(**dict.fromkeys(MANY, WHOLE)), [dict.fromkeys(reversed(MANY), 1)]),
]


def is_valid(schema, value):
    return Draft202012Validator(schema).is_valid(value)


def drawn():
    dice = random.Random(SEED)
    for _ in range(SCHEMAS):
        schema = schemas.root_schema(dice)
        values = list(
            {as_json(value): value for value in (schemas.near(dice, schema, schema) for _ in range(40))}.values()
        )
        good = [value for value in values if is_valid(schema, value)]
        if good:
            yield schema, good[:3] + [value for value in values if not is_valid(schema, value)][:3]


CASES = [*CHOSEN, *drawn()]


def for_unseen_schema(schema):
    """In a `response_format`, a key that the schema does not speak of has to wait for the required ones."""
    if isinstance(schema, list):
        return [for_unseen_schema(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    inner = {key: value if key in ("enum", "const") else for_unseen_schema(value) for key, value in schema.items()}
    return {"additionalProperties": True} | inner if "properties" in schema else inner


@pytest.fixture(scope="module", params=FORMS)
def write(request, tmp_path_factory):
    """`write(schema, value)` is what a client gets if the model wants to write `value`, unless it never ends."""
    form, (template, spelt) = request.param, (FORMS | GLM)[request.param]
    parrot = Parrot([SHORT_EMPTY, *(spelt(value) for _, values in CASES for value in values)])
    model = parrot.write(tmp_path_factory.mktemp("parrot"))

    def write(schema, value, ask=whole, **more):
        fields = {"think": False} | (parrot.fields(spelt(value)) if value is not None else {}) | more
        if form == "response_format":
            fields["response_format"] = {"type": "json_schema", "json_schema": {"name": "f", "schema": schema}}
            said = ask(server, "Go.", **fields)
            return json.loads(said.content) if said.finish == "stop" else None
        fields["tools"] = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
        said = ask(server, "Go.", parallel_tool_calls=False, **fields)
        return said.arguments[0][1] if said.finish == "tool_calls" else None

    write.form, write.parrot = form, parrot
    flags = ("-c", 16384, "-np", 1, "-t", 1, "--spec-type", "none", "--chat-template-file", scripted.template(template))
    with Server("-m", model, *flags) as server:
        write.server = server
        yield write
        assert "not held to its schema" not in server.log


@pytest.mark.parametrize("write", FORMS | GLM, indirect=True)
def test_each_value_that_the_schema_allows_reaches_the_client(write):
    for number, (schema, values) in enumerate(CASES):
        schema = for_unseen_schema(schema) if write.form == "response_format" else schema
        for value in (value for value in values if is_valid(schema, value)):
            got = write(schema, value, ask=say if number < len(CHOSEN) else whole)
            if write.form in ("XML", "GLM") and number >= len(CHOSEN):
                # Only the schema tells 12 from "12" here, and it may allow both.
                assert got is not None and xml(got) == xml(value) and is_valid(schema, got), (schema, value, got)
            else:
                assert as_json(got) == as_json(value), (schema, value, got)


def test_a_model_that_wants_a_forbidden_value_ends_with_an_allowed_one_or_not_at_all(write):
    barred = [(schema, value) for schema, values in CASES for value in values if not is_valid(schema, value)]
    assert len(barred) > SCHEMAS
    for schema, value in barred:
        got = write(schema, value)
        assert got is None or is_valid(schema, got), (schema, value, got)


def test_a_model_that_writes_at_random_ends_only_with_allowed_values(write):
    # It leans towards the signs that close things, so that most replies end.
    closers = {str(token): 4 for piece, token in write.parrot.ids.items() if any(sign in piece for sign in b'"}]<>')}
    ended = 0
    for seed, (schema, _) in enumerate(CASES):
        choice = {} if write.form == "response_format" else {"tool_choice": "required"}
        bias = closers | {str(write.parrot.ids[b"<|endoftext|>"]): 30}
        got = write(schema, None, logit_bias=bias, temperature=1, top_k=0, seed=seed, max_tokens=120, **choice)
        assert got is None or is_valid(schema, got), (schema, got)
        ended += got is not None
    assert ended >= len(CASES) // 4


def test_a_key_that_an_unseen_schema_does_not_list_comes_only_after_the_required_ones(write):
    schema = of(a=TEXT) | {"required": ["a"]}
    got = write(schema, {"b": 1, "a": "late"})
    assert (got == {"b": 1, "a": "late"}) == (write.form != "response_format")


def test_a_number_beyond_unseen_bounds_cannot_begin_one_with_an_exponent(write):
    got = write(of(a=REAL | {"minimum": 0, "maximum": 1}), {"a": 5e-05})
    assert (got == {"a": 5e-05}) == (write.form != "response_format")


@pytest.mark.parametrize("write", ["XML"], indirect=True)
@pytest.mark.parametrize("kind", [TEXT, {}])
def test_an_empty_argument_needs_no_line_of_its_own(write, kind):
    assert write(of(a=kind, b=TEXT), None, ask=say, **write.parrot.fields(SHORT_EMPTY)) == {"a": "", "b": "x"}


@pytest.mark.parametrize("write", ["XML"], indirect=True)
def test_a_call_that_has_too_many_readings_fails_and_is_not_changed(write):
    schema = {"allOf": [{"anyOf": [of(**{key: WHOLE}), of(**{key: TEXT})]} for key in MANY[:7]]}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    fields = scripted.options((), think=False, tools=tools, **write.parrot.fields(xml(BY_TURNS)))
    assert "more than 64 ways" in refusal(write.server, "Go.", **fields)
