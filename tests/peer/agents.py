"""Let a real coding agent, aider or opencode, take a turn against Sublet.

    cd tests && ../.cache/venv/bin/python -m peer.agents aider opencode

Each is installed into .cache on first use, and is configured as docs/clients.md says. The model is the scripted one
under Qwen's real template, steered through the agent's own setting for extra request fields. So this shows that the
agent's requests are taken and the replies understood, and nothing about how well a model codes.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from harness import Server, scripted
from harness.cache import cached
from harness.server import PATIENCE

AIDER, OPENCODE = "aider-chat==0.86.2", "opencode-linux-x64@1.19.5"
# A byte is a token to the scripted model, and opencode's first prompt has over 30,000.
CONTEXT = 65536


def run(command: Sequence[object], project: Path, settings: dict[str, str]) -> str:
    """Runs an agent with a home of its own. Its proxy takes no connection, which keeps it off the internet."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{closed.getsockname()[1]}"
        env = {"PATH": os.environ["PATH"], "HOME": str(project.parent), "NO_PROXY": "127.0.0.1"}
        env |= {"HTTP_PROXY": proxy, "HTTPS_PROXY": proxy} | settings
        words = list(map(str, command))
        output = subprocess.check_output(
            words, cwd=project, env=env, stdin=subprocess.DEVNULL, text=True, timeout=PATIENCE
        )
    print(output)
    return output


def aider(server: Server, project: Path) -> bool:
    """The model thinks, and answers with a file in aider's edit format. aider must write that file."""

    def install(folder: Path) -> None:
        subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--target", folder, AIDER], check=True)

    packages = cached("agents/aider", AIDER, install)
    edit = 'hello.py\n```\nprint("Grüße")\n```\n'
    steer = scripted.options(("thought",), grammar=f"root ::= {json.dumps(edit, ensure_ascii=False)}")
    model = "openai/sublet"
    (project / "hello.py").write_text("pass\n")
    (project / ".aider.model.settings.yml").write_text(
        json.dumps([{"name": model, "edit_format": "whole", "extra_params": {"extra_body": steer}}])
    )
    (project / ".aider.model.metadata.json").write_text(
        json.dumps({model: {"max_input_tokens": CONTEXT, "litellm_provider": "openai", "mode": "chat"}})
    )
    quiet = ["--no-git", "--no-check-update", "--no-analytics", "--no-show-release-notes", "--no-pretty"]
    settings = {"OPENAI_API_BASE": f"{server.url}/v1", "OPENAI_API_KEY": "none"}
    settings |= {"PYTHONPATH": str(packages), "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    command = [sys.executable, "-S", "-m", "aider", "--model", model, *quiet, "--message", "Greet me.", "hello.py"]
    output = run(command, project, settings)
    return "Let me see" in output and (project / "hello.py").read_text() == 'print("Grüße")\n'


def opencode(server: Server, project: Path) -> bool:
    """opencode offers all of its tools, and must tell the model's thinking from its answer."""

    def install(folder: Path) -> None:
        subprocess.run(["npm", "install", "--silent", "--prefix", folder, OPENCODE], check=True)

    program = cached("agents/opencode", OPENCODE, install) / "node_modules/opencode-linux-x64/bin/opencode"
    steer = {"logit_bias": scripted.options(("thought", "greeting"))["logit_bias"]}
    model = {"limit": {"context": CONTEXT, "output": 100}, "options": steer}
    provider = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": f"{server.url}/v1"}, "models": {"m": model}}
    config = {"provider": {"sublet": provider}, "enabled_providers": ["sublet"], "model": "sublet/m"}
    (project / "opencode.json").write_text(json.dumps(config | {"autoupdate": False, "share": "disabled"}))
    command = [program, "run", "--format", "json", "--thinking", "--title", "Greeting", "Greet me."]
    output = run(command, project, {"OPENCODE_DISABLE_MODELS_FETCH": "1", "OPENCODE_DISABLE_DEFAULT_PLUGINS": "1"})
    said = {event["type"]: event.get("part", {}).get("text") for event in map(json.loads, output.splitlines())}
    return said.get("text") == "Good morning!" and "Let me see" in (said.get("reasoning") or "")


def main() -> None:
    agents = {"aider": aider, "opencode": opencode}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="+", choices=agents)
    for name in parser.parse_args().names:
        with Server(*scripted.flags(scripted.QWEN), "-c", CONTEXT) as server, tempfile.TemporaryDirectory() as home:
            project = Path(home) / "project"
            project.mkdir()
            if not agents[name](server, project):
                sys.exit(f"{name} did not complete its turn:\n{server.log}")
        print(f"{name} completed its turn.")


if __name__ == "__main__":
    main()
