"""The pytest plugin under which `upstream_suite` runs llama-server's tests: local models, and a record of results."""

import importlib
import json
import os
import re
import sys
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

# What went wrong in the running test, and why: the text of each assertion that did not hold, or an exception.
faults: dict[str, str] = {}
# These would send a request to a host on the internet, or listen beyond loopback, or start tools that run commands.
NOT_LOCAL: tuple[str, ...] = ("google.com", "ggml.ai", "allows_same_origin", "test_tools_", "defaults_to_localhost")
# These of the router's would download from the hub, or listen beyond loopback.
NOT_LOCAL += ("router_download", "router_delete", "_sidecars", "router_remote_preset", "router_restricted_cors")


def note(assertion: str) -> None:
    """Called in place of a failure, so that a wrong guess at the model's text hides none of the later assertions."""
    faults.setdefault(assertion, str(sys.exc_info()[1]).partition("\n")[0][:200])


def pytest_configure() -> None:
    utils = importlib.import_module("utils")
    models = json.loads(os.environ["SUITE_MODELS"])
    start = utils.ServerProcess.start

    def start_locally(server: Any, timeout_seconds: int = 60) -> None:
        # Some tests of CORS start a router only to save loading a model.
        if not server.model_file and "test_router.py" not in os.environ["PYTEST_CURRENT_TEST"]:
            name = f"{server.model_hf_repo} {server.model_hf_file}"
            kind = next((kind for kind in ("bert", "gemma", "infill", "reranker") if kind in name), "llama")
            server.model_file, server.model_hf_repo, server.model_hf_file = models[kind], None, None
        if server.model_draft_hf_repo:
            server.model_draft, server.model_draft_hf_repo = server.model_file, None
        server.offline = True
        os.environ.pop("LLAMA_ARG_MMPROJ", None)
        if server.model_file == models["gemma"] and not server.no_mmproj:
            os.environ["LLAMA_ARG_MMPROJ"] = models["mmproj"]
        start(server, min(timeout_seconds, 60))

    utils.ServerProcess.start = start_locally
    utils.ServerPreset.load_all = lambda: None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    items[:] = [item for item in items if not any(word in item.name for word in NOT_LOCAL)]
    if chosen := os.environ.get("SUITE_ONLY"):
        names = set(json.loads(Path(chosen).read_text()))
        items[:] = [item for item in items if item.nodeid in names]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if call.excinfo:
        name = "skipped" if report.skipped else f"raised {call.excinfo.typename}"
        refusals = re.findall("^error: .*", report.capstdout, re.MULTILINE)
        faults[name] = refusals[-1] if refusals else str(call.excinfo.value)[:200]
    if call.when == "teardown":
        with open(os.environ["SUITE_RESULTS"], "a") as results:
            print(json.dumps([item.nodeid, faults]), file=results)
        faults.clear()
    return report
