// The open chat, and what the user can do with it.

import * as attachments from "./attachments.js";
import { button, byId, offer, onEnter } from "./page.js";
import { answer } from "./reply.js";
import { server } from "./server.js";
import * as store from "./store.js";
import { viewOf } from "./turns.js";

/** A reply under way is stored this often. */
const SAVE_MS = 1000;
const [text, system, error] = ["text", "system", "error"].map(byId);

const newChat = (system) => ({ id: store.newId(), updated: Date.now(), system, turns: [], draft: { text: "", files: [] } });
const newReply = (text) => ({ role: "assistant", text, reasoning: "", html: "", rendered: 0 });
const isBlank = ({ turns, draft }) => !turns.length && !draft.text && !draft.files.length;

let chat = newChat("");
let views = new Map();
/** The reply under way, and the controller that stops it. */
let running = null;
/** Settles when the files that are being read have been attached or refused. */
let attaching = Promise.resolve();
/** When this tab stored the chat, or 0 if another tab has done so since. */
let saved = 0;

function complain(message) {
  error.textContent = message;
  error.hidden = !message;
}

const storeFailed = (failure) => complain(`The browser cannot keep this chat: ${failure?.message || failure?.name}`);

function save() {
  saved = Date.now();
  return (isBlank(chat) && !chat.system ? store.remove(chat.id) : store.save(chat)).catch(storeFailed);
}

async function showChats() {
  const stored = await store.list().catch(() => []);
  const title = ({ turns, draft }) => (turns[0] ?? draft).text.trim().slice(0, 60) || (turns[0] ? "Files" : "Untitled");
  const chats = [chat, ...stored.filter(({ id }) => id !== chat.id)].sort((a, b) => b.updated - a.updated);
  offer(byId("chats"), chats.map((chat) => [chat.id, title(chat)]), chat.id);
}

function showDraft() {
  text.value = chat.draft.text;
  const removable = (file) => {
    const remove = () => {
      chat.draft.files = chat.draft.files.filter((other) => other !== file);
      showDraft();
      save();
      text.focus();
    };
    return Object.assign(button(attachments.thumbnail(file), remove), { title: `Remove ${file.name}` });
  };
  byId("attached").replaceChildren(...chat.draft.files.map(removable));
}

function showTurns() {
  const actions = { edit, regenerate, rendered: () => !running && saved && save() };
  const before = views;
  views = new Map(chat.turns.map((turn) => [turn, before.get(turn) ?? viewOf(turn, actions)]));
  before.forEach((view, turn) => views.has(turn) || view.article.remove());
  [...views.values()].forEach(({ article }, index) => {
    if (!article.isConnected) byId("turns").insertBefore(article, byId("turns").children[index] ?? null);
  });
  views.forEach((view, turn) => view.update(turn === running?.reply));
  byId("stop").hidden = !running;
  byId("turns").ariaBusy = byId("send").ariaDisabled = Boolean(running);
}

function open(next) {
  if (next !== chat) [chat, saved] = [next, 0];
  sessionStorage.setItem("chat", chat.id);
  system.value = chat.system;
  showDraft();
  showTurns();
  showChats();
  byId("turns").scrollTop = byId("turns").scrollHeight;
}

function stop() {
  if (!running) return;
  running.reply.ending ??= "stopped";
  running.controller.abort();
  running = null;
  showTurns();
  save();
}

/** Leaves the open chat for `next`. One in which nothing was written is not kept. */
function leaveFor(next) {
  stop();
  if (isBlank(chat)) store.remove(chat.id).catch(storeFailed);
  complain("");
  open(next);
  if (next.system) save();
}

/** Makes `turns` the chat, and answers it. If not a word comes, the chat is as it was, and the result is false. */
async function ask(turns) {
  const [before, reply, controller] = [chat.turns, newReply(""), new AbortController()];
  running = { reply, controller };
  Object.assign(chat, { turns: [...turns, reply], updated: Date.now() });
  complain("");
  open(chat);
  save();
  text.focus();
  try {
    for await (const _ of answer(chat.system, turns, reply, controller.signal)) {
      if (controller.signal.aborted) break;
      views.get(reply).update(true);
      if (Date.now() - saved > SAVE_MS) save();
    }
  } catch (failure) {
    reply.failure = failure.message;
  }
  if (controller.signal.aborted) return true;
  const isAnswered = Boolean(reply.ending || reply.text || reply.reasoning);
  if (!isAnswered) {
    // Kept in the chat, a refused turn would have every later one refused too.
    chat.turns = before;
    complain(reply.failure);
  }
  running = null;
  if (document.activeElement === byId("stop")) text.focus();
  showTurns();
  save();
  return isAnswered;
}

async function send() {
  await attaching;
  text.focus();
  const { draft } = chat;
  if (running || (!draft.text.trim() && !draft.files.length)) return;
  chat.draft = { text: "", files: [] };
  if (await ask([...chat.turns, { role: "user", ...draft }])) return;
  chat.draft = { text: draft.text + chat.draft.text, files: [...draft.files, ...chat.draft.files] };
  showDraft();
  save();
}

const mayDropFrom = (index) => index >= chat.turns.length || confirm("This drops the later turns of the chat.");

function regenerate(turn) {
  const index = chat.turns.indexOf(turn);
  if (!running && mayDropFrom(index + 1)) ask(chat.turns.slice(0, index));
}

/** An edited question is answered anew. An edited reply only changes what the model is told it said. */
async function edit(turn, words) {
  const index = chat.turns.indexOf(turn);
  if (running) return;
  if (turn.role === "assistant") {
    chat.turns = chat.turns.with(index, { ...newReply(words), ending: "edited" });
    showTurns();
    save();
    text.focus();
  } else if (mayDropFrom(index + 2) && !(await ask([...chat.turns.slice(0, index), { ...turn, text: words }]))) {
    views.get(turn).edit(words);
  }
}

function attach(list) {
  const files = [...list];
  attaching = attaching.then(async () => {
    const results = await Promise.allSettled(files.map((file) => attachments.read(file, server.modalities)));
    chat.draft.files.push(...results.flatMap(({ value }) => value ?? []));
    complain(results.flatMap(({ reason }) => reason?.message ?? []).join("\n"));
    showDraft();
    save();
    text.focus();
  });
}

onEnter(text, send);
byId("send").addEventListener("click", ({ detail }) => (detail < 2 ? send() : text.focus()));
byId("stop").addEventListener("click", () => {
  stop();
  text.focus();
});
text.addEventListener("keydown", ({ key, isComposing }) => key === "Escape" && !isComposing && stop());
text.addEventListener("input", () => {
  chat.draft.text = text.value;
  save();
});
system.addEventListener("input", () => {
  chat.system = system.value;
  save();
});
byId("clear").addEventListener("click", () => {
  leaveFor(newChat(chat.system));
  text.focus();
});
byId("delete").addEventListener("click", () => {
  if (isBlank(chat) || confirm("This deletes the chat and its files from the browser.")) {
    stop();
    store.remove(chat.id).catch(storeFailed);
    leaveFor(newChat(""));
  }
  text.focus();
});
byId("chats").addEventListener("change", ({ target }) => {
  store.load(target.value).then((next) => leaveFor(next ?? newChat("")), storeFailed);
});

byId("attach").addEventListener("click", () => byId("files").click());
byId("files").addEventListener("change", ({ target }) => {
  attach(target.files);
  target.value = "";
});
for (const [name, source] of [["paste", "clipboardData"], ["drop", "dataTransfer"]]) {
  document.addEventListener(name, (event) => {
    if (!event[source].files.length) return;
    event.preventDefault();
    attach(event[source].files);
  });
}
document.addEventListener("dragover", (event) => event.preventDefault());

server.addEventListener("back", showTurns);
for (const name of ["activity", "silence"]) {
  server.addEventListener(name, () => {
    byId("files").accept = attachments.accept(server.modalities);
    text.placeholder = `Ask something. Paste or drop ${attachments.inWords(server.modalities)}.`;
  });
}

store.otherTabs.addEventListener("message", async ({ data: id }) => {
  const changed = id === chat.id && (await store.load(id));
  if (id === chat.id && !running) open(changed ?? newChat(""));
  else showChats();
});

try {
  const id = sessionStorage.getItem("chat") ?? (await store.list())[0]?.id;
  const last = id && (await store.load(id));
  // The user may have begun to type.
  open(last && isBlank(chat) ? last : chat);
} catch (failure) {
  storeFailed(failure);
}
byId("instructions").open ||= Boolean(chat.system);
