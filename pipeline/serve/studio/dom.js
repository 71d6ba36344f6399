// Small helpers for the page. Whatever users or the server say goes in as text, never as markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** Screen readers announce every write to a status, so the same text is not written again. */
export function setText(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
}

/** A button that is really disabled would lose the keyboard's focus, so it only says that it is. */
export const setEnabled = (id, isEnabled) => byId(id).setAttribute("aria-disabled", !isEnabled);

export function onPress(id, action) {
  byId(id).onclick = () => byId(id).getAttribute("aria-disabled") !== "true" && action();
}

const focusFirstSource = () => document.querySelector(".source:not([hidden])")?.focus();

/** If the focus is in what disappears, it moves to the first source. */
export function setShown(id, isShown) {
  const hadFocus = byId(id).contains(document.activeElement);
  byId(id).hidden = !isShown;
  if (hadFocus && !isShown) focusFirstSource();
}

export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1);

export function notice(text, isProblem = false) {
  setText("notice", text);
  byId("notice").className = isProblem ? "problem" : "";
}

export function download(blob, name) {
  const href = URL.createObjectURL(blob);
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
}

/** As 1:02.5. */
export function clock(seconds) {
  const tenths = Math.round(seconds * 10);
  return `${Math.floor(tenths / 600)}:${((tenths % 600) / 10).toFixed(1).padStart(4, "0")}`;
}
