"""Many leases, and encoders killed with kernels still queued, while a reply runs beside them in a poisoned arena.

The decoder computes again the moment that the encoder is dead. A kernel of the dead process that still ran would write
into its scratch, and the small model's logprobs would show it.
"""

import os
import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from gpu import card
from gpu.agreement import Scored, distance, scored
from gpu.rig import LEASE, POISON, Rig
from gpu.servers import Json, Server, letters, new_picture, text

LEASES, KILLS, SERVERS = 1000, 20, 4
ENV = POISON | {"SUBLET_LOG": "info,sublet_encoder=debug"}
FLAGS = f"{LEASE} -c 16384 -np 4 --spec-draft-n-min 3 --spec-draft-n-max 3 --image-cache 0"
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


class Witness:
    """Compares a server's replies with those that it gave while quiet, and keeps one running all the time."""

    def __init__(self, server: Server, contents: list[list[Json]]) -> None:
        self.server, self.pairs = server, list[tuple[Scored, Scored]]()
        self.quiet = [(content, scored(server, content, 4)) for content in contents]
        self.done = threading.Event()

    def ask(self, index: int) -> None:
        content, reference = self.quiet[index % len(self.quiet)]
        self.pairs.append((scored(self.server, content, 4), reference))

    @contextmanager
    def talking(self) -> Iterator[None]:
        prompt = letters(40)
        reference = scored(self.server, prompt, 200)

        def talk() -> None:
            while not self.done.is_set():
                self.pairs.append((scored(self.server, prompt, 200), reference))

        with ThreadPoolExecutor(1) as pool:
            talker = pool.submit(talk)
            try:
                yield
            finally:
                self.done.set()
            talker.result()


def verdict(witnesses: list[Witness]) -> Json:
    replies, references = map(list, zip(*(pair for witness in witnesses for pair in witness.pairs), strict=True))
    leases = sum(witness.server.log.read_text().count(HOLDING) for witness in witnesses)
    return {"leases": leases, "replies": len(replies)} | distance(replies, references)


def leases(rig: Rig) -> Json:
    meter, vram = card.Meter(), []
    with replace(rig, models=rig.models / "small", log="leases.log").sublet(FLAGS, env=ENV) as server:
        witness = Witness(server, [[new_picture(64), text(letters(20))] for _ in range(10)])
        with witness.talking(), ThreadPoolExecutor(2) as pool:
            for _ in range(10):
                list(pool.map(witness.ask, range(LEASES // 10)))
                vram.append(meter.now())
    return {"vram_mib": vram} | verdict([witness])


def kills(rig: Rig) -> Json:
    """On several servers at once, since most of the time goes to restarts."""
    large = replace(rig, models=rig.models / "small-with-large-encoder")
    meter, vram, in_mid_encode = card.Meter(), [], 0
    picture = [new_picture(2048), text(letters(20))]
    starting = [replace(large, log=f"kills-{index}.log").sublet(FLAGS, env=ENV) for index in range(SERVERS)]
    with ExitStack() as stack, ThreadPoolExecutor(2 * SERVERS) as pool:
        servers = [stack.enter_context(server) for server in starting]
        witnesses = list(pool.map(Witness, servers, [[picture]] * SERVERS))
        with ExitStack() as talkers:
            for witness in witnesses:
                talkers.enter_context(witness.talking())
            for kill in range(0, KILLS, SERVERS):
                delays = (0.07 + 0.005 * (kill + index) for index in range(SERVERS))
                killers = pool.map(kill_in_mid_encode, servers, delays)
                list(pool.map(Witness.ask, witnesses, [0] * SERVERS))
                in_mid_encode += sum(killers)
                vram.append(meter.now())
    return {"kills_in_mid_encode": in_mid_encode, "vram_mib": vram} | verdict(witnesses)
