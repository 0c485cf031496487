"""/v1/audio/transcriptions, which is a chat about one sound."""

import grpc
import openai
import pytest

from harness import Server, models, text_part
from harness.pictures import card
from harness.pictures import encode as encode_picture
from harness.rpc import protos
from harness.sounds import chord, encode, sound_part

ROUTE = "/v1/audio/transcriptions"
FILE = encode(chord(51))
SHORT = {"temperature": 0, "extra_body": {"max_tokens": 12}}


@pytest.fixture
def listener(serve):
    return serve(
        "-m", models.family("gemma").model, "--mmproj", models.audio("conformer"), "-c", 1024, "-np", 1, "-t", 1
    )


@pytest.fixture
def transcriptions(listener):
    return openai.OpenAI(base_url=f"{listener.url}/v1", api_key="none").audio.transcriptions


def as_chat(server, instruction):
    reply = server.chat([{"role": "user", "content": [text_part(instruction), sound_part(FILE)]}])
    assert reply.text
    return reply


@pytest.mark.parametrize(
    ("fields", "instruction"),
    [({}, "Transcribe audio to text"), ({"prompt": "1984", "language": "de"}, "1984 (language: de)")],
)
def test_the_sdk_and_grpc_get_the_reply_to_llama_servers_prompt(listener, transcriptions, fields, instruction):
    reference = as_chat(listener, instruction)
    transcript = transcriptions.create(model="any", file=("a.wav", FILE), **fields, **SHORT)
    assert transcript.text == reference.text
    assert (transcript.usage.input_tokens, transcript.usage.output_tokens) == (reference.usage["prompt_tokens"], 12)
    api = protos()
    request = api.TranscribeRequest(file=FILE, **fields, options={"max_tokens": 12, "sampling": {"temperature": 0}})
    with grpc.insecure_channel(listener.grpc_address) as channel:
        assert api.InferenceStub(channel).Transcribe(request).content == reference.text


def test_it_streams_or_is_plain_text(listener, transcriptions):
    text = as_chat(listener, "Transcribe audio to text").text
    *deltas, done = transcriptions.create(model="any", file=FILE, stream=True, **SHORT)
    assert {delta.type for delta in deltas} == {"transcript.text.delta"} and done.type == "transcript.text.done"
    assert "".join(delta.delta for delta in deltas) == done.text == text
    assert transcriptions.create(model="any", file=FILE, response_format="text", **SHORT) == text


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        ({"files": {"file": b""}}, "file: the sound is empty"),
        ({"files": {"file": FILE[:30]}}, "file: cannot read the WAV sound"),
        ({"files": {"file": encode_picture(card())}}, "file: the sound is in no known format"),
        ({"files": {"sound": FILE[:4]}}, "file is required"),
        ({"files": {"file": FILE}, "data": {"response_format": "srt"}}, "response_format must be json or text"),
        ({"files": {"file": FILE}, "data": {"temperature": "warm"}}, "temperature must be a number"),
        ({"files": {"file": FILE}, "data": {f"field{n}": "" for n in range(300)}}, "more fields than the limit"),
        ({"data": b"{}"}, "must be multipart/form-data"),
        ({"data": b"--a\r\nContent-Dis", "headers": {"Content-Type": "multipart/form-data; boundary=a"}}, "valid form"),
    ],
)
def test_a_wrong_request_gets_a_400_that_names_the_cause(listener, request_, cause):
    response = listener.post(ROUTE, **request_)
    assert response.status_code == 400 and cause in response.json()["error"]["message"], response.text


def test_a_router_takes_the_model_from_the_form(listener, tmp_path):
    (tmp_path / "ears").mkdir()
    (tmp_path / "ears/model.gguf").symlink_to(models.family("gemma").model)
    (tmp_path / "ears/mmproj.gguf").symlink_to(models.audio("conformer"))
    with Server("--models-dir", tmp_path, "-c", 1024, "-np", 1, "-t", 1) as router:
        client = openai.OpenAI(base_url=f"{router.url}/v1", api_key="none")
        transcript = client.audio.transcriptions.create(model="ears", file=FILE, **SHORT)
        assert transcript.text == as_chat(listener, "Transcribe audio to text").text
        with pytest.raises(openai.BadRequestError, match="eyes"):
            client.audio.transcriptions.create(model="eyes", file=FILE, **SHORT)


def test_a_model_that_cannot_hear_says_so(serve_tiny):
    response = serve_tiny().post("/audio/transcriptions", files={"file": FILE})
    assert response.status_code == 501 and "audio encoder" in response.text
