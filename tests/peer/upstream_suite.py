"""Run llama-server's own pytest suite against llama-server and against Sublet, and list where Sublet does worse.

    cd tests && ../.cache/venv/bin/python -m peer.upstream_suite PATH/TO/llama-server

The suite starts each binary with its own flags. Its models are replaced with tiny random ones, so its guesses at their
text fail on both sides. A failed assertion therefore does not end a test, and the two sides are compared assertion by
assertion. The run fails if Sublet does worse in a test that docs/contributing.md does not name.
"""

import argparse
import ast
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from harness import pictures, upstream
from harness.cache import CACHE, ROOT, cached
from harness.models import specialist
from harness.server import binary, environment, free_ports
from models import plain, scripted

# The other files test what Sublet leaves out, or download a draft model.
FILES = (
    *("basic", "chat_completion", "completion", "compat_anthropic", "compat_oai_responses", "ctx_shift", "embedding"),
    *("ignore_eos", "metrics", "security", "sleep", "slot_save", "template", "tokenize", "tool_call", "vision_api"),
    *("infill", "rerank", "router"),
)
PICTURES_URL = "https://huggingface.co/ggml-org-dev/tinygemma3-GGUF/resolve/main/test/"
WORK = CACHE / "suite"
# For each test, what went wrong and why.
Results = dict[str, dict[str, str]]


class QuietFiles(SimpleHTTPRequestHandler):
    def log_message(self, *_: object) -> None:
        pass


class Soften(ast.NodeTransformer):
    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        note = ast.parse(f"__import__('suite_plugin').note({ast.unparse(node.test)!r})").body
        return ast.Try([node], [ast.ExceptHandler(ast.Name("AssertionError"), None, note)], [], [])


def make_models(folder: Path) -> None:
    vocabularies = upstream.llama_cpp() / "models"
    plain.write_llama(folder / "llama.gguf", vocabularies / "ggml-vocab-llama-spm.gguf")
    plain.write_bert(folder / "bert.gguf", vocabularies / "ggml-vocab-bert-bge.gguf")
    scripted.write_with_vocabulary(folder, folder / "llama.gguf")
    for seed, name in enumerate(("11_truck.png", "91_cat.png")):
        pictures.noise(seed, (96, 96)).save(folder / name)


def model_folder() -> Path:
    """llama.gguf, bert.gguf, and Qwen3.6's architecture as model.gguf with its mmproj.gguf."""
    return cached("models/suite", hashlib.sha256(Path(plain.__file__).read_bytes()).hexdigest(), make_models)


def make_python(folder: Path) -> None:
    requirements = upstream.llama_cpp() / "tools/server/tests/requirements.txt"
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--target", folder, "-r", requirements], check=True)


def copy_suite(tree: Path, pictures_url: str) -> Path:
    """A copy of the suite and the files it reads, with soft assertions and with addresses on loopback."""
    source, tests = upstream.llama_cpp(), tree / "tools/server/tests"
    shutil.rmtree(tree, ignore_errors=True)
    for folder in ("tools/server/tests", "models/templates"):
        shutil.copytree(source / folder, tree / folder)
    # The suite saves slots there.
    (tests / "tmp").mkdir(exist_ok=True)
    (tree / "tools/mtmd").mkdir()
    pictures.card().save(tree / "tools/mtmd/test-1.jpeg")
    for name in FILES:
        file = tests / f"unit/test_{name}.py"
        text = file.read_text().replace(PICTURES_URL, pictures_url).replace("192.0.2.1", "127.0.0.3")
        file.write_text(ast.unparse(Soften().visit(ast.parse(text))))
    return tests


def fill_hub(hub: Path, models: dict[str, Path]) -> None:
    """A Hugging Face cache with the repositories that the router's tests expect to have been downloaded."""
    repos = {
        "tinygemma3-GGUF": {"tiny-Q8_0.gguf": "gemma", "mmproj-tiny.gguf": "mmproj"},
        "test-model-stories260K": {"tiny-F32.gguf": "llama"},
        "test-model-stories260K-infill": {"tiny-F32.gguf": "llama"},
    }
    for name, files in repos.items():
        repo, commit = hub / f"models--ggml-org-dev--{name}", "0" * 40
        for folder in "refs", f"snapshots/{commit}":
            (repo / folder).mkdir(parents=True)
        (repo / "refs/main").write_text(commit)
        for file, kind in files.items():
            shutil.copy(models[kind], repo / "snapshots" / commit / file)


def run(side: str, server: Path, names: list[str], only: list[str] | None) -> None:
    """Adds to the side's results; a test's latest result counts."""
    folder = model_folder()
    packages = cached("suite/packages", upstream.SHA256, make_python)
    stems = {"llama": "llama", "bert": "bert", "gemma": "model", "mmproj": "mmproj"}
    models = {kind: folder / f"{stem}.gguf" for kind, stem in stems.items()}
    models |= {"infill": specialist("coder"), "reranker": specialist("cross-encoder")}
    settings = {
        "LLAMA_SERVER_BIN_PATH": str(server.resolve()),
        "LLAMA_SERVER_TEST_PORT_BASE": str(free_ports(1)[0]),
        "LLAMA_ARG_THREADS": "1",
        "LLAMA_CACHE": str(WORK / side / "hub"),
        "PYTHONPATH": os.pathsep.join([".", str(packages), str(Path(__file__).parent)]),
        "SUITE_MODELS": json.dumps({kind: str(path) for kind, path in models.items()}),
        "SUITE_RESULTS": str(WORK / f"{side}.jsonl"),
    }
    if only is None:
        Path(settings["SUITE_RESULTS"]).unlink(missing_ok=True)
    else:
        settings["SUITE_ONLY"] = str(WORK / f"{side}.only.json")
        Path(settings["SUITE_ONLY"]).write_text(json.dumps(only))
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(QuietFiles, directory=str(folder))) as host:
        threading.Thread(target=host.serve_forever, daemon=True).start()
        tests = copy_suite(WORK / side, f"http://127.0.0.1:{host.server_port}/")
        fill_hub(Path(settings["LLAMA_CACHE"]), models)
        pytest = [sys.executable, "-S", "-m", "pytest", "-p", "suite_plugin", "-q", "--tb=no", "-rN", "-m", "not slow"]
        files = [f"unit/test_{name}.py" for name in names]
        status = subprocess.run([*pytest, *files], cwd=tests, env=environment(settings)).returncode
        host.shutdown()
    if status not in (0, 1):
        sys.exit(f"pytest could not run the suite against {side}")


def results(side: str) -> Results:
    return dict(json.loads(line) for line in (WORK / f"{side}.jsonl").read_text().splitlines())


def worse(theirs: Results, ours: Results) -> Results:
    """What goes wrong only in Sublet. A test that breaks off on their side can judge nothing, and is left out."""
    finished = (test for test, faults in theirs.items() if not any(f.startswith(("raised", "skipped")) for f in faults))
    missing = {"not run": ""}
    extra = {test: {f: why for f, why in ours.get(test, missing).items() if f not in theirs[test]} for test in finished}
    return {test: faults for test, faults in extra.items() if faults}


def report() -> bool:
    theirs, ours = results("llama-server"), results("sublet")
    explained = set(re.findall(r"`(test_\w+)`", (ROOT / "docs/contributing.md").read_text()))
    differences = worse(theirs, ours)
    unexplained = [test for test in differences if re.split(r"::|\[", test)[1] not in explained]
    for test in unexplained:
        print(test, *(f"    {fault}: {why}" for fault, why in differences[test].items()), sep="\n")
    passed = [{test for test, faults in side.items() if not faults} for side in (theirs, ours)]
    print(f"Of {len(theirs)} tests, llama-server passes {len(passed[0])} and Sublet {len(passed[1])}.")
    print(f"{len(passed[0] - passed[1])} pass only there, and {len(passed[1] - passed[0])} only here.")
    print(f"Sublet does worse in {len(differences)}, of which {len(unexplained)} are not explained.")
    return not unexplained


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("llama_server", type=Path, nargs="?", help="leave out to keep its results from the last run")
    parser.add_argument("--failed", action="store_true", help="run only the tests in which Sublet did worse last time")
    parser.add_argument("--files", nargs="+", choices=FILES, default=FILES, metavar="NAME", help="such as router")
    args = parser.parse_args()
    if args.llama_server:
        run("llama-server", args.llama_server, args.files, None)
    failed = list(worse(results("llama-server"), results("sublet"))) if args.failed else None
    run("sublet", binary(), args.files, failed)
    sys.exit(0 if report() else 1)


if __name__ == "__main__":
    main()
