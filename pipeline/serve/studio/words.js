// Captions and other events.

import { byId, clock, element } from "./dom.js";

const MOST_LIVE_EVENTS = 200;

const isListed = ({ type, text }) => type !== "partial" && (type !== "final" || text);
const wordsOf = ({ type, text = "" }) => (type === "final" ? text : `${type.replace("_", " ")} ${text}`);

/** The first `settled` letters will not change. */
export function showCaption({ text = "", settled } = {}) {
  const letters = [...text];
  byId("settled").textContent = letters.slice(0, settled).join("");
  byId("unsettled").textContent = letters.slice(settled ?? letters.length).join("");
}

export function clearWords() {
  showCaption();
  byId("events").replaceChildren();
}

/** For a live run, where the newest is on top. */
export function addEvent(event) {
  if (["partial", "final"].includes(event.type)) showCaption(event);
  if (!isListed(event)) return;
  const list = byId("events");
  list.prepend(element("li", {}, element("time", {}, clock(event.start)), wordsOf(event)));
  list.children[MOST_LIVE_EVENTS]?.remove();
}

/** For a file, where each time is a button that goes there. */
export function listEvents(events, seek) {
  clearWords();
  for (const event of events.filter(isListed)) {
    const time = clock(event.start);
    const button = element("button", { ariaLabel: `Go to ${time}`, onclick: () => seek(event.start) }, time);
    byId("events").append(element("li", {}, button, wordsOf(event)));
  }
}
