"""Command lines as the guides for llama-server give them, and the proxies that start it."""

import contextlib
import re
import shlex
import socket
import subprocess

import grpc
import pytest
import requests

from harness import Server, models, run_sublet, wait_until
from harness.chat import chat_body
from harness.rpc import protos
from harness.server import binary, environment, free_port_pair

# The flags that each source has, without its files and ports.
GUIDES = {
    "Unsloth": """--alias unsloth/Qwen3.6-35B-A3B --temp 1.0 --top-p 0.95 --top-k 20 --min-p 0.00 --ctx-size 16384
        --presence_penalty=1.5 --chat-template-kwargs '{"enable_thinking":false}'
        --spec-type mtp --spec-draft-n-max 2 --n-gpu-layers 999 -ot .ffn_.*_exps.=CPU --prio 3 --seed 3407""",
    "Qwen": """--jinja --color --reasoning-format deepseek -ngl 99 -fa -sm row --temp 0.6 --top-k 20 --top-p 0.95
        --min-p 0 -c 40960 -n 32768 --no-context-shift""",
    "llama-swap": """--host 127.0.0.1 -ngl 99 --flash-attn --metrics --slots --split-mode row --ctx-size 32000
        --cache-type-k q8_0 --cache-type-v q8_0 -ngld 99 --ctx-size-draft 16000 --draft-max 16 --draft-min 4
        --draft-p-min 0.4 --dry-multiplier 0.5 --repeat-penalty 1.1 --device-draft CUDA0
        --samplers 'top_k;top_p;min_p;temperature;dry;typ_p;xtc'""",
    "Lemonade": """--ctx-size 4096 --jinja --metrics --no-mmproj-offload --no-mmap --flash-attn on -b 2048 -ub 1024
        -np 2 -kvu --spec-type draft-mtp --spec-draft-n-max 3 --spec-draft-p-min 0.75 --reasoning-format auto
        --chat-template-kwargs '{"preserve_thinking":true}' --no-context-shift""",
    "others": """-c 4096 -sm none -mg 0 -ts 1 --props --spec-default --context-shift --keep 16 --no-mmap --direct-io
        --checkpoint-every-n-tokens 2048 --spec-type ngram-mod --spec-ngram-size-n 24 --draft-min 48 --draft-max 64
        --verbose-prompt""",
}


@pytest.mark.parametrize("guide", GUIDES)
def test_the_command_line_of_a_guide_serves(guide):
    with Server(*models.tiny().flags, *shlex.split(GUIDES[guide]), "-t", 1, "--image-max-tokens", 16) as server:
        assert server.chat("Hello").usage["completion_tokens"] == 12


def test_the_version_names_the_commit_and_llama_cpp():
    version = run_sublet("--version").stdout
    assert re.fullmatch(r"sublet [\d.]+ \(commit [0-9a-f]{7,}, llama\.cpp \d+\.\d+\S*\)\n", version), version


def test_bash_completes_flags_and_values_and_the_other_shells_have_scripts():
    script = run_sublet("--completion-bash").stdout

    def complete(*words):
        line = f"COMP_WORDS=(sublet {shlex.join(words)}); COMP_CWORD={len(words)}"
        call = f"_sublet sublet {words[-1]} {['sublet', *words][-2]}; echo ${{COMPREPLY[*]}}"
        return subprocess.check_output(["bash"], input=f"{script}\n{line}; {call}", text=True).split()

    assert complete("--ctx-s") == ["--ctx-size"] and complete("--no-ji") == ["--no-jinja"]
    assert complete("--mmproj-mode", "st") == ["stream"]
    assert "--ctx-size" in run_sublet("--completion-zsh").stdout.partition("#compdef sublet")[2]
    assert "-l ctx-size" in run_sublet("--completion-fish").stdout


@contextlib.contextmanager
def behind_a_proxy(port, *flags):
    """Starts a model as llama-swap does: with a port of the proxy's choice, and until /health says so."""
    command = [binary(), "-m", models.tiny().model, "-c", 256, "-t", 1, "--alias", port, "--port", port, *flags]
    with subprocess.Popen(list(map(str, command)), env=environment()) as process:

        def is_healthy():
            assert process.poll() is None
            with contextlib.suppress(requests.ConnectionError):
                return requests.get(f"http://127.0.0.1:{port}/health", timeout=60).ok

        try:
            wait_until(is_healthy, "the model is healthy")
            yield
        finally:
            process.terminate()


def name_by_grpc(port):
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.use_local_subchannel_pool", 1)]) as channel:
        return protos().InferenceStub(channel).GetModel(protos().GetModelRequest()).name


@pytest.mark.parametrize("order", [1, -1], ids=["upward", "downward"])
def test_two_models_on_neighbouring_ports_each_serve_http_and_grpc(order, capfd):
    first, second = free_port_pair()[::order]
    with behind_a_proxy(first), behind_a_proxy(second):
        for port in first, second:
            reply = requests.post(f"http://127.0.0.1:{port}/v1/chat/completions", json=chat_body("Hi"), timeout=60)
            assert reply.json()["model"] == name_by_grpc(port) == str(port)
    assert ("another Sublet needs" if order == 1 else "on the HTTP port alone") in capfd.readouterr().err


def test_grpc_can_do_without_a_port_of_its_own():
    port, next_port = free_port_pair()
    with behind_a_proxy(port, "--grpc-port", "off"), socket.create_server(("127.0.0.1", next_port)):
        assert name_by_grpc(port) == str(port)
