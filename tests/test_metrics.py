"""/metrics against what replies and the plan say, and the Grafana dashboard against a real Prometheus."""

import json
import math
import os
import re
import signal

import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

from harness import Server, user
from harness.cache import ROOT
from harness.chat import events
from harness.pictures import noise
from harness.programs import program, running
from harness.server import PATIENCE, free_ports, run_sublet, wait_until

DRAFTS = ("--spec-draft-n-min", "2", "--spec-draft-n-max", "2")


def scrape(server):
    """Each series's value, by its name, followed by `/` and its label's value if it has one."""
    response = server.get("/metrics")
    assert response.status_code == 200, response.text
    samples = (sample for family in text_string_to_metric_families(response.text) for sample in family.samples)
    return {"/".join([sample.name, *sample.labels.values()]): sample.value for sample in samples}


def test_metrics_need_their_flag_and_the_key(server, serve_small):
    refusal = server.get("/metrics")
    assert refusal.status_code == 501 and "--metrics" in refusal.text
    locked = serve_small("--metrics", "--api-key", "sesame")
    assert locked.get("/metrics").status_code == 401
    assert locked.get("/metrics", headers={"Authorization": "Bearer sesame"}).status_code == 200


def test_the_counters_grow_by_what_the_replies_report(serve_small):
    server = serve_small("--metrics", *DRAFTS)
    before = scrape(server)
    question = [user("Look", noise(601), "What is this? " * 8)]
    first = server.chat(question)
    follow_up = [*question, first.message, user("Say more.")]
    replies = [first, server.stream(follow_up), server.chat([user("Again", noise(601))])]
    after = scrape(server)
    grown = {name: value - before.get(name, 0) for name, value in after.items()}

    def total(field):
        return sum(reply.timings.get(field, 0) for reply in replies)

    for name, field in {
        "prompt_tokens_total": "prompt_n",
        "prompt_tokens_cached_total": "cache_n",
        "tokens_predicted_total": "predicted_n",
        "spec_decode_num_draft_tokens_total": "draft_n",
        "spec_decode_num_accepted_tokens_total": "draft_n_accepted",
    }.items():
        assert grown[f"llamacpp:{name}"] == total(field) > 0, name
    assert grown["sublet_time_to_first_token_seconds_count"] == 3
    assert grown["sublet_time_to_first_token_seconds_sum"] >= total("prompt_ms") / 1e3
    assert grown["sublet_time_between_tokens_seconds_count"] == total("predicted_n") - 3
    assert grown["sublet_time_between_tokens_seconds_sum"] == pytest.approx(total("predicted_ms") / 1e3, abs=1e-4)
    assert (grown["sublet_swap_seconds_count"], grown["sublet_picture_cache_hits_total"]) == (1, 1)
    swap_ms = total("lease_in_ms") + total("lease_out_ms")
    assert grown["sublet_swap_seconds_sum"] == pytest.approx(swap_ms / 1e3, abs=1e-4)
    assert grown["sublet_swap_bytes_total"] > 0
    assert grown["sublet_arena_seconds_total/encoder"] >= total("encode_ms") / 1e3
    assert grown["sublet_arena_seconds_total/target"] > 0 and grown["sublet_arena_seconds_total/drafter"] > 0

    speed = 1e3 * (total("predicted_n") - 3) / total("predicted_ms")
    assert after["llamacpp:predicted_tokens_seconds"] == pytest.approx(speed, rel=1e-3)
    wait_until(lambda: scrape(server) == scrape(server), "nothing grows while the server is idle", 30)
    assert scrape(server)["llamacpp:predicted_tokens_seconds"] == 0


def test_the_memory_by_owner_is_the_plan_s(serve_small, small_flags):
    metrics = scrape(serve_small("--metrics", *DRAFTS))
    usage = json.loads(run_sublet("plan", "--json", *small_flags, *DRAFTS).stdout)["usage"]
    total, tenants = usage.pop("total"), usage.pop("tenants")
    assert {owner: metrics[f"sublet_memory_bytes/{owner}"] for owner in usage} == usage
    assert sum(value for name, value in metrics.items() if name.startswith("sublet_memory_bytes/")) == total
    assert {tenant: metrics[f"sublet_arena_need_bytes/{tenant}"] for tenant in tenants} == tenants


def test_the_endpoint_picker_s_gauges_follow_the_load(serve_small):
    server = serve_small("--metrics", *DRAFTS)

    def load():
        metrics = scrape(server)
        return [
            metrics[f"vllm:{name}"] for name in ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
        ]

    endless = {"stream": True, "max_tokens": 4000, "ignore_eos": True}
    with server.try_chat("One", **endless) as first:
        stream = events(first)
        next(chunk for chunk in stream if chunk["choices"][0]["delta"].get("content"))
        with server.try_chat("Two", **endless):
            wait_until(lambda: load()[:2] == [1, 1], "one runs and one waits")
            assert 0 < load()[2] < 1
    wait_until(lambda: load() == [0, 0, 0], "both have left")


def test_restarts_are_counted_also_across_one_of_the_gateway(small_flags):
    def restarts(server):
        metrics = scrape(server) if server.health() else {}
        return [metrics.get(f"sublet_restarts_total/{name}") for name in ("encoder", "decoder", "gateway")]

    with Server(*small_flags, "--metrics") as server:
        assert restarts(server) == [0, 0, 0]
        for service, expected in ("encoder", [1, 0, 0]), ("decoder", [1, 1, 0]), ("gateway", [1, 1, 1]):
            os.kill(server.pid(service), signal.SIGKILL)
            wait_until(lambda expected=expected: restarts(server) == expected, f"the {service}'s restart is counted")


def test_every_query_of_the_dashboard_gives_numbers_in_a_real_prometheus(serve_small, tmp_path):
    server = serve_small("--metrics", *DRAFTS)
    dashboard = json.loads((ROOT / "deploy/grafana-dashboard.json").read_text())
    queries = {target["expr"] for panel in dashboard["panels"] for target in panel["targets"]}
    job = {
        "job_name": "sublet",
        "scrape_interval": "250ms",
        "static_configs": [{"targets": [f"127.0.0.1:{server.port}"]}],
    }
    (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    address = f"127.0.0.1:{free_ports(1)[0]}"

    def has_numbers(query):
        query = query.replace("$__rate_interval", "5m").replace("$instance", ".+")
        answer = requests.get(f"http://{address}/api/v1/query", {"query": query}, timeout=PATIENCE).json()
        assert answer["status"] == "success", (query, answer)
        values = [float(series["value"][1]) for series in answer["data"]["result"]]
        return bool(values) and all(map(math.isfinite, values))

    flags = (
        f"--config.file={tmp_path}/prometheus.yml",
        f"--storage.tsdb.path={tmp_path}",
        f"--web.listen-address={address}",
    )
    with running(program("prometheus"), *flags, ready=f"http://{address}/-/ready"):
        wait_until(lambda: has_numbers("sublet_swap_seconds_count"), "Prometheus has scraped")
        server.chat([user("Look", noise(602))])
        wait_until(
            lambda: has_numbers("vllm:num_requests_running == 0 and on() changes(sublet_swap_seconds_count[5m]) > 0"),
            "it has seen the reply",
        )
        assert len(queries) > 10 and [query for query in queries if not has_numbers(query)] == []


def test_the_docs_name_every_metric(serve_small):
    names = re.findall(r"^# TYPE (?:llamacpp:)?(\S+)", serve_small("--metrics", *DRAFTS).get("/metrics").text, re.M)
    docs = (ROOT / "docs/observability.md").read_text()
    assert names and [name for name in names if f"`{name}`" not in docs] == []
