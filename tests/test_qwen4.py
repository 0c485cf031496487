"""Qwen4 gives the logprobs and the drafts that transformers gives, with each layout of its files."""

import hashlib
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest

from harness import Server, differs, models, run_sublet, same_result, user
from harness.cache import ROOT
from harness.results import NOISE
from harness.server import reserve_port
from miniature.check import expected_drafts
from models.adapters import RANK, write_adapter
from models.qwen4 import ARCH, STREAMS, TABLE, TINY
from models.shaped import Writer

ORACLE = json.loads((ROOT / "tests/qwen4/cases.json").read_text())
CASES = ORACLE["cases"]
SIZES = ("-c", "4096", "-t", "1", "-np", "3", "-ub", "96", "--image-min-tokens", "8")
DRAFTING = ("--spec-draft-n-min", "3", "--spec-draft-n-max", "3")
EXACT = ("-ctk", "f32", "-ctv", "f32", "-fa", "off")
FLAGS = (*SIZES, *DRAFTING, *EXACT)
APART, FIRST_PART = "--separate-table --separate-head --fp8", "model-00001-of-00002.gguf"
# The vision encoder computes in halves.
BOUNDS = {"short": 0.001, "long": 0.001, "pictures": 0.06}


def ask(server, name, **fields):
    return server.chat(**CASES[name]["request"], **{"top_logprobs": 12, "cache_prompt": False} | fields)


def distances(name, reply):
    """For each token, the greatest difference in the logprobs of transformers' best five."""
    assert reply.usage["prompt_tokens"] == CASES[name]["prompt_tokens"]
    found = []
    for wanted, entry in zip(CASES[name]["logprobs"], reply.logprobs, strict=True):
        given = {str(top["id"]): top["logprob"] for top in entry["top_logprobs"]}
        found.append(max(abs(given.get(token, value + 1) - value) for token, value in wanted.items()))
    return found


def assert_as_in_transformers(name, reply, drafts=True):
    assert max(distances(name, reply)) < BOUNDS[name]
    if drafts:
        drafted, accepted = expected_drafts(CASES[name]["foreseen"], 3)
        assert (reply.drafted, reply.accepted) == (drafted, accepted) and 0 < accepted < drafted


def test_the_weights_are_those_that_transformers_had():
    assert hashlib.sha256(models.qwen4().model.read_bytes()).hexdigest() == ORACLE["weights"], "run qwen4.oracle again"


def test_text_pictures_and_rejected_drafts_agree_alone_and_at_once(serve):
    server = serve(*models.qwen4().flags, *FLAGS)
    assert min(case["prompt_tokens"] for case in CASES.values()) < TINY.budget < CASES["long"]["prompt_tokens"] / 6
    for name in CASES:
        assert_as_in_transformers(name, ask(server, name))
    with ThreadPoolExecutor(3) as clients:
        for name, reply in zip(CASES, clients.map(lambda name: ask(server, name), CASES), strict=True):
            assert_as_in_transformers(name, reply, drafts=False)


@pytest.mark.parametrize("names", [("long", "short"), ("short", "long")])
def test_a_conversation_past_the_indexers_budget_shares_rounds_with_one_within_it(serve, names):
    server = serve(*models.qwen4("--budget", "256").flags, *FLAGS)
    prompts = [server.post("/apply-template", CASES[name]["request"]).json()["prompt"] for name in names]
    body = {"n_predict": 60, "temperature": 0, "ignore_eos": True, "return_tokens": True}
    alone = [server.post("/completion", body | {"prompt": prompt}).json()["tokens"] for prompt in prompts]
    together = server.post("/completion", body | {"prompt": prompts}).json()
    assert [reply["tokens"] for reply in together] == alone


@pytest.mark.parametrize("flags", ["-ub 7 --spec-type none", "-ub 512 --spec-type ngram-simple", "-ub 33 --cpu-moe"])
def test_passes_may_end_anywhere_in_a_pool_and_any_drafter_serves(serve, flags):
    server = serve(*models.qwen4().flags, *FLAGS, *flags.split())
    for name in CASES:
        assert_as_in_transformers(name, ask(server, name), drafts=False)


@pytest.mark.parametrize(("flags", "bound"), [("", 0.03), ("-ctk q8_0 -ctv q8_0", 0.05), ("-ctk q4_0 -ctv q4_0", 0.3)])
def test_a_rounded_cache_stays_close(serve, flags, bound):
    """Rounding changes a pick now and then, which moves one token further than the others."""
    server = serve(*models.qwen4().flags, *SIZES, *DRAFTING, *flags.split())
    assert all(np.median(distances(name, ask(server, name))) < bound for name in CASES)


def test_a_conversation_goes_on_from_a_checkpoint_and_from_host_memory():
    with Server(*models.qwen4().flags, *FLAGS, "-c", "768", "-np", "1") as server:
        for name in "long", "pictures":
            ask(server, name, cache_prompt=True)
        server.chat([user("Another conversation, which needs every page. " * 15)])
        for name in "long", "pictures":
            again = ask(server, name, cache_prompt=True)
            assert again.timings["cache_n"] > 2 * TINY.budget
            assert_as_in_transformers(name, again)


def spoil_the_indexer(tensors):
    tensors["blk.3.indexer.q_norm.weight"][:] *= -1


def spoil_one_row(tensors):
    """Of the bigram that ends every prompt: "t", then a line break."""
    tensors[TABLE][(10 * 23703573157769 ^ 116 * 20109073645365) % TINY.head_rows[0]] *= -1


def spoil_a_mix(tensors):
    shares = tensors["blk.5.hc_ffn_inject.weight"]
    shares[:] = shares[[1, 0, 2, 3]]


@pytest.mark.parametrize("spoil", [spoil_the_indexer, spoil_one_row, spoil_a_mix])
def test_the_comparison_notices_a_wrong_part(tmp_path, spoil):
    file = gguf.GGUFReader(shutil.copyfile(models.qwen4().model, tmp_path / "model.gguf"), "r+")
    spoil({tensor.name: tensor.data for tensor in file.tensors})
    file.data.flush()
    with Server("-m", tmp_path / "model.gguf", *FLAGS) as server:
        found = distances("long", ask(server, "long"))
        assert max(found) > max(BOUNDS.values())
        if spoil is spoil_the_indexer:
            # Up to its budget the indexer has no choice.
            assert max(distances("short", ask(server, "short"))[:12]) < BOUNDS["short"]


def layouts():
    merged, apart, parts = (models.qwen4(*it.split()) for it in ("--merged --fp8", APART, "--table-part"))
    yield merged.flags
    yield (*apart.flags, "--ple", apart.folder / "table.gguf", "-md", apart.folder / "head.gguf")
    yield ("-m", parts.folder / FIRST_PART, "--mmproj", parts.mmproj)


def test_merged_tensors_a_table_in_fp8_and_files_apart_give_the_same(serve):
    for flags in layouts():
        server = serve(*flags, *FLAGS)
        for name in "long", "pictures":
            assert_as_in_transformers(name, ask(server, name))


def refusal(*flags):
    ended = run_sublet(*flags, "--port", reserve_port(), "--grpc-port", "off")
    [line] = (line for line in ended.stderr.splitlines() if "listening on" not in line)
    assert ended.returncode == 1
    return line


def test_a_missing_or_short_table_is_refused_by_name(tmp_path):
    apart = models.qwen4(*APART.split())
    assert all(words in refusal("-m", apart.model) for words in (TABLE, "missing", "--ple"))

    cut = shutil.copyfile(apart.folder / "table.gguf", tmp_path / "cut.gguf")
    os.truncate(cut, cut.stat().st_size // 2)
    assert all(
        words in refusal("-m", apart.model, "--ple", cut) for words in (str(cut), "cut short", "per_layer_token")
    )

    few = Writer(tmp_path / "few.gguf", ARCH)
    few.put(TABLE, np.zeros((100, TINY.width // TINY.ngram_heads), np.float32))
    few.close()
    assert all(words in refusal("-m", apart.model, "--ple", tmp_path / "few.gguf") for words in (TABLE, "100 rows"))


def test_a_table_for_ple_stands_in_for_a_part_that_was_not_downloaded(serve, tmp_path):
    first = shutil.copyfile(models.qwen4("--table-part").folder / FIRST_PART, tmp_path / FIRST_PART)
    assert all(words in refusal("-m", first) for words in ("00002-of-00002", TABLE, "--ple"))
    server = serve("-m", first, "--ple", models.qwen4(*APART.split()).folder / "table.gguf", *FLAGS)
    assert_as_in_transformers("long", ask(server, "long"))


def changed(model, copy, old, new):
    header = model.read_bytes()
    assert old in header and len(old) == len(new)
    copy.write_bytes(header.replace(old, new, 1))
    return copy


@pytest.mark.parametrize("model", [models.qwen4, models.tiny, lambda: models.family("mimo")])
@pytest.mark.parametrize(("number", "words"), [(43, "F8_E4M3"), (77, "type 77"), (4, "type 4")])
def test_an_unknown_tensor_type_is_named_in_one_line(tmp_path, model, number, words):
    tensor = next(tensor for tensor in gguf.GGUFReader(model().model).tensors if tensor.name == "token_embd.weight")
    entry = b"".join(part.tobytes() for part in tensor.field.parts[:-2])
    old, new = (entry + int(kind).to_bytes(4, "little") for kind in (tensor.tensor_type, number))
    line = refusal("-m", changed(model().model, tmp_path / "model.gguf", old, new))
    assert words in line and "token_embd.weight" in line


def test_an_unknown_architecture_or_tensor_is_named_in_one_line(tmp_path):
    model, copy = models.qwen4().model, tmp_path / "model.gguf"
    assert "qwen9exp" in refusal("-m", changed(model, copy, b"qwen4exp", b"qwen9exp"))
    assert "blk.2.hc_ffn_up" in refusal("-m", changed(model, copy, b"blk.2.hc_ffn_up", b"blk.2.hc_ffn_op"))
    assert "own runner" in refusal("-m", models.tiny().model, "-md", model, "--spec-type", "draft-simple")


def test_an_adapter_gives_what_weights_with_it_folded_in_give(serve, tmp_path):
    all_streams = STREAMS * TINY.width
    shapes = {"blk.0.hc_attn_inject": (STREAMS, all_streams), "blk.1.ple_value": (TINY.width, TINY.width)}
    shapes |= {"blk.3.indexer.k_proj": (TINY.index_size, TINY.width), "output_hc_down": (TINY.rank, all_streams)}
    write_adapter(tmp_path / "adapter.gguf", shapes, ARCH)
    pairs = {tensor.name: tensor.data for tensor in gguf.GGUFReader(tmp_path / "adapter.gguf").tensors}
    file = gguf.GGUFReader(shutil.copyfile(models.qwen4().model, tmp_path / "model.gguf"), "r+")
    for tensor in (tensor for tensor in file.tensors if f"{tensor.name}.lora_a" in pairs):
        assert len(pairs[f"{tensor.name}.lora_a"]) == RANK
        tensor.data[:] += pairs[f"{tensor.name}.lora_b"] @ pairs[f"{tensor.name}.lora_a"]
    file.data.flush()
    adapted = serve(*models.qwen4("--merged", "--fp8").flags, *FLAGS, "--lora", tmp_path / "adapter.gguf")
    folded = ask(serve("-m", tmp_path / "model.gguf", *FLAGS), "long")
    assert same_result(ask(adapted, "long"), folded, 0.002)
    assert differs(ask(adapted, "long", lora=[{"id": 0, "scale": 0}]), folded, NOISE)


def test_embeddings_are_as_wide_as_one_stream_in_any_passes(serve):
    servers = [serve(*models.qwen4().flags, *FLAGS, "--embeddings", "--pooling", "mean", "-ub", n) for n in (96, 41)]
    request = {"input": "Several passes. " * 12}
    first, second = (server.post("/v1/embeddings", request).json()["data"][0]["embedding"] for server in servers)
    assert len(first) == TINY.width and first == pytest.approx(second, abs=1e-4)


def test_the_full_size_table_is_neither_planned_for_nor_read():
    """The file is a hole, which takes no disk."""
    model = models.generated(
        "qwen4-hollow", "tests/models/qwen4.py", "--small", "--hollow", "--rows-per-head", "80000000"
    )
    assert model.model.stat().st_size > 10 << 30
    with Server("-m", model.model, "-c", "1024", "-np", "1", "-t", "1", "--memory-limit", "1024") as server:
        assert server.chat([user("Hello")], logprobs=False).usage["prompt_tokens"] > 5
        assert sum(map(bytes_taken, server.services().values())) < 1 << 30


def bytes_taken(process):
    return process.memory_info().rss + process.io_counters().read_chars
