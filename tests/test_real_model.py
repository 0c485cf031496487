"""SmolVLM, with real weights, looks at pictures through the lease."""

import grpc
import openai
import pytest

from harness import pictures, text_part, user
from harness.pdfs import pdf_part, scan
from harness.rpc import protos
from harness.videos import film, watch

COLOUR = "What color is this image? Answer with one word."
TEXT = "What text is written in this image? Answer with the text only."


@pytest.fixture
def vlm(serve, smolvlm):
    return serve(*smolvlm.flags, "-c", "1024", "-np", "1")


def plain_words(text):
    return text.strip(" .\n").lower()


def over_http(server, picture, question):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused")
    reply = client.chat.completions.create(model="any", messages=[user(picture, question)], temperature=0, max_tokens=8)
    assert reply.choices[0].finish_reason == "stop"
    assert {"encode_ms", "lease_wait_ms", "lease_in_ms", "lease_out_ms"} <= reply.timings.keys()
    return reply.choices[0].message.content


def over_grpc(server, picture, question):
    api = protos()
    message = api.Message(content=[api.Part(image=pictures.encode(picture)), api.Part(text=question)])
    request = api.ChatRequest(messages=[message], options={"max_tokens": 8, "sampling": {"temperature": 0}})
    with grpc.insecure_channel(server.grpc_address) as channel:
        return "".join(event.delta.content for event in api.InferenceStub(channel).StreamChat(request))


@pytest.mark.parametrize(("ask", "colour"), [(over_http, "red"), (over_grpc, "blue")])
def test_it_names_a_colour(vlm, ask, colour):
    assert plain_words(ask(vlm, pictures.plain(colour), COLOUR)) == colour


@pytest.mark.parametrize(("ask", "word"), [(over_http, "TIGER"), (over_grpc, "4729")])
def test_it_reads_a_word(vlm, ask, word):
    assert plain_words(ask(vlm, pictures.word(word), TEXT)) == word.lower()


def test_it_reads_a_word_from_a_scanned_pdf(vlm):
    content = [pdf_part(scan(pictures.word("PLANET"))), text_part(TEXT)]
    assert plain_words(vlm.chat([{"role": "user", "content": content}]).text) == "planet"


def test_it_reads_a_word_from_a_video(vlm):
    video = film([pictures.word("RIVER")] * 2, options="-pix_fmt yuv420p", name="a.mp4")
    assert plain_words(vlm.chat(watch(video, TEXT)).text) == "river"


def test_it_says_why_mtp_is_not_active(vlm):
    assert "MTP is not active: the model's file has no MTP head" in vlm.log
