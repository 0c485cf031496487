// The panels beside the chat. They show the whole server's work, whoever asked for it.

import { byId, duration, element } from "./page.js";
import { server } from "./server.js";

const WINDOW_MS = 30_000;
const TENANTS = { target: "Model", drafter: "Draft head", encoder: "Vision encoder" };
const OWNERS = {
  weights: "Weights",
  cache: "KV cache",
  draft_cache: "Draft cache",
  arena: "Arena",
  encoder: "Encoder's own",
  contexts: "CUDA contexts",
  pools: "CUDA pools",
};

/** Each tenant's total seconds in the arena, at each poll within the window. */
let samples = [];

const percent = (share) => `${100 * share}%`;
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);

function size(bytes) {
  const mib = bytes / 2 ** 20;
  return mib < 1024 ? `${mib.toFixed(mib < 10 ? 1 : 0)} MiB` : `${(mib / 1024).toFixed(1)} GiB`;
}

function block(className, style) {
  const made = element("div", className);
  Object.assign(made.style, style);
  return made;
}

function showMemory({ card, owners, tenants, available }) {
  const total = sum(Object.values(owners));
  const present = Object.keys(OWNERS).filter((owner) => owners[owner]);
  byId("device").textContent = card ? `VRAM of ${card}` : "RAM (running on the CPU)";
  byId("total").textContent = `${size(total)} planned of ${size(available)}`;
  byId("memory").replaceChildren(...present.map((owner) => block(owner, { width: percent(owners[owner] / total) })));
  byId("owners").replaceChildren(
    ...present.map((owner) => element("li", owner, OWNERS[owner], element("small", "", size(owners[owner])))),
  );
  byId("needs").replaceChildren(
    ...Object.entries(tenants.cache ? { ...TENANTS, cache: "Lent KV cache" } : TENANTS).flatMap(([tenant, name]) => [
      element("span", "", name),
      element("div", "bar", block(tenant, { width: percent(tenants[tenant] / owners.arena) })),
      element("small", "", tenants[tenant] ? size(tenants[tenant]) : "none"),
    ]),
  );
  const apart = sum(Object.values(tenants));
  byId("saving").textContent = apart > owners.arena ? `${size(apart)} side by side, ${size(owners.arena)} in turns.` : "";
}

/** Tenants change every few milliseconds, so a block's height is the share of one poll's time. */
function showTimeline(seconds) {
  const now = performance.now();
  samples = [...samples.filter(({ at }) => now - at < WINDOW_MS), { at: now, seconds }];
  const blocks = (tenant) =>
    samples.slice(1).flatMap((sample, index) => {
      const [before, span] = [samples[index], sample.at - samples[index].at];
      const share = (1000 * (sample.seconds[tenant] - before.seconds[tenant])) / span;
      const place = { right: percent((now - sample.at) / WINDOW_MS), width: percent(span / WINDOW_MS) };
      return share > 0 ? [block(tenant, { ...place, height: percent(Math.min(share, 1)) })] : [];
    });
  byId("timeline").replaceChildren(
    ...Object.entries(TENANTS).flatMap(([tenant, name]) => [
      element("span", "", name),
      element("div", "bar", ...blocks(tenant)),
    ]),
  );
}

function showSwaps({ count, seconds }) {
  const swaps = count === 1 ? "1 swap" : `${count} swaps`;
  byId("swaps").textContent = count ? `${swaps}, ${duration((1000 * seconds) / count)} on average.` : "No swap yet.";
}

function showDrafts({ longest, tokens, accepted }) {
  byId("accepted").style.width = percent(tokens && accepted / tokens);
  byId("acceptance").textContent = tokens ? `${Math.round((100 * accepted) / tokens)}%` : "";
  byId("drafts").textContent = longest ? `${accepted} of ${tokens} drafted tokens.` : "This server does not draft.";
}

function showCache(cache) {
  const { used, shared, total } = cache ?? { used: 0, shared: 0, total: 1 };
  const tokens = (count) => count.toLocaleString("en");
  byId("used").style.width = percent(used / total);
  byId("fill").textContent = cache ? `${tokens(used)} of ${tokens(total)} tokens in use` : "asleep";
  byId("shared").textContent = shared ? `Shared prefixes save ${tokens(shared)} tokens.` : "No prefix is shared now.";
}

function showLeases(leases) {
  const row = ({ number, seconds, is_held }) =>
    element("li", is_held ? "held" : "", `Lease ${number}: ${is_held ? "held for " : ""}${duration(1000 * seconds)}`);
  byId("leases").replaceChildren(...leases.toReversed().map(row));
}

server.addEventListener("activity", ({ detail: activity }) => {
  byId("panels").hidden = false;
  showMemory(activity.memory);
  showCache(activity.cache);
  showTimeline(activity.arena_seconds);
  showLeases(activity.leases);
  showSwaps(activity.swaps);
  showDrafts(activity.drafts);
});

server.addEventListener("silence", () => {
  byId("panels").hidden = true;
  samples = [];
});
