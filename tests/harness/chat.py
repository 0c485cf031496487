"""Chat completions as tests write and read them."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import requests
from PIL import Image

from harness.pictures import data_url

Json = dict[str, Any]


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def picture_part(picture: Image.Image | bytes) -> Json:
    return {"type": "image_url", "image_url": {"url": data_url(picture)}}


def user(*parts: str | Image.Image | bytes) -> Json:
    """A user's message: strings are text, and the rest are pictures."""
    return {"role": "user", "content": [text_part(p) if isinstance(p, str) else picture_part(p) for p in parts]}


def chat_body(messages: str | list[Json], **fields: Any) -> Json:
    """A short, greedy request with logprobs. A field set to None is left out."""
    body = {
        "messages": [user(messages)] if isinstance(messages, str) else messages,
        "temperature": 0,
        "max_tokens": 12,
        "logprobs": True,
        "top_logprobs": 3,
    } | fields
    if not body["logprobs"] and "top_logprobs" not in fields:
        del body["top_logprobs"]
    return {name: value for name, value in body.items() if value is not None}


def events(response: requests.Response) -> Iterator[Json | str]:
    """The data of each server-sent event as it arrives: an object, or the text `[DONE]`."""
    for line in response.iter_lines(chunk_size=None):
        if line.startswith(b"data:"):
            data = line.removeprefix(b"data:").strip().decode()
            yield data if data == "[DONE]" else json.loads(data)


@dataclass
class Reply:
    """The first choice of a completion. `body` is the whole of it, or the last chunk of a stream."""

    text: str
    finish_reason: str
    logprobs: list[Json]
    usage: Json
    timings: Json
    body: Json

    @classmethod
    def of(cls, body: Json) -> "Reply":
        choice = body["choices"][0]
        logprobs = (choice.get("logprobs") or {}).get("content") or []
        text = choice["message"].get("content") or ""
        return cls(text, choice["finish_reason"], logprobs, body["usage"], body["timings"], body)

    @classmethod
    def of_chunks(cls, chunks: list[Json]) -> "Reply":
        choices = [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == 0]
        text = "".join(choice["delta"].get("content") or "" for choice in choices)
        logprobs = [entry for choice in choices for entry in (choice.get("logprobs") or {}).get("content") or []]
        last = chunks[-1]
        return cls(text, choices[-1]["finish_reason"], logprobs, last["usage"], last["timings"], last)

    @property
    def message(self) -> Json:
        """The reply as the next request's history."""
        return {"role": "assistant", "content": self.text}

    @property
    def drafted(self) -> int:
        return int(self.timings.get("draft_n", 0))

    @property
    def accepted(self) -> int:
        return int(self.timings.get("draft_n_accepted", 0))
