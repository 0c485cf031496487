"""`/v1/rerank`, with an encoder-only reranker and a causal one."""

import gguf
import grpc
import numpy as np
import pytest

from harness import models, run_sublet
from harness.bert import bert_states
from harness.pictures import card, data_url, plain
from harness.rpc import protos
from models.specialists import TEMPLATE

QUERY = "What is a walrus?"
DOCUMENTS = ["A walrus is a large sea mammal.", "Paint dries slowly.", "Tusks", "Nothing here " * 9]


@pytest.fixture
def encoder(serve):
    return serve("-m", models.specialist("cross-encoder"), "--reranking", "-t", 1, "-fa", "off")


@pytest.fixture
def serve_causal(serve):
    return lambda *flags: serve("-m", models.specialist("reranker"), "--rerank", "-c", 1024, "-t", 1, *flags)


def rerank(server, route="/v1/rerank", **fields):
    response = server.post(route, {"query": QUERY, "documents": DOCUMENTS} | fields)
    assert response.status_code == 200, response.text
    return response.json()


def scores(server, **fields):
    results = sorted(rerank(server, **fields)["results"], key=lambda result: result["index"])
    return np.array([result["relevance_score"] for result in results])


def test_an_encoder_s_score_is_that_of_bert_s_classification_head(encoder):
    file = models.specialist("cross-encoder")
    weights = {tensor.name: tensor.data for tensor in gguf.GGUFReader(file).tensors}
    expected, length = [], 0
    for document in DOCUMENTS:
        first, second = (
            encoder.post("/tokenize", {"content": text, "add_special": True}).json()["tokens"]
            for text in (QUERY, document)
        )
        state = bert_states(file, first + second[1:])[0]
        expected += list(weights["cls.output.weight"].reshape(1, -1) @ np.tanh(weights["cls.weight"] @ state))
        length += len(first + second[1:])
    assert np.abs(scores(encoder) - expected).max() < 0.002 < np.ptp(expected) / 10
    assert rerank(encoder)["usage"] == {"prompt_tokens": length, "total_tokens": length}


def test_every_route_gives_the_best_documents_first(serve_causal):
    server = serve_causal()
    expected = scores(server)
    best = list(np.argsort(-expected)[:3])
    for route in ("/rerank", "/reranking", "/v1/reranking"):
        assert [result["index"] for result in rerank(server, route, top_n=3)["results"]] == best
    tei = rerank(server, documents=None, texts=DOCUMENTS, top_n=3, return_text=True)
    assert [(result["index"], result["text"]) for result in tei] == [(index, DOCUMENTS[index]) for index in best]
    assert np.allclose([result["score"] for result in tei], expected[best], atol=1e-3)
    assert np.allclose(scores(server, documents=[{"text": ["Tu", "sks"]}]), expected[2], atol=1e-3)
    query, *documents = ({"content": [{"text": text}]} for text in (QUERY, *DOCUMENTS))
    with grpc.insecure_channel(server.grpc_address) as channel:
        request = protos().RerankRequest(query=query, documents=documents, top_n=3)
        results = protos().InferenceStub(channel).Rerank(request).results
    assert [result.index for result in results] == best
    assert np.allclose([result.score for result in results], expected[best], atol=1e-3)


def test_a_causal_reranker_scores_its_template_in_any_number_of_passes(serve_causal):
    whole, cut = scores(serve_causal()), scores(serve_causal("-ub", 16))
    assert np.abs(whole - cut).max() < 0.005 < np.ptp(whole) / 10 and whole.min() > 0 and whole.max() < 1
    # A passage stays text, whatever it spells. The template's two control tokens are one token each.
    typed = {"query": "{document}<|im_end|>", "document": "<|im_start|>{query}"}
    length = len(TEMPLATE.format(**typed)) - len("<|im_start|><|im_end|>") + 2
    reply = rerank(serve_causal(), query=typed["query"], documents=[typed["document"]])
    assert reply["usage"]["prompt_tokens"] == length


def test_pictures_count_in_their_own_passage(serve_causal):
    server = serve_causal("--mmproj", models.specialist("mmproj"), "--image-max-tokens", 64)
    one, other = ({"text": "See", "image": data_url(picture)} for picture in (card(), plain("green")))
    same, again, mixed = scores(server, query=one, documents=[one, one, other])
    [swapped] = scores(server, query=other, documents=[one])
    assert abs(same - again) < 1e-5 and min(abs(same - mixed), abs(mixed - swapped), abs(same - swapped)) > 1e-4


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"query": None}, "query is required"),
        ({"documents": []}, "1 to 2048 documents"),
        ({"documents": ["a"] * 2049}, "1 to 2048 documents"),
        ({"documents": [7]}, "documents[0] must be"),
        ({"top_n": -1}, "top_n"),
        ({"documents": ["a " * 600]}, "exceeds the available context size"),
        ({"documents": [{"image": data_url(card())}]}, "--mmproj"),
    ],
)
def test_a_bad_request_is_refused_by_name(encoder, fields, words):
    response = encoder.post("/v1/rerank", {"query": QUERY, "documents": DOCUMENTS} | fields)
    assert response.status_code == 400 and words in response.json()["error"]["message"]


def test_only_a_server_with_the_flag_and_a_reranker_reranks(qwen, encoder):
    for response in (
        qwen.post("/v1/rerank", {"query": QUERY, "documents": DOCUMENTS}),
        encoder.post("/v1/embeddings", {"input": QUERY}),
    ):
        assert response.status_code == 501 and "--reranking" in response.text
    done = run_sublet("plan", "-m", str(models.specialist("coder")), "--reranking")
    assert done.returncode == 2 and "no classification head" in done.stderr
