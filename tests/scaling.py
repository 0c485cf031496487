"""Time and memory of a request of the usual size, and of one ten times as large.

Time is the CPU time of all three services, which a busy machine hardly changes. "Preparing" is that of counting the
request's tokens, which does everything but run the models. Memory is the rise of the services' peaks.
"""

import functools
import statistics
from collections.abc import Callable
from pathlib import Path

from harness import Server, scripted, user
from harness.chat import Json
from harness.pictures import noise
from harness.usage import MIB, status_bytes

ROUNDS = 3


def pictures(count: int, seed: int) -> Json:
    return {"messages": [user(*(noise(1000 * seed + n, (256, 256)) for n in range(count)), "Compare them.")]}


def messages(count: int, seed: int) -> Json:
    turns = [{"role": ("assistant", "user")[n % 2], "content": f"Turn {n} of chat {seed}."} for n in range(1, count)]
    return {"messages": [{"role": "system", "content": "Be brief."}, *turns]}


def tools(count: int, seed: int) -> Json:
    made = [scripted.tool(f"tool_{seed}_{n}", path={"type": "string"}, line={"type": "integer"}) for n in range(count)]
    return {"messages": [user("Choose one.")], "tools": made}


def cpu_seconds(server: Server, path: str, body: Json) -> float:
    def spent() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in server.services().values())

    before = spent()
    server.post(path, body | {"max_tokens": 1, "cache_prompt": False}).raise_for_status()
    return spent() - before


def measure(template: str, request: Callable[[int], Json]) -> str:
    with Server(*scripted.flags(template), "-c", 65536, env={"SUBLET_POISON_ARENA": "0"}) as server:
        server.chat([user(noise(0), "Warm up.")], max_tokens=1)
        services = server.services().values()
        for process in services:
            # Resets the peak.
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")
        idle = sum(status_bytes(process, "VmRSS") for process in services)
        count = "/v1/chat/completions/input_tokens"
        preparing = statistics.median(cpu_seconds(server, count, request(seed)) for seed in range(ROUNDS))
        whole = cpu_seconds(server, "/v1/chat/completions", request(ROUNDS))
        memory = sum(status_bytes(process, "VmHWM") for process in services) - idle
        tokens = server.post(count, request(ROUNDS)).json()["input_tokens"]
    return f"{tokens} | {preparing:.2f} s | {whole:.2f} s | {memory / MIB:.0f} MiB"


def main() -> None:
    print("| Request | Template | Tokens | Preparing | Whole | Memory |\n|---|---|---|---|---|---|")
    cases = [(pictures, 10, scripted.QWEN), (tools, 20, scripted.QWEN), (messages, 100, scripted.QWEN)]
    for make, usual, template in [*cases, (messages, 100, scripted.GEMMA)]:
        for count in usual, 10 * usual:
            row = measure(template, functools.partial(make, count))
            print(f"| {count} {make.__name__} | {template.removesuffix('.jinja')} | {row} |", flush=True)


if __name__ == "__main__":
    main()
