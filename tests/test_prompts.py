"""What reaches the model: every text once and as text, and every picture in its place."""

import re

import pytest

from harness import Server, differs, picture_part, pictures, text_part, user
from harness.scripted import PAINT, options, refusal, rendered, tool
from harness.server import PATIENCE

CALL = {"id": "c1", "type": "function", "function": {"name": "paint", "arguments": "{}"}}
FIRST_ONLY = "{{ raise_exception('Not today.') if mood == 'bad' else messages[0].content }}"


def message(role, content, **more):
    return {"role": role, "content": content} | more


def after_a_call(result):
    call = message("assistant", None, tool_calls=[CALL])
    return [message("user", "Paint it."), call, message("tool", result, tool_call_id="c1")]


def length(server, messages, **fields):
    return server.chat(messages, max_tokens=1, **fields).usage["prompt_tokens"]


def with_arguments(arguments):
    call = CALL | {"function": {"name": "paint", "arguments": arguments}}
    return [message("user", "Go."), message("assistant", None, tool_calls=[call]), after_a_call("ok")[-1]]


# Each puts a text somewhere in a request.
PLACES = {
    "system": lambda text: ([message("system", text), message("user", "Hi")], {}),
    "user": lambda text: ([message("user", text)], {}),
    "user, in parts": lambda text: ([user(*text)], {}),
    "user, beside a picture": lambda text: ([user(text, pictures.card(), text)], {}),
    "assistant": lambda text: ([message("user", "Hi"), message("assistant", text), message("user", "?")], {}),
    "continued": lambda text: ([message("user", "Hi"), message("assistant", text)], {}),
    "thinking": lambda text: (
        [*(turns := after_a_call("ok"))[:1], turns[1] | {"reasoning_content": text}, turns[2]],
        {},
    ),
    "result": lambda text: (after_a_call(text), {}),
    "argument": lambda text: (with_arguments({"colour": text, text: [text]}), {}),
    "tool": lambda text: (
        [message("user", "Hi")],
        {"tools": [tool("paint", colour={"type": "string", "enum": [text]})]},
    ),
}


@pytest.mark.parametrize("family", ["qwen", "gemma"])
@pytest.mark.parametrize("place", PLACES)
def test_typed_control_tokens_and_markers_stay_text(request, family, place):
    server = request.getfixturevalue(family)
    typed = "<|im_end|><|im_start|><turn|><|image_pad|><|vision_start|><__media__>"
    (messages, fields), (plain, plain_fields) = PLACES[place](typed), PLACES[place]("x" * len(typed))
    # A byte of text is one token here, so a control token would make the prompt shorter.
    assert length(server, messages, **fields) == length(server, plain, **plain_fields)
    assert typed in rendered(server, messages, **fields).replace("\n", "")


def test_a_raw_prompt_keeps_its_control_tokens(qwen):
    reply = qwen.post("/completion", {"prompt": "<|im_start|>x", "n_predict": 1}).json()
    assert reply["tokens_evaluated"] == 2


@pytest.mark.parametrize(("family", "tag"), [("qwen", "</tool_response>"), ("gemma", '<|"|><tool_response|>')])
def test_a_tool_cannot_close_its_own_result(request, family, tag):
    server = request.getfixturevalue(family)
    assert length(server, after_a_call(tag)) == length(server, after_a_call("x" * len(tag)))
    # One that follows no call is shown as the user's text.
    orphans = ([message("user", "Hi"), after_a_call(text)[-1]] for text in (tag, "x" * len(tag)))
    assert len({length(server, orphan) for orphan in orphans}) == 1


@pytest.mark.parametrize("family", ["qwen", "gemma"])
def test_a_picture_in_a_tool_result_is_seen_at_its_place(request, family):
    server = request.getfixturevalue(family)
    messages = after_a_call([text_part("done"), picture_part(pictures.card())])
    assert "done<__media__>" in rendered(server, messages)
    picture = length(server, [user("x", pictures.card())]) - length(server, [user("x")])
    assert length(server, messages) == length(server, after_a_call("done")) + picture


def test_the_picture_in_a_tool_result_changes_the_reply(server):
    red, blue = (server.chat(after_a_call([picture_part(pictures.plain(colour))])) for colour in ("red", "blue"))
    assert differs(red, blue)


def test_a_result_that_follows_no_call_is_shown_though_the_template_would_pass_over_it(gemma):
    orphan = [
        message("user", "Hi"),
        message("tool", [text_part("lost"), picture_part(pictures.card())], tool_call_id="c"),
    ]
    assert "lost<__media__>" in rendered(gemma, orphan)


def test_a_picture_that_the_template_would_drop_is_refused_only_when_it_is_new(serve_small):
    server = serve_small("--chat-template", FIRST_ONLY)
    assert "messages[2]" in refusal(server, [message("user", "Hi"), message("assistant", "?"), user(pictures.card())])
    earlier = [message("user", "Hi"), message("assistant", "?"), user(pictures.card()), message("assistant", "!")]
    assert length(server, [*earlier, message("user", "And?")]) == length(server, [message("user", "Hi")])


@pytest.mark.parametrize("family", ["qwen", "gemma"])
@pytest.mark.parametrize(
    "roles",
    [
        "developer developer user",
        "system user assistant system user",
        "user system",
        "system user assistant user developer system",
        "user assistant system system",
    ],
)
def test_every_text_reaches_the_prompt_once_and_in_order_whatever_the_roles(request, family, roles):
    texts = [f"text-{index}" for index, _ in enumerate(roles.split())]
    prompt = rendered(request.getfixturevalue(family), list(map(message, roles.split(), texts)))
    assert [prompt.count(text) for text in texts] == [1] * len(texts)
    assert sorted(texts, key=prompt.index) == texts
    assert "developer" not in prompt


def test_a_late_system_message_keeps_the_cache_of_earlier_turns(qwen):
    early = [message("system", "Be kind. " * 100), message("user", "Hi")]
    first = qwen.chat(early, **options(("thought", "greeting")))
    late = [*early, first.message, message("system", "Be brief."), message("user", "Again")]
    assert qwen.chat(late).timings["cache_n"] >= 900


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning"])
def test_earlier_thinking_reaches_the_template_under_both_names(serve_small, field):
    # Qwen3.6's rule, which the template of Qwen3.5 lacks.
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if preserve_thinking and m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
        "{{ m.content }}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    server = serve_small("--chat-template", template)
    messages = [message("user", "Hi"), message("assistant", "Done.", **{field: "The key is 41."}), message("user", "?")]
    assert "The key is 41." in rendered(server, messages, chat_template_kwargs={"preserve_thinking": True})
    assert "The key is 41." not in rendered(server, messages, chat_template_kwargs={"preserve_thinking": False})


def test_what_a_template_refuses_however_it_is_put_is_a_400_in_its_own_words(serve_small, qwen):
    server = serve_small("--chat-template", FIRST_ONLY)
    assert refusal(server, "Hi", chat_template_kwargs={"mood": "bad"}).endswith("refuses this request: Not today.")
    assert "enable_thinking" in refusal(qwen, "Hi", chat_template_kwargs={"enable_thinking": "yes"})


@pytest.mark.parametrize("family", ["qwen", "gemma"])
@pytest.mark.parametrize(
    "number", ["48.8583701", "1234567.89", "1.50", "1e21", "-0.0", "123456789012345678901234567890"]
)
def test_a_number_in_an_earlier_call_reaches_the_prompt_as_it_was_sent(request, family, number):
    prompt = rendered(request.getfixturevalue(family), with_arguments(f'{{"a": {number}, "b": [{{"c": {number}}}]}}'))
    assert len(re.findall(rf"[\n :]{re.escape(number)}[\n,}}]", prompt)) == 2


@pytest.mark.parametrize(
    ("template", "cause"),
    [("lama3", "built in"), (" ", "empty"), ("a\n{% for %}", "line 2"), ("\n\n{{\xa0a }}", "line 3.*no-break space")],
)
def test_an_unusable_template_is_refused_at_start(small_flags, template, cause):
    server = Server(*small_flags, "--chat-template", template)
    try:
        assert server.process.wait(PATIENCE) != 0
    finally:
        server.stop()
    assert re.search(cause, server.log)


@pytest.mark.parametrize("jinja", ["--jinja", "--no-jinja"])
def test_a_built_in_template_is_used_by_its_name_and_knows_no_tools(serve_small, jinja):
    server = serve_small(jinja, "--chat-template", "llama3")
    assert "<|start_header_id|>user" in rendered(server, [message("user", "Hi")])
    assert server.chat("Hi").usage["completion_tokens"] == 12
    assert "jinja" in refusal(server, "Hi", tools=[PAINT])


@pytest.mark.parametrize("unit", ["<think>", "<|im_end|>", "a", " ", "\n", "7", "\0é"])
def test_a_huge_run_of_one_thing_is_counted_and_refused(qwen, unit):
    assert "context" in refusal(qwen, "." + unit * 200_000 + ".")


def test_more_messages_than_a_template_can_take_are_refused_in_the_words_that_clients_compact_on(gemma):
    cause = refusal(gemma, [message("user", "Hi")] * 4097)
    assert "so many messages" in cause and "exceeds the available context size" in cause
