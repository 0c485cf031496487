"""The files in deploy/: each passes its own tool, and its command lines serve as plain processes."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import requests
import yaml

from harness import Server, scripted, user
from harness.cache import ROOT
from harness.chat import Reply, chat_body
from harness.pictures import noise
from harness.programs import program, running
from harness.server import PATIENCE, binary, free_ports, wait_until

DEPLOY = ROOT / "deploy"
TOOLS = Path(sys.executable).parent
# Small and on loopback, by the variables that a user would add.
CHEAP = {"LLAMA_ARG_CTX_SIZE": "4096", "LLAMA_ARG_THREADS": "1", "LLAMA_ARG_IMAGE_MAX_TOKENS": "64"}


def passes(*command, **env):
    done = subprocess.run(list(map(str, command)), env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def localised(words, places):
    """The words with each path of the deployment replaced by one of this test's."""
    return [str(places.get(word, word)) for word in words]


def serves_pictures_and_metrics(server):
    assert server.chat([user("Look", noise(801))]).timings["lease_in_ms"] > 0
    assert "sublet_swap_seconds_count 1\n" in server.get("/metrics").text


def test_the_dockerfile_passes_hadolint():
    passes(TOOLS / "hadolint", DEPLOY / "Dockerfile")


def test_the_systemd_unit_verifies_and_its_command_serves(small, tmp_path):
    unit = (DEPLOY / "sublet.service").read_text()
    (tmp_path / "sublet.service").write_text(unit.replace("/opt/sublet/sublet", str(binary())))
    # A misspelt setting is only a warning.
    assert "sublet.service" not in passes(program("systemd-analyze"), "verify", tmp_path / "sublet.service").stderr

    _, *flags = shlex.split(next(line for line in unit.splitlines() if line.startswith("ExecStart=")))
    places = {"/srv/models/model.gguf": small.model, "/srv/models/mmproj.gguf": small.mmproj}
    with Server(*localised(flags, places), env=CHEAP) as server:
        serves_pictures_and_metrics(server)


def test_the_kubernetes_manifests_are_valid_and_their_container_serves_its_probes(small):
    manifest = DEPLOY / "kubernetes/sublet.yaml"
    assert "WARN" not in passes(TOOLS / "kubernetes-validate", "--strict", manifest).stdout
    pod = next(yaml.safe_load_all(manifest.read_text()))["spec"]["template"]
    (container,) = pod["spec"]["containers"]
    pool = yaml.safe_load((DEPLOY / "kubernetes/inference-pool.yaml").read_text())["spec"]
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert (pool["selector"]["matchLabels"], pool["targetPorts"]) == (
        pod["metadata"]["labels"],
        [{"number": ports["http"]}],
    )

    places = {"/models/model.gguf": small.model, "/models/mmproj.gguf": small.mmproj}
    with Server(*localised(container["args"], places), env=CHEAP) as server:
        for probe in "startupProbe", "readinessProbe", "livenessProbe":
            assert server.get(container[probe]["httpGet"]["path"]).status_code == 200
        serves_pictures_and_metrics(server)


def test_the_compose_file_s_services_serve_and_the_decoder_ends_a_frozen_encoder(small, tmp_path):
    checked = passes(program("docker-compose"), "-f", DEPLOY / "compose.yaml", "config", MODELS=str(tmp_path))
    services = yaml.safe_load(checked.stdout)["services"]
    assert services["decoder"]["pid"] == services["encoder"]["pid"] == "service:processes"
    places = {"/models/model.gguf": small.model, "/models/mmproj.gguf": small.mmproj, "/run/sublet": tmp_path / "run"}

    with contextlib.ExitStack() as stack:

        def start(name):
            given = {key: str(places.get(value, value)) for key, value in services[name]["environment"].items()}
            del given["OTEL_EXPORTER_OTLP_ENDPOINT"]
            more = {
                "SUBLET_LEASE_TIMEOUT": "2",
                "SUBLET_LOG": "info,sublet_encoder=debug",
                "LLAMA_ARG_IMAGE_MAX_TOKENS": "256",
            }
            service = Server(*localised(services[name]["command"], places), env=given | CHEAP | more)
            stack.callback(service.stop)
            return service

        _, encoder, gateway = map(start, ("decoder", "encoder", "gateway"))
        gateway.wait_healthy()
        serves_pictures_and_metrics(gateway)

        with gateway.try_chat([user("Look", noise(802, (512, 512)))], stream=True) as response:
            while encoder.log.count("holding the arena") < 2:
                assert encoder.process.poll() is None, encoder.log
                time.sleep(0.001)
            encoder.process.send_signal(signal.SIGSTOP)
            stack.callback(encoder.process.kill)
            assert encoder.process.wait(60) == -signal.SIGKILL
            start("encoder")  # As `restart: unless-stopped` would.
            assert '"finish_reason":"length"' in response.text


@pytest.mark.parametrize(
    "opening", [[], [{"role": "system", "content": "Be brief."}]], ids=["user first", "system first"]
)
def test_behind_haproxy_follow_ups_find_their_cache_and_a_dead_replica_fails_no_request(opening, tmp_path):
    flags, address = scripted.flags(scripted.QWEN), f"127.0.0.1:{free_ports(1)[0]}"

    def chat(messages, **headers):
        body = chat_body(messages, **scripted.options(("greeting",), think=False))
        response = requests.post(f"http://{address}/v1/chat/completions", json=body, headers=headers, timeout=PATIENCE)
        assert response.status_code == 200, response.text
        return Reply.of(response.json())

    def converse(question):
        first = chat([*opening, question])
        second = chat([*opening, question, first.message, user("More.")])
        assert second.body["model"] == first.body["model"]
        assert second.timings["cache_n"] > 0.75 * first.usage["prompt_tokens"]
        return first.body["model"]

    texts = [f"Conversation {number}. " * 20 for number in range(8)]
    forms = [
        [{"role": "user", "content": text} for text in texts],
        [user(text) for text in texts],
        [user(noise(number), text) for number, text in enumerate(texts)],
    ]
    with Server(*flags, "--alias", "one") as one, Server(*flags, "--alias", "two") as two:
        config = (DEPLOY / "haproxy.cfg").read_text().replace("127.0.0.1:8000", address)
        config = config.replace("192.0.2.1:8080", f"127.0.0.1:{one.port}").replace(
            "192.0.2.2:8080", f"127.0.0.1:{two.port}"
        )
        assert all(
            " 127.0.0.1:" in line for line in config.splitlines() if line.strip().startswith(("server ", "bind "))
        )
        (tmp_path / "haproxy.cfg").write_text(config)
        with running(program("haproxy"), "-db", "-f", tmp_path / "haproxy.cfg", ready=f"http://{address}/health"):
            for questions in forms:
                assert set(map(converse, questions)) == {"one", "two"}
            assert len({chat([question], **{"X-Session-Id": "mine"}).body["model"] for question in forms[0]}) == 1

            one.process.kill()
            wait_until(lambda: one.health() is None, "the replica is dead")
            assert set(map(converse, forms[0])) == {"two"}
