"""Sampled replies follow the model's own distribution, with drafts and without."""

import math
from collections import Counter
from itertools import pairwise

import pytest

from harness import scripted
from harness.scripted import options, refusal
from models.scripted import DICE

# Exceeded by chance once in a thousand, with six degrees of freedom.
CHI_SQUARE_LIMIT = 22.46


def roll(server, **fields):
    fields = {"temperature": 1, "top_k": 3, "top_p": 1, "min_p": 0, "seed": 1, "max_tokens": 200} | fields
    return server.chat("Roll.", **options(("dice",), think=False, **fields))


def chances_after(before, temperature=1, top_k=3, top_p=1, min_p=0, presence_penalty=0, **_):
    """What the samplers make of the model's probabilities, by their definitions. A penalty looks back one token."""
    weights = DICE[before] | {before: DICE[before][before] / math.exp(presence_penalty)}
    ranked = sorted(weights, key=weights.get, reverse=True)[: top_k or None]
    kept, missing = {}, top_p * sum(weights[after] for after in ranked)
    for after in ranked:
        if missing > 0 and weights[after] >= min_p * weights[ranked[0]]:
            kept[after] = weights[after] ** (1 / temperature)
        missing -= weights[after]
    return {after: weight / sum(kept.values()) for after, weight in kept.items()}


def chi_square(text, **settings):
    steps = Counter(pairwise(f" {word}" for word in text.split()))
    total = 0.0
    for before in DICE:
        chances = chances_after(before, **settings)
        assert {after for after in DICE if steps[before, after]} == chances.keys()
        for after, chance in chances.items():
            expected = sum(steps[before, other] for other in chances) * chance
            total += (steps[before, after] - expected) ** 2 / expected
    return total


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.3},
        {"top_k": 2, "logprobs": True, "top_logprobs": 5},
        {"top_k": 0, "top_p": 0.75},
        {"top_k": 0, "min_p": 0.25, "temperature": 0.8},
        {"top_k": 0, "top_p": 0.9, "min_p": 0.05, "presence_penalty": 1, "repeat_last_n": 1},
    ],
    ids="+".join,
)
def test_a_sampled_reply_with_drafts_has_the_distribution_of_the_model(qwen, settings):
    reply = roll(qwen, **settings, max_tokens=2000)
    assert 0 < reply.accepted < reply.drafted
    assert chi_square(reply.text, **settings) < CHI_SQUARE_LIMIT
    # The test can tell a lean towards the likeliest token, which is what a draft proposes.
    colder = settings | {"temperature": 0.7 * settings.get("temperature", 1)}
    assert chi_square(reply.text, **colder) > CHI_SQUARE_LIMIT


SETTINGS = [
    {},
    {"top_k": 0, "top_p": 0.9},
    {"presence_penalty": 1.5, "frequency_penalty": 0.1},
    {"repeat_penalty": 1.05, "repeat_last_n": -1},
    {"dry_multiplier": 0.8},
    {"xtc_probability": 0.5},
    {"typical_p": 0.7},
    {"mirostat": 1},
    {"mirostat": 2, "mirostat_tau": 1.5},
    {"dynatemp_range": 0.5},
    {"samplers": ["temperature", "min_p", "adaptive_p"], "min_p": 0.01, "adaptive_target": 0.3},
    {"grammar": 'root ::= (" A" | " C")*'},
]


@pytest.mark.parametrize("settings", SETTINGS, ids=lambda settings: "+".join(settings) or "plain")
def test_a_seed_gives_the_same_reply_with_drafts_and_without(qwen, serve, settings):
    drafted = roll(qwen, **settings)
    plain = roll(serve(*scripted.flags(scripted.QWEN), "--spec-type", "none"), **settings)
    assert (drafted.drafted > 0, plain.drafted) == (True, 0)
    assert drafted.text == plain.text
    assert drafted.text != roll(qwen, **settings, seed=2).text
    assert not settings or "top_k" in settings or drafted.text != roll(qwen).text


def test_logprobs_are_the_model_s_own_or_on_request_those_that_the_samplers_left(qwen):
    reply = roll(qwen, temperature=2, logprobs=True, max_tokens=30)
    assert reply.text == roll(qwen, temperature=2, max_tokens=30).text
    for before, entry in pairwise(reply.logprobs):
        assert math.exp(entry["logprob"]) == pytest.approx(DICE[before["token"]][entry["token"]], abs=1e-3)
    ids = qwen.post("/tokenize", {"content": "\n\n"}).json()["tokens"]
    body = {"prompt": ids, "logit_bias": options(("dice",))["logit_bias"], "n_predict": 2, "temperature": 1}
    body |= {"top_k": 2, "top_p": 1, "n_probs": 3, "post_sampling_probs": True}
    left = qwen.post("/completion", body).json()["completion_probabilities"][1]["top_probs"]
    assert {entry["token"]: entry["prob"] for entry in left} == pytest.approx({" A": 0.625, " B": 0.375}, abs=1e-3)


def test_ignore_eos_runs_to_the_limit(qwen):
    reply = qwen.chat("Hi", **options(("greeting",), think=False, ignore_eos=True, max_tokens=20))
    assert (reply.finish_reason, reply.usage["completion_tokens"]) == ("length", 20)


def test_settings_that_leave_no_token_fail_their_own_request_alone(qwen):
    nothing = options((), think=False, grammar='root ::= "z"', logit_bias=[[ord("z"), False]])
    assert "no token" in refusal(qwen, "Hi", **nothing)
    assert "repeat_penalty" in refusal(qwen, "Hi", repeat_penalty=0)
    assert roll(qwen, repeat_last_n=2**31 - 1, presence_penalty=0.1, max_tokens=5).usage["completion_tokens"] == 5


def test_ignore_eos_is_refused_beside_a_schema(qwen):
    response = qwen.try_chat("Hi", ignore_eos=True, response_format={"type": "json_object"})
    assert response.status_code == 400 and "ignore_eos" in response.text
