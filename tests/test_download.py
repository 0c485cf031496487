"""`-hf`, against a stand-in for the hub."""

import json
import os
import pty
import subprocess
import termios

import gguf
import pytest
from huggingface_hub import scan_cache_dir

from harness import Server, pictures, run_sublet, same_result, user
from harness.hub import REPO, Hub, digest
from harness.server import binary, environment

SIZES = ("-c", "4096", "-np", "1", "-t", "1", "--image-max-tokens", "64")
MODEL, MMPROJ = "model-Q4_K_M.gguf", "mmproj-F16.gguf"


@pytest.fixture
def hub(small):
    files = {"README.md": b"#", "model-Q2_K.gguf": b"not this one", MMPROJ: small.mmproj.read_bytes()}
    hub = Hub(files | {MODEL: small.model.read_bytes()})
    yield hub
    hub.close()


@pytest.fixture
def env(hub, tmp_path):
    return {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "NO_PROXY": "127.0.0.1"}


@pytest.fixture
def blobs(tmp_path):
    folder = tmp_path / "hub" / f"models--{REPO.replace('/', '--')}" / "blobs"
    folder.mkdir(parents=True)
    return folder


def fetch(env, *flags):
    """Downloads and reads the files, without serving."""
    return run_sublet("plan", "--json", "-hf", REPO, *SIZES, *flags, env=env)


def fetched(env, *flags):
    done = fetch(env, *flags)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def refusal(env, *flags):
    done = fetch(env, "-lv", "2", *flags)
    [line] = done.stderr.splitlines()
    assert done.returncode == 1
    return line


def split(model, folder):
    reader = gguf.GGUFReader(model)
    writer = gguf.GGUFWriter(folder / "model-Q8_0.gguf", "qwen35moe", split_max_tensors=len(reader.tensors) // 2 + 1)
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            writer.add_key_value(name, field.contents(), *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sorted(folder.glob("*.gguf"))


def test_a_split_model_and_its_mmproj_are_downloaded_and_served(hub, env, small, server, tmp_path):
    parts = {f"Q8_0/{part.name}": part.read_bytes() for part in split(small.model, tmp_path)}
    assert len(parts) == 2
    hub.files |= parts
    question = [user("What is this?", pictures.card())]
    with Server("-hf", f"{REPO}:q8_0", *SIZES, env=env) as downloaded:
        assert same_result(downloaded.chat(question), server.chat(question, cache_prompt=False))
    assert hub.downloads == [(name, 0) for name in (*parts, MMPROJ)]


def test_the_cache_is_the_one_that_hugging_faces_own_tools_read(hub, env, tmp_path):
    fetched(env)
    [repo] = scan_cache_dir(tmp_path / "hub").repos
    assert repo.repo_id == REPO
    assert {file.file_name: file.file_path.read_bytes() for file in repo.refs["main"].files} == {
        name: hub.files[name] for name in (MODEL, MMPROJ)
    }


def test_a_new_commit_costs_only_the_files_that_changed(hub, env):
    fetched(env)
    fetched(env)
    hub.commit, hub.files[MMPROJ] = "b" * 40, hub.files[MMPROJ] + bytes(32)
    fetched(env)
    assert [name for name, _ in hub.downloads] == [MODEL, MMPROJ, MMPROJ]


def test_the_cache_serves_offline_and_when_the_hub_is_down(hub, env):
    assert "--offline" in refusal(env, "--offline")
    online = fetched(env)["usage"]
    hub.close()
    assert fetched(env, "--offline")["usage"] == fetched(env)["usage"] == online


def test_no_mmproj_leaves_the_encoder_out(hub, env):
    assert fetched(env, "--no-mmproj", "-hff", MODEL)["usage"]["tenants"]["encoder"] == 0
    assert hub.downloads == [(MODEL, 0)]


def test_a_download_resumes_within_a_run_and_between_runs(hub, env, blobs):
    hub.faults = [1000, 2000, None, 0]
    assert "403" in refusal(env)
    fetched(env)
    assert [start for name, start in hub.downloads if name == MODEL] == [0, 1000, 3000, 3000, 3000]
    assert (blobs / digest(hub.files[MODEL])).read_bytes() == hub.files[MODEL]


def test_a_download_that_was_stopped_after_its_last_byte_is_finished(hub, env, blobs):
    (blobs / f"{digest(hub.files[MODEL])}.part").write_bytes(hub.files[MODEL])
    fetched(env)
    assert (blobs / digest(hub.files[MODEL])).read_bytes() == hub.files[MODEL]


def test_a_full_disk_ends_the_start_with_one_line_and_no_retry(hub, env, blobs):
    (blobs / f"{digest(hub.files[MODEL])}.part").symlink_to("/dev/full")
    line = refusal(env)
    assert "No space left on device" in line and env["HF_HOME"] in line
    assert hub.downloads == [(MODEL, 0)]


def test_a_wrong_name_is_answered_with_what_there_is(env):
    assert f"only model-Q2_K.gguf, {MODEL}" in refusal(env, "-hf", f"{REPO}:Q9_9")
    assert "someone/else: the hub answers 404" in refusal(env, "-hf", "someone/else")


def test_a_private_repository_needs_its_token(hub, env, tmp_path):
    hub.token = "hf_secret"
    assert "--hf-token" in refusal(env)
    fetched(env | {"HF_TOKEN": hub.token})
    (tmp_path / "token").write_text(hub.token + "\n")
    assert "cached copy" not in fetch(env).stderr


def test_a_terminal_shows_a_progress_bar(env):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 160))
    command = [binary(), "plan", "-hf", REPO, *SIZES]
    with subprocess.Popen(command, env=environment(env | {"TERM": "xterm"}), stderr=terminal) as process:
        os.close(terminal)
        shown = b""
        with pytest.raises(OSError):  # How Linux says that the other end is closed.
            while True:
                shown += os.read(screen, 4096)
    os.close(screen)
    assert process.returncode == 0 and "█".encode() in shown
