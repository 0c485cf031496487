"""A conversation of a very small Qwen4 as a server has left it on disk, in the manner of `miniature.stored`.

An entry serves only the same bytes of the model, so that is kept beside it. `cd tests && python -m models.stored_qwen4`
writes both again, which is right only after `OWN_LAYOUT` has been raised.
"""

import shutil
from dataclasses import replace
from pathlib import Path

from harness import Server, user
from models import qwen4

FOLDER = Path(__file__).with_name("stored-qwen4")
MODEL, SAMPLE = FOLDER / "model.gguf", FOLDER / "cache"
SHAPE = replace(qwen4.TINY, layers=4, vocab=320, kv_heads=1, index_heads=6, rows_per_head=50)
# With floats, no other processor's rounding makes the indexer choose other pools.
FLAGS = (
    *("-m", str(MODEL), "-c", "1024", "-np", "1", "-t", "1", "-fa", "off", "-ctk", "f32", "-ctv", "f32"),
    *("--ctx-checkpoints", "1", "--spec-draft-n-min", "3", "--spec-draft-n-max", "3"),
)
# Its checkpoint lies inside a page and inside a pool.
MESSAGES = [user(" ".join(str(number**3) for number in range(50)))]

if __name__ == "__main__":
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir()
    out = qwen4.begin_model(MODEL, SHAPE, with_head=True)
    qwen4.add_weights(out, SHAPE, draft_dims=7, gain=0.5)
    qwen4.add_ngrams(out, SHAPE, gain=0.5, hollow=False)
    out.close()
    with Server(*FLAGS, "--slot-save-path", SAMPLE) as server:
        server.chat(MESSAGES, max_tokens=1)
