"""The scripted model under real chat templates, and its replies in full."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import upstream
from harness.cache import cached
from harness.chat import Json
from harness.models import Model
from harness.server import Server
from models import scripted

QWEN, GEMMA = "Qwen3.5-4B.jinja", "google-gemma-4-31B-it.jinja"
RECIPE = hashlib.sha256(Path(scripted.__file__).read_bytes()).hexdigest()
CONTEXT = 32768


def template(name: str) -> Path:
    return upstream.llama_cpp() / "models/templates" / name


def flags(template_name: str) -> tuple[object, ...]:
    """The flags of a server with the scripted model and one of llama.cpp's copies of real templates."""
    model = Model(cached("models/scripted", RECIPE, scripted.write_scripted))
    sizes = ("-c", CONTEXT, "-np", 1, "-t", 1, "--image-max-tokens", 64)
    return (*model.flags, *sizes, "--chat-template-file", template(template_name))


def tool(name: str, **properties: Json) -> Json:
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "description": f"To {name}.", "parameters": parameters}}


PAINT = tool("paint", colour={"type": "string"}, coats={"type": "integer"})
SAND = tool("sand")


@dataclass
class Said:
    """What a reply said, in a form that is equal for a streamed one and a whole one."""

    content: str
    reasoning: str
    calls: list[tuple[str, str]]
    finish: str
    tokens: int

    @property
    def arguments(self) -> list[tuple[str, Any]]:
        return [(name, json.loads(arguments)) for name, arguments in self.calls]


def options(scripts: tuple[str, ...], think: bool = True, **fields: Any) -> Json:
    """The fields of a request that the model answers with these scripts."""
    steer = {"logit_bias": scripted.only(*scripts), "chat_template_kwargs": {"enable_thinking": think}}
    return {"logprobs": None, "max_tokens": 100} | steer | fields


def whole(server: Server, messages: str | list[Json], *scripts: str, **fields: Any) -> Said:
    reply = server.chat(messages, **options(scripts, **fields))
    message = reply.body["choices"][0]["message"]
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls") or []]
    reasoning = message.get("reasoning_content") or ""
    return Said(reply.text, reasoning, calls, reply.finish_reason, reply.usage["completion_tokens"])


def streamed(server: Server, messages: str | list[Json], *scripts: str, **fields: Any) -> Said:
    chunks = server.chunks(messages, **options(scripts, **fields))
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    deltas = [choice["delta"] for choice in choices]
    calls: dict[int, tuple[str, str]] = {}
    for piece in (piece for delta in deltas for piece in delta.get("tool_calls") or []):
        name, arguments = calls.get(piece["index"], ("", ""))
        function = piece["function"]
        calls[piece["index"]] = name + function.get("name", ""), arguments + function.get("arguments", "")
    content, reasoning = ("".join(delta.get(key) or "" for delta in deltas) for key in ("content", "reasoning_content"))
    tokens = chunks[-1]["usage"]["completion_tokens"]
    return Said(content, reasoning, list(calls.values()), choices[-1]["finish_reason"], tokens)


def say(server: Server, messages: str | list[Json], *scripts: str, **fields: Any) -> Said:
    """The reply, after checking that streaming does not change it."""
    said, again = whole(server, messages, *scripts, **fields), streamed(server, messages, *scripts, **fields)
    assert said == again, f"whole: {said}\nstreamed: {again}"
    return said


def rendered(server: Server, messages: list[Json], **fields: Any) -> str:
    response = server.post("/apply-template", {"messages": messages} | fields)
    assert response.status_code == 200, response.text
    return str(response.json()["prompt"])


def refusal(server: Server, messages: str | list[Json], **fields: Any) -> str:
    """The message of the 400 that a request gets."""
    response = server.try_chat(messages, **{"logprobs": None} | fields)
    assert response.status_code == 400, response.text
    return str(response.json()["error"]["message"])
