"""What requests share, who waits for whom, and that no pressure on the cache changes a reply. On both runners."""

import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import Server, models, same_result, user, wait_until
from harness.chat import events
from harness.pictures import noise

NOISE = 0.001
SIZES = ("-c", 16384, "-np", 4, "-t", 1, "-fa", "off", "-ctk", "f32", "-ctv", "f32", "--metrics")
PICTURES = ("--image-min-tokens", 1, "--image-max-tokens", 64)
RUNNERS = {"own": None, "stock": {"SUBLET_STOCK_RUNNER": "1"}}
DRAFTING = ("--spec-draft-n-min", 3, "--spec-draft-n-max", 3)


def prose(topic, length):
    return "".join(f"{topic} {number}. " for number in range(length))[:length]


def system(topic, length):
    return {"role": "system", "content": prose(topic, length)}


def metric(server, name):
    return float(re.search(rf"^llamacpp:{name} (\S+)", server.get("/metrics").text, re.MULTILINE)[1])


def draft_model(name):
    model = models.tiny() if name == "itself" else models.family(name)
    return ("-md", model.model, "--spec-type", "draft-simple", *DRAFTING)


@pytest.fixture(params=RUNNERS)
def runner(request):
    return request.param


@pytest.fixture
def serve_on(serve, runner):
    return lambda *flags: serve(*models.tiny().flags, *SIZES, *PICTURES, *flags, env=RUNNERS[runner])


@pytest.fixture(scope="module")
def quiet():
    """One slot, no drafts, no lease and no cache. Each runner gets the same questions, so the replies are kept."""
    plain, replies = ("-np", 1, "--spec-type", "none", "--mmproj-mode", "resident"), {}

    def reply(messages, max_tokens=12):
        if (key := (repr(messages), max_tokens)) not in replies:
            replies[key] = server.chat(messages, max_tokens=max_tokens, cache_prompt=False)
        return replies[key]

    with Server(*models.tiny().flags, *SIZES, *PICTURES, *plain) as server:
        yield reply


def test_the_log_and_the_props_name_the_runner_and_the_forms(serve_on, runner):
    server = serve_on()
    props = server.get("/props").json()
    assert props["runner"] == runner and f"{runner} runner" in server.log
    assert "vision tower" in props["forms"] and (len(props["forms"]) > 1) == (runner == "own")
    # An encoder that had not got the plan's verdict would log its own.
    assert server.log.count("vision tower") == 1
    for operation, form in props["forms"].items():
        assert any(operation in line and line.endswith(form) for line in server.log.splitlines())


def test_requests_that_arrive_together_read_their_common_prefix_once(serve_on, quiet):
    server = serve_on()
    # They part in the middle of a message, where nothing else would leave a checkpoint.
    chats = [[system("Duty", 2000), user(prose("Brief", 1000), prose(f"{n}th task", 200))] for n in range(4)]
    before = metric(server, "prompt_tokens_total")
    with ThreadPoolExecutor(4) as clients:
        replies = list(clients.map(server.chat, chats))
    assert metric(server, "prompt_tokens_total") - before < replies[0].usage["prompt_tokens"] + 3 * 350
    for chat, reply in zip(chats, replies, strict=True):
        assert same_result(reply, quiet(chat), NOISE)


def test_the_choices_of_one_request_read_its_prompt_once_and_a_short_queue_takes_them_all(serve_on, quiet):
    server, question = serve_on("--max-queue", 1), prose("Choice", 3000)
    before = metric(server, "prompt_tokens_total")
    reply = server.chat(question, n=32, max_tokens=4)
    assert metric(server, "prompt_tokens_total") - before < reply.usage["prompt_tokens"] + 31 * 30
    assert same_result(reply, quiet(question, max_tokens=4), NOISE)
    assert [choice["message"]["content"] for choice in reply.body["choices"]] == [reply.text] * 32


def test_a_change_reads_again_at_most_as_much_before_it_as_after_it(serve_on):
    server, rng = serve_on("--spec-type", "none"), random.Random(1)
    tokens = [rng.randrange(300, 500) for _ in range(9000)]

    def read(prompt):
        return server.post("/completion", {"prompt": prompt, "n_predict": 1}).json()["timings"]["prompt_n"]

    assert read(tokens) == len(tokens)
    for distance in (10, 900, 2500, 4000):
        # The conversation ends just after the change, so that it costs little to read.
        assert read([*tokens[:-distance], 299]) - 1 <= max(distance, 2048)
        assert read(tokens) <= distance + max(distance, 2048)


def test_a_short_request_does_not_wait_behind_a_long_one_that_has_no_room(serve_on):
    server = serve_on("-c", 6144, "--spec-type", "none")
    with ThreadPoolExecutor() as clients:
        with server.try_chat(prose("Running", 1500), max_tokens=4500, stream=True) as running:
            chunks = events(running)
            next(chunks)
            long = clients.submit(server.chat, prose("Long", 4600), max_tokens=1)
            wait_until(lambda: metric(server, "requests_deferred") == 1, "the long request waits")
            assert server.chat("Short", max_tokens=2).usage["completion_tokens"] == 2
            assert metric(server, "requests_deferred") == 1 and not long.done()
        assert long.result().usage["completion_tokens"] == 1


@pytest.mark.parametrize("name", ["itself", "gemma"])
def test_a_draft_model_shares_a_prefix_too(serve, runner, name):
    """A model that drafts for itself is always right, if its cache holds what it should."""
    model = models.tiny() if name == "itself" else models.family(name)
    # Only with the prefix shared do three of them fit, in either cache.
    server = serve("-m", model.model, *SIZES, "-c", 2048, *draft_model(name), env=RUNNERS[runner])
    chats = [[system("Rule", 1200), user(prose(f"{n}th", 100))] for n in range(3)]
    with ThreadPoolExecutor(3) as clients:
        for reply in clients.map(lambda chat: server.chat(chat, max_tokens=41), chats):
            assert reply.accepted == reply.drafted == 30


def converse(server, seed):
    """Four turns under one of three system prompts, with pictures, edits and replies that are left in the middle."""
    rng, exchanges = random.Random(seed), []
    messages = [system(f"Order {seed % 3}", 700)]
    for turn in range(4):
        picture = [noise(10 * seed + turn)] if rng.random() < 0.3 else []
        messages = [*messages, user(*picture, prose(f"Question {seed} {turn}", rng.randrange(20, 250)))]
        if rng.random() < 0.4:
            with server.try_chat(messages, max_tokens=300, stream=True) as left:
                assert left.status_code == 200
                list(zip(range(rng.randrange(5)), events(left), strict=False))
        length = rng.choice([8, 8, 40, 40, 330])
        exchanges.append((messages, length, server.chat(messages, max_tokens=length)))
        answer = {"role": "assistant", "content": prose("Answer", 30)}
        messages = messages[:-1] if rng.random() < 0.3 else [*messages, answer]
    return exchanges


@pytest.mark.parametrize(("cache_ram", "disk", "drafter"), [(1, 20, None), (100, 0, "gemma")])
def test_under_memory_pressure_every_reply_is_that_of_a_quiet_server(
    serve_on, quiet, tmp_path, cache_ram, disk, drafter
):
    folder = ("--slot-save-path", tmp_path, "--cache-disk", disk) if disk else ()
    # Two of the conversations may fill the cache, and there are six.
    server = serve_on(
        "-c", 2304, "-ub", 128, "--cache-ram", cache_ram, *folder, *(draft_model(drafter) if drafter else DRAFTING)
    )
    with ThreadPoolExecutor(6) as clients:
        exchanges = [one for all_ in clients.map(lambda seed: converse(server, seed), range(6)) for one in all_]
    assert sum(reply.timings["cache_n"] > 600 for *_, reply in exchanges) > 12
    for messages, length, reply in exchanges:
        assert same_result(reply, quiet(messages, max_tokens=length), NOISE)
    assert "prefix cache is dropped" not in server.log and ("tokens from the cache" in server.log) == bool(disk)


@pytest.mark.parametrize("process", ["own", "decoder"])
def test_a_lease_takes_in_live_pages_and_gives_them_back(serve, process):
    """The arena is poisoned, so a page that was not put back would give no numbers."""
    flags = (*models.tiny().flags, *SIZES, "-c", 2048, "-np", 2, "-ub", 32, *DRAFTING, "--image-max-tokens", 512)
    resident = serve(*flags, "--mmproj-mode", "resident")
    start = [system("Fact", 1000), user("Look.", noise(1, (256, 256)), noise(2, (256, 256)), "Well?")]
    lease = ("--mmproj-mode", "lease", "--encoder-process", process)
    with Server(*flags, *lease, env={"SUBLET_LOG": "info,sublet_decoder=debug"}) as server:
        with ThreadPoolExecutor() as clients:
            story = clients.submit(server.chat, "Tell a story.", max_tokens=600)
            wait_until(lambda: story.done() or metric(server, "requests_processing"), "the story has begun")
            first = server.chat(start)
        follow_up = [*start, first.message, user(noise(3, (256, 256)), "And this?")]
        second = server.chat(follow_up)
        assert max(map(int, re.findall(r"setting (\d+) live pages aside", server.log))) > 4
    assert second.timings["cache_n"] > 1000 and "lease_in_ms" in second.timings
    assert same_result(first, resident.chat(start), NOISE)
    assert same_result(second, resident.chat(follow_up), NOISE)
    assert same_result(story.result(), resident.chat("Tell a story.", max_tokens=600), NOISE)
