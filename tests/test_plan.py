"""The memory plan, on the CPU. `--memory-limit` stands in for a small card."""

import json
import re

import pytest

from harness import Server, models, pictures, run_sublet, same_result, user

MIB = 1 << 20


@pytest.fixture
def open_flags(small):
    """Flags that leave every size to the plan."""
    return (*small.flags, "-t", "1", "--image-max-tokens", "64", "--fit-target", "0")


def plan(*flags):
    done = run_sublet("plan", "--json", *flags)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def mib_for(*flags):
    """The least whole budget for these flags at the leanest of the sizes that the plan chooses among."""
    return -(-plan("-np", "1", "--spec-draft-n-max", "2", *flags)["usage"]["total"] // MIB)


def test_with_room_to_spare_it_takes_the_trained_context_and_the_fastest_sizes(open_flags):
    sizes = plan(*open_flags, "-ctk", "q4_0", "-ctv", "q4_0")["sizes"]
    assert sizes == {
        "context": 262144,
        "host_context": 0,
        "micro_batch": 512,
        "slots": 4,
        "draft_depth": 4,
        "screens": True,
    }


def test_within_a_limit_it_takes_the_largest_context_that_fits(open_flags):
    limit = mib_for(*open_flags, "-c", "50176")
    chosen = plan(*open_flags, "--memory-limit", limit)
    context = chosen["sizes"]["context"]
    assert context % 256 == 0 and context >= 50176
    assert chosen["usage"]["total"] <= limit * MIB == chosen["free"]
    assert mib_for(*open_flags, "-c", context + 256) > limit


def test_the_lease_leaves_more_context_than_a_resident_encoder(open_flags):
    limit = mib_for(*open_flags, "-c", "50176")
    leased, resident = (plan(*open_flags, "--memory-limit", limit, "--mmproj-mode", m) for m in ("lease", "resident"))
    assert leased["sizes"]["context"] > resident["sizes"]["context"]
    assert leased["usage"]["arena"] >= max(leased["usage"]["tenants"].values())
    assert leased["usage"]["arena"] < sum(leased["usage"]["tenants"].values())


def test_an_encoder_larger_than_the_scratch_borrows_pages_and_costs_the_device_nothing():
    flags = (*models.tiny().flags, "-c", 4096, "-ub", 32, "--image-max-tokens", 256)
    seeing, blind = (plan(*flags, *more)["usage"] for more in ((), ("--no-mmproj",)))
    assert seeing["tenants"]["encoder"] > blind["arena"]
    assert seeing["tenants"]["cache"] == seeing["arena"] - blind["arena"]
    # On the CPU its weights wait in the same memory between leases.
    assert seeing["total"] == blind["total"] + seeing["encoder"]


def test_the_plan_lists_the_towers_form_only_where_it_runs_the_encoder():
    flags = models.tiny().flags
    assert "vision tower: plain: no GPU" in run_sublet("plan", *flags).stdout
    blind = run_sublet("plan", *flags, "--no-mmproj").stdout
    assert "plain: no GPU" in blind and "vision tower" not in blind


def test_streaming_is_chosen_when_it_keeps_more_context_and_the_plan_says_so(monkeypatch):
    model = models.small_with_large_encoder()
    flags = (*model.flags, "-t", "1", "--image-max-tokens", "64", "--fit-target", "0")
    # Where a lease takes in the cache, streaming gains only once the encoder does not fit whole.
    too_little = mib_for(*flags, "-c", "4096", "--mmproj-mode", "lease") - 100
    assert plan(*flags, "--memory-limit", too_little)["mmproj_mode"] == "stream"

    monkeypatch.setenv("SUBLET_STOCK_RUNNER", "1")
    roomy = plan(*flags, "-c", "4096")
    limit = mib_for(*flags, "-c", "8192", "--mmproj-mode", "lease")
    tight, leased = (plan(*flags, "--memory-limit", limit, *mode) for mode in ((), ("--mmproj-gpu-swap",)))
    assert [each["mmproj_mode"] for each in (roomy, tight, leased)] == ["lease", "stream", "lease"]
    assert tight["sizes"]["context"] > 2 * leased["sizes"]["context"]
    weights = leased["usage"]["encoder"]
    assert weights > 800 * MIB
    assert weights - (leased["usage"]["tenants"]["encoder"] - tight["usage"]["tenants"]["encoder"]) == 128 * MIB

    question = [user(pictures.noise(1), "So?")]
    with Server(*flags, "--memory-limit", limit, "--spec-type", "none") as server:
        assert "mmproj mode stream" in server.log
        streamed = server.chat(question)
    with Server(*flags, "-c", "4096", "--spec-type", "none", "--mmproj-mode", "resident") as server:
        assert same_result(streamed, server.chat(question), noise=0)


def test_the_drafters_cache_follows_the_models_types_unless_it_has_its_own(open_flags):
    def draft_cache(*flags):
        return plan(*open_flags, "-c", "8192", "-np", "1", *flags)["usage"]["draft_cache"]

    # 8192 tokens of 512 keys and 512 values: two bytes each, or 18 bytes for 32.
    assert draft_cache() == draft_cache("-ctk", "q4_0", "-ctkd", "f16") == 16 * MIB
    assert draft_cache("-ctk", "q4_0", "-ctv", "q4_0") == 4.5 * MIB
    assert draft_cache("--spec-type", "none") == 0


def test_the_table_adds_up(small_flags):
    table = run_sublet("plan", *small_flags).stdout
    rows = {name: int(mib) for name, mib in re.findall(r"^(\S.*?) +(\d+)$", table.split("MiB")[1], re.MULTILINE)}
    parts = list(rows.values())[: list(rows).index("Total")]
    assert "4096 tokens" in table and len(parts) == 5
    assert 0 <= sum(parts) - rows["Total"] < len(parts)  # Each row is rounded up.


@pytest.mark.parametrize("command", [("plan",), (), ("--single-process",)])
def test_what_cannot_fit_is_refused_with_the_numbers_and_a_flag_that_helps(open_flags, command):
    limit = mib_for(*open_flags, "-c", "20224")
    needed = mib_for(*open_flags, "-c", "100000")
    flags = (*open_flags, "--memory-limit", limit, "-c", "100000")
    server = Server(*command, *flags)
    assert server.process.wait(120) == 1
    [error] = re.findall("^error: .*", server.log, re.MULTILINE)
    assert f"needs {needed} MiB" in error and f"{limit} MiB free" in error
    advised = int(re.search(r"--ctx-size (\d+)", error)[1])
    assert advised >= 20224
    assert plan(*flags, "-c", advised)["sizes"]["context"] == advised


def test_fit_off_goes_on_with_a_warning(open_flags):
    done = run_sublet("plan", *open_flags, "--memory-limit", "1", "--fit", "off")
    assert done.returncode == 0 and "262144 tokens" in done.stdout and "does not fit" in done.stderr


def test_a_fitted_context_can_be_used_to_its_last_token_also_after_a_lease(open_flags):
    flags = (*open_flags, "--fit-ctx", "256", "--spec-draft-n-min", "2")
    with Server(*flags, "--memory-limit", mib_for(*flags, "-c", "512")) as server:
        context = server.get("/props").json()["default_generation_settings"]["n_ctx"]
        assert 512 <= context <= 1024
        for parts in (), (pictures.plain("teal", (4000, 3000)),):
            counted = server.post("/v1/chat/completions/input_tokens", {"messages": [user("x", *parts)]})
            overhead = counted.json()["input_tokens"] - 1
            reply = server.chat([user("y" * (context - 16 - overhead), *parts)], max_tokens=None)
            assert reply.usage["prompt_tokens"] == context - 16
            assert (reply.finish_reason, reply.usage["completion_tokens"]) == ("length", 16)
            assert reply.drafted > 0 and ("lease_in_ms" in reply.timings) == bool(parts)


@pytest.mark.parametrize("micro_batch", [512, 2048])
def test_the_planned_arena_holds_a_whole_micro_batch(small, micro_batch):
    # With no encoder and a short context, the model's own pass sets the arena's size.
    with Server("-m", small.model, "-c", "4096", "-np", "1", "-t", "1", "-ub", micro_batch) as server:
        assert server.chat("x" * (micro_batch + 50), max_tokens=2).usage["completion_tokens"] == 2


def test_passes_that_give_no_logits_may_follow_each_other(small):
    """Without drafts such a pass is cut down so far that nothing reads its attention mask, which still grows."""
    with Server("-m", small.model, "-c", 2048, "-ub", 256, "-t", 1, "--spec-type", "none") as server:
        assert server.chat("x" * 900, max_tokens=1).usage["prompt_tokens"] > 900
