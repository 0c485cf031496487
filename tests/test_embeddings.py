"""Embeddings, beside chat on a causal model and alone on an encoder-only one."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest
from openai import OpenAI

from harness import picture_part, same_result, text_part, upstream, user
from harness.bert import bert_states
from harness.cache import cached
from harness.pictures import card, plain
from harness.rpc import protos
from models import plain as plain_models

TEXT = "The quick brown fox jumps over the lazy dog, and then it runs off into the wood."
# The small model's quantised kernels round by the shape of the pass.
NOISE = 0.03


def vectors(server, inputs):
    response = server.post("/v1/embeddings", {"input": inputs})
    assert response.status_code == 200, response.text
    return np.array([entry["embedding"] for entry in response.json()["data"]])


def apart(one, other):
    return float(np.linalg.norm(one - other))


def refusal(response):
    return response.status_code, response.json()["error"]["message"]


@pytest.fixture
def mean(serve_small):
    return serve_small("--embeddings", "--pooling", "mean", "-np", 2, "-ub", 32)


@pytest.fixture(scope="module")
def bert_file():
    vocabulary = upstream.llama_cpp() / "models/ggml-vocab-bert-bge.gguf"
    recipe = hashlib.sha256(Path(plain_models.__file__).read_bytes()).hexdigest()
    return (
        cached("models/bert", recipe, lambda to: plain_models.write_bert(to / "model.gguf", vocabulary)) / "model.gguf"
    )


@pytest.fixture
def bert(serve, bert_file):
    return serve("-m", bert_file, "--embeddings", "-t", 1, "-c", 2048, "-ub", 1024, "-fa", "off")


@pytest.mark.parametrize(
    ("flags", "rows"),
    [((), slice(1)), (("--pooling", "mean"), slice(None)), (("--pooling", "last"), slice(-1, None))],
    ids=["the file's cls", "mean", "last"],
)
def test_an_encoder_s_vector_is_the_pooled_states_of_bert(serve, bert_file, flags, rows):
    server = serve("-m", bert_file, "--embeddings", "-t", 1, *flags)
    tokens = server.post("/tokenize", {"content": TEXT, "add_special": True}).json()["tokens"]
    expected = bert_states(bert_file, tokens)[rows].mean(0)
    assert apart(vectors(server, TEXT)[0], expected / np.linalg.norm(expected)) < 0.005


def test_an_encoder_takes_its_whole_trained_length_and_refuses_more(bert):
    assert vectors(bert, ["a " * 510] * 5).shape == (5, plain_models.WIDTH)
    error = bert.post("/v1/embeddings", {"input": "a " * 511}).json()["error"]
    assert (error["code"], error["n_prompt_tokens"], error["n_ctx"]) == (400, 513, 512)


def test_an_encoder_refuses_to_chat_and_goes_on(bert):
    assert refusal(bert.try_chat("Hi")) == (501, "the model is encoder-only: it makes embeddings, and writes no text")
    assert len(vectors(bert, TEXT)) == 1


def test_an_encoder_names_the_flag_for_an_input_longer_than_a_pass(serve, bert_file):
    server = serve("-m", bert_file, "--embeddings", "-t", 1, "-ub", 16)
    status, message = refusal(server.post("/v1/embeddings", {"input": TEXT}))
    assert status == 400 and "--ubatch-size" in message


def test_a_mean_over_several_passes_is_that_over_one(mean, serve_small):
    whole = serve_small("--embeddings", "--pooling", "mean")
    assert apart(vectors(mean, TEXT), vectors(whole, TEXT)) < NOISE
    assert apart(vectors(mean, TEXT), vectors(whole, TEXT[:64])) > 3 * NOISE


def test_every_route_gives_the_same_unit_vectors_in_order(mean):
    texts = ["One", "Zwei, drei", "四"]
    expected = np.concatenate([vectors(mean, text) for text in texts])
    assert np.allclose(np.linalg.norm(expected, axis=1), 1)
    reply = OpenAI(base_url=f"{mean.url}/v1", api_key="none").embeddings.create(model="any", input=texts)
    assert np.allclose([entry.embedding for entry in reply.data], expected, atol=NOISE / 10)
    assert reply.usage.prompt_tokens == len("".join(texts).encode())
    native = mean.post("/embeddings", {"content": texts}).json()
    assert np.allclose([entry["embedding"][0] for entry in native], expected, atol=NOISE / 10)
    with grpc.insecure_channel(mean.grpc_address) as channel:
        one = protos().InferenceStub(channel).Embed(protos().EmbedRequest(prompt=[{"text": texts[0]}]))
    assert np.allclose(one.values, expected[0], atol=NOISE / 10) and one.tokens == 3


def test_a_picture_is_embedded_with_its_text(mean):
    pictures = card(), card(), plain("green")
    first, again, other = vectors(mean, [{"content": [text_part("See"), picture_part(it)]} for it in pictures])
    assert apart(first, again) < NOISE < apart(first, other) / 3


def test_chat_with_drafts_and_embeddings_of_the_same_text_leave_each_other_alone(mean):
    def chat():
        return mean.chat([user(TEXT)], max_tokens=24, cache_prompt=True)

    prompt = mean.post("/apply-template", {"messages": [user(TEXT)]}).json()["prompt"]
    vector, reply = vectors(mean, prompt), chat()
    assert reply.timings["cache_n"] == 0 and reply.timings["draft_n"] > 0
    with ThreadPoolExecutor() as threads:
        beside = threads.submit(chat)
        assert all(apart(each, vector[0]) < NOISE for each in vectors(mean, [prompt] * 3))
    assert same_result(beside.result(), reply) and same_result(chat(), reply)


def test_a_server_that_cannot_embed_names_the_flag(server, serve_small):
    status, message = refusal(server.post("/v1/embeddings", {"input": "Hi"}))
    assert status == 501 and "--embeddings" in message
    status, message = refusal(serve_small("--embedding").post("/v1/embeddings", {"input": "Hi"}))
    assert status == 400 and "--pooling" in message
