"""What the end-to-end tests share: models, real servers, clients, pictures and comparisons."""

from harness.chat import Reply, picture_part, text_part, user
from harness.results import differs, same_result
from harness.server import Server, run_sublet, wait_until

__all__ = ["Reply", "Server", "differs", "picture_part", "run_sublet", "same_result", "text_part", "user", "wait_until"]
