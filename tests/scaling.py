"""Time and memory of a request of the usual size, and of one ten times as large. Arguments pick cases by their words.

Each row has a new server. "CPU" is the time of all its processes, which a busy machine hardly changes. "Peak" is the
rise of their peak memory, and "kept" is what is left of that a few seconds later.
"""

import contextlib
import json
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import grpc
import psutil
import requests

from harness import Server, models, scripted, user
from harness.chat import Json, chat_body
from harness.pictures import encode, noise
from harness.rpc import protos
from harness.usage import MIB, status_bytes
from harness.videos import ffmpeg, watch
from models.scripted import IDS, RED_WALL, SURE, raw

CHAT = "/v1/chat/completions"
TIMEOUT = 2
SETTLING_SECONDS = 3


def outcome(response: requests.Response) -> str:
    size = len(response.content)
    return f"{response.status_code}, {size / 1e6:.0f} MB" if size > 1e6 else str(response.status_code)


def tally(outcomes: Iterable[object]) -> str:
    return ", ".join(f"{count} of {name}" for name, count in Counter(outcomes).items())


def ask(server: Server, messages: str | list[Json], **fields: object) -> str:
    return outcome(server.try_chat(messages, **{"max_tokens": 1, "logprobs": None} | fields))


def turns(count: int) -> list[Json]:
    rest = [{"role": ("assistant", "user")[n % 2], "content": f"Turn {n}."} for n in range(1, count)]
    return [{"role": "system", "content": "Be brief."}, *rest]


def pictures(server: Server, count: int) -> str:
    return ask(server, [user(*(noise(n + 1, (256, 256)) for n in range(count)), "Compare them.")])


def recording(minutes: int) -> bytes:
    return ffmpeg(f"-f lavfi -i testsrc=s=640x360:r=2:d={60 * minutes} -c:v libx264 -preset veryfast", "a.mp4")


def video(server: Server, minutes: int) -> str:
    return ask(server, watch(recording(minutes)), video_max_tokens=4096)


def tools(server: Server, count: int) -> str:
    made = [scripted.tool(f"tool_{n}", path={"type": "string"}, line={"type": "integer"}) for n in range(count)]
    return ask(server, "Choose one.", tools=made)


def messages(server: Server, count: int) -> str:
    return ask(server, turns(count))


def rendering(server: Server, count: int) -> str:
    return outcome(server.post("/apply-template", {"messages": turns(count)}))


def leaving(server: Server, count: int) -> str:
    with contextlib.suppress(requests.Timeout):
        requests.post(server.url + CHAT, json=chat_body(turns(count), n=4), timeout=0.1)
    return "next: " + ask(server, "Hi")


def alternatives(server: Server, tokens: int) -> str:
    return ask(server, "Hi", max_tokens=tokens, logprobs=True, top_logprobs=1000)


def pieces(server: Server, kilobytes: int) -> str:
    return outcome(server.post("/tokenize", {"content": "word " * 200 * kilobytes, "with_pieces": True}))


def one_word(server: Server, megabytes: int) -> str:
    return ask(server, "a" * megabytes * 10**6)


def waiting_streams(server: Server, count: int) -> str:
    picture = encode(noise(1)).ljust(27 * 10**6, b"\0")
    large = json.dumps(chat_body([user(picture)], stream=True, logprobs=None)).encode()
    with contextlib.ExitStack() as streams:
        for _ in range(50):
            streams.enter_context(server.try_chat("Go on", max_tokens=4000, stream=True, logprobs=None))
        return tally(
            streams.enter_context(server.post(CHAT, data=large, stream=True)).status_code for _ in range(count)
        )


def stop_strings(server: Server, kilobytes: int) -> str:
    return ask(server, "Hi", n=32, stop=[f"{n:04}" * 1000 for n in range(kilobytes // 4)])


def stop_in_arguments(server: Server, tokens: int) -> str:
    stop, after = (str(IDS[raw(piece)]) for piece in RED_WALL[2:])
    fields = scripted.options(("call",), think=False, tools=[scripted.PAINT], stop=[RED_WALL[2]], max_tokens=tokens)
    # The argument never ends, and is the stop string over and over.
    fields["logit_bias"] |= {stop: SURE / 2, after: -SURE}
    return f"{server.chat('Paint', **fields).usage['completion_tokens']} tokens"


def deaf_clients(server: Server, count: int) -> str:
    options = {"max_tokens": 100, "logprobs": 1000, "sampling": {"temperature": 0}}
    request = protos().CompletionRequest(prompt=[{"text": "Hi"}], options=options)
    with grpc.insecure_channel(server.grpc_address, [("grpc.http2.bdp_probe", 0)]) as channel:
        streams = [protos().InferenceStub(channel).StreamComplete(request) for _ in range(count)]
        for stream in streams:
            next(stream)
        ask(server, "After them")
        time.sleep(2 * TIMEOUT)
        for stream in streams:
            with contextlib.suppress(grpc.RpcError):
                list(stream)
        return tally("dropped" if stream.code() == grpc.StatusCode.DEADLINE_EXCEEDED else "kept" for stream in streams)


def choices(server: Server, count: int) -> str:
    return ask(server, "Hi", n=count, max_tokens=16)


def large_choices(server: Server, megabytes: int) -> str:
    return ask(server, [user(encode(noise(1)).ljust(megabytes * 10**6, b"\0"))], n=32)


@dataclass
class Case:
    """`name` has a place for the size."""

    name: str
    send: Callable[[Server, int], str]
    sizes: tuple[int, int]
    flags: tuple[object, ...]


def cases() -> list[Case]:
    qwen, gemma = ((*scripted.flags(template), "-c", 65536) for template in (scripted.QWEN, scripted.GEMMA))
    tiny = (*models.tiny().flags, "-c", 4096, "-np", 1, "-t", 1, "--image-max-tokens", 64)
    return [
        Case("{} pictures", pictures, (10, 100), qwen),
        Case("Minutes of video, at a budget of 4,096 tokens: {}", video, (1, 10), qwen),
        Case("{} tools", tools, (20, 200), qwen),
        Case("{} messages", messages, (100, 1000), qwen),
        Case("{} messages, only rendered, by Gemma 4's template", rendering, (100, 1000), gemma),
        Case("{} messages for Gemma 4 with `n: 4`, and the client leaves", leaving, (50, 500), gemma),
        Case("{} tokens with `top_logprobs: 1000`", alternatives, (200, 2000), tiny),
        Case("{} kB to `/tokenize` with pieces", pieces, (200, 2000), tiny),
        Case("One word of {} MB at `-c 4096`", one_word, (1, 10), tiny),
        Case("{} streams of 36 MB behind a busy slot", waiting_streams, (7, 70), tiny),
        Case("{} kB of stop strings with `n: 32`", stop_strings, (400, 4000), tiny),
        Case("A picture of {} MB with `n: 32`", large_choices, (2, 20), tiny),
        Case("A stop string {} times in a call's arguments", stop_in_arguments, (1000, 10_000), qwen),
        Case("gRPC clients that stop reading: {}", deaf_clients, (1, 10), (*tiny, "--timeout", TIMEOUT)),
        Case("`n: {}` with `--max-queue 8`", choices, (3, 32), (*tiny, "--max-queue", 8)),
    ]


def measure(case: Case, size: int) -> str:
    with Server(*case.flags, env={"SUBLET_POISON_ARENA": "0"}) as server:
        server.chat([user(noise(0), "Warm up.")], max_tokens=1)
        processes = psutil.Process(server.process.pid).children()

        def cpu_seconds() -> float:
            # With the children that they have waited for.
            return sum(sum(process.cpu_times()[:4]) for process in processes)

        def mebibytes(name: str) -> float:
            return sum(status_bytes(process, name) for process in processes) / MIB

        for process in processes:
            # Resets the peak.
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")
        idle, spent, start = mebibytes("VmRSS"), cpu_seconds(), time.monotonic()
        result = case.send(server, size)
        seconds = time.monotonic() - start
        time.sleep(SETTLING_SECONDS)
        peak, kept = (max(0, mebibytes(name) - idle) for name in ("VmHWM", "VmRSS"))
        return f"{result} | {seconds:.2f} | {cpu_seconds() - spent:.2f} | {peak:,.0f} | {kept:,.0f}"


def main() -> None:
    print("| Request | Outcome | Seconds | CPU seconds | Peak MiB | Kept MiB |\n|---|---|---|---|---|---|")
    for case in cases():
        if all(word in case.name for word in sys.argv[1:]):
            for size in case.sizes:
                print(f"| {case.name.format(f'{size:,}')} | {measure(case, size)} |", flush=True)


if __name__ == "__main__":
    main()
