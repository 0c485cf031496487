// The chat: a client of /v1/chat/completions like any other.

import { byId, call, duration, element } from "./page.js";

const [turns, text, attached, error] = ["turns", "text", "attached", "error"].map(byId);
let history = [];
/** Cancels the reply under way. */
let running = null;

function complain(message) {
  error.textContent = message;
  error.hidden = !message;
}

function picture(url) {
  return Object.assign(new Image(), { src: url, alt: "A picture" });
}

function attach(url) {
  const button = Object.assign(element("button", "", picture(url)), { type: "button", title: "Remove" });
  button.addEventListener("click", () => button.remove());
  attached.append(button);
}

async function attachFiles(files) {
  for (const file of [...files]) {
    const reader = new FileReader();
    reader.readAsDataURL(file);
    await new Promise((done) => reader.addEventListener("loadend", done));
    if (reader.error) complain(`${file.name} cannot be read: ${reader.error.message}`);
    else attach(reader.result);
  }
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const data of lines.filter((line) => line.startsWith("data:")).map((line) => line.slice(5).trim())) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("the connection closed before the reply ended");
}

function figures(timings) {
  const shown = [`${timings.predicted_n} tokens at ${timings.predicted_per_second.toFixed(1)}/s`];
  shown.push(`first token ${duration(timings.prompt_ms)}`);
  if (timings.cache_n) shown.push(`${timings.cache_n} prompt tokens cached`);
  if (timings.lease_out_ms) shown.push(`swap ${duration(timings.lease_in_ms + timings.lease_out_ms)}`);
  if (timings.encode_ms) shown.push(`encoding ${duration(timings.encode_ms)}`);
  if (timings.draft_n) shown.push(`${timings.draft_n_accepted} of ${timings.draft_n} drafted accepted`);
  return shown.join(" · ");
}

/** Streams the answer to `messages` into `article` and `reply`. */
async function answer(messages, article, reply) {
  const thinking = Object.assign(element("details", "", element("summary", "", "Thinking")), { hidden: true });
  const [content, note] = [element("p", "content"), element("p", "note", "…")];
  article.append(thinking, content, note);
  const response = await call("v1/chat/completions", {
    method: "POST",
    headers: { "content-type": "application/json" },
    body: JSON.stringify({ messages, stream: true, timings_per_token: true }),
    signal: running.signal,
  });
  for await (const chunk of chunks(response)) {
    const atEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
    const delta = chunk.choices[0]?.delta ?? {};
    if (delta.reasoning_content) {
      thinking.hidden = false;
      thinking.append(delta.reasoning_content);
      reply.reasoning_content = (reply.reasoning_content ?? "") + delta.reasoning_content;
    }
    content.append((reply.content ? delta.content : delta.content?.trimStart()) ?? "");
    reply.content += delta.content ?? "";
    if (chunk.timings) note.textContent = figures(chunk.timings);
    if (atEnd) turns.scrollTop = turns.scrollHeight;
  }
}

function setRunning(controller) {
  running = controller;
  byId("stop").hidden = !running;
  byId("send").hidden = Boolean(running);
}

async function send() {
  const [words, urls] = [text.value, [...attached.querySelectorAll("img")].map((image) => image.src)];
  if (running || (!words.trim() && !urls.length)) return;
  const parts = urls.map((url) => ({ type: "image_url", image_url: { url } }));
  const question = { role: "user", content: [...parts, { type: "text", text: words }] };
  const [reply, conversation] = [{ role: "assistant", content: "" }, history];
  const articles = [element("article", "user", ...urls.map(picture), words), element("article", "assistant")];
  turns.append(...articles);
  turns.scrollTop = turns.scrollHeight;
  text.value = "";
  attached.replaceChildren();
  complain("");
  setRunning(new AbortController());
  try {
    await answer([...conversation, question], articles[1], reply);
    conversation.push(question, reply);
  } catch (failure) {
    if (running.signal.aborted) {
      conversation.push(question, reply);
    } else {
      // Kept in the history, a refused turn would have every later one refused too.
      articles.forEach((article) => article.remove());
      text.value = words + text.value;
      urls.forEach(attach);
      complain(failure.message);
    }
  }
  setRunning(null);
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});
text.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
});
byId("stop").addEventListener("click", () => running.abort());
byId("clear").addEventListener("click", () => {
  running?.abort();
  history = [];
  turns.replaceChildren();
  complain("");
});
byId("attach").addEventListener("click", () => byId("files").click());
byId("files").addEventListener("change", ({ target }) => {
  attachFiles(target.files);
  target.value = "";
});
for (const [name, source] of [["paste", "clipboardData"], ["drop", "dataTransfer"]]) {
  document.addEventListener(name, (event) => {
    if (!event[source].files.length) return;
    event.preventDefault();
    attachFiles(event[source].files);
  });
}
document.addEventListener("dragover", (event) => event.preventDefault());
