"""The log's line for each request."""

import re
import time

import grpc
import pytest

from harness import Server, models, run_sublet, user, wait_until
from harness.chat import chat_body, events
from harness.pictures import noise
from harness.rpc import protos

SECRET, KEY = "swordfish", "key-0f-the-caller"
WITH_KEY = {"X-Api-Key": KEY}
CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def log_file(tmp_path_factory):
    (path := tmp_path_factory.mktemp("log") / "sublet.log").write_text("from an earlier run\n")
    return path


@pytest.fixture(scope="module")
def logger(log_file):
    flags = ("-c", 8192, "-np", 1, "-t", 1, "-ub", 32, "--image-max-tokens", 16, "--api-key", KEY, "--embeddings")
    with Server(*models.tiny().flags, *flags, "--pooling", "mean", "--log-file", log_file) as server:
        yield server
    assert SECRET not in server.log and KEY not in server.log


def lines_of(server, action):
    """What `action` gives, and the lines that it adds."""
    before = len(server.log)
    result = action()
    wait_until(lambda: " after " in server.log[before:], "a request has ended")
    return result, re.findall(r"#\d+ (.*)", server.log[before:])


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_has_one_line_with_the_figures_that_its_caller_gets(logger, stream):
    def ask():
        response = logger.post(CHAT, chat_body([user(SECRET, noise(int(stream)))], stream=stream), headers=WITH_KEY)
        assert "prompt_progress" not in response.text
        return (list(events(response))[-2] if stream else response.json())["timings"]

    timings, [line] = lines_of(logger, ask)
    pattern = (
        r'POST /v1/chat/completions "model.gguf": prompt \d+ tokens, cached (\d+), prefill (\d+) at (\S+) tok/s, '
        r"decode (\d+) at (\S+) tok/s, drafts accepted (\d+) of (\d+) \(\d+%\), encode \S+s, swap \S+s; max tokens"
    )
    names = "cache_n prompt_n prompt_per_second predicted_n predicted_per_second draft_n_accepted draft_n"
    figures = [float(figure) for figure in re.match(pattern, line).groups()]
    assert figures == pytest.approx([timings[name] for name in names.split()], rel=0.01, abs=0.06)


@pytest.mark.parametrize(
    ("path", "body", "headers", "words"),
    [
        (CHAT, chat_body(SECRET), {"X-Api-Key": SECRET}, "refused with 401 Unauthorized"),
        (CHAT, chat_body([{"role": SECRET, "content": SECRET}]), WITH_KEY, "refused with 400 Bad Request"),
        ("/completion", {"prompt": [5] * 9000}, WITH_KEY, "(prompt 9000 tokens, context 8192)"),
        (f"/{SECRET}", {}, WITH_KEY, "POST (no such route): refused with 404"),
        ("/tokenize", {"content": SECRET}, WITH_KEY, "POST /tokenize: answered"),
        ("/v1/embeddings", {"input": [[5] * 7, [6] * 4]}, WITH_KEY, "prefill 11 tokens; answered"),
    ],
)
def test_any_other_request_has_one_line_too(logger, path, body, headers, words):
    _, [line] = lines_of(logger, lambda: (logger.health(), logger.post(path, body, headers=headers)))
    assert words in line


def test_a_part_s_type_cannot_flood_the_log(logger):
    history = [{"role": "user", "content": [{"type": "x" * 5000}]}, {"role": "assistant", "content": "Ah"}, user("Hi")]
    lines_of(logger, lambda: logger.post(CHAT, chat_body(history), headers=WITH_KEY))
    assert "a note to the model" in logger.log and "x" * 100 not in logger.log


def test_grpc_calls_have_lines_too(logger):
    request = protos().CompletionRequest(prompt=[{"text": SECRET}], options={"max_tokens": 3})
    with grpc.insecure_channel(logger.grpc_address) as channel:
        complete = protos().InferenceStub(channel).Complete
        _, [answered] = lines_of(logger, lambda: complete(request, metadata=[("x-api-key", KEY)]))
        _, [refused] = lines_of(logger, lambda: complete.future(request).exception())
    assert answered.startswith("gRPC /sublet.v1.Inference/Complete") and "decode 3" in answered
    assert "refused with Unauthenticated" in refused


def test_a_long_prompt_shows_progress_and_a_client_that_leaves_is_noted(logger):
    def ask():
        body = {"prompt": [7] * 4000, "stream": True, "return_progress": True, "ignore_eos": True}
        with logger.post("/completion", body, headers=WITH_KEY, stream=True) as response:
            chunks, decoder = events(response), logger.services()["decoder"]
            next(chunks)
            decoder.suspend()
            time.sleep(2.1)
            decoder.resume()
            wait_until(lambda: "prefill at" in logger.log, "progress is logged")

    _, [first, *_, last] = lines_of(logger, ask)
    assert re.fullmatch(r"POST /completion: prefill at \d+%, \d+ of 4000 tokens at \S+ tok/s", first)
    assert "prompt 4000 tokens" in last and "the client left" in last


def test_the_log_file_gets_the_lines_of_every_process_and_the_error_that_ends_a_start(logger, log_file, tmp_path):
    text = log_file.read_text()
    assert text.startswith("from an earlier run\n")
    assert all(words in text for words in ("listening on", "all services are ready", "own runner"))
    done = run_sublet("-m", "absent.gguf", "--log-file", tmp_path / "other.log")
    assert (tmp_path / "other.log").read_text() == done.stderr and "absent.gguf" in done.stderr
    assert "--log-file" in run_sublet("-m", "absent.gguf", "--log-file", tmp_path).stderr
