"""Every drafter, alone and with others, leaves the model's output as it is."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import models, pictures, run_sublet, same_result, user

COLD = {"cache_prompt": False}
SIZES = ("-c", "4096", "-t", "1", "-np", "3", "-ub", "128", "--image-min-tokens", "1", "--image-max-tokens", "64")
NOISE = 0.02
LONG = "A drafter must keep up with the model through a long prompt, a picture and an edit. " * 4


def target(name):
    return models.tiny() if name == "hybrid" else models.family(name)


def drafter(name):
    """The flags of a drafter. The families share a vocabulary, and all count upward through it."""
    if name == "assistant":
        return ("-md", models.family("gemma").folder / "assistant.gguf", "--spec-type", "draft-mtp")
    return ("-md", target(name).model, "--spec-type", "draft-simple")


@pytest.mark.parametrize(
    ("model", "drafts"), [("hybrid", "gemma"), ("hybrid", "mamba"), ("gemma", "hybrid"), ("gemma", "assistant")]
)
def test_a_draft_file_changes_no_reply_across_pictures_edits_and_slots(serve, model, drafts):
    flags = (*target(model).flags, *SIZES)
    drafting = serve(*flags, *drafter(drafts), "--spec-draft-n-min", "3", "--spec-draft-n-max", "3")
    plain = serve(*flags, "--spec-type", "none")
    start = [user(LONG, pictures.card(), "So?"), {"role": "assistant", "content": LONG}]
    conversations = [[*start, user(LONG + "Why?")], [*start, user("How?")], [user("Count.")]]

    in_turn = [drafting.chat(messages, max_tokens=120) for messages in conversations]
    with ThreadPoolExecutor(3) as clients:
        at_once = list(clients.map(lambda messages: drafting.chat(messages, max_tokens=120), conversations))
    assert in_turn[1].timings["cache_n"] > len(LONG)
    for messages, *replies in zip(conversations, in_turn, at_once, strict=True):
        reference = plain.chat(messages, max_tokens=120, **COLD)
        for reply in replies:
            assert same_result(reply, reference, NOISE)
            assert 0 < reply.accepted <= reply.drafted


@pytest.mark.parametrize("model", ["hybrid", "gemma"])
def test_a_model_that_drafts_for_itself_is_always_right(serve, model):
    """So the draft model's cache holds what it should, also after it has gone back for an edit."""
    server = serve("-m", target(model).model, *SIZES, *drafter(model), "--spec-draft-n-min", "3", "--draft-max", "3")
    start = [user(LONG), {"role": "assistant", "content": LONG}]
    for question in (LONG + "Why?", "How?"):
        reply = server.chat([*start, user(question)], max_tokens=201)
        assert reply.accepted == reply.drafted == 150


@pytest.fixture
def everything(serve):
    kinds = ("--spec-type", "draft-mtp,draft-simple,ngram-simple", "--spec-draft-n-min", "2")
    return serve("-m", models.tiny().model, *SIZES, "-md", models.family("gemma").model, *kinds)


def complete(server, prompt, **fields):
    body = {"prompt": prompt, "n_predict": 150, "temperature": 0, "return_tokens": True, **COLD, **fields}
    reply = server.post("/completion", body).json()
    return reply["tokens"], reply["timings"].get("draft_n", 0), reply["timings"].get("draft_n_accepted", 0)


def test_a_request_chooses_its_drafters_and_gets_the_same_tokens(everything):
    # The prompt holds the count that the reply goes on with, but for one gap.
    prompt = [*range(300, 340), *range(345, 500), 300, 301, 302]
    plain, drafted, _ = complete(everything, prompt, **{"speculative.type": "none"})
    assert drafted == 0
    for kinds in ("draft-mtp", "draft-simple", "ngram-simple", ["ngram-simple", "draft-mtp"], None):
        tokens, drafted, accepted = complete(everything, prompt, **{"speculative.type": kinds})
        assert tokens == plain and 0 < accepted <= drafted


def test_a_look_up_drafts_nothing_where_nothing_repeats(everything):
    assert complete(everything, [300, 301], n_predict=20, **{"speculative.type": "ngram-simple"})[1] == 0


def test_look_ups_draft_beside_a_head_by_default_and_take_no_memory(serve):
    flags = ("-m", models.tiny().model, *SIZES)
    server, prompt = serve(*flags), [*range(300, 340), *range(345, 500), 300, 301, 302]
    assert "n-gram lookup is active, with drafts of up to 4 tokens" in server.log
    plain = complete(server, prompt, **{"speculative.type": "none"})[0]
    for kinds in ("ngram-simple", None):
        tokens, _, accepted = complete(server, prompt, **{"speculative.type": kinds})
        assert tokens == plain and accepted > 0
    plans = [run_sublet("plan", *flags, "--json", *more).stdout for more in ((), ("--spec-type", "draft-mtp"))]
    default, head_alone = ({part: json.loads(plan)[part] for part in ("sizes", "usage")} for plan in plans)
    assert default == head_alone


def test_look_ups_copy_a_text_with_real_weights(serve, smolvlm):
    server = serve("-m", smolvlm.model, "-c", "1024", "-np", "1", "--spec-type", "ngram-simple")
    code = "def area(width, height):\n    total = width * height\n    print('The area is', total)\n    return total\n"
    prompt = f"# Before\n{code}\n# After\n{code[:12]}"
    tokens, _, accepted = complete(server, prompt, n_predict=24)
    assert tokens == complete(server, prompt, n_predict=24, **{"speculative.n_max": 0})[0]
    assert accepted >= 8


@pytest.mark.parametrize(("kinds", "words"), [("draft-eagle3", "drafter draft-eagle3"), (3, "speculative.type")])
def test_a_request_for_an_unknown_drafter_is_refused_by_name(everything, kinds, words):
    refusal = everything.try_chat("Hello", **{"speculative.type": kinds})
    assert refusal.status_code == 400 and words in refusal.json()["error"]["message"]


def test_a_drafter_that_cannot_work_is_refused_at_start(small):
    for flags, words in [
        (("--spec-type", "draft-eagle3"), "drafter draft-eagle3"),
        (("--spec-type", "draft-simple"), "--model-draft"),
        (("-md", "absent.gguf"), "absent.gguf"),
        (("-md", small.model, "--spec-type", "draft-simple"), "vocabulary differs"),
        (("-md", small.model), "belongs to another model"),
        (drafter("assistant"), "belongs to another model"),
    ]:
        done = run_sublet("plan", "-m", models.tiny().model, *flags)
        assert done.returncode != 0 and words in done.stderr
