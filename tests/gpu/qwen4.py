"""Qwen4 on a card: its kernels, and its pages in host memory."""

import re
from functools import partial

from gpu import rounding
from gpu.exactness import ask, expect, expect_equal
from gpu.rig import Rig
from gpu.servers import Json, Server, letters, new_picture, text

FLAGS = "-ctk q4_0 -ctv q4_0 -np 3 --spec-draft-n-min 3 --spec-draft-n-max 3 --image-max-tokens 256 --fit-target 0"
FLAGS += " --mmproj-mode lease --encoder-process own -ub 2048"
# Of the 1,296 MiB that the deep model's cells take. The encoder borrows most of the rest.
WITHHELD_MIB = 500


def far_tokens(server: Server) -> int:
    """How many the plan has put in host memory."""
    found = re.search(r"oldest (\d+) tokens in .* of pinned host memory", server.healthy().log.read_text())
    return int(found[1]) if found else 0


def kernel_forms(server: Server) -> Json:
    listed: Json = server.healthy().get("/props").json()["forms"]
    ours = [form for name, form in listed.items() if name.startswith(("sparse attention", "stream mix", "delta net"))]
    expect(len(ours) >= 3 and set(ours) == {"kernel"}, f"not every kernel has passed the self-check: {listed}")
    return listed


def host_pages(rig: Rig) -> Json:
    """A conversation that outgrows the card, and then takes a lease, gives the bits of one that is all on it."""
    flags = f"{rig.files('deep-qwen4')} {FLAGS} -c 262144"
    whole = rig.sublet(flags)
    limit = whole.healthy().plan()["total"] - WITHHELD_MIB
    paged = rig.sublet(f"{flags} --memory-limit {limit}", {"SUBLET_POISON_ARENA": "1"})
    far, context = far_tokens(paged), paged.plan()["context"]
    expect(far_tokens(whole) == 0 and far > context // 4, f"{far} of {context} tokens are in host memory")
    expect(
        bool(re.search(r'need_bytes\{tenant="cache"\} [1-9]', paged.get("/metrics").text)), "a lease takes in no page"
    )
    opening, earlier = letters(context - far + 30_000), [{"role": "assistant", "content": "Yes."}]
    earlier.insert(0, {"role": "user", "content": opening})
    turns: list[tuple[str | list[Json], list[Json]]] = [(opening, []), (letters(9000), []), (letters(5), earlier)]
    for content, before in [*turns, ([new_picture(512), text(letters(20))], earlier)]:
        replies = [ask(server, content, 40, earlier=before, cache_prompt=True) for server in (paged, whole)]
        expect(not before or replies[0]["timings"]["cache_n"] >= len(opening), "the conversation was not kept")
        expect_equal(replies[0], replies[1], "pages in host memory and pages on the card")
    return {"context": context, "in host memory": far, "conversation": len(opening)}


def check(rig: Rig) -> None:
    flags = f"{rig.files('small-qwen4')} {FLAGS} -c 16384"
    own, plain = rig.sublet(flags), rig.sublet(flags, {"SUBLET_STOCK_KERNELS": "1"})
    rig.attempt("kernels, Qwen4", lambda: rounding.kernels(own.healthy(), plain.healthy(), 32 if rig.on_cpu else 1))
    if rig.on_cpu:
        rig.say("only a card has Qwen4's kernels, and pages in host memory")
        return
    rig.attempt("forms, Qwen4", partial(kernel_forms, own))
    rig.attempt("pages in host memory", partial(host_pages, rig))
