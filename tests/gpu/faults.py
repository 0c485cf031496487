"""Many leases, and encoders killed with kernels still queued, while a reply runs beside them in a poisoned arena.

The decoder computes again the moment that the encoder is dead. A kernel of the dead process that still ran would write
into its scratch, and the small model's logprobs would show it.
"""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from gpu import card
from gpu.agreement import Scored, distance, scored
from gpu.rig import POISON, Rig
from gpu.servers import Json, Server, letters, new_picture, text

LEASES, KILLS = 1000, 20
FLAGS = "-c 16384 -np 4 --spec-draft-n-min 3 --spec-draft-n-max 3 --image-cache 0"
HOLDING, RELEASED = "holding the arena", "released the arena"


def kill_in_mid_encode(server: Server, delay: float) -> bool:
    """Kills the encoder `delay` into its next lease. Says whether it still held the arena."""
    pid = server.service("encoder")
    with server.log.open() as log:
        log.seek(0, os.SEEK_END)
        seen, deadline = "", time.monotonic() + 60
        while HOLDING not in seen and time.monotonic() < deadline:
            seen += log.read()
            time.sleep(0.001)
        time.sleep(delay)
        os.kill(pid, signal.SIGKILL)
        return HOLDING in seen and RELEASED not in seen + log.read()


def faults(rig: Rig) -> Json:
    small = replace(rig, models=rig.models / "small-with-large-encoder")
    meter = card.Meter()
    pictures = [[new_picture(64), text(letters(20))] for _ in range(10)]
    large, prompt = [new_picture(2048), text(letters(20))], letters(40)
    replies: list[Scored] = []
    references: list[Scored] = []
    with small.sublet(FLAGS, env=POISON | {"SUBLET_LOG": "info,sublet_encoder=debug"}) as server:
        quiet = [scored(server, content, 4) for content in pictures]
        quiet_large, quiet_text = scored(server, large, 4), scored(server, prompt, 200)
        done, adding = threading.Event(), threading.Lock()

        def check(content: str | list[Json], reference: Scored) -> None:
            reply = scored(server, content, len(reference))
            with adding:
                replies.append(reply)
                references.append(reference)

        def keep_talking() -> None:
            while not done.is_set():
                check(prompt, quiet_text)

        with ThreadPoolExecutor(1) as talker, ThreadPoolExecutor(2) as pool:
            talking, vram, in_mid_encode = talker.submit(keep_talking), [], 0
            try:
                for _ in range(10):
                    list(pool.map(check, pictures * (LEASES // 100), quiet * (LEASES // 100)))
                    vram.append(meter.now())
                for kill in range(KILLS):
                    killer = pool.submit(kill_in_mid_encode, server, 0.07 + 0.005 * kill)
                    check(large, quiet_large)
                    in_mid_encode += killer.result()
                    vram.append(meter.now())
            finally:
                done.set()
            talking.result()
    leases = server.log.read_text().count(HOLDING)
    return {"leases": leases, "kills_in_mid_encode": in_mid_encode, "vram_mib": vram} | distance(replies, references)
