"""Each dialect's effort becomes one that the template knows, and Qwen4's replies come apart."""

import re
import shutil
from pathlib import Path

import gguf
import pytest

from harness import Server, models, scripted
from harness.dialects import ASK, CHAT, COUNTING, MESSAGES, RESPONSES, answer, complaint
from harness.scripted import PAINT, SAND, rendered, say
from models.parrot import Parrot
from models.scripted import IDS, SURE, only

QWEN4 = Path(__file__).parent / "models/qwen4.jinja"
LEVELS = ["minimal", "low", "medium", "high", "xhigh", "max"]
PAINTING = "<tool_call>\n<function=paint>\n<parameter=colour>\nred\n</parameter>\n<parameter=coats>\n2\n</parameter>\n"
PAINTING += "</function>\n</tool_call>"
SANDING = "<tool_call>\n<function=sand>\n</function>\n</tool_call>"
REPLIES = {
    "draft": f"Perhaps {PAINTING} would do.</think>Not yet.",
    "calls": f"Perhaps {SANDING}, or no.</think>On it.{PAINTING}{SANDING}",
}
PARROT = Parrot(REPLIES.values())


@pytest.fixture(scope="module")
def qwen4(tmp_path_factory):
    model = PARROT.write(tmp_path_factory.mktemp("parrot"))
    with Server("-m", model, "-c", 4096, "-t", 1, "--spec-type", "none", "--chat-template-file", QWEN4) as server:
        yield server


def effort_of(server, route=CHAT, **fields):
    body = {"input" if route == RESPONSES else "messages": [ASK], "verbose": True} | fields
    return re.search(r"set to (\w+)", answer(server, COUNTING[route], body)["prompt"])[1]


@pytest.mark.parametrize(
    ("route", "asking"),
    [
        (CHAT, lambda level: {"reasoning_effort": level}),
        (CHAT, lambda level: {"chat_template_kwargs": {"reasoning_effort": level.upper()}}),
        (RESPONSES, lambda level: {"reasoning": {"effort": level}}),
        (MESSAGES, lambda level: {"thinking": {"type": "adaptive"}, "output_config": {"effort": level}}),
    ],
)
def test_every_dialect_s_efforts_become_qwen4_s(qwen4, route, asking):
    efforts = [effort_of(qwen4, route, **asking(level)) for level in ["none", "off", *LEVELS]]
    assert efforts == ["off", "off", "low", "low", "high", "high", "xhigh", "xhigh"]


@pytest.mark.parametrize(("first", "later", "effort"), [("none", "low", "low"), ("low", "none", "off")])
def test_an_update_takes_the_place_of_the_earlier_effort(qwen4, first, later, effort):
    items = [{"type": "configuration_update", "reasoning": {"effort": later}}, ASK]
    assert effort_of(qwen4, RESPONSES, reasoning={"effort": first}, input=items) == effort


def test_the_switch_for_thinking_and_the_effort_never_contradict_each_other(qwen4):
    assert effort_of(qwen4) == "high"
    assert effort_of(qwen4, MESSAGES, output_config={"effort": "max"}) == "off"
    assert effort_of(qwen4, reasoning_effort="low", chat_template_kwargs={"enable_thinking": False}) == "off"
    assert effort_of(qwen4, reasoning_effort="off", chat_template_kwargs={"enable_thinking": True}) == "high"
    assert rendered(qwen4, [ASK], reasoning_effort="off").endswith("<think></think>")
    assert "No such effort: tireless" in complaint(qwen4, CHAT, {"messages": [ASK], "reasoning_effort": "tireless"})


@pytest.mark.parametrize(
    ("choice", "efforts"),
    [
        ("it if it in ('low', 'medium', 'xhigh') else raise_exception('no')", "low low medium xhigh xhigh xhigh"),
        ("it if it in ('low', 'high') else 'max'", "low low high high max max"),
        ("it", " ".join(LEVELS)),
    ],
    ids=["refusing", "falling back", "printing"],
)
def test_other_templates_get_the_levels_that_they_know(serve, choice, efforts):
    template = "{% set it = reasoning_effort | default('low') %}set to {{ " + choice + " }} {{ messages[-1].content }}"
    server = serve("-m", models.tiny().model, "-c", 512, "-t", 1, "--chat-template", template)
    assert [effort_of(server, reasoning_effort=level) for level in LEVELS] == efforts.split()


def test_a_call_within_qwen4_s_thinking_is_text(qwen4):
    said = say(qwen4, "Paint.", tools=[PAINT, SAND], **PARROT.fields(REPLIES["draft"]))
    assert (said.reasoning, said.content, said.calls) == (f"Perhaps {PAINTING} would do.", "Not yet.", [])
    said = say(qwen4, "Paint.", tools=[PAINT, SAND], **PARROT.fields(REPLIES["calls"]))
    assert (said.reasoning, said.content) == (f"Perhaps {SANDING}, or no.", "On it.")
    assert said.arguments == [("paint", {"colour": "red", "coats": 2}), ("sand", {})]


def test_qwen4_s_calls_are_read_where_their_tags_are_control_tokens(serve, tmp_path):
    model = shutil.copy(scripted.flags(scripted.QWEN)[1], tmp_path)
    kinds = gguf.GGUFReader(model, "r+").fields["tokenizer.ggml.token_type"]
    for tag in (b"<think>", b"</think>", b"<tool_call>", b"</tool_call>"):
        kinds.parts[kinds.data[IDS[tag]]][0] = gguf.TokenType.CONTROL
    server = serve("-m", model, "-c", 4096, "-t", 1, "--chat-template-file", QWEN4)
    # After `</think>` the model calls at once.
    bias = only("bare call") | {
        str(IDS[b"\n\n"]): -SURE,
        str(IDS[b"<|endoftext|>"]): -SURE,
        str(IDS[b"<tool_call>"]): SURE / 2,
    }
    said = say(server, "Sand.", think=False, tools=[PAINT, SAND], logit_bias=bias)
    assert (said.content, said.arguments) == ("", [("sand", {})])
