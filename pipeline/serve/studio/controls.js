// A control for each parameter. They outlast every run, and so keep their values and the focus.

import { byId, element, setShown } from "./dom.js";

/** An angle may go round many times, and a distance a long way, which no hand could aim within. */
function usefulRange({ value, minimum, maximum, unit }) {
  const reach = Math.max(2 * Math.abs(value), 1);
  const [min, max] = [minimum ?? value - reach, maximum ?? value + reach];
  if (unit === "°" && Math.abs(value) <= 180) return [Math.max(min, -180), Math.min(max, 180)];
  return [min, min > 0 && max >= 1000 * min ? Math.min(max, 20 * value) : max];
}

function slider(parameter) {
  const [min, max] = usefulRange(parameter);
  let digits = parameter.type === "integer" ? 0 : -Math.floor(Math.log10((max - min) / 100));
  // A slider rounds to its steps, and must still start at the true value.
  const isOnStep = () => Number.isInteger(Number(((parameter.value - min) * 10 ** digits).toFixed(6)));
  while (digits < 6 && !isOnStep()) digits++;
  return element("input", { type: "range", min, max, step: `1e${-digits}`, value: parameter.value });
}

function inputFor(parameter) {
  if (parameter.type === "boolean") return element("input", { type: "checkbox", checked: parameter.value });
  if (parameter.type === "string") return element("input", { type: "text", value: parameter.value });
  return slider(parameter);
}

const valueOf = (input) => ({ checkbox: input.checked, range: input.valueAsNumber, text: input.value })[input.type];

export class Controls {
  /** What the user has changed, by name. Every run starts from it. */
  chosen = {};

  /** `on.move` hears each value on a slider's way, and `on.settle` the one that the user stops at. */
  constructor(on) {
    this.on = on;
  }

  show(parameters) {
    this.chosen = {};
    byId("controls").replaceChildren(...Object.entries(parameters).map((entry) => this.row(...entry)));
    setShown("tuning", Object.keys(parameters).length > 0);
  }

  row(name, parameter) {
    const input = Object.assign(inputFor(parameter), { name });
    const shown = element("span", { className: "value", ariaHidden: "true" });
    const showValue = () => {
      if (input.type !== "range") return;
      const unit = parameter.unit === "°" ? "°" : ` ${parameter.unit ?? ""}`;
      shown.textContent = input.ariaValueText = `${input.value}${unit}`.trim();
    };
    input.addEventListener("input", () => {
      showValue();
      if (input.type !== "text") this.on.move(name, (this.chosen[name] = valueOf(input)));
    });
    input.addEventListener("change", () => {
      if (input.type === "text") this.on.move(name, (this.chosen[name] = input.value));
      this.on.settle(name);
    });
    showValue();
    return element("label", { className: "control", title: parameter.description ?? "" }, name, input, shown);
  }
}
