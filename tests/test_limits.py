"""Past each limit comes a refusal that names it, from services whose memory is capped, and which all live on."""

import contextlib
import json
import resource

import grpc
import pytest

from harness import Server, models, scripted, user, wait_until
from harness.chat import chat_body
from harness.pictures import encode, noise, png_header
from harness.server import PATIENCE
from harness.usage import MIB, status_bytes

CHAT = "/v1/chat/completions"
QUEUE = 8
# What each service may take beyond its idle size. The cap counts address space too, of which the decoder reserves much:
# a stack of 256 MiB for templates, and tens of MiB, which ggml hardly touches, for each of 48 graphs.
ROOM = {"gateway": 512 * MIB, "encoder": 512 * MIB, "decoder": 2048 * MIB}


@pytest.fixture(scope="module")
def capped():
    sizes = ("-c", 4096, "-np", 1, "-t", 1, "--image-max-tokens", 16, "--max-queue", QUEUE)
    sizes += ("--chat-template-file", scripted.template(scripted.QWEN))
    with Server(*models.tiny().flags, *sizes) as server:
        server.chat([user(noise(0))])
        for name, process in server.services().items():
            cap = status_bytes(process, "VmData") + ROOM[name]
            process.rlimit(resource.RLIMIT_DATA, (cap, cap))
        yield server


@pytest.fixture
def server(capped):
    services = capped.services()
    yield capped
    assert capped.chat([user(noise(1))]).drafted > 0
    assert capped.services() == services, capped.log


def nested(depth):
    schema = {"type": "string"}
    for _ in range(depth):
        schema = {"type": "array", "items": schema}
    return schema


def body(messages="Hi", **fields):
    return lambda: json.dumps(chat_body(messages, **fields)).encode()


def optional_properties(count):
    return {"type": "object", "properties": {f"p{n}": {"type": "string"} for n in range(count)}}


def read_again_and_again(schema):
    """Every alternative is read together with the rest of the schema."""
    return body(json_schema=schema | {"anyOf": [True] * 50_000})


HTTP = {
    "body": (lambda: (bytes(MIB) for _ in range(1024)), 413, "128 MiB"),
    "values": (lambda: b'{"a": [' + b"0," * 20_000_000 + b"0]}", 400, "2 million"),
    "JSON depth": (lambda: b'{"a": ' + b"[" * 10_000_000, 400, "limit of 100"),
    "schema depth": (body(json_schema=nested(70)), 400, "64"),
    "schema size": (body(json_schema=optional_properties(20_000)), 400, "too large"),
    "schema that holds itself": (body(json_schema={"oneOf": [{"$ref": "#"}] * 9, "$ref": "#"}), 400, "by itself"),
    "schema format": (read_again_and_again({"type": "string", "format": "x" * MIB}), 400, "too large"),
    "schema required": (read_again_and_again({"required": ["a"] * 100_000}), 400, "too large"),
    "schema types": (read_again_and_again({"type": ["null"] * 100_000}), 400, "too large"),
    "grammar size": (body(grammar="root ::= " + '"a" ' * 1_100_000), 400, "4 MiB"),
    "grammar depth": (body(grammar="root ::= " + "(" * 1_000_000), 400, "200"),
    "pictures": (body([user(*[png_header(8000, 8000)] * 257)]), 400, "256"),
    "pixels": (body([user(png_header(60_000, 60_000))]), 400, "limit"),
    "side": (body([user(png_header(100_000, 1))]), 400, "limit"),
    "messages": (body([user("Hi")] * 4097), 400, "more messages"),
    "prompt": (body("a b " * 250_000), 400, "context"),
    "one word": (body("a" * 10_000_000), 400, "context"),
    "stop strings": (body(stop=[str(n) for n in range(1025)]), 400, "1024"),
    "stop length": (body(stop=["x" * 4097]), 400, "4096"),
    "breakers": (body(dry_multiplier=1, dry_sequence_breakers=[str(n) for n in range(65)]), 400, "64"),
    "replies": (body(n=1_000_000), 400, "32"),
    "alternatives": (body(top_logprobs=1001), 400, "1000"),
}


@pytest.mark.parametrize("limit", HTTP)
def test_a_request_past_a_limit_is_refused_by_name(server, limit):
    make, status, words = HTTP[limit]
    response = server.post(CHAT, data=make())
    assert response.status_code == status and words in response.json()["error"]["message"], response.text


def test_more_inputs_to_embed_than_the_limit_are_refused(server):
    response = server.post("/v1/embeddings", {"input": ["a"] * 2049})
    assert response.status_code == 400 and "2048" in response.text


def test_a_longer_text_to_tokenize_than_the_limit_is_refused(server):
    response = server.post("/tokenize", {"content": "a" * (8 * MIB + 1)})
    assert response.status_code == 400 and "8 MiB" in response.text


def test_the_pieces_of_a_long_text_fit_in_the_cap_and_their_memory_goes_back(server):
    gateway, text = server.services()["gateway"], "é " * 700_000
    idle = status_bytes(gateway, "VmRSS")
    tokens = server.post("/tokenize", {"content": text, "with_pieces": True}).json()["tokens"]
    pieces = (token["piece"] for token in tokens)
    assert b"".join(piece.encode() if isinstance(piece, str) else bytes(piece) for piece in pieces) == text.encode()
    wait_until(lambda: status_bytes(gateway, "VmRSS") < idle + 16 * MIB, "the gateway is small again", 30)


def test_a_reply_with_more_logprobs_than_the_limit_ends_in_a_refusal_and_its_memory_goes_back(server):
    gateway = server.services()["gateway"]
    idle = status_bytes(gateway, "VmRSS")
    response = server.try_chat("Hi", n=2, max_tokens=2100, top_logprobs=1000)
    assert response.status_code == 400 and "4000000" in response.text
    wait_until(lambda: status_bytes(gateway, "VmRSS") < idle + 32 * MIB, "the gateway is small again", 30)


def test_choices_whose_copies_of_a_picture_would_pass_the_limit_on_memory_are_refused(server):
    response = server.try_chat([user(encode(noise(2)).ljust(40 * MIB, b"\0"))], n=32)
    assert response.status_code == 400 and "1 GiB" in response.text


def test_streams_that_wait_for_a_slot_count_against_the_limit_on_all_bodies(serve_small):
    server = serve_small()
    large = json.dumps(chat_body("Wait", stream=True, user="x" * 120 * MIB)).encode()
    with contextlib.ExitStack() as streams:
        for _ in range(20):
            streams.enter_context(server.try_chat("Go on", max_tokens=4000, stream=True))
        flood = [streams.enter_context(server.post(CHAT, data=large, stream=True)) for _ in range(9)]
        assert [response.status_code for response in flood] == [200] * 8 + [429]
    wait_until(lambda: server.post(CHAT, data=large).status_code == 200, "there is room again")


def test_a_flood_fills_the_queue_and_the_rest_is_told_to_come_back(server):
    with contextlib.ExitStack() as streams:
        flood = [
            streams.enter_context(server.try_chat("Go on", max_tokens=4000, stream=True)) for _ in range(4 * QUEUE)
        ]
        assert [response.status_code for response in flood[:QUEUE]] == [200] * QUEUE
        assert {response.headers["Retry-After"] for response in flood if response.status_code != 200} == {"1"}
        assert {response.status_code for response in flood} == {200, 429}
    wait_until(lambda: server.try_chat("Room again").status_code == 200, "the queue has room")


def delimited(field, content):
    """A protobuf field with a length, written by hand: the real classes would take gigabytes here too."""
    length = bytes(len(content) >> shift & 0x7F | (shift < 28) << 7 for shift in range(0, 35, 7))
    return bytes([field << 3 | 2]) + length + content


TOO_MANY = "more than 2 million values, so the request exceeds the available context size"
GRPC = {
    "bytes": ("Tokenize", lambda: delimited(1, bytes(129 * MIB)), "128 MiB, so the request exceeds the available"),
    "form": ("Chat", lambda: b"\xff" * 3_000_000, "malformed"),
    "messages": ("Chat", lambda: b"\x0a\x00" * 30_000_000, TOO_MANY),
    "parts of one message": ("StreamChat", lambda: delimited(1, b"\x12\x00" * 30_000_000), TOO_MANY),
    "token ids": ("Detokenize", lambda: delimited(1, bytes(2_000_001)), TOO_MANY),
}


@pytest.mark.parametrize("limit", GRPC)
def test_a_grpc_message_past_a_limit_is_refused_by_name(server, limit):
    method, make, words = GRPC[limit]
    with grpc.insecure_channel(server.grpc_address) as channel, pytest.raises(grpc.RpcError) as refusal:
        channel.unary_unary(f"/sublet.v1.Inference/{method}")(make(), timeout=PATIENCE)
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT and words in refusal.value.details()
