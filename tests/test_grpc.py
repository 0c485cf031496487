"""The public gRPC service, through grpcio."""

import json
import subprocess
import sys

import grpc
import pytest
from google.protobuf import descriptor_pool, json_format, message_factory
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from harness import Server, scripted, user, wait_until
from harness.cache import ROOT
from harness.pictures import card, encode, noise
from harness.rpc import protos
from harness.scripted import PAINT
from harness.server import PATIENCE

Health = health_pb2.HealthCheckResponse


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server.grpc_address) as channel:
        yield channel


@pytest.fixture
def stub(channel):
    return protos().InferenceStub(channel)


def chat(*parts, **options):
    content = [{"text": part} if isinstance(part, str) else {"image": part} for part in parts]
    options = {"max_tokens": 12, "sampling": {"temperature": 0}, "cache_prompt": False} | options
    return protos().ChatRequest(messages=[{"role": "ROLE_USER", "content": content}], options=options)


def test_a_reply_equals_the_one_over_http(server, stub):
    picture = encode(noise(7201))
    reply = stub.Chat(chat("What is", picture, logprobs=3))
    http = server.chat([user("What is", picture)], cache_prompt=False)
    assert reply.content == http.text
    assert [token.chosen.logprob for token in reply.tokens] == pytest.approx([t["logprob"] for t in http.logprobs])
    assert {len(token.alternatives) for token in reply.tokens} == {3}
    assert reply.summary.finish == protos().FINISH_MAX_TOKENS
    timings = reply.summary.timings
    assert (timings.read_tokens, timings.generated_tokens) == (http.usage["prompt_tokens"], 12)
    assert timings.drafted_tokens > 0 and timings.encode.encode_ms > 0


def test_a_stream_is_accepted_then_grows_then_ends(stub):
    request = chat("Tell me about", encode(card()))
    first, *deltas, last = stub.StreamChat(request)
    assert first.accepted.prompt_tokens == stub.ApplyTemplate(request).tokens == last.done.timings.read_tokens
    assert len(deltas) > 1
    assert "".join(event.delta.content for event in deltas) == stub.Chat(request).content


def test_a_rendered_prompt_continues_as_its_chat_does(stub):
    request = chat("Hello", logprobs=0)
    text = stub.ApplyTemplate(request).text
    tokens = stub.Tokenize(protos().TokenizeRequest(text=text, parse_special=True)).tokens
    assert stub.Detokenize(protos().DetokenizeRequest(tokens=tokens)).text == text
    expected = list(stub.Chat(request).tokens)
    for part in {"text": text}, {"tokens": {"ids": tokens}}:
        completion = protos().CompletionRequest(prompt=[part], options=request.options)
        assert list(stub.Complete(completion).tokens) == expected
        assert [token for event in stub.StreamComplete(completion) for token in event.delta.tokens] == expected


def test_a_tool_round_trip_gives_the_prompt_of_the_same_chat_over_http(qwen):
    function, steer = PAINT["function"], scripted.options(("thought", "call"))["logit_bias"]
    biases = {"items": [{"token": int(token), "bias": bias} for token, bias in steer.items()]}
    request = chat("Paint it.", max_tokens=100, sampling={"temperature": 0, "logit_bias": biases})
    request.tools.add(
        name="paint", description=function["description"], parameters_json=json.dumps(function["parameters"])
    )
    with grpc.insecure_channel(qwen.grpc_address) as channel:
        stub = protos().InferenceStub(channel)
        reply = stub.Chat(request)
        (call,) = reply.tool_calls
        assert (call.name, json.loads(call.arguments_json)) == ("paint", {"colour": "red", "coats": 2})
        assert reply.summary.finish == protos().FINISH_TOOL_CALLS
        request.messages.add(role="ROLE_ASSISTANT", reasoning=reply.reasoning, tool_calls=[call])
        request.messages.add(role="ROLE_TOOL", tool_call_id=call.id, content=[{"text": "now dry"}])
        prompt = stub.ApplyTemplate(request).text
        assert stub.Chat(request).summary.timings.generated_tokens > 0

    called = {"id": call.id, "function": {"name": call.name, "arguments": call.arguments_json}}
    answer = {"role": "assistant", "reasoning_content": reply.reasoning, "tool_calls": [called]}
    result = {"role": "tool", "tool_call_id": call.id, "content": "now dry"}
    assert "now dry" in prompt
    assert prompt == scripted.rendered(qwen, [user("Paint it."), answer, result], tools=[PAINT])


def test_a_schema_is_enforced(stub):
    reply = stub.Chat(chat("Pick", json_schema=json.dumps({"enum": ["red", "blue"]}), max_tokens=200))
    assert json.loads(reply.content) in ("red", "blue")


@pytest.mark.parametrize(
    ("parts", "options", "cause"),
    [
        (["Look", encode(card())[:60]], {}, "messages[0].content[1]: "),
        (["x" * 5000], {}, "4096"),
        (["Hi"], {"json_schema": "{"}, "options.json_schema is not JSON"),
        (["Hi"], {"sampling": {"temperature": float("nan")}}, "temperature must be a finite number"),
        (["Hi"], {"sampling": {"samplers": {"items": ["best"]}}}, "samplers"),
    ],
    ids=["broken picture", "too long", "bad schema", "not a number", "unknown sampler"],
)
def test_bad_input_gets_invalid_argument_and_the_next_request_works(stub, parts, options, cause):
    for call in stub.Chat, lambda request: next(stub.StreamChat(request)):
        with pytest.raises(grpc.RpcError) as refusal:
            call(chat(*parts, **options))
        assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
        assert cause in refusal.value.details()
    assert stub.Chat(chat("Hi")).summary.timings.generated_tokens == 12


def test_too_long_a_prompt_has_both_sizes_in_its_trailers(stub):
    request = chat("x" * 5000)
    with pytest.raises(grpc.RpcError) as refusal:
        stub.Chat(request)
    trailers = dict(refusal.value.trailing_metadata())
    assert int(trailers["sublet-prompt-tokens"]) == stub.ApplyTemplate(request).tokens
    assert int(trailers["sublet-context-tokens"]) == 4096


def test_a_picture_past_grpc_s_usual_4_mib_is_taken(stub):
    picture = encode(noise(7202, (1400, 1400)), "BMP")
    assert len(picture) > 5 << 20
    assert stub.Chat(chat(picture)).summary.timings.encode.encode_ms > 0


def test_cancelling_a_call_frees_its_slot(stub):
    def slot():
        return stub.GetStatus(protos().GetStatusRequest()).slots[0]

    call = stub.StreamChat(chat("Go on", max_tokens=4000))
    next(event for event in call if event.HasField("delta"))
    call.cancel()
    wait_until(lambda: not slot().busy, "the slot is free")
    assert slot().generated_tokens < 4000


def test_a_client_with_no_proto_file_can_call_by_reflection(channel):
    database = ProtoReflectionDescriptorDatabase(channel)
    assert [name for name in database.get_services() if name.startswith("sublet")] == ["sublet.v1.Inference"]
    method = descriptor_pool.DescriptorPool(database).FindMethodByName("sublet.v1.Inference.GetModel")
    answer = message_factory.GetMessageClass(method.output_type)
    model = json_format.MessageToDict(answer.FromString(channel.unary_unary("/sublet.v1.Inference/GetModel")(b"")))
    assert (model["name"], model["context"], model["vision"]) == ("model.gguf", 4096, True)


def test_reflection_also_answers_under_its_v1_name(channel):
    # Both versions have the same messages.
    call = channel.stream_stream("/grpc.reflection.v1.ServerReflection/ServerReflectionInfo")
    (answer,) = call(iter([reflection_pb2.ServerReflectionRequest(list_services="*").SerializeToString()]))
    services = reflection_pb2.ServerReflectionResponse.FromString(answer).list_services_response.service
    assert {"sublet.v1.Inference", "grpc.health.v1.Health"} <= {service.name for service in services}


def test_health_knows_its_services(channel):
    check = health_pb2_grpc.HealthStub(channel).Check
    for name in "", "sublet.v1.Inference":
        assert check(health_pb2.HealthCheckRequest(service=name)).status == Health.SERVING
    with pytest.raises(grpc.RpcError) as refusal:
        check(health_pb2.HealthCheckRequest(service="other"))
    assert refusal.value.code() == grpc.StatusCode.NOT_FOUND


def test_a_health_watch_follows_the_decoder_s_death_and_return(small_flags):
    with Server(*small_flags) as server, grpc.insecure_channel(server.grpc_address) as channel:
        watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest(), timeout=PATIENCE)
        assert next(watch).status == Health.SERVING
        decoder = server.services()["decoder"]
        # Frozen first, since a restart could fit between two looks.
        decoder.suspend()
        assert next(watch).status == Health.NOT_SERVING
        assert "the decoder" in server.get("/health").json()["error"]["message"]
        decoder.kill()
        assert next(watch).status == Health.SERVING


def test_the_documented_example_prints_a_reply(server, stub, tmp_path):
    (tmp_path / "card.png").write_bytes(encode(card()))
    command = [sys.executable, ROOT / "proto/example.py", tmp_path / "card.png", "What is it?", server.grpc_address]
    printed = subprocess.run(command, capture_output=True, check=True, cwd=tmp_path, timeout=PATIENCE).stdout.decode()
    expected = stub.Chat(chat(encode(card()), "What is it?", max_tokens=4)).content
    assert expected and printed.startswith(expected.rstrip("\ufffd"))
