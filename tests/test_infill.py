"""`/infill`, and the fields that editors' plug-ins send with it."""

import grpc
import pytest

from harness import Server, models
from harness.chat import events
from harness.rpc import protos
from models.parrot import Parrot
from models.scripted import IDS, only

GAP = {"input_prefix": "def f():\n", "prompt": "    return", "input_suffix": "\nf()"}
EXTRA = [{"filename": "a.py", "text": "A = 1\n"}, {"text": "B = 2\n"}]
HEAD = "<|repo_name|>myproject\n<|file_sep|>a.py\nA = 1\n<|file_sep|>tmp\nB = 2\n<|file_sep|>filename\n"
PREFIX, SUFFIX, MIDDLE = "<|fim_prefix|>def f():\n    return", "<|fim_suffix|>\nf()", "<|fim_middle|>"
GREEDY = {"n_predict": 8, "temperature": 0}


@pytest.fixture
def serve_coder(serve):
    return lambda *flags: serve("-m", models.specialist("coder"), "-c", 512, "-b", 128, "-t", 1, *flags)


def fill(server, **fields):
    response = server.post("/infill", GAP | GREEDY | fields)
    assert response.status_code == 200, response.text
    return response.json()


def test_a_gap_is_filled_as_its_raw_prompt_is_completed_on_every_route(serve_coder):
    server = serve_coder()
    filled = fill(server, input_extra=EXTRA)
    assert filled["prompt"] == HEAD + PREFIX + SUFFIX + MIDDLE
    raw = server.post("/completion", {"prompt": filled["prompt"]} | GREEDY).json()
    assert (filled["content"], filled["tokens_evaluated"]) == (raw["content"], raw["tokens_evaluated"])
    assert len(filled["content"]) == 8 and raw["timings"]["cache_n"] > len("def f():")
    with server.post("/infill", GAP | GREEDY | {"input_extra": EXTRA, "stream": True}, stream=True) as response:
        assert "".join(event["content"] for event in events(response)) == filled["content"]
    texts = {key.removeprefix("input_"): text for key, text in GAP.items()}
    options = {"max_tokens": 8, "sampling": {"temperature": 0}}
    request = protos().InfillRequest(**texts, extra=[{"filename": "tmp"} | it for it in EXTRA], options=options)
    with grpc.insecure_channel(server.grpc_address) as channel:
        stub = protos().InferenceStub(channel)
        assert stub.Infill(request).content == filled["content"]
        assert "".join(event.delta.content for event in stub.StreamInfill(request)) == filled["content"]


def test_the_suffix_can_come_first(serve_coder):
    assert fill(serve_coder("--spm-infill"), input_extra=EXTRA)["prompt"] == HEAD + SUFFIX + PREFIX + MIDDLE


def test_long_files_are_cut_to_what_is_nearest_the_gap(serve_coder):
    far = "z" * 5_000_000
    files = [{"text": far}, {"text": far + "x" * 500}]
    filled = fill(serve_coder(), input_prefix=far + "p" * 96, input_suffix="s" * 20 + far, input_extra=files)
    own = f"<|fim_prefix|>{'p' * 96}    return<|fim_suffix|>{'s' * 20}{MIDDLE}"
    assert filled["prompt"] == f"{'x' * (512 - 130 - 10)}<|file_sep|>filename\n{own}"


def test_a_control_token_in_a_file_stays_text(serve_coder):
    server = serve_coder()
    for field in GAP:
        lengths = [fill(server, **{field: text})["tokens_evaluated"] for text in (MIDDLE, "x" * len(MIDDLE))]
        assert lengths[0] == lengths[1]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"input_suffix": None}, "input_suffix is required"),
        ({"input_extra": [{"filename": "a"}]}, "input_extra[0].text"),
        ({"prompt": "x" * 5_000_000}, "exceeds the available context size"),
        ({"samplers": ["infill", "top_k"]}, "must follow a top_k"),
    ],
)
def test_a_bad_request_is_refused_by_name(serve_coder, fields, words):
    response = serve_coder().post("/infill", GAP | fields)
    assert response.status_code == 400 and words in response.json()["error"]["message"]


def test_a_model_without_the_tokens_says_so(qwen):
    response = qwen.post("/infill", GAP)
    assert response.status_code == 501 and "filling in the middle" in response.text


def test_the_infill_sampler_drops_unlikely_tokens(qwen):
    def pieces(*samplers):
        fields = {"n_predict": 1, "n_probs": 3, "post_sampling_probs": True, "logit_bias": only("dice")}
        result = qwen.post("/completion", {"prompt": [IDS[b" B"]], "samplers": samplers} | fields).json()
        return [entry["token"] for entry in result["completion_probabilities"][0]["top_probs"]]

    assert (pieces("top_k"), pieces("top_k", "infill")) == ([" C", " B", " A"], [" C"])


def test_a_reply_ends_at_the_first_line_with_too_small_an_indent(tmp_path):
    text = "if x:\n\t    a()\n    b()\n  c()\nd()"
    parrot = Parrot([text])
    with Server("-m", parrot.write(tmp_path), "-c", 512, "-t", 1, "--spec-type", "none") as server:
        for indent, end, why in [(0, None, "eos"), (2, "d", "limit"), (4, "c", "limit"), (5, "b", "limit")]:
            body = {"prompt": "?", "temperature": 0, "n_indent": indent} | parrot.fields(text)
            result = server.post("/completion", body).json()
            assert (result["content"], result["stop_type"]) == (text.partition(end)[0] if end else text, why)
