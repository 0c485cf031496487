"""Starting: command lines as people have them, the ways to run the services, and what is refused."""

import os
import re
import shutil
import socket
import subprocess

import pytest

from harness import Server, pictures, run_sublet, same_result, upstream, user, wait_until
from harness.cache import ROOT
from harness.server import binary, environment, free_port_pair, free_ports

QUESTION = [user("What is this?", pictures.card())]
COLD = {"cache_prompt": False}


def test_the_command_line_that_users_of_the_fork_have_starts_it(small):
    line = (
        f"--model {small.model} --mmproj {small.mmproj} --mmproj-gpu-swap --spec-type draft-mtp --spec-draft-n-max 3 "
        "--cache-type-k q4_0 --cache-type-v q4_0 --parallel 1 --flash-attn on --jinja"
    )
    with Server(*line.split()) as server:
        assert server.services().keys() == {"gateway", "decoder", "encoder"}
        assert server.get("/props").json()["default_generation_settings"]["n_ctx"] == 262144
        reply = server.chat(QUESTION)
        assert reply.drafted > 0 and "lease_in_ms" in reply.timings
        assert "MTP is active" in server.log


def test_two_files_are_enough_for_the_lease_and_mtp(server):
    reply = server.chat([user(pictures.noise(900))])
    assert reply.drafted > 0 and "lease_in_ms" in reply.timings


def test_one_process_gives_the_same_reply_as_three(server, small_flags):
    with Server(*small_flags, "--single-process") as single:
        assert single.services() == {}
        reply = single.chat(QUESTION, **COLD)
        assert "lease_in_ms" in reply.timings
        assert same_result(reply, server.chat(QUESTION, **COLD))
    assert single.process.returncode == 0


def test_the_services_also_run_as_separate_commands_in_any_order(server, small_flags, tmp_path_factory):
    flags = (*small_flags, "--sockets", tmp_path_factory.mktemp("sockets") / "s")
    others = [subprocess.Popen([binary(), name, *flags], env=environment()) for name in ("encoder", "decoder")]
    try:
        with Server("gateway", *flags) as gateway:
            assert same_result(gateway.chat(QUESTION, **COLD), server.chat(QUESTION, **COLD))
    finally:
        for process in others:
            process.terminate()
    assert [process.wait(60) for process in others] == [0, 0]


def test_two_instances_keep_apart(server, small_flags):
    with Server(*small_flags, "-c", "256") as second:
        too_long_for_it = [user("x" * 256, pictures.noise(901))]
        assert second.try_chat(too_long_for_it).status_code == 400
        assert second.chat([user(pictures.noise(902))]).text
    assert server.chat(too_long_for_it).text


def test_health_is_503_until_the_model_is_loaded(small_flags, tmp_path):
    # The decoder reads its template from a pipe, and so starts only when the test writes to that.
    os.mkfifo(template := tmp_path / "template")
    server = Server(*small_flags, "--chat-template-file", template)
    try:
        server.pid("decoder")
        assert wait_until(server.health, "the gateway answers") == 503
        assert server.try_chat("Hello").status_code == 503
        template.write_bytes("\ufeff{{ messages[0].content }}".encode())
        server.wait_healthy()
        assert server.chat("Hello").usage["prompt_tokens"] == 5
    finally:
        server.stop()


def test_grpc_takes_the_next_port_and_variables_yield_to_the_command_line(small):
    port, next_port = free_port_pair()
    variables = {"MODEL": small.model, "PORT": port, "CTX_SIZE": 1024, "N_PARALLEL": 3, "NO_ENDPOINT_SLOTS": 1}
    env = environment({f"LLAMA_ARG_{name}": str(value) for name, value in variables.items()})
    with subprocess.Popen([binary(), "-np", "2"], env=env, stderr=subprocess.PIPE, text=True) as process:
        log = ""
        for line in process.stderr:
            log += line
            if "all services are ready" in line:
                process.terminate()
    assert f"127.0.0.1:{port}, and for gRPC on 127.0.0.1:{next_port}" in log
    assert "context 1024, slots 2" in log


def test_flags_set_the_defaults_of_requests(small):
    flags = "-c 512 -a mine,other --temp 0.25 --top_k 7 -n 3 -s -1 --no-slots --no-mmap --draft-max 2 -fa --no-warmup"
    with Server("-m", small.model, *flags.split()) as server:
        defaults = server.get("/props").json()["default_generation_settings"]["params"]
        assert (defaults["temperature"], defaults["top_k"]) == (0.25, 7)
        reply = server.chat("Hello", max_tokens=None)
        assert (reply.body["model"], reply.usage["completion_tokens"]) == ("mine", 3)
        assert server.get("/slots").status_code == 501
        assert server.services().keys() == {"gateway", "decoder"}
        assert server.log.count("no effect in Sublet: --no-warmup") == 1


def refusal(*flags, env=None):
    """The one line with which the launcher gives up."""
    server = Server(*flags, env=env)
    try:
        assert server.process.wait(120) in (1, 2), server.log
    finally:
        server.stop()
    [line] = [line for line in server.log.splitlines() if " INFO " not in line]
    assert line.startswith("error: ")
    return line


@pytest.mark.parametrize("mode", [(), ("--single-process",)], ids=["three", "single"])
@pytest.mark.parametrize("flag", ["--model", "--mmproj"])
@pytest.mark.parametrize("fault", ["missing", "web page", "cut in the header", "cut in the weights", "swapped"])
def test_a_bad_file_ends_the_start_with_one_line_that_names_it(small, small_flags, tmp_path, mode, flag, fault):
    good, other = (small.model, small.mmproj) if flag == "--model" else (small.mmproj, small.model)
    bad = tmp_path / "bad.gguf"
    if fault == "web page":
        bad.write_text("<!DOCTYPE html>")
    elif fault != "missing":
        shutil.copy(other if fault == "swapped" else good, bad)
        if fault.startswith("cut"):
            os.truncate(bad, 100 if "header" in fault else good.stat().st_size - 5000)
    assert str(bad) in refusal(*small_flags, *mode, flag, bad)


def test_the_mmproj_of_another_model_is_refused(small_flags, smolvlm):
    line = refusal(*small_flags, "--mmproj", smolvlm.mmproj)
    assert str(smolvlm.mmproj) in line and "256" in line and "576" in line


def test_asking_for_mtp_without_a_head_is_an_error(smolvlm):
    assert "needs an MTP head" in refusal("-m", smolvlm.model, "--spec-type", "draft-mtp")


def test_an_empty_template_file_is_refused(small_flags, tmp_path):
    (template := tmp_path / "template.jinja").write_text("\n")
    assert f"{template} (--chat-template-file): it is empty" in refusal(*small_flags, "--chat-template-file", template)


@pytest.mark.parametrize("flag", ["--port", "--grpc-port"])
def test_a_port_in_use_ends_the_start_with_one_line(small_flags, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        http, grpc = free_ports(2)
        done = run_sublet(*small_flags, "--port", http, "--grpc-port", grpc, flag, port, "-lv", "2")
    [line] = done.stderr.splitlines()
    assert done.returncode == 1 and str(port) in line and flag in line


@pytest.mark.parametrize(
    ("flags", "env", "words"),
    [
        (("--control-vector", "a.gguf"), {}, "--control-vector is a llama-server setting that Sublet does not have"),
        ((), {"LLAMA_ARG_MAIN_GPU": "2"}, "LLAMA_ARG_MAIN_GPU is a llama-server setting"),
        (("--device", "CUDA0"), {"CUDA_VISIBLE_DEVICES": ""}, "--device none"),
        (("--api-key", ""), {}, "holds no key"),
        (("--chat-template-file", "absent.jinja"), {}, "absent.jinja"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(small_flags, flags, env, words):
    assert words in refusal(*small_flags, *flags, env=env)


def server_flags_of_llama_cpp():
    for option in (upstream.llama_cpp() / "common/arg.cpp").read_text().split("add_opt(common_arg(")[1:]:
        names = re.match(r"\s*((?:\{[^}]*\},\s*)+)", option)
        programs = re.search(r"set_examples\(\{([^}]*)\}", option)
        excluded = re.search(r"set_excludes\(\{[^}]*SERVER", option)
        if names and not excluded and (not programs or re.search("SERVER|COMMON", programs[1])):
            yield from re.findall(r'"(-[^"]+)"', names[1])


def test_every_flag_of_llama_server_is_known_by_name(tmp_path):
    flags = set(server_flags_of_llama_cpp())
    assert len(flags) > 350
    # No model is given or downloaded, so each ends at once.
    errors = {flag: run_sublet(flag, env={"LLAMA_CACHE": str(tmp_path)}).stderr for flag in flags}
    assert {flag for flag in flags if re.search("unknown flag|unexpected argument", errors[flag])} == set()


def test_help_is_grouped_and_keeps_keys_to_itself_and_the_docs_list_every_flag():
    text = run_sublet("--help", env={"LLAMA_API_KEY": "s3cret", "HF_TOKEN": "s3cret"}).stdout
    assert all(f"\n{group}" in text for group in ("Model", "Serving", "Vision", "Speculative decoding", "Sampling"))
    assert "(-ngl)" in text and "s3cret" not in text
    flags = set(re.findall(r"^ +(?:-\w, )?(--[\w-]+)", text, re.MULTILINE)) - {"--help", "--version"}
    assert len(flags) > 80
    assert flags - set(re.findall(r"--[\w-]+", (ROOT / "docs/flags.md").read_text())) == set()
