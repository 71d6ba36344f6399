// The picture of the graph, with the time that the server measured for each node.

import { byId, element } from "./dom.js";

export class Drawings {
  /** For each kind of stream, the solver steps that it starts with unless it asks for others. */
  usualSteps = {};

  constructor(server) {
    this.server = server;
  }

  /** One for each query of a stream. They stay as they are if the server cannot give them all. */
  async show(queries) {
    const wanted = (this.wanted = queries);
    const images = await Promise.all(queries.map((query) => this.image(query).catch(() => null)));
    if (wanted !== this.wanted || images.includes(null)) return false;
    for (const old of byId("drawings").querySelectorAll("img")) URL.revokeObjectURL(old.src);
    const figures = images.map((image, index) => [element("p", { className: "hint" }, describe(queries[index], this.usualSteps)), image]);
    byId("drawings").replaceChildren(...figures.flat());
    return true;
  }

  async image(query) {
    const response = await this.server.fetch("v1/graph.svg", query);
    if (!response.ok) return null;
    const blob = await response.blob();
    const texts = new DOMParser().parseFromString(await blob.text(), "image/svg+xml").querySelectorAll("text");
    const alt = [...texts].map((text) => text.textContent).filter(Boolean).join(", ");
    return element("img", { src: URL.createObjectURL(blob), alt });
  }
}

function describe({ rate, width, height, ...query }, usualSteps) {
  const steps = query.steps ?? usualSteps[width ? "video" : "audio"];
  const form = width ? `${width}×${height}` : `${rate / 1000} kHz`;
  const solver = steps === undefined ? "" : ` with ${steps} solver ${steps === 1 ? "step" : "steps"}`;
  return `One hop, measured at ${form}${solver}.`;
}
