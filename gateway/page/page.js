// Building elements, and wording figures.

export const byId = (id) => document.getElementById(id);

/** Strings among the children become text, never markup. */
export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

/** The second click of a double click does nothing. */
export function button(label, act) {
  const made = Object.assign(element("button", "", label), { type: "button" });
  made.addEventListener("click", (event) => event.detail < 2 && act());
  return made;
}

/** Gives a `select` these values with their labels. An open menu stays open if nothing has changed. */
export function offer(select, choices, chosen) {
  const options = choices.map(([value, label]) => new Option(label, value));
  const isSame = options.length === select.length && options.every((it, index) => it.isEqualNode(select[index]));
  if (!isSame) select.replaceChildren(...options);
  if (select.value !== chosen) select.value = chosen;
}

/** Enter calls `act`, and Shift+Enter breaks the line. */
export function onEnter(box, act) {
  box.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    act();
  });
}

export function duration(ms) {
  return ms < 1000 ? `${ms.toFixed(ms < 10 ? 1 : 0)} ms` : `${(ms / 1000).toFixed(1)} s`;
}
