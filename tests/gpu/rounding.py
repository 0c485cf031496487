"""Comparisons that allow rounding and no more: our kernels against the plain forms, and passes of other shapes."""

from concurrent.futures import ThreadPoolExecutor
from statistics import fmean, median

from gpu.exactness import apart, ask, expect, scores
from gpu.servers import Json, Server, letters, new_picture, text
from harness.results import gap

# Rounding may move logprobs by these shares of what another prompt does: at each reply's median token, and on average.
# With random weights it changes a token's experts now and then, which moves that token's as much as another prompt.
MEDIAN_SHARE, MEAN_SHARE = 1 / 3, 1 / 2
TOKENS = 24
# On a card the tiny model's float weights are multiplied in 16 bits, which has moved its logprobs by up to 0.033.
FLOAT_ROUNDING = 0.1
# The prompt of test_drafters.py. The two best candidates for the reply's token 46 are 0.016 apart.
NEAR_TIE = [*range(300, 340), *range(345, 500), 300, 301, 302]


def kernels(own: Server, plain: Server, scale: int) -> Json:
    """Each way of running our kernels against the plain forms, over prompts of one pass, of many, and with pictures."""
    question = text(letters(20))
    contents: list[str | list[Json]] = [letters(20), letters(700), letters(9000 // scale)]
    contents += [[new_picture(side), question] for side in (224, 736, 1120)]
    return compare(own, plain, contents)


def compare(own: Server, plain: Server, contents: list[str | list[Json]]) -> Json:
    """Every reply is held to the plain forms' tokens, or a near tie would leave only a few to compare."""
    references = [scores(ask(plain, content, TOKENS)) for content in contents]

    def gaps(server: Server, asked: list[str | list[Json]], at_once: int = 1, **fields: object) -> list[list[float]]:
        def follow(content: str | list[Json], reference: list[Json]) -> list[float]:
            grammar = "root ::= " + " ".join(f"<[{token['id']}]>" for token in reference)
            given = scores(ask(server, content, TOKENS, grammar=grammar, **fields))
            return [gap(*pair) for pair in zip(given, reference, strict=True)]

        with ThreadPoolExecutor(at_once) as pool:
            return list(pool.map(follow, asked, references))

    given = {
        "with drafts": gaps(own, contents),
        "without": gaps(own, contents, 1, **{"speculative.n_max": 0}),
        "three at once": gaps(own, contents, 3),
        "plain, three at once": gaps(plain, contents, 3),
        "another prompt": gaps(plain, contents[1:] + contents[:1]),
    }
    distances: Json = {
        name: {"medians": [round(median(reply), 4) for reply in each], "mean": round(fmean(map(fmean, each)), 4)}
        for name, each in given.items()
    }
    unrelated = distances["another prompt"]
    for name in "with drafts", "without", "three at once":
        near = max(distances[name]["medians"]) <= MEDIAN_SHARE * fmean(unrelated["medians"])
        near &= distances[name]["mean"] <= MEAN_SHARE * unrelated["mean"]
        expect(near, f"{name!r} is too far from the plain forms: {distances}")
    return distances


def ties(server: Server) -> Json:
    """Drafts change the shapes of the passes, so a text may part from the undrafted one, but only at a near tie."""

    def complete(drafter: str) -> list[Json]:
        body = {"prompt": NEAR_TIE, "n_predict": 150, "temperature": 0, "n_probs": 5, "cache_prompt": False}
        scored: list[Json] = server.post("/completion", body | {"speculative.type": drafter})[
            "completion_probabilities"
        ]
        return scored

    reference = complete("none")
    margins = [entry["top_logprobs"][0]["logprob"] - entry["top_logprobs"][1]["logprob"] for entry in reference]
    nearest = margins.index(min(margins))
    found: Json = {"nearest tie": {"at": nearest, "margin": round(margins[nearest], 4)}}
    for drafter in "draft-mtp", "ngram-simple":
        reply = complete(drafter)
        at = apart(reply, reference)["text differs from"]
        rounding = max(map(gap, reply[: None if at is None else at + 1], reference))
        found[drafter] = {"rounding": round(rounding, 4), "parts at": at, "margin": at and round(margins[at], 4)}
        expect(rounding < FLOAT_ROUNDING, f"drafts move the logprobs by more than rounding: {found}")
    return found
