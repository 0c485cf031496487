"""What the clients ask, and what came of it."""

import http.client
import json
import random
import time
from dataclasses import dataclass

import requests

from harness import Reply, Server, user
from harness.chat import Json, chat_body, events
from harness.pictures import noise
from harness.results import difference

# The tiny model's logprobs move by a few thousandths with the batch's shape, and by tenths with a pixel or a word.
NOISE = 0.03
WORDS = ["what", "is", "this", "and", "that", "ünï", "猫", "here", "why", "not"]
SYSTEM: Json = {"role": "system", "content": "Be brief, and be exact."}


@dataclass
class Turn:
    """One request, with the quiet server's reply to it."""

    body: Json
    expected: Reply
    # If set, the client closes its connection after this many seconds.
    leaves_after: float | None


@dataclass
class Outcome:
    """`kind` is right, left, failed (with a 503, an error event or a broken connection) or wrong."""

    turn: Turn
    kind: str
    detail: str = ""
    drafted: int = 0


def conversation(rng: random.Random, quiet: Server) -> list[Turn]:
    """One to three turns. Every picture is new, so each needs a lease."""
    messages = [SYSTEM] if rng.random() < 0.5 else []
    turns, with_pictures, seen = [], rng.random() < 0.75, 0
    for _ in range(rng.randint(1, 3)):
        count = rng.randint(0 if seen else 1, 3) if with_pictures else 0
        seen += count
        sizes = [(32 * rng.randint(1, 3), 32 * rng.randint(1, 3)) for _ in range(count)]
        pictures = [noise(rng.getrandbits(64), size) for size in sizes]
        messages = [*messages, user(*pictures, " ".join(rng.choices(WORDS, k=rng.randint(1, 6))))]
        length = rng.randint(2, 24)
        expected = quiet.chat(messages, max_tokens=length, cache_prompt=False)
        streaming = {"stream": True, "stream_options": {"include_usage": True}} if rng.random() < 0.5 else {}
        leaves_after = rng.random() ** 2 * 0.3 if rng.random() < 0.1 else None
        turns.append(Turn(chat_body(messages, max_tokens=length, **streaming), expected, leaves_after))
        messages = [*messages, {"role": "assistant", "content": expected.text[:20]}]
    return turns


def play(server: Server, turn: Turn) -> Outcome:
    """A request that gets no answer in the harness's time is a hang, and counts as wrong."""
    try:
        return ask(server, turn) if turn.leaves_after is None else leave(server, turn, turn.leaves_after)
    except (OSError, http.client.HTTPException) as error:
        hung = isinstance(error, requests.Timeout) or "timed out" in str(error)
        return Outcome(turn, "wrong" if hung else "failed", repr(error))


def leave(server: Server, turn: Turn, after: float) -> Outcome:
    client = http.client.HTTPConnection("127.0.0.1", server.port)
    try:
        client.request("POST", "/v1/chat/completions", json.dumps(turn.body), {"Content-Type": "application/json"})
        time.sleep(after)
    finally:
        client.close()
    return Outcome(turn, "left")


def ask(server: Server, turn: Turn) -> Outcome:
    with server.post("/v1/chat/completions", turn.body, stream=True) as response:
        if response.status_code != 200:
            return Outcome(turn, "failed" if response.status_code == 503 else "wrong", response.text)
        if turn.body.get("stream"):
            received = list(events(response))
            chunks = [chunk for chunk in received if isinstance(chunk, dict)]
            if errors := [chunk for chunk in chunks if "error" in chunk]:
                return Outcome(turn, "failed", json.dumps(errors))
            if received[-1:] != ["[DONE]"]:
                return Outcome(turn, "wrong", "the stream ended cleanly, with neither an error nor [DONE]")
            reply = Reply.of_chunks(chunks)
        else:
            reply = Reply.of(response.json())
    found = difference(reply, turn.expected, NOISE)
    return Outcome(turn, "wrong" if found else "right", found or "", reply.drafted)
