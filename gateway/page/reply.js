// Asking for a reply: the page is a client of /v1/chat/completions like any other.

import { part } from "./attachments.js";
import { Away, call, server } from "./server.js";

function message({ role, text, files, reasoning }) {
  if (role === "user") return { role, content: [...files.map(part), { type: "text", text }] };
  return { role, content: text, reasoning_content: reasoning || undefined };
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value } = await reader.read().catch(() => ({}));
    if (value === undefined) throw new Away();
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const data of lines.filter((line) => line.startsWith("data:")).map((line) => line.slice(5).trim())) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

/** Streams the answer to `turns` into `reply`, and yields whenever that has grown. */
export async function* answer(system, turns, reply, signal) {
  const messages = [...(system.trim() ? [{ role: "system", content: system }] : []), ...turns.map(message)];
  const request = { model: server.model, messages, stream: true, timings_per_token: true };
  for await (const { choices, timings } of chunks(await call("v1/chat/completions", request, signal))) {
    reply.text += choices[0]?.delta.content ?? "";
    reply.reasoning += choices[0]?.delta.reasoning_content ?? "";
    reply.ending ??= choices[0]?.finish_reason;
    Object.assign(reply, { model: request.model, timings: timings ?? reply.timings });
    yield;
  }
}
