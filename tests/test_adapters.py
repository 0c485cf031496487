"""LoRA adapters: chosen by each request, and never mixed through a batch or a cache."""

from concurrent.futures import ThreadPoolExecutor
from itertools import combinations

import pytest

from harness import differs, models, pictures, run_sublet, same_result, user

COLD = {"cache_prompt": False}
NOISE = 0.02
LONG = "This question is long enough for the server to park it when it loses its slot. " * 5
CHOICES = [
    [],
    [{"id": 0, "scale": 1}],
    [{"id": 1, "scale": 1}],
    [{"id": 0, "scale": 0.5}],
    [{"id": 0, "scale": 1}, {"id": 1, "scale": 1}],
]


@pytest.fixture
def flags():
    return (*models.tiny().flags, "-c", "4096", "-t", "1", "--image-max-tokens", "64")


@pytest.fixture
def adapted(serve, flags):
    both = f"{models.adapter('law')},{models.adapter('art')}"
    return lambda *more: serve(*flags, "--lora", both, "--lora-init-without-apply", *more)


def test_each_choice_gives_its_own_reply_alone_and_beside_the_others(adapted):
    server, question = adapted("-np", "4"), [user(pictures.card(), "What is this?")]

    def ask(lora):
        return server.chat(question, lora=lora, max_tokens=200, **COLD)

    alone = [ask(lora) for lora in CHOICES]
    assert all(differs(*pair, noise=NOISE) for pair in combinations(alone, 2))
    assert all(reply.accepted > 0 for reply in alone)
    with ThreadPoolExecutor(len(CHOICES)) as clients:
        for reply, reference in zip(clients.map(ask, CHOICES), alone, strict=True):
            assert same_result(reply, reference, NOISE)


def test_a_name_applies_an_adapter_at_the_scale_of_its_flag(serve, flags):
    server = serve(*flags, "--lora-scaled", f"{models.adapter('law')}:0.5", "--lora-init-without-apply")
    named = server.chat("Hello", model="law", **COLD)
    assert same_result(named, server.chat("Hello", lora=[{"id": 0, "scale": 0.5}], **COLD), NOISE)
    assert differs(named, server.chat("Hello", lora=[{"id": 0, "scale": 1}], **COLD), NOISE)


def test_a_choice_gives_what_a_server_with_only_those_adapters_gives(adapted, serve, flags):
    server = adapted("-np", "4")
    for lora, only in [
        ([], ()),
        ([{"id": 1, "scale": 1}], ("--lora", models.adapter("art"))),
        ([{"id": 0, "scale": 0.5}], ("--lora-scaled", f"{models.adapter('law')}:0.5")),
    ]:
        reference = serve(*flags, *only, "--spec-type", "none").chat("Hello", **COLD)
        assert same_result(server.chat("Hello", lora=lora, **COLD), reference, NOISE)


def test_a_cached_prompt_serves_only_the_adapters_that_read_it(adapted):
    server = adapted("-np", "1")
    first = [server.chat(LONG, lora=lora) for lora in CHOICES]
    again = [server.chat(LONG, lora=lora) for lora in CHOICES]
    assert [reply.timings["cache_n"] for reply in first] == [0] * len(CHOICES)
    assert all(reply.timings["cache_n"] > len(LONG) for reply in again)
    for reply, reference in zip(again, first, strict=True):
        assert same_result(reply, reference, NOISE)


def test_an_adapter_is_listed_as_a_model_and_chosen_by_that_name(adapted):
    server = adapted("-np", "4")
    assert [model["id"] for model in server.get("/v1/models").json()["data"]][1:] == ["law", "art"]
    listed = [(it["id"], it["path"], it["scale"]) for it in server.get("/lora-adapters").json()]
    assert listed == [(0, str(models.adapter("law")), 0), (1, str(models.adapter("art")), 0)]
    by_id = server.chat("Hello", lora=[{"id": 1, "scale": 1}], **COLD)
    assert same_result(server.chat("Hello", model="art", **COLD), by_id, NOISE)
    assert differs(server.chat("Hello", model="gpt-4o", **COLD), by_id, NOISE)


@pytest.mark.parametrize(
    ("lora", "words"),
    [
        ([{"id": 2, "scale": 1}], "no adapter 2"),
        ([{"scale": 1}], "lora[0].id"),
        ("law", "lora"),
        ([{"id": 0, "scale": 1e39}], "scale"),
    ],
)
def test_a_wrong_choice_is_refused_by_name(adapted, lora, words):
    refusal = adapted("-np", "4").try_chat("Hello", lora=lora)
    assert refusal.status_code == 400 and words in refusal.json()["error"]["message"]


def test_an_adapter_of_another_model_is_refused_at_start(small):
    for model in (small.model, models.family("mamba").model):
        done = run_sublet("plan", "-m", model, "--lora", models.adapter("law"))
        assert done.returncode == 1 and "law.gguf" in done.stderr.splitlines()[-1]
