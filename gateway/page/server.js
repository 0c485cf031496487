// The server as the page knows it: the key, the chosen model, and whether it answers.

import { byId, offer } from "./page.js";

const POLL_MS = 250;
/** How often the page asks for the models, and for a server that does not answer. */
const RETRY_MS = 1000;
const PATIENCE_MS = 10_000;

/** Sends `activity` for each poll, `silence` in its place, and `back` when the server answers again. */
export const server = Object.assign(new EventTarget(), {
  model: localStorage.getItem("model") ?? undefined,
  /** As `/props` has them. Nothing is known of a model that has not been loaded. */
  modalities: null,
});

export class Away extends Error {
  message = "The server is away.";
}

/** A response that is OK. Otherwise it throws the server's own message. With a `body` it is a POST. */
export async function call(path, body, signal = AbortSignal.timeout(PATIENCE_MS)) {
  const key = sessionStorage.getItem("key");
  // A header holds bytes, one for each character.
  const headers = key ? { authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` } : {};
  if (body) headers["content-type"] = "application/json";
  const request = { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), signal };
  const response = await fetch(path, request).catch(() => Promise.reject(new Away()));
  if (response.ok) return response;
  if (response.status === 401) {
    byId("unlock").hidden = false;
    byId("refused").hidden = !key;
    throw new Error("The server needs an API key.");
  }
  const message = (await response.json().catch(() => null))?.error?.message;
  // A proxy answers for a server that it cannot reach.
  throw !message && response.status >= 502 ? new Away() : new Error(message ?? `The server answered ${response.status}.`);
}

async function get(path) {
  return (await call(path)).json().catch(() => Promise.reject(new Away()));
}

/** Looking at a model must not load it. */
const aboutModel = (path) => get(`${path}?${new URLSearchParams({ model: server.model, autoload: false })}`);

/** Throws unless the chosen model is loaded. Only a router's models have a `status`. */
async function listModels() {
  const models = (await get("models")).data;
  const isLoaded = ({ status }) => !status || ["loaded", "sleeping"].includes(status.value);
  const chosen = models.find(({ id }) => id === server.model) ?? models.find(isLoaded) ?? models[0];
  if (!chosen) throw new Error("The server has no model.");
  server.model = chosen.id;
  const label = ({ id, status }) => (status ? `${id} (${status.value})` : id);
  offer(byId("model"), models.map((model) => [model.id, label(model)]), chosen.id);
  byId("model").hidden = models.length < 2;
  byId("name").textContent = models.length < 2 ? chosen.id : "";
  server.modalities = isLoaded(chosen) ? (await aboutModel("props")).modalities : null;
  if (!isLoaded(chosen)) throw new Error(`${chosen.id} is ${chosen.status.value}. A message loads it.`);
}

const tell = (type, detail) => server.dispatchEvent(new CustomEvent(type, { detail }));
let [listed, isAnswering, timer, round] = [-Infinity, false, 0, 0];

async function poll() {
  const mine = ++round;
  clearTimeout(timer);
  let activity, complaint;
  try {
    if (!isAnswering || performance.now() - listed > RETRY_MS) {
      await listModels();
      listed = performance.now();
    }
    activity = await aboutModel("ui/activity");
  } catch (failure) {
    complaint = failure instanceof Away ? `${failure.message} The page goes on when it is back.` : failure.message;
  }
  if (mine !== round) return;
  byId("state").textContent = complaint ?? "";
  if (activity && !isAnswering) tell("back");
  isAnswering = Boolean(activity);
  tell(activity ? "activity" : "silence", activity);
  // A key that was refused is not tried again.
  if (byId("unlock").hidden) timer = setTimeout(poll, activity ? POLL_MS : RETRY_MS);
}

byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", byId("key").value.trim());
  byId("key").value = "";
  byId("unlock").hidden = true;
  poll().then(() => byId(byId("unlock").hidden ? "text" : "key").focus());
});

byId("model").addEventListener("change", ({ target }) => {
  localStorage.setItem("model", (server.model = target.value));
  [server.modalities, isAnswering] = [null, false];
  tell("silence");
  poll();
});

addEventListener("DOMContentLoaded", poll);
