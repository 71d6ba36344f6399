// Sliders and captions. All that the server says goes in as text, never as markup.

const MOST_EVENTS = 200;

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function inputFor({ type, value, minimum, maximum }) {
  if (type === "boolean") return element("input", { type: "checkbox", checked: value });
  if (type === "string") return element("input", { type: "text", value });
  const reach = Math.max(2 * Math.abs(value), 1);
  const [min, max] = [minimum ?? value - reach, maximum ?? value + reach];
  const step = type === "integer" ? 1 : 10 ** Math.floor(Math.log10((max - min) / 100));
  return element("input", { type: "range", min, max, step, value });
}

export class Controls {
  /** What the user has moved, which later streams start from. */
  chosen = new Map();

  show(links) {
    const rows = links.flatMap((link) =>
      Object.entries(link.ready.parameters).map(([name, parameter]) => this.row(link, name, parameter)));
    byId("controls").replaceChildren(...rows);
    byId("tuning").hidden = !rows.length;
  }

  row(link, name, parameter) {
    const input = inputFor({ ...parameter, value: this.chosen.get(name) ?? parameter.value });
    const shown = element("output", { textContent: input.type === "range" ? input.value : "" });
    const send = () => {
      const value = { checkbox: input.checked, range: input.valueAsNumber, text: input.value }[input.type];
      if (input.type === "range") shown.textContent = input.value;
      if (input.type !== "text") this.chosen.set(name, value);
      link.tell({ type: "set", name, value });
    };
    input.name = name;
    input.addEventListener(input.type === "text" ? "change" : "input", send);
    if (this.chosen.has(name)) send();
    return element("label", { className: "control", title: parameter.description ?? "" }, name, input, shown);
  }
}

export function showEvent({ type, start, text, settled }) {
  if (type === "partial" || type === "final") {
    const letters = [...text];
    const sure = settled ?? letters.length;
    byId("settled").textContent = letters.slice(0, sure).join("");
    byId("unsettled").textContent = letters.slice(sure).join("");
  }
  if (type === "partial" || (type === "final" && !text)) return;
  const words = type === "final" ? text : `${type.replace("_", " ")} ${text}`;
  const list = byId("events");
  list.prepend(element("li", {}, element("time", {}, `${start.toFixed(1)} s`), words));
  list.children[MOST_EVENTS]?.remove();
}
