"""Where Sublet's time goes on the GPU: one round, one prompt and one picture, kernel by kernel."""

import lzma
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gpu import kernel_summary
from gpu.rig import Rig
from gpu.servers import Json, letters, new_picture, text

FLAGS = "-c 262144 -ctk q4_0 -ctv q4_0 -ub 2048 -np 4 --mmproj-mode lease --spec-draft-n-min 3 --spec-draft-n-max 3"


def profile(rig: Rig, model: str) -> Json:
    """Needs kernel_trace.so beside the binary."""
    stretches: list[tuple[str, int, int, float]] = []

    def timed(name: str, work: Callable[[], Json], by_round: bool = False) -> None:
        start = time.time_ns()
        timings = work()["timings"]
        end = time.time_ns()
        if by_round:
            start = end - int(timings["predicted_ms"] * 1e6)
        stretches.append((name, start, end, timings["draft_n"] / 3 if by_round else 1))

    with tempfile.TemporaryDirectory() as folder:
        env = {"KERNEL_TRACE": folder, "CUDA_INJECTION64_PATH": str(rig.sublet_path.with_name("kernel_trace.so"))}
        with rig.sublet(f"{rig.files(model)} {FLAGS}", env) as server, ThreadPoolExecutor(4) as pool:
            # The first use of a size grows the buffers.
            for side in (2048, 1024):
                server.chat([new_picture(side), text(letters(20))], 16)
            timed("one round", lambda: server.chat(letters(20), 200), by_round=True)
            prompt = letters(8192)
            timed("8K prompt", lambda: server.chat(prompt, 1))
            for side in (64, 1024, 2048):
                content = [new_picture(side), text(letters(20))]
                timed(f"{side} px picture", lambda content=content: server.chat(content, 1))  # type: ignore[misc]
            prompts = [letters(20) for _ in range(4)]
            timed("one round of four", lambda: list(pool.map(server.chat, prompts, [120] * 4))[-1], by_round=True)
            deep = letters(65536)
            timed("one round at 64K", lambda: server.chat(deep, 100), by_round=True)
            time.sleep(2.5)
        trace = kernel_summary.read(Path(folder))
    if not trace:
        raise RuntimeError("no kernel was traced")
    summaries = (kernel_summary.summary(trace, *each) for each in stretches)
    (rig.out / f"profile-{model}.txt").write_text("\n\n".join(summaries))
    with lzma.open(rig.out / f"kernels-{model}.xz", "wt", preset=1) as raw:
        for name, start, end, _ in stretches:
            print("==", name, file=raw)
            rows = (row for row in trace if start <= row[0] < end)
            raw.writelines(f"{began - start} {ended - began} {kernel} {grid}\n" for began, ended, kernel, grid in rows)
    return {"kernels": len(trace)}
