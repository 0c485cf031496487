"""Where Sublet's time goes on the GPU: one round, one prompt and one picture, kernel by kernel."""

import lzma
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gpu import kernel_summary, weight_bytes
from gpu.kernel_summary import Stretch
from gpu.rig import Rig
from gpu.servers import Json, Server, letters, new_picture, text

DRAFTS = 3
# Over two of the tracer's periods.
FLUSH_SECONDS = 0.6


def timed(server: Server, name: str, contents: list[str | list[Json]], tokens: int) -> Stretch:
    """Requests side by side. Of replies that have rounds only those count."""
    with ThreadPoolExecutor(len(contents)) as pool:
        start = time.time_ns()
        replies = list(pool.map(lambda content: (server.chat(content, tokens), time.time_ns()), contents))
    # Until the first has ended, all are in each round.
    reply, end = min(replies, key=lambda each: each[1])
    if tokens == 1:
        return Stretch(name, start, end, 1)
    return Stretch(name, end - int(reply["timings"]["predicted_ms"] * 1e6), end, reply["timings"]["draft_n"] / DRAFTS)


def work(rig: Rig, server: Server) -> list[Stretch]:
    def picture() -> list[Json]:
        return [new_picture(1024), text(letters(20))]

    tokens, sees = 16 if rig.on_cpu else 120, server.get("/props").json()["modalities"]["vision"]
    # The first use of a size grows the buffers and records the graphs.
    server.chat(picture() if sees else letters(20), 16)
    server.chat(letters(rig.sized(8192)), 1)
    timed(server, "", [letters(20) for _ in range(4)], 16)
    return [
        timed(server, "one round", [letters(20)], tokens),
        timed(server, "8K prompt", [letters(rig.sized(8192))], 1),
        *([timed(server, "1024 px picture", [picture()], 1)] if sees else []),
        timed(server, "one round of four", [letters(20) for _ in range(4)], tokens),
        timed(server, "one round at 32K", [letters(rig.sized(32768))], tokens),
    ]


def profile(rig: Rig, model: str, flags: str) -> dict[str, float]:
    """Gives one round's figures. `flags` have four slots. On a card it needs kernel_trace.so beside the binary."""
    with tempfile.TemporaryDirectory() as folder:
        env = {"KERNEL_TRACE": folder, "CUDA_INJECTION64_PATH": str(rig.sublet_path.with_name("kernel_trace.so"))}
        server = rig.sublet(f"{flags} --spec-draft-n-min {DRAFTS}", env)
        needed = weight_bytes.of_round(rig.models.folder(model) / "model.gguf", DRAFTS)
        with server, rig.models.paused(), rig.meter.resting():
            stretches = work(rig, server)
            time.sleep(FLUSH_SECONDS)
        trace = kernel_summary.read(Path(folder))
    if not trace and not rig.on_cpu:
        raise RuntimeError("no kernel was traced")
    figures = kernel_summary.counts(trace, stretches[0]) | {f"{part}, MB": size for part, size in needed.items()}
    figures["least of all weights, MB"] = sum(needed.values())
    figures["that over the round's time, GB/s"] = sum(needed.values()) / stretches[0].milliseconds
    summaries = (kernel_summary.summary(trace, each) for each in stretches)
    rig.file(f"-{model}-profile.txt").write_text("\n\n".join(summaries))
    with lzma.open(rig.file(f"-{model}-kernels.xz"), "wt", preset=0) as raw:
        for stretch in stretches:
            print("==", stretch.name, file=raw)
            for it in stretch.within(trace):
                print(it.start - stretch.start, it.end - it.start, it.name, it.grid, file=raw)
    return figures
