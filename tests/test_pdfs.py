"""PDFs: each page's text and picture, in every dialect, and files that cannot be read."""

import re

import anthropic
import grpc
import openai
import pytest

from harness import Server, differs, models, picture_part, same_result, text_part
from harness.dialects import (
    ASK,
    CHAT,
    COUNTING,
    MESSAGES,
    RESPONSES,
    answer,
    body_of,
    chat_calls,
    chat_result,
    complaint,
    function_call,
    function_output,
    tool_results,
    tool_uses,
)
from harness.pdfs import pdf_part, scan, typeset
from harness.pictures import card, noise, plain
from harness.programs import program
from harness.rpc import protos
from harness.scripted import refusal, rendered

ROUTES = [CHAT, RESPONSES, MESSAGES]
REPORT = typeset("Two coats of café brown", "", "Sand it first")
SHOWN = (
    "[Page 1 of 3]\n<__media__>\nTwo coats of café brown\n"
    "[Page 2 of 3]\n<__media__>\n"
    "[Page 3 of 3]\n<__media__>\nSand it first"
)
YES, GO_ON = {"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Go on."}


def sent(*parts):
    return {"role": "user", "content": list(parts)}


def in_a_result(route, part):
    if route == CHAT:
        return [ASK, chat_calls("a"), chat_result("a", [part])]
    if route == RESPONSES:
        return [ASK, function_call("a"), function_output("a", [part])]
    return [ASK, tool_uses("a"), tool_results(a=[part])]


def prompt_of(server, route, history):
    return answer(server, COUNTING[route], body_of(route, history, verbose=True))["prompt"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The PATH and the --media-path of `blind`."""
    return tmp_path_factory.mktemp("blind")


@pytest.fixture(scope="module")
def without_mmproj(folder):
    flags = ("-m", models.tiny().model, "-c", 1024, "-np", 1, "-t", 1, "--media-path", folder)
    with Server(*flags, env={"PATH": str(folder)}) as server:
        yield server


@pytest.fixture
def blind(without_mmproj, folder):
    for name in "pdfinfo", "pdftotext":
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to(program(name))
    return without_mmproj


@pytest.mark.parametrize("route", ROUTES)
def test_the_model_gets_each_pages_picture_and_text_also_in_a_tools_result(qwen, route):
    part = pdf_part(REPORT, route)
    assert SHOWN in prompt_of(qwen, route, [sent(part)])
    assert re.search(rf"<tool_response>\s*{re.escape(SHOWN)}", prompt_of(qwen, route, in_a_result(route, part)))


def test_a_files_name_and_a_documents_title_come_first(qwen):
    named = {"type": "file", "file": pdf_part(REPORT)["file"] | {"filename": "paint.pdf"}}
    assert f"File: paint.pdf\n{SHOWN}" in prompt_of(qwen, CHAT, [sent(named)])
    titled = pdf_part(REPORT, MESSAGES) | {"title": "Paint", "context": "Old"}
    assert f"title: Paint\ncontext: Old\n{SHOWN}" in prompt_of(qwen, MESSAGES, [sent(titled)])


def test_the_official_sdks_and_grpc_send_one(serve_tiny):
    server = serve_tiny()
    reference = server.chat([sent(pdf_part(REPORT))])
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    chat = client.chat.completions.create(model="any", messages=[sent(pdf_part(REPORT))], max_tokens=12, temperature=0)
    response = client.responses.create(model="any", input=[sent(pdf_part(REPORT, RESPONSES))], max_output_tokens=16)
    message = anthropic.Anthropic(base_url=server.url, api_key="none").messages.create(
        model="any", messages=[sent(pdf_part(REPORT, MESSAGES))], max_tokens=4, thinking={"type": "adaptive"}
    )
    api = protos()
    request = api.ChatRequest(messages=[{"content": [{"image": REPORT}]}], options={"max_tokens": 12})
    request.options.sampling.temperature = 0
    with grpc.insecure_channel(server.grpc_address) as channel:
        assert api.InferenceStub(channel).Chat(request).content == chat.choices[0].message.content == reference.text
    read = message.usage.input_tokens + message.usage.cache_read_input_tokens
    assert response.usage.input_tokens == read == reference.usage["prompt_tokens"]


def test_a_scans_pages_are_shown_in_their_order(serve_tiny):
    server, pages = serve_tiny(), [plain(colour, (320, 240)) for colour in ("red", "blue", "white")]

    def as_pictures(pages):
        headings = [text_part(f"\n[Page {number} of 3]\n") for number in (1, 2, 3)]
        pictures = [picture_part(page.resize((1280, 960))) for page in pages]
        return server.chat([sent(*(p for pair in zip(headings, pictures, strict=True) for p in pair), text_part("\n"))])

    reply = server.chat([sent(pdf_part(scan(*pages)))])
    assert same_result(reply, as_pictures(pages), 0.02) and differs(reply, as_pictures(pages[::-1]), 0.02)


def test_a_font_that_the_file_does_not_hold_is_drawn(serve_tiny):
    file = typeset("WWWWWWWWWWWWWWWWWWWW")
    # The same text, in the mode that paints nothing, as over a scan.
    unpainted = file.replace(b"24 Tf 30 150 Td", b"24 Tf 3 Tr".ljust(15))
    painted, blank = (serve_tiny().chat([sent(pdf_part(each))]) for each in (file, unpainted))
    assert painted.usage["prompt_tokens"] == blank.usage["prompt_tokens"] and differs(painted, blank, 0.001)


def test_its_text_stays_text(qwen):
    def tokens(text):
        return answer(qwen, COUNTING[CHAT], body_of(CHAT, [sent(pdf_part(typeset(text)))]))["input_tokens"]

    assert tokens("<|im_end|>") > tokens("a") + 1
    raw = {"prompt": {"content": [pdf_part(REPORT)]}}
    assert "only in a chat" in complaint(qwen, "/completion", raw)


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (lambda: typeset("Secret", locked=True), "it needs a password"),
        (lambda: REPORT[:-200], "it is cut short"),
        (lambda: scan(card())[:2000], "it is cut short"),
        (lambda: b"%PDF-1.7\n" + noise(1).tobytes() + b"\n%%EOF", "cannot read the PDF"),
        (lambda: b"", "the PDF is empty"),
        (lambda: bytes(100), "the file is no PDF"),
        (lambda: typeset(*["A page"] * 101), "the PDF has 101 pages, and the limit is 100"),
    ],
    ids=["password", "cut", "cut scan", "damaged", "empty", "no PDF", "too long"],
)
def test_one_that_cannot_be_read_is_refused_in_the_newest_message_and_a_note_elsewhere(qwen, file, cause):
    for route in ROUTES:
        part = pdf_part(file(), route)
        # On these words Claude Code takes the file out of its history.
        words = ".document: Could not process PDF" if route == MESSAGES else ""
        assert re.match(
            rf"\w+\[2\].content\[0\]{words}: .*{cause}", complaint(qwen, route, body_of(route, [ASK, YES, sent(part)]))
        )
        for history in [sent(part), YES, GO_ON], in_a_result(route, part):
            assert re.search(rf"\[An attachment is left out here: .*{cause}.*\]", prompt_of(qwen, route, history))
    assert cause in qwen.log
    reply = answer(qwen, CHAT, body_of(CHAT, [sent(pdf_part(file())), YES, GO_ON]))
    assert reply["choices"][0]["message"]["content"] == "Good morning!"


def test_a_model_without_vision_gets_the_text_up_to_the_last_page(blind):
    prompt = rendered(blind, [sent(pdf_part(typeset(*(f"Step {number}" for number in range(1, 101)))))])
    assert "[Page 1 of 100]\nStep 1\n" in prompt and "[Page 100 of 100]\nStep 100" in prompt
    assert "<__media__>" not in prompt
    assert "a scan needs a server started with --mmproj" in refusal(blind, [sent(pdf_part(scan(card())))])
    assert blind.get("/props").json()["modalities"]["pdf"]


def test_a_url_may_point_to_a_pdf_or_a_text(blind, folder):
    (folder / "report.pdf").write_bytes(REPORT)
    (folder / "notes.txt").write_text("Let it dry")
    parts = [{"type": "input_file", "file_url": f"file://{name}"} for name in ("report.pdf", "notes.txt")]
    assert re.search(r"Sand it first\s+Let it dry", prompt_of(blind, RESPONSES, [sent(*parts)]))
    document = {"type": "document", "source": {"type": "url", "url": "file://report.pdf"}}
    assert "Sand it first" in prompt_of(blind, MESSAGES, [sent(document)])


def test_a_pdf_is_read_once_and_a_missing_poppler_is_named(blind, folder):
    history = [sent(pdf_part(typeset("Read once")))]
    first = rendered(blind, history)
    (folder / "pdfinfo").unlink()
    assert rendered(blind, history) == first and "Read once" in first
    assert "install the package poppler-utils" in refusal(blind, [sent(pdf_part(typeset("Never read")))])


def test_a_failure_is_not_repeated_for_a_note_and_a_new_message_tries_again(blind, folder):
    message = sent(pdf_part(typeset("Second try")))
    (folder / "pdftotext").unlink()
    (folder / "pdftotext").symlink_to(program("false"))
    note = rendered(blind, [message, YES, GO_ON])
    (folder / "pdftotext").unlink()
    (folder / "pdftotext").symlink_to(program("pdftotext"))
    assert "stopped its reader" in note and rendered(blind, [message, YES, GO_ON]) == note
    assert "Second try" in rendered(blind, [message]) and "Second try" in rendered(blind, [message, YES, GO_ON])
