// How a turn looks. The gateway renders a reply's Markdown, and the turn keeps the HTML for when the server is away.

import { thumbnail } from "./attachments.js";
import { button, byId, duration, element, onEnter } from "./page.js";
import { call } from "./server.js";

/** A growing reply is rendered again after this long, and a millisecond more for each 100 characters. */
const RENDER_MS = 50;
const ENDINGS = {
  length: "Cut off: it reached the token limit or the end of the context.",
  stopped: "Stopped.",
  edited: "Edited.",
};

function figures(timings) {
  const shown = [`${timings.predicted_n} tokens at ${timings.predicted_per_second.toFixed(1)}/s`];
  shown.push(`first token ${duration(timings.prompt_ms)}`);
  if (timings.cache_n) shown.push(`${timings.cache_n} prompt tokens cached`);
  if (timings.lease_out_ms) shown.push(`swap ${duration(timings.lease_in_ms + timings.lease_out_ms)}`);
  if (timings.encode_ms) shown.push(`encoding ${duration(timings.encode_ms)}`);
  if (timings.draft_n) shown.push(`${timings.draft_n_accepted} of ${timings.draft_n} drafted accepted`);
  return shown;
}

function copyButton(code) {
  const copy = button("Copy", () => {
    // `navigator.clipboard` is absent on plain HTTP.
    getSelection().selectAllChildren(code);
    if (!document.execCommand("copy")) return;
    getSelection().empty();
    copy.textContent = "Copied";
    setTimeout(() => (copy.textContent = "Copy"), 1500);
  });
  return copy;
}

/** `html` is the gateway's, in which the model's own HTML is text. */
function blocksOf(html) {
  const { content } = Object.assign(document.createElement("template"), { innerHTML: html });
  for (const link of content.querySelectorAll("a")) {
    Object.assign(link, { target: "_blank", rel: "noreferrer", title: link.getAttribute("href") });
    if (!link.textContent) link.textContent = link.title;
  }
  for (const code of content.querySelectorAll("pre > code")) code.after(copyButton(code));
  return [...content.children];
}

/** Keeps the end of the chat in view while `change` runs, unless the user has scrolled away from it. */
function following(change) {
  const turns = byId("turns");
  const atEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
  change();
  if (atEnd) turns.scrollTop = turns.scrollHeight;
}

class TurnView {
  /** `actions` has `edit(turn, text)`, `regenerate(turn)` and `rendered()`. */
  constructor(turn, actions) {
    Object.assign(this, { turn, actions, article: element("article", turn.role), content: element("div", "content") });
    this.buttons = element("div", "actions", button("Edit", () => this.edit(turn.text)));
  }

  edit(text) {
    const box = Object.assign(element("textarea", ""), { value: text, rows: 4, ariaLabel: "Edited text" });
    const close = () => {
      editor.remove();
      byId("text").focus();
    };
    const save = () => (box.value.trim() || this.turn.files?.length) && this.actions.edit(this.turn, box.value);
    const editor = element("div", "editor", box, button("Save", save), button("Cancel", close));
    onEnter(box, save);
    box.addEventListener("keydown", ({ key }) => key === "Escape" && close());
    this.content.after(editor);
    box.focus();
  }
}

class QuestionView extends TurnView {
  constructor(turn, actions) {
    super(turn, actions);
    this.content.append(turn.text);
    this.article.append(...turn.files.map(thumbnail), this.content, this.buttons);
  }

  update() {}
}

class ReplyView extends TurnView {
  thought = new Text();
  thinking = element("details", "", element("summary", "", "Thinking"), this.thought);
  ending = element("p", "ending");
  note = element("p", "note");
  again = button("", () => this.actions.regenerate(this.turn));
  isRendering = false;

  constructor(turn, actions) {
    super(turn, actions);
    this.buttons.append(this.again);
    this.article.append(this.thinking, this.content, this.ending, this.note, this.buttons);
    this.showContent();
  }

  /** A reply that is not running and has no ending was left by a page that closed. */
  update(isRunning) {
    const { reasoning, ending, failure, model, timings } = this.turn;
    const isBroken = !isRunning && !ending;
    following(() => {
      this.thinking.hidden = !reasoning;
      this.thought.appendData(reasoning.slice(this.thought.length));
      this.ending.textContent = isBroken ? `Interrupted. ${failure ?? "The page was closed."}` : (ENDINGS[ending] ?? "");
      this.note.textContent = timings ? [model ?? [], figures(timings)].flat().join(" · ") : isRunning ? "…" : "";
      this.again.textContent = isBroken ? "Retry" : "Regenerate";
    });
    this.render();
  }

  /** What has not been rendered follows as plain text. Blocks that are unchanged stay, and so does a selection in them. */
  showContent(rest = this.turn.text.slice(this.turn.rendered)) {
    const blocks = [...blocksOf(this.turn.html), ...(rest ? [element("p", "plain", rest)] : [])];
    const shown = [...this.content.children];
    const differs = shown.findIndex((block, index) => !block.isEqualNode(blocks[index] ?? null));
    const kept = differs < 0 ? shown.length : differs;
    shown.slice(kept).forEach((block) => block.remove());
    this.content.append(...blocks.slice(kept));
  }

  async render() {
    if (this.isRendering) return;
    this.isRendering = true;
    while (this.turn.rendered < this.turn.text.length && this.article.isConnected) {
      const { text } = this.turn;
      const { html } = await call("ui/markdown", { text }).then((response) => response.json()).catch(() => ({}));
      if (html !== undefined) Object.assign(this.turn, { html, rendered: text.length });
      following(() => this.showContent(html === undefined ? undefined : ""));
      if (html !== undefined) this.actions.rendered();
      await new Promise((resolve) => setTimeout(resolve, RENDER_MS + text.length / 100));
      if (html === undefined && text === this.turn.text) break;
    }
    this.isRendering = false;
  }
}

export const viewOf = (turn, actions) => new (turn.role === "user" ? QuestionView : ReplyView)(turn, actions);
