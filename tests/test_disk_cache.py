"""--slot-save-path: conversations outlive the process, and no fault of the folder changes a reply."""

import contextlib
import os
import random
import shutil
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import pytest
import requests

from harness import Server, differs, models, same_result, user, wait_until
from harness.pictures import noise
from harness.usage import MIB
from harness.videos import film, watch
from miniature import stored
from models import stored_qwen4

NOISE = 0.001
PICTURES = ("--image-min-tokens", 1, "--image-max-tokens", 16)
SIZES = ("-c", 4096, "-np", 2, "-t", 1, "-fa", "off", "-ctk", "f32", "-ctv", "f32", *PICTURES)
DRAFTING = ("--spec-draft-n-min", 3, "--spec-draft-n-max", 3)
STOCK = {"SUBLET_STOCK_RUNNER": "1"}
WRITTEN = "has taken"
# Pages and checkpoints; a whole conversation with a recurrent state and a head; with a sliding window; with neither.
KINDS = ["own", "stock", "gemma", "llama"]


def talk(topic, picture=1):
    """About 900 tokens, of which the first 400 are those of every other."""
    pictures = [noise(picture)] if picture else []
    return [{"role": "system", "content": "Rule. " * 66}, user(*pictures, f"{topic:4}? " * 75)]


def model_flags(kind):
    if kind == "llama":
        return ("-m", models.llama().model)
    return {"gemma": lambda: models.family(kind), "qwen4": models.qwen4}.get(kind, models.tiny)().flags


def start(folder, *flags, kind="own", under=(), **variables):
    env = {"SUBLET_LOG": "info,sublet_decoder=debug"} | (STOCK if kind == "stock" else {}) | variables
    return Server(*model_flags(kind), *SIZES, *DRAFTING, "--slot-save-path", folder, *flags, env=env, under=under)


def records(folder):
    return sorted(folder.glob("sublet-cache-1/records/*/*"))


def furthest_record(folder):
    with contextlib.closing(sqlite3.connect(folder / "sublet-cache-1/index.sqlite", timeout=60)) as index:
        [(key,)] = index.execute("SELECT key FROM records ORDER BY length DESC, size DESC LIMIT 1")
    return next(path for path in records(folder) if path.name == key.hex())


def kill(server):
    """All of its processes, as a crash of the machine would but for the page cache."""
    services = server.services().values()
    server.process.kill()
    server.process.wait()
    wait_until(lambda: all(not it.is_running() or it.status() == "zombie" for it in services), "all have ended")


def is_loaded(reply):
    return reply.timings["prompt_n"] < 100


@pytest.fixture(scope="module")
def cold_replies():
    return {}


@pytest.fixture
def cold(serve, cold_replies):
    """The reply of a server that has no cache."""

    def reply(messages, kind="own"):
        if (key := (repr(messages), kind)) not in cold_replies:
            server = serve(*model_flags(kind), *SIZES, *DRAFTING, env=STOCK if kind == "stock" else None)
            cold_replies[key] = server.chat(messages, cache_prompt=False)
        return cold_replies[key]

    return reply


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    """Copies a folder in which a server of some kind has left two conversations."""
    folders = {}

    def copy(to, kind="own"):
        if kind not in folders:
            folders[kind] = tmp_path_factory.mktemp(kind)
            with start(folders[kind], kind=kind) as server:
                for topic in "Ant", "Bee":
                    server.chat(talk(topic, kind != "llama"))
        return shutil.copytree(folders[kind], to / "cache")

    return copy


@pytest.mark.parametrize("kind", [*KINDS, "qwen4"])
def test_after_a_restart_a_request_goes_on_from_its_longest_stored_prefix(filled, tmp_path, cold, kind):
    folder, picture = filled(tmp_path, kind), kind != "llama"
    with start(folder, "--cache-ram", 0, kind=kind) as server:
        other = server.chat(talk("Ant", 2) if picture else talk("Cod", None))
        again = server.chat(talk("Bee", picture))
    reference = cold(talk("Bee", picture), kind)
    assert is_loaded(again) and same_result(again, reference, NOISE) and "encode_ms" not in again.timings
    # The head's cache has come back too.
    assert (again.drafted, again.accepted) == (reference.drafted, reference.accepted)
    assert 380 < other.timings["cache_n"] < 450
    assert same_result(other, cold(talk("Ant", 2) if picture else talk("Cod", None), kind), NOISE)
    assert differs(other, again, NOISE) and "WARN" not in server.log
    assert all(path.stat().st_mode & 0o077 == 0 for path in folder.rglob("*"))


@pytest.mark.parametrize("kind", ["own", "stock"])
def test_a_busy_server_writes_each_turn_by_itself_with_its_reply_so_that_it_outlasts_a_kill(tmp_path, kind):
    def complete(server, prompt, length):
        body = {"prompt": prompt, "n_predict": length, "temperature": 0, "return_tokens": True, "n_probs": 1}
        return server.post("/completion", body).json()

    def written_between_requests():
        assert server.post("/completion", {"prompt": "Other", "n_predict": 1, "id_slot": 1}).ok
        return server.log.count(WRITTEN)

    prompt = random.Random(1).choices(range(300, 500), k=1500)
    with start(tmp_path, "--cache-ram", 0, kind=kind) as server:
        for turn in 1, 2:
            prompt += [*complete(server, prompt, 120)["tokens"], 301]
            wait_until(lambda turn=turn: written_between_requests() == turn, "the turn is written")
        expected = complete(server, prompt, 1)
        kill(server)
    with start(tmp_path, kind=kind) as server:
        reply = complete(server, prompt, 120)
    assert reply["timings"]["prompt_n"] == 2 and server.log.count(WRITTEN) == 1
    ours, theirs = reply["completion_probabilities"][0], expected["completion_probabilities"][0]
    assert ours["id"] == theirs["id"] and abs(ours["logprob"] - theirs["logprob"]) < NOISE


@pytest.mark.parametrize("kind", ["own", "stock"])
def test_a_video_comes_back_for_the_same_frames_also_beside_a_draft_model(tmp_path, kind):
    chat = watch(film([noise(seed) for seed in range(4)]), "Ant? " * 60)
    flags = ("-md", models.dense().model, "--spec-type", "draft-simple")
    with start(tmp_path, *flags, kind=kind) as server:
        first = server.chat(chat)
    with start(tmp_path, *flags, "-np", 1, "--spec-draft-n-max", 5, kind=kind) as server:
        again, other = server.chat(chat), server.chat(chat, video_fps=1)
    assert is_loaded(again) and same_result(again, first, NOISE) and "encode_ms" not in again.timings
    assert again.drafted > 0 and other.timings["cache_n"] < 100 and "WARN" not in server.log


def nudge(path):
    """Changes one value in the middle of a file, and neither its name, its size nor its time."""
    status, file = path.stat(), gguf.GGUFReader(path, "r+")
    file.tensors[len(file.tensors) // 2].data.reshape(-1)[0] += 1
    file.data.flush()
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_a_stopped_models_conversations_in_host_memory_do_not_serve_its_edited_file(tmp_path):
    path = Path(shutil.copy(models.tiny().model, tmp_path / "tiny.gguf"))
    # As in a real model, the edit then lies between the samples that the launcher reads.
    os.truncate(path, 64 * MIB)
    with Server("--models-dir", tmp_path, *SIZES, env={"LLAMA_CACHE": str(tmp_path)}) as server:

        def cached():
            reply = server.chat(talk("Ant", None), model="tiny")
            assert server.post("/models/unload", {"model": "tiny"}).ok
            wait_until(lambda: not server.services(), "it has been stopped")
            return reply.timings["cache_n"]

        assert cached() == 0 and cached() > 800
        nudge(path)
        assert cached() == 0


def test_an_entry_serves_only_a_cache_that_llama_cpp_rotates_alike(filled, tmp_path):
    with start(filled(tmp_path, "llama"), kind="llama", LLAMA_ATTN_ROT_DISABLE="1") as server:
        assert server.chat(talk("Ant", None)).timings["cache_n"] == 0


def test_an_entry_serves_only_the_same_weights_mmproj_adapters_and_cache_types(tmp_path):
    sources = {"-m": models.tiny().model, "--mmproj": models.tiny().mmproj, "--lora": models.adapter("law")}
    files = {flag: Path(shutil.copy(source, tmp_path)) for flag, source in sources.items()}

    def cached(*flags, **fields):
        with start(tmp_path / "cache", *(word for pair in files.items() for word in pair), *flags) as server:
            return server.chat(talk("Ant"), **fields).timings["cache_n"]

    assert cached() == 0
    for path in files.values():
        nudge(path)
        assert cached() == 0, path
    assert cached("-ctk", "f16") == cached("--rope-scale", 2) == cached(lora=[{"id": 0, "scale": 0.5}]) == 0
    # The same bytes under another name are the same model, whatever the context and the slots.
    files["-m"] = Path(shutil.copy(files["-m"], tmp_path / "renamed.gguf"))
    assert cached("-c", 2048, "-np", 1) > 800


def test_an_entry_serves_only_the_same_n_gram_table(tmp_path):
    model = models.qwen4("--separate-table")
    table = Path(shutil.copy(model.folder / "table.gguf", tmp_path))

    def cached():
        with start(tmp_path / "cache", *model.flags, "--ple", table) as server:
            return server.chat(talk("Ant", None)).timings["cache_n"]

    assert cached() == 0 and cached() > 800
    nudge(table)
    assert cached() == 0


def test_an_entry_serves_only_a_context_with_the_same_longrope_factors(tmp_path):
    def ask(context):
        with start(tmp_path, "-m", models.llama("--long-rope").model, "-c", context, kind="llama") as server:
            return server.chat(talk("Ant", None)), server.chat(talk("Ant", None), cache_prompt=False)

    (short, _), (long, read), (longer, _) = ask(2048), ask(2304), ask(4096)
    assert differs(short, read, NOISE) and same_result(long, read, NOISE)
    assert is_loaded(longer) and same_result(longer, read, NOISE)


def flip(data, rng):
    data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)


def tear(data, rng):
    """The file has its length, but its later blocks never reached the disk."""
    cut = rng.randrange(len(data) // 2)
    data[cut:] = bytes(len(data) - cut)


def truncate(data, rng):
    del data[rng.randrange(len(data)) :]


@pytest.mark.parametrize("kind", ["own", "stock"])
def test_damaged_files_cost_a_fresh_reading_and_a_log_line_and_are_written_again(tmp_path, cold, kind):
    rng, folder = random.Random(2), tmp_path / "cache"

    def damage(harm, paths):
        for path in paths:
            harm(data := bytearray(path.read_bytes()), rng)
            path.write_bytes(data)

    faults = {harm.__name__: lambda harm=harm: damage(harm, records(folder)) for harm in (flip, tear, truncate)}
    faults["one file"] = lambda: furthest_record(folder).unlink()
    faults["index"] = lambda: damage(tear, folder.glob("*/index.sqlite"))
    # With one slot and no host memory, a conversation that has been displaced can come only from the folder.
    with start(folder, "-np", 1, "--cache-ram", 0, kind=kind) as server:

        def ask_and_displace():
            written, reply = server.log.count(WRITTEN), server.chat(talk("Ant"))
            server.post("/completion", {"prompt": "Other", "n_predict": 1})
            if not is_loaded(reply):
                wait_until(lambda: server.log.count(WRITTEN) > written, "it is written")
            # The writer does this after all else.
            assert server.post("/slots/0?action=erase").ok and same_result(reply, cold(talk("Ant"), kind), NOISE)
            return reply

        ask_and_displace()
        for name, fault in faults.items():
            warnings = server.log.count("WARN")
            fault()
            assert not is_loaded(ask_and_displace()) and server.log.count("WARN") > warnings, name
            assert is_loaded(ask_and_displace()), name
        shutil.rmtree(folder)
        assert not is_loaded(ask_and_displace()) and is_loaded(ask_and_displace())
    assert "starting it again" not in server.log and "has vanished" in server.log


def mounted(folder, how):
    """A command that runs the server where, for it alone, something is mounted on the folder."""
    return ["unshare", "--map-root-user", "--mount", "sh", "-c", f'mount {how} "$0" && exec "$@"', folder]


def test_a_read_only_folder_still_serves_what_it_has(filled, tmp_path, cold):
    folder = filled(tmp_path)
    before = records(folder)
    with start(folder, under=mounted(folder, '--bind -o ro "$0"')) as server:
        replies = {topic: server.chat(talk(topic)) for topic in ("Ant", "Cod")}
        refusal = server.post("/slots/0?action=save", {"filename": "slot.bin"})
    assert all(same_result(reply, cold(talk(topic)), NOISE) for topic, reply in replies.items())
    assert is_loaded(replies["Ant"]) and refusal.status_code == 500 and "Read-only" in refusal.text
    assert server.log.count("cannot take a conversation") == 1 and records(folder) == before


@pytest.mark.parametrize("lacks", ["blocks", "inodes"])
def test_a_full_disk_costs_a_log_line_and_is_used_again_when_it_has_room(tmp_path, cold, lacks):
    """The cache sees beforehand that blocks are lacking. Without inodes its writes fail."""
    with start(
        tmp_path, "-np", 1, "--cache-ram", 0, under=mounted(tmp_path, "-t tmpfs -o size=8m,nr_inodes=99 disk")
    ) as server:
        disk, ballast = Path(f"/proc/{server.process.pid}/root{tmp_path}"), []
        wait_until(lambda: " holds " in server.log, "the folder has been looked at")
        with contextlib.suppress(OSError):
            while True:
                ballast.append(disk / f"ballast-{len(ballast)}")
                ballast[-1].write_bytes(bytes(MIB * (lacks == "blocks")))
        # With these the index works, and the first few pages fit.
        for path in ballast[: 6 * (lacks == "inodes")]:
            path.unlink()
        assert same_result(server.chat(talk("Ant")), cold(talk("Ant")), NOISE)
        wait_until(lambda: "cannot take a conversation" in server.log, "writing has failed")
        assert not records(disk)
        for path in ballast:
            path.unlink(missing_ok=True)
        server.chat(talk("Bee"))
        wait_until(lambda: WRITTEN in server.log, "writing works")
        assert same_result(server.chat(talk("Ant")), cold(talk("Ant")), NOISE)
        reply = server.chat(talk("Bee"))
        assert is_loaded(reply) and same_result(reply, cold(talk("Bee")), NOISE)


def test_servers_that_share_a_small_folder_and_are_killed_at_random_give_a_cold_servers_replies(tmp_path, cold):
    topics, limit = ["Ant", "Bee", "Cod"], 6

    def live_and_die(seed):
        rng, replies, kind = random.Random(seed), [], "stock" if seed == 2 else "own"
        for _ in range(3):
            with (
                start(tmp_path, "--cache-disk", limit, "--cache-ram", 0, kind=kind) as server,
                ThreadPoolExecutor() as pool,
            ):

                def ask(topic):
                    replies.append((topic, kind, server.chat(talk(topic))))

                for topic in rng.sample(topics, 2):
                    ask(topic)
                # The last reply is being written, and the next is being loaded or read.
                last = pool.submit(ask, rng.choice(topics))
                time.sleep(rng.choice([0, 0.003, 0.01, 0.03, 0.1]))
                os.kill(server.pid("decoder"), 9)
                kill(server)
                with contextlib.suppress(AssertionError, requests.RequestException):
                    last.result()
            assert "starts again from nothing" not in server.log and "checksum" not in server.log
        return replies

    with ThreadPoolExecutor() as servers:
        replies = [one for all_ in servers.map(live_and_die, range(3)) for one in all_]
    assert all(same_result(reply, cold(talk(topic), kind), NOISE) for topic, kind, reply in replies)
    assert sum(is_loaded(reply) for *_, reply in replies) > 1
    with start(tmp_path, "--cache-disk", limit) as server:
        wait_until(lambda: " holds " in server.log, "what the kills have left is cleared away")
    assert limit * MIB / 4 < sum(path.stat().st_size for path in records(tmp_path)) <= limit * MIB


@pytest.mark.parametrize("kind", KINDS)
def test_a_slot_is_saved_erased_and_restored_into_another_server_and_slot(tmp_path, cold, kind):
    chat, name = talk("Ant", kind != "llama"), {"filename": "my slot.bin"}
    with start(tmp_path, kind=kind) as server:
        held = server.chat(chat, id_slot=1).usage["total_tokens"] - 1
        saved = server.post("/slots/1?action=save", name).json()
        size = (tmp_path / "my slot.bin").stat().st_size
        assert saved.pop("timings")["save_ms"] > 0 and saved == name | {
            "id_slot": 1,
            "n_saved": held,
            "n_written": size,
        }
        assert server.post("/slots/1?action=erase").json() == {"id_slot": 1, "n_erased": held}
        assert not records(tmp_path) and server.chat(chat, id_slot=1).timings["cache_n"] == 0
    with start(tmp_path, "--cache-disk", 0, kind=kind) as server:
        restored = server.post("/slots/0?action=restore", name).json()
        assert restored.pop("timings")["restore_ms"] > 0
        assert restored == name | {"id_slot": 0, "n_restored": held, "n_read": size}
        wait_until(lambda: [slot["n_prompt_tokens"] for slot in server.get("/slots").json()] == [held, 0], "it shows")
        reply = server.chat(chat, id_slot=0)
        server.chat(talk("Bee", None))
    assert is_loaded(reply) and same_result(reply, cold(chat, kind), NOISE) and "tokens from" not in server.log
    assert not records(tmp_path) and "WARN" not in server.log


def test_a_slot_action_refuses_bad_names_slots_and_files_and_waits_for_a_running_reply(tmp_path, serve, cold):
    folder, outside = tmp_path / "cache", tmp_path / "outside"
    with start(folder, "-c", 2048) as server, ThreadPoolExecutor() as pool:

        def act(action, filename, slot=0):
            return server.post(f"/slots/{slot}?action={action}", {"filename": filename})

        assert act("save", "empty").json()["n_saved"] == act("restore", "empty").json()["n_restored"] == 0
        running = pool.submit(server.chat, talk("Ant"), id_slot=0, max_tokens=400)
        wait_until(lambda: running.done() or server.get("/slots").json()[0]["is_processing"], "it runs")
        assert act("save", "good").json()["n_saved"] == running.result().usage["total_tokens"] - 1

        sound = (folder / "good").read_bytes()
        outside.write_bytes(sound)
        (folder / "link").symlink_to(outside)
        (folder / "cut").write_bytes(sound[:-1])
        (folder / "flipped").write_bytes(sound[:-99] + bytes([sound[-99] ^ 1]) + sound[-98:])
        (folder / "text").write_text("Hello " * 99)
        for name in "link", "cut", "flipped", "text", "missing":
            assert act("restore", name).status_code == 400, name
        for name in (
            "../outside",
            str(outside),
            "a/b",
            "..",
            ".",
            "",
            "a\0b",
            "a\\b",
            "x" * 256,
            "sublet-cache-1",
            None,
            5,
        ):
            assert [act(action, name).status_code for action in ("save", "restore")] == [400, 400], name
        assert [act("save", "good", slot).status_code for slot in (2, -1, "one")] == [400] * 3
        assert act("load", "good").status_code == 400
        (folder / "subfolder").mkdir()
        assert [act("save", name).status_code for name in ("link", "text", "subfolder")] == [400] * 3
        assert (folder / "link").is_symlink() and (folder / "text").read_text() == "Hello " * 99
        (folder / "llama-server's").write_bytes(b"qsgg" + bytes(99))
        assert all(act("save", name).ok for name in ("cut", "flipped", "llama-server's"))
        assert same_result(server.chat(talk("Ant"), id_slot=0), cold(talk("Ant")), NOISE)
    for flags, cause in (("-c", 1024), "context holds 1024"), (("-ctk", "f16"), "another model"):
        with start(folder, *flags) as server:
            refusal = act("restore", "good")
            assert refusal.status_code == 400 and cause in refusal.text
    assert serve(*model_flags("own"), *SIZES, *DRAFTING).post("/slots/0?action=erase").status_code == 501


def test_the_miniatures_stored_conversation_goes_on_as_if_it_had_been_read(tmp_path):
    """If this fails, a page or a state has changed its meaning: see tests/miniature/stored.py."""
    with Server(*stored.FLAGS, "--slot-save-path", shutil.copytree(stored.SAMPLE, tmp_path / "cache")) as server:
        loaded, read = server.chat(stored.MESSAGES), server.chat(stored.MESSAGES, cache_prompt=False)
    assert loaded.timings["cache_n"] > 256 and same_result(loaded, read, 0.1)
    assert (loaded.drafted, loaded.accepted) == (read.drafted, read.accepted) and "WARN" not in server.log


def test_qwen4s_stored_conversation_goes_on_as_if_it_had_been_read(tmp_path):
    """The same for its indexers' keys and windows and its n-grams: see tests/models/stored_qwen4.py."""
    folder, messages = shutil.copytree(stored_qwen4.SAMPLE, tmp_path / "cache"), stored_qwen4.MESSAGES
    with Server(*stored_qwen4.FLAGS, "--slot-save-path", folder) as server:
        loaded, read = server.chat(messages), server.chat(messages, cache_prompt=False)
    assert loaded.timings["cache_n"] > 256 and same_result(loaded, read, NOISE)
    assert (loaded.drafted, loaded.accepted) == (read.drafted, read.accepted) and "WARN" not in server.log
