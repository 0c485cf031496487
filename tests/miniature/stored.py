"""A conversation of the miniature as a server has left it on disk. It pins the meaning of pages and states.

If that meaning has to change, raise `OWN_LAYOUT` in services/decoder/src/tiers.rs, so that users' folders are not
misread, and write the sample again: `cd tests && python -m miniature.stored`.
"""

import shutil

from harness import Server
from miniature import check

SAMPLE = check.FOLDER / "stored"
FLAGS = (
    *check.FLAGS,
    *("-c", "1024", "-np", "1", "-t", "1", "-ctk", "q4_0", "-ctv", "q4_0", "--ctx-checkpoints", "1"),
    *("--spec-draft-n-min", "3", "--spec-draft-n-max", "3"),
)
# The answer is in the picture, whose cells are all stored.
CASE = next(case for case in check.CASES if case["prompt_tokens"] > 300)
MESSAGES = CASE["request"]["messages"]

if __name__ == "__main__":
    shutil.rmtree(SAMPLE, ignore_errors=True)
    with Server(*FLAGS, "--slot-save-path", SAMPLE) as server:
        server.chat(MESSAGES, max_tokens=1)
