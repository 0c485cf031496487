"""Chat completions, models and health over HTTP: their shapes, and what bad input gets."""

import codecs
import json
import signal
import socket

import pytest

from harness import Reply, Server, run_sublet, same_result, user, wait_until
from harness.chat import chat_body, events
from harness.pictures import card, encode, noise
from harness.server import free_ports

CHAT = "/v1/chat/completions"
TIMINGS = {"cache_n"} | {
    f"{phase}_{figure}" for phase in ("prompt", "predicted") for figure in ("n", "ms", "per_token_ms", "per_second")
}
LEASE_TIMINGS = {"encode_ms", "lease_wait_ms", "lease_in_ms", "lease_out_ms"}


def refusal(server, response, status=400):
    """The error object of a refused request, after which the server must still work."""
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error["code"] == status
    assert server.chat("Still there?", max_tokens=2).usage["completion_tokens"] == 2
    return error


def test_a_reply_has_openai_s_shape_with_llama_server_s_timings(server):
    reply = server.chat("Hello")
    assert (reply.body["object"], reply.body["model"]) == ("chat.completion", "model.gguf")
    assert reply.body["choices"][0]["message"]["role"] == "assistant"
    assert reply.finish_reason == "length"
    assert [len(entry["top_logprobs"]) for entry in reply.logprobs] == [3] * 12
    assert b"".join(bytes(entry["bytes"]) for entry in reply.logprobs).decode(errors="replace") == reply.text
    assert reply.timings.keys() == TIMINGS | {"draft_n", "draft_n_accepted"}
    prompt = reply.timings["cache_n"] + reply.timings["prompt_n"]
    assert reply.usage == {
        "prompt_tokens": prompt,
        "completion_tokens": 12,
        "total_tokens": prompt + 12,
        "prompt_tokens_details": {"cached_tokens": reply.timings["cache_n"]},
    }


def test_lease_timings_come_only_with_a_picture_that_was_encoded(server):
    messages = [user("What is this?", noise(7101))]
    first, again = server.chat(messages), server.chat(messages)
    assert first.timings.keys() >= LEASE_TIMINGS
    assert first.timings["encode_ms"] > 0
    assert not again.timings.keys() & LEASE_TIMINGS
    assert again.usage["prompt_tokens"] == first.usage["prompt_tokens"]


def test_a_stream_opens_with_the_role_and_ends_with_the_reason_then_the_usage(server):
    messages = [user("Tell a long story about", card())]
    chunks = server.chunks(messages, max_tokens=None, max_completion_tokens=5)
    first, *middle, ending, last = chunks
    assert {(chunk["id"], chunk["object"]) for chunk in chunks} == {(first["id"], "chat.completion.chunk")}
    assert first["choices"][0]["delta"] == {"role": "assistant", "content": None}
    assert all(chunk["choices"][0]["finish_reason"] is None for chunk in [first, *middle])
    assert ending["choices"] == [{"index": 0, "delta": {}, "finish_reason": "length"}]
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 5)
    same_result(Reply.of_chunks(chunks), server.chat(messages, max_tokens=5))


def test_a_stream_without_usage_still_ends_with_timings(server):
    chunks = server.chunks("Hello", stream_options=None)
    assert not any("usage" in chunk for chunk in chunks)
    assert [chunk for chunk in chunks if "timings" in chunk] == chunks[-1:]


def test_progress_and_running_timings_are_sent_when_asked_for(server):
    chunks = server.chunks("x" * 700, return_progress=True, timings_per_token=True, cache_prompt=False)
    progress = [chunk["prompt_progress"] for chunk in chunks if "prompt_progress" in chunk]
    assert progress[-1]["processed"] == progress[-1]["total"] == chunks[-1]["usage"]["prompt_tokens"]
    counts = [chunk["timings"]["predicted_n"] for chunk in chunks if "timings" in chunk]
    assert counts == sorted(counts) and counts[0] < counts[-1] == 12


def test_several_choices_differ_repeat_with_their_seed_and_count_the_prompt_once(server):
    fields = {"n": 3, "seed": 5, "temperature": 5, "top_k": 0, "top_p": 1, "min_p": 0, "cache_prompt": False}
    body = server.chat("Hello", **fields).body
    texts = [choice["message"]["content"] for choice in body["choices"]]
    assert [choice["index"] for choice in body["choices"]] == [0, 1, 2]
    assert len(set(texts)) == 3
    assert body["usage"]["completion_tokens"] == 36
    assert body["usage"]["prompt_tokens"] == server.chat("Hello").usage["prompt_tokens"]

    streamed = ["", "", ""]
    for chunk in server.chunks("Hello", **fields):
        for choice in chunk["choices"]:
            streamed[choice["index"]] += choice["delta"].get("content") or ""
    assert streamed == texts


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"messages": [', "not valid JSON"),
        (b"[1]", "must be a JSON object"),
        ('{"messages": "café"}'.encode("cp1252"), "not UTF-8"),
        (b'{"a": ' + b"[" * 100_000, "nested past the limit of 100"),
    ],
    ids=["empty", "cut off", "an array", "a legacy code page", "too deep"],
)
def test_bad_json_gets_a_400_that_names_the_cause(server, body, cause):
    error = refusal(server, server.post(CHAT, data=body))
    assert error["type"] == "invalid_request_error"
    assert cause in error["message"]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": None}, "messages is required"),
        ({"messages": []}, "messages must not be empty"),
        ({"messages": ["hi"]}, "messages[0] must be an object"),
        ({"messages": [{"role": "user"}]}, "messages[0].content is required"),
        ({"messages": [{"role": "robot", "content": "hi"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": 5}]}]}, "messages[0].content[0].text"),
        ({"messages": [{"role": "user", "content": [{"type": "hologram"}]}]}, "content[0]: a part of the type"),
        ({"temperature": "hot"}, "temperature must be a number"),
        ({"top_k": 1.5}, "top_k must be an integer"),
        ({"max_tokens": -2}, "max_tokens"),
        ({"stream": "yes"}, "stream must be true or false"),
        ({"stream_options": {"include_usage": 1}}, "stream_options.include_usage"),
        ({"stop": ["a", 1]}, "stop[1]"),
        ({"n": 0}, "n must be at least 1"),
        ({"n": 33}, "limit is 32"),
        ({"logprobs": False}, "top_logprobs needs logprobs"),
        ({"top_logprobs": 1001}, "to 1000"),
        ({"logit_bias": {"5": "up"}}, "logit_bias.5"),
        ({"mirostat": 3}, "mirostat"),
        ({"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name"),
        ({"tool_choice": {"type": "function", "function": {"name": "sand"}}}, '"sand", which is not among the tools'),
        ({"response_format": {"type": "sound"}}, "response_format.type"),
        ({"json_schema": {}, "grammar": 'root ::= "a"'}, "grammar cannot be used together"),
        ({"chat_template_kwargs": {"enable_thinking": "false"}}, "chat_template_kwargs.enable_thinking"),
    ],
)
def test_a_wrong_field_gets_a_400_that_names_it(server, fields, named):
    assert named in refusal(server, server.post(CHAT, chat_body("Hello") | fields))["message"]


def test_nulls_unknown_fields_and_whole_numbers_written_as_reals_change_nothing(server):
    nulls = dict.fromkeys(["tools", "tool_choice", "stop", "seed", "response_format", "stream", "stream_options", "n"])
    response = server.post(CHAT, chat_body("Hello") | nulls | {"max_tokens": 12.0, "model": "gpt", "colour": [1]})
    same_result(Reply.of(response.json()), server.chat("Hello"))


@pytest.mark.parametrize("stream", [False, True])
def test_a_broken_picture_gets_a_400_that_names_its_place(server, stream):
    messages = [user("Hello"), {"role": "assistant", "content": "Hi"}, user(card(), "and", encode(card())[:60])]
    assert refusal(server, server.try_chat(messages, stream=stream))["message"].startswith("messages[2].content[2]: ")
    assert server.chat([user(card())]).drafted > 0


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "parts", [["x" * 4096], ["x" * 3900, card(), card(), card(), card()]], ids=["text", "pictures"]
)
def test_too_long_a_prompt_gets_a_400_with_both_sizes_before_any_stream(server, stream, parts):
    error = refusal(server, server.try_chat([user(*parts)], stream=stream))
    counted = server.post(f"{CHAT}/input_tokens", {"messages": [user(*parts)]}).json()["input_tokens"]
    assert (error["type"], error["n_ctx"], error["n_prompt_tokens"]) == ("exceed_context_size_error", 4096, counted)
    assert f"{counted} tokens" in error["message"] and "4096" in error["message"]


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
    ],
)
def test_a_body_saved_on_windows_in_any_script_gives_the_same_result(server, mark, encoding):
    text = "Grüße, 你好, مرحبا, नमस्ते 🦩"
    saved = json.dumps(chat_body(text), ensure_ascii=False, indent=2).replace("\n", "\r\n") + "\r\n"
    # What curl sends for `-d @file`.
    options = {"data": mark + saved.encode(encoding), "headers": {"Content-Type": "application/x-www-form-urlencoded"}}
    assert text in server.post("/apply-template", **options).json()["prompt"]
    same_result(Reply.of(server.post(CHAT, **options).json()), server.chat(text))


def test_unknown_routes_and_methods_get_error_objects(server):
    assert refusal(server, server.get("/v1/nothing"), 404)["type"] == "not_found_error"
    assert "does not take GET" in refusal(server, server.get(CHAT), 405)["message"]


@pytest.mark.parametrize("path", ["/v1/models", "/models"])
def test_the_model_list_describes_the_loaded_model(server, path):
    body = server.get(path).json()
    (model,) = body["data"]
    assert (model["id"], model["object"], model["meta"]["n_ctx"]) == ("model.gguf", "model", 4096)
    assert "multimodal" in body["models"][0]["capabilities"]


def test_health_and_requests_get_a_503_that_names_the_missing_services(small_flags, tmp_path):
    gateway = Server("gateway", *small_flags, "--sockets", tmp_path)
    try:
        assert wait_until(gateway.health, "the gateway listens") == 503
        error = gateway.get("/health").json()["error"]
        assert error["type"] == "unavailable_error"
        assert "decoder" in error["message"] and "encoder" in error["message"]
        response = gateway.try_chat("Hello", stream=True)
        assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
    finally:
        gateway.stop()


def test_a_server_without_an_encoder_refuses_pictures_and_names_the_flag(small):
    with Server("-m", small.model, "-c", 512, "-t", 1, "--alias", "first,second", "--no-slots") as server:
        assert "--mmproj" in refusal(server, server.try_chat([user(card())]))["message"]
        assert server.chat("Hello").body["model"] == "first"
        assert server.get("/v1/models").json()["data"][0]["aliases"] == ["first", "second"]
        assert server.get("/props").json()["modalities"]["vision"] is False
        assert refusal(server, server.get("/slots"), 501)["type"] == "not_supported_error"


def test_a_port_in_use_is_one_clear_line(small_flags):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = run_sublet(*small_flags, "--port", free_ports(1)[0], "--grpc-port", port)
    assert result.returncode != 0
    assert result.stderr.count(f"port {port} on 127.0.0.1 is in use; choose another with --grpc-port") == 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_slot(server, stream):
    def slot():
        return server.get("/slots").json()[0]

    body = json.dumps(chat_body("Go on", max_tokens=4000, stream=stream)).encode()
    with socket.create_connection(("127.0.0.1", server.port)) as client:
        client.sendall(
            b"POST %b HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % (CHAT.encode(), len(body))
        )
        client.sendall(body)
        wait_until(lambda: slot()["is_processing"], "the reply runs")
    wait_until(lambda: not slot()["is_processing"], "the slot is free")
    assert slot()["next_token"][0]["n_decoded"] < 4000


def test_a_fault_in_mid_stream_is_sent_as_an_error_event(small_flags):
    with Server(*small_flags) as server, server.try_chat("Go on", max_tokens=4000, stream=True) as response:
        stream = events(response)
        next(stream)
        server.services()["decoder"].kill()
        *_, last = stream
        assert (last["error"]["code"], last["error"]["type"]) == (503, "unavailable_error")
        assert "decoder" in last["error"]["message"]


def test_a_picture_waits_for_an_encoder_that_is_being_restarted(small_flags):
    with Server(*small_flags) as server:
        server.services()["encoder"].kill()
        assert server.chat([user(card())]).timings["encode_ms"] > 0


def test_requests_in_a_frozen_decoder_fail_even_with_no_launcher_to_kill_it(small, tmp_path):
    flags = ("-m", small.model, "-c", 4096, "-t", 1, "--sockets", tmp_path)
    decoder = Server("decoder", *flags)
    try:
        with Server("gateway", *flags) as gateway, gateway.try_chat("Go on", max_tokens=4000, stream=True) as response:
            stream = events(response)
            next(stream)
            decoder.process.send_signal(signal.SIGSTOP)
            *_, last = stream
            assert last["error"]["type"] == "unavailable_error"
            assert gateway.get("/health").json()["error"]["message"] == "the decoder does not answer"
    finally:
        decoder.process.kill()
        decoder.process.wait()
