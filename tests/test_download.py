"""`-hf`, against a stand-in for the hub."""

import json
import os
import pty
import subprocess
import termios
from concurrent.futures import ThreadPoolExecutor

import gguf
import pytest
from huggingface_hub import scan_cache_dir

from harness import Server, models, pictures, run_sublet, same_result, user
from harness.hub import REPO, SILENCE, Hub, digest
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
    assert hub.downloads == [(name, 0) for name in (MMPROJ, *parts)]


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
    assert [name for name, _ in hub.downloads] == [MMPROJ, MODEL, MMPROJ]


def test_the_cache_serves_offline_and_when_the_hub_is_down(hub, env):
    assert "--offline" in refusal(env, "--offline")
    online = fetched(env)["usage"]
    hub.close()
    assert fetched(env, "--offline")["usage"] == fetched(env)["usage"] == online


def test_hf_hub_offline_keeps_it_from_the_hub(hub, env):
    assert "HF_HUB_OFFLINE is set" in refusal(env | {"HF_HUB_OFFLINE": "1"}) and not hub.front.heard
    online = fetched(env | {"HF_HUB_OFFLINE": "0"})["usage"]
    hub.front.heard.clear()
    assert fetched(env | {"HF_HUB_OFFLINE": "True"})["usage"] == online and not hub.front.heard


def test_the_cache_serves_whatever_the_hub_answers_for_the_listing_or_a_file(hub, env):
    online = fetched(env)["usage"]
    for path, status in ("main", 429), ("main", 401), (MODEL, 429), (MODEL, 401), (MMPROJ, 503), (MMPROJ, 404):
        hub.failures = {path: status}
        done = fetch(env)
        assert json.loads(done.stdout)["usage"] == online and f"the hub answers {status}" in done.stderr


def test_the_cache_serves_when_the_hub_is_silent(hub, env):
    online, other = fetched(env)["usage"], Hub(hub.files)
    hub.failures, other.failures = {"main": SILENCE}, {MODEL: SILENCE}
    with ThreadPoolExecutor() as starts:
        for done in starts.map(lambda each: fetch(env | {"HF_ENDPOINT": each.url}), (hub, other)):
            assert json.loads(done.stdout)["usage"] == online and "silent" in done.stderr
    other.close()


def test_the_cache_does_not_stand_in_with_another_model_or_without_vision(hub, env):
    fetched(env, "--no-mmproj")
    hub.failures = {MMPROJ: 503}
    assert f"{MMPROJ}: the hub answers 503" in refusal(env)
    hub.files["m-Q4_K_M.gguf"], hub.failures = hub.files.pop(MODEL), {"m-Q4_K_M.gguf": 503}
    assert "the hub answers 503" in refusal(env, "--no-mmproj")


def test_a_split_model_whose_update_broke_off_is_served_from_the_older_commit(hub, env, small, tmp_path):
    first, second = (part.name for part in split(small.model, tmp_path))
    hub.files |= {name: (tmp_path / name).read_bytes() for name in (first, second)}
    online = fetched(env, "-hff", first)["usage"]
    hub.commit, hub.files[first], hub.failures = "b" * 40, b"GGUF of another commit", {second: 503}
    assert fetched(env, "-hff", first)["usage"] == fetched(env, "-hff", first, "--offline")["usage"] == online


def test_a_bf16_mmproj_is_preferred_and_the_cached_f16_serves_until_it_has_arrived(hub, env):
    fetched(env)
    hub.files["mmproj-BF16.gguf"], hub.failures = hub.files[MMPROJ] + bytes(32), {"mmproj-BF16.gguf": 503}
    assert fetched(env)["vision"]
    hub.failures = {}
    fetched(env)
    assert hub.downloads[2:] == [("mmproj-BF16.gguf", 0)]


def test_no_mmproj_leaves_the_encoder_out(hub, env):
    assert fetched(env, "--no-mmproj", "-hff", MODEL)["usage"]["tenants"]["encoder"] == 0
    assert hub.downloads == [(MODEL, 0)]


def test_a_download_resumes_within_a_run_and_between_runs(hub, env, blobs):
    hub.faults = [1001, 2001, None, 0]
    assert "403" in refusal(env, "--no-mmproj")
    fetched(env, "--no-mmproj")
    assert [start for _, start in hub.downloads] == [0, 1000, 3000, 3000, 3000]
    assert (blobs / digest(hub.files[MODEL])).read_bytes() == hub.files[MODEL]


@pytest.mark.parametrize("case", ["stopped after its last byte", "too long", "the host takes no ranges"])
def test_any_earlier_attempt_ends_in_the_right_file(hub, env, blobs, case):
    whole, hub.takes_ranges = hub.files[MODEL], "ranges" not in case
    earlier = whole if "stopped" in case else whole + bytes(9) if "long" in case else whole[:5000]
    (blobs / f"{digest(whole)}.part").write_bytes(earlier)
    fetched(env)
    assert (blobs / digest(hub.files[MODEL])).read_bytes() == hub.files[MODEL]


def test_a_full_disk_ends_the_start_with_one_line_and_no_retry(hub, env, blobs):
    (blobs / f"{digest(hub.files[MODEL])}.part").symlink_to("/dev/full")
    line = refusal(env, "--no-mmproj")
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


def test_the_token_follows_redirects_within_the_hub_and_reaches_no_other_host(hub, env):
    hub.token = "hf_secret"
    done = fetch(env | {"HF_TOKEN": hub.token}, "-hf", REPO.replace("someone", "renamed"), "-v")
    assert done.returncode == 0 and len(hub.storage.heard) == 4
    assert not any(hub.token in text for text in (*hub.storage.heard, done.stderr))


def test_two_starts_at_once_download_each_file_once(hub, env):
    with ThreadPoolExecutor() as starts:
        assert all(starts.map(lambda _: fetched(env)["vision"], range(2)))
    assert hub.downloads == [(MMPROJ, 0), (MODEL, 0)]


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


def names_fetched(hub):
    return [name for name, _ in hub.downloads]


def test_a_head_in_a_file_of_its_own_is_fetched_for_a_model_that_lacks_one_and_drafts(hub, env):
    model, head = models.tiny("--separate-head"), "MTP/mtp-model-Q8_0.gguf"
    hub.files = {MODEL: model.model.read_bytes(), head: (model.folder / "head.gguf").read_bytes()}
    hub.files["mtp-other-Q4_K_M.gguf"] = b"for another model"
    fetched(env, "--spec-type", "none")
    assert names_fetched(hub) == [MODEL]
    # Without it the model is only slower.
    hub.failures[head] = 503
    assert "using the cached copy" in fetch(env).stderr
    hub.failures.clear()
    for flags in [(), ("--offline",)]:
        with Server("-hf", REPO, *SIZES, *flags, env=env) as server:
            assert server.chat("Count.").accepted > 0
    assert names_fetched(hub) == [MODEL, head]


def test_a_model_that_has_its_head_and_needs_no_table_gets_neither(hub, env):
    hub.files |= dict.fromkeys(["mtp-model-Q4_K_M.gguf", "ple-model-Q4_K_M.gguf"], b"not needed")
    fetched(env)
    assert names_fetched(hub) == [MMPROJ, MODEL]


def test_qwen4_gets_its_table_as_a_file_or_as_a_part_and_only_once(hub, env):
    apart, in_parts = models.qwen4("--separate-table", "--separate-head", "--fp8"), models.qwen4("--table-part")
    names = {"mmproj": MMPROJ, "model": f"no-ple-{MODEL}", "table": "ple-model-F8_E4M3.gguf", "head": f"mtp-{MODEL}"}
    hub.files = {name: (apart.folder / f"{file}.gguf").read_bytes() for file, name in names.items()}
    parts = {f"Q8_0/{part.name}": part.read_bytes() for part in sorted(in_parts.folder.glob("model-0*"))}
    hub.files |= parts | {"ple-model-Q4_K_M.gguf": b"not this one"}
    fetched(env, "-hf", f"{REPO}:Q8_0")
    assert names_fetched(hub) == [MMPROJ, *parts] and len(parts) == 2

    hub.downloads.clear()
    question = [user("What is this?", pictures.card())]
    with Server("-hf", REPO, *SIZES, "--ple", apart.folder / "table.gguf", env=env) as server:
        expected = server.chat(question)
    assert names_fetched(hub) == [names["model"], names["head"]] and expected.drafted > 0
    hub.failures[names["table"]] = 503
    assert names["table"] in refusal(env)
    hub.failures.clear()
    fetched(env)
    with Server("-hf", REPO, *SIZES, "--offline", env=env) as server:
        assert same_result(server.chat(question), expected)
