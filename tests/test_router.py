"""Several models behind one server."""

import json
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import grpc
import psutil
import pytest
import requests

from harness import Server, differs, models, run_sublet, same_result, user, wait_until
from harness.chat import chat_body, events
from harness.pictures import noise
from harness.rpc import protos

SIZES = ("-c", 2048, "-np", 2, "-t", 1, "--image-max-tokens", 16, "--metrics")
PRESET = """version = 1
[*]
temp = 0.5
top-k = 5
n = 9
[dense]
alias = second, 2nd ; two more names
top-k = 6
LLAMA_ARG_N_PREDICT = 7
no-jinja = false
[odd "name"]
model = {folder}/dense.gguf
[misspelt]
model = {folder}/dense.gguf
ctx-sise = 5
"""
CACHED = "maker/Tiny-GGUF:Q4_K_XL"
NAMES = ["broken", "dense", CACHED, "misspelt", 'odd "name"', "seeing"]


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    """A folder of models, a preset and a Hugging Face cache."""
    place = tmp_path_factory.mktemp("router")
    snapshot = place / "hub/models--maker--Tiny-GGUF/snapshots/abc"
    for folder in place / "models/seeing", snapshot:
        folder.mkdir(parents=True)
        shutil.copy(models.tiny().model, folder / "Tiny-UD-Q4_K_XL.gguf")
        shutil.copy(models.tiny().mmproj, folder / "mmproj-F16.gguf")
    shutil.copy(models.dense().model, place / "models/dense.gguf")
    shutil.copy(models.tiny().mmproj, place / "models/mmproj-alone.gguf")
    (place / "models/broken.gguf").write_bytes(models.tiny().model.read_bytes()[:100_000])
    (place / "models.ini").write_text(PRESET.format(folder=place / "models"))
    return place


def router(place, *flags):
    sources = ("--models-dir", place / "models", "--models-preset", place / "models.ini")
    env = {"LLAMA_CACHE": str(place / "hub"), "SUBLET_CACHE_DIR": str(place / "kept")}
    return Server(*sources, *SIZES, *flags, env=env)


@pytest.fixture(scope="module")
def one_at_a_time(place):
    with router(place, "--models-max", 1, "--temp", 0.25) as server:
        yield server
        print(server.log)


def listed(server, query=""):
    return {entry["id"]: entry for entry in server.get("/models" + query).json()["data"]}


def loaded(server):
    return {name for name, entry in listed(server).items() if entry["status"]["value"] == "loaded"}


def message(response, status):
    assert response.status_code == status, response.text
    return response.json()["error"]["message"]


def test_models_come_from_the_cache_and_the_folder_and_the_preset(one_at_a_time):
    entries = listed(one_at_a_time)
    assert list(entries) == NAMES
    assert [entries[name]["source"] for name in (CACHED, "seeing", "dense")] == ["cache", "models_dir", "preset"]
    seeing = {name for name, entry in entries.items() if "image" in entry["architecture"]["input_modalities"]}
    assert seeing == {CACHED, "seeing"} and entries["dense"]["aliases"] == ["second", "2nd"]
    props = one_at_a_time.get("/props").json()
    assert (props["role"], props["max_instances"], props["models_autoload"]) == ("router", 1, True)
    assert one_at_a_time.get("/").ok and one_at_a_time.get("/nothing").status_code == 404


def test_a_request_s_model_chooses_and_answers_as_it_does_alone(one_at_a_time):
    question = [user(noise(1), "What is this?")]
    with Server(*models.tiny().flags, *SIZES) as alone:
        wanted, in_words = alone.chat(question, model="any name"), alone.chat("Hello")
    for name, called in ("seeing", "seeing"), (CACHED, "maker/Tiny-GGUF:UD-Q4_K_XL"):
        reply = one_at_a_time.stream(question, model=called)
        assert same_result(reply, wanted) and reply.body["model"] == name and loaded(one_at_a_time) == {name}
    assert differs(one_at_a_time.chat("Hello", model="dense"), in_words)
    body = {"model": "2nd", "max_tokens": 2, "messages": [{"role": "user", "content": "Hi"}]}
    assert one_at_a_time.post("/v1/messages", body).json()["model"] == "dense"
    assert 'POST /v1/messages "dense": prompt' in one_at_a_time.log
    for query, in_body in ("seeing", "dense"), ("", "dense"), ("dense", None):
        reply = one_at_a_time.post(f"/v1/chat/completions?model={query}", chat_body("Hi", model=in_body))
        assert reply.json()["model"] == "dense"


def test_a_stored_response_is_continued_by_another_model(one_at_a_time):
    ask = {"input": "Ant. " * 20, "max_output_tokens": 2}
    first = one_at_a_time.post("/v1/responses", {**ask, "model": "seeing"}).json()
    second = one_at_a_time.post("/v1/responses", {**ask, "model": "dense", "previous_response_id": first["id"]}).json()
    assert second["usage"]["input_tokens"] > first["usage"]["input_tokens"] + 100


def test_the_command_line_beats_a_model_s_section_which_beats_the_global_one(one_at_a_time):
    for name, top_k, length in ("dense", 6, 7), ("seeing", 5, 9):
        params = one_at_a_time.get(f"/props?model={name}").json()["default_generation_settings"]["params"]
        assert (params["temperature"], params["top_k"]) == (0.25, top_k)
        assert one_at_a_time.chat("Hi", model=name, max_tokens=None).usage["completion_tokens"] == length


def test_a_wrong_name_lists_the_models_and_one_that_cannot_load_fails_alone(one_at_a_time):
    one_at_a_time.chat("Hi", model="dense")
    for name, words in ("gpt-5", "model 'gpt-5' not found"), (None, "model name is missing"):
        refusal = message(one_at_a_time.try_chat("Hi", model=name), 400)
        assert words in refusal and ", ".join(NAMES) in refusal
    assert "not found" in message(one_at_a_time.post("/models/load", {"model": "gpt-5"}), 404)
    assert "not found" in message(one_at_a_time.get("/metrics?model=gpt-5"), 400)
    assert "failed to load" in message(one_at_a_time.try_chat("Hi", model="broken"), 500)
    assert "ctx-sise" in message(one_at_a_time.try_chat("Hi", model="misspelt"), 500)
    assert listed(one_at_a_time)["broken"]["status"]["failed"] and loaded(one_at_a_time) == {"dense"}
    assert "gpt-5" not in one_at_a_time.log


def test_a_conversation_survives_a_switch_and_back(one_at_a_time):
    talk = [{"role": "system", "content": "Ant. " * 100}, user(noise(2), "Ant? " * 60)]
    first = one_at_a_time.chat(talk, model="seeing")
    # The same file under another name has conversations of its own.
    assert one_at_a_time.chat(talk, model=CACHED).timings["cache_n"] < 100
    again = one_at_a_time.chat(talk, model="seeing")
    assert again.timings["cache_n"] > 700 and same_result(again, first, 0.02)


def test_models_share_a_folder_and_a_slot_action_goes_to_the_model_that_it_names(place, tmp_path):
    talk = [user("Ant? " * 80)]
    with router(place, "--models-max", 1, "--cache-ram", 0, "--slot-save-path", tmp_path) as server:

        def act(action, model):
            return server.post(f"/slots/1?action={action}", {"filename": "ant.bin", "model": model})

        first = server.chat(talk, model="seeing", id_slot=1)
        held = act("save", "seeing").json()["n_saved"]
        assert "another model" in message(act("restore", "dense"), 400)
        again = server.chat(talk, model="seeing")
        assert again.timings["cache_n"] > 400 and same_result(again, first, 0.02)
        assert act("restore", "seeing").json()["n_restored"] == held > 400
        assert server.post("/slots/1?action=erase&model=seeing").json()["n_erased"] == held
        assert "model name is missing" in message(server.post("/slots/1?action=erase"), 400)
    assert "cannot take a conversation" not in server.log


def test_a_running_reply_ends_before_its_model_gives_way_and_one_who_gives_up_costs_it_nothing(one_at_a_time):
    server = one_at_a_time
    server.chat("Hi", model=CACHED)
    decoder = server.services()["decoder"]
    with server.try_chat("Hi", model=CACHED, max_tokens=1500, logprobs=False, stream=True) as running:
        chunks = events(running)
        next(chunks)
        decoder.suspend()
        with pytest.raises(requests.Timeout):
            requests.post(server.url + "/tokenize", json={"model": "dense", "content": "Hi"}, timeout=1)
        wait_until(lambda: listed(server)["dense"]["status"]["value"] == "unloaded", "nobody waits for it")
        assert server.post("/models/load", {"model": "dense"}).ok
        assert server.post("/models/unload", {"model": "dense"}).ok
        assert listed(server)["dense"]["status"]["value"] == "unloaded"
        with ThreadPoolExecutor() as clients:
            waiting = clients.submit(server.chat, "Hi", model="seeing")
            time.sleep(0.5)
            assert not waiting.done() and decoder.is_running()
            decoder.resume()
            *_, last, end = chunks
            assert (last["choices"][0]["finish_reason"], end) == ("length", "[DONE]")
            assert waiting.result().body["model"] == "seeing"


def test_clients_that_want_different_models_all_make_progress(one_at_a_time):
    def talk(name):
        return [one_at_a_time.chat("Hi", model=name).body["model"] for _ in range(3)]

    names = ["dense", "seeing", "dense"]
    with ThreadPoolExecutor() as clients:
        assert list(clients.map(talk, names)) == [[name] * 3 for name in names]


def test_grpc_chooses_lists_loads_and_unloads(one_at_a_time):
    api = protos()
    with grpc.insecure_channel(one_at_a_time.grpc_address) as channel:
        stub = api.InferenceStub(channel)

        def status(name):
            return next(it.status for it in stub.ListModels(api.ListModelsRequest()).models if it.name == name)

        request = api.CompletionRequest(prompt=[{"text": "Hi"}], options={"max_tokens": 3, "model": "seeing"})
        assert list(stub.StreamComplete(request))[-1].HasField("done") and status("seeing") == "loaded"
        stub.LoadModel(api.LoadModelRequest(model="dense"))
        wait_until(lambda: status("dense") == "loaded", "it is loaded")
        assert stub.GetModel(api.GetModelRequest(model="2nd")).name == "dense"
        assert stub.Tokenize(api.TokenizeRequest(text="Hi", model="dense")).tokens
        stub.UnloadModel(api.UnloadModelRequest(model="dense"))
        wait_until(lambda: status("dense") == "unloaded", "it is unloaded")
        refusal = stub.Tokenize.future(api.TokenizeRequest(text="Hi")).exception()
        assert refusal.code() == grpc.StatusCode.INVALID_ARGUMENT and "seeing" in refusal.details()


def test_models_stay_together_while_their_plans_fit_and_metrics_name_each(place):
    plan = run_sublet("plan", "--json", "-m", models.dense().model, *SIZES).stdout
    # Room for two of the dense model, which is on offer twice, and for no third.
    limit = 2 * (json.loads(plan)["usage"]["total"] >> 20) + 2
    with router(place, "--memory-limit", limit + 256, "--no-mmproj") as server:
        for name in "dense", 'odd "name"':
            server.chat("Hi", model=name)
        assert loaded(server) == {"dense", 'odd "name"'}
        metrics = server.get("/metrics").text
        assert metrics.count("# TYPE llamacpp:tokens_predicted_total") == 1
        for label in "dense", r"odd \"name\"":
            assert f'sublet_service_up{{model="{label}",service="decoder"}} 1' in metrics
        assert "odd" not in server.get("/metrics?model=dense").text
        server.chat("Hi", model="dense")
        server.chat("Hi", model="seeing")
        assert 'odd "name"' not in loaded(server) and "seeing" in loaded(server)
        children = list(server.services().values())
    assert server.process.returncode == 0 and not any(child.is_running() for child in children)


def test_models_share_a_folder_on_disk_and_find_their_own_conversations_after_a_restart(place, tmp_path):
    talk, replies = [{"role": "system", "content": "Bee. " * 100}, user("Bee? " * 60)], []
    for _ in range(2):
        with router(place, "--slot-save-path", tmp_path) as server:
            replies.append([server.chat(talk, model=name) for name in ("dense", "seeing")])
    for first, again in zip(*replies, strict=True):
        assert first.timings["cache_n"] == 0 and again.timings["cache_n"] > 700 and same_result(again, first, 0.02)


def test_without_autoload_models_are_loaded_and_unloaded_by_hand_and_the_list_can_be_read_again(tmp_path):
    preset = tmp_path / "models.ini"
    preset.write_text(f"[*]\nm = {models.dense().model}\n[a]\nload-on-startup = true\n[b]\n")
    flags = ("--models-preset", preset, "--no-models-autoload", "--api-key", "k", "--sleep-idle-seconds", 1, *SIZES)
    with Server(*flags, env={"LLAMA_CACHE": str(tmp_path)}) as server, requests.Session() as session:
        assert server.get("/models").status_code == server.post("/models/load", {"model": "b"}).status_code == 401
        session.headers["X-Api-Key"] = "k"

        def post(path, name):
            return session.post(server.url + path, json=chat_body("Hi", model=name), timeout=60)

        def statuses(query=""):
            return {it["id"]: it["status"]["value"] for it in session.get(f"{server.url}/models{query}").json()["data"]}

        assert post("/v1/chat/completions", "a").ok
        assert message(post("/v1/chat/completions", "b"), 400) == "model is not loaded"
        assert message(post("/models/unload", "b"), 400) == "model is not running"
        assert post("/models/load", "b").json() == {"success": True} and post("/v1/chat/completions", "b").ok
        assert message(post("/models/load", "b"), 400) == "model is already running"
        assert post("/models/unload", "a").json() == {"success": True}
        wait_until(lambda: statuses() == {"a": "unloaded", "b": "sleeping"}, "one is gone and the other sleeps")
        assert post("/v1/chat/completions", "b").ok and post("/v1/chat/completions?autoload=true", "a").ok
        preset.write_text(f"[*]\nm = {models.dense().model}\n[b]\ntemp = 0\n[c]\n")
        assert statuses("?reload=1").keys() == {"b", "c"}
        wait_until(lambda: set(statuses().values()) == {"unloaded"} and not server.services(), "both have been stopped")


def test_a_model_keeps_its_own_files_and_a_preset_s_alias_beats_a_download_s(place, tmp_path):
    other, alias = models.dense().model, "maker/Tiny-GGUF:UD-Q4_K_XL"
    (preset := tmp_path / "models.ini").write_text(f"[*]\nm = {other}\n[tuned]\nalias = {alias}\n")
    with router(place, "--models-preset", preset) as server:
        paths = {name: entry["path"] for name, entry in listed(server).items()}
        assert paths["tuned"] == str(other) and paths["seeing"] == str(place / "models/seeing/Tiny-UD-Q4_K_XL.gguf")
        assert paths[CACHED].startswith(str(place / "hub"))
        assert server.chat("Hi", model=alias).body["model"] == "tuned"


def test_a_download_that_a_preset_stands_for_is_not_listed_and_still_answers(place, tmp_path):
    (preset := tmp_path / "models.ini").write_text(f"[short]\nhf-repo = {CACHED}\ndedup-cache-models = 1\n")
    with router(place, "--models-preset", preset, "--no-mmproj") as server:
        assert server.chat("Hi", model=CACHED).body["model"] == CACHED
        assert "short" in listed(server) and CACHED not in listed(server)


def test_only_the_two_models_that_were_stopped_last_keep_their_conversations(place):
    def memory_files():
        inodes = set()
        for link in Path(f"/proc/{server.process.pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                if "sublet-conversations" in os.readlink(link):
                    inodes.add(link.stat().st_ino)
        return len(inodes)

    names, talk = ["dense", "seeing", CACHED], "Cat. " * 60
    with router(place, "--no-mmproj") as server:
        for name in names:
            server.chat(talk, model=name)
        assert memory_files() == 3
        for left, name in zip((2, 1, 0), names, strict=True):
            assert server.post("/models/unload", {"model": name}).ok
            wait_until(
                lambda left=left: len(psutil.Process(server.process.pid).children()) == left, "it has been stopped"
            )
        wait_until(lambda: memory_files() == 2, "the oldest has been dropped")
        assert [server.chat(talk, model=name).timings["cache_n"] > 0 for name in ("seeing", "dense")] == [True, False]


def test_sources_that_cannot_be_read_end_the_start(tmp_path):
    (twice := tmp_path / "twice.ini").write_text("[*]\nm = a.gguf\n[a]\nalias = b\n[b]\n")
    (preset := tmp_path / "models.ini").write_text("[a]\njinja\n")
    for flags, words in [
        ((), "no model"),
        (("--models-dir", tmp_path / "absent"), "--models-dir"),
        (("--models-preset", preset), "line 2"),
        (("--models-preset", twice), 'both called "b"'),
        (("--models-dir", tmp_path, "--alias", "x"), "belong to one model"),
    ]:
        done = run_sublet(*flags, env={"LLAMA_CACHE": str(tmp_path)})
        assert done.returncode != 0 and words in done.stderr
