// The card that says whether a live run keeps time.

import { byId, setShown, setText } from "./dom.js";

const TIMES_SHOWN = 300;

const milliseconds = (time) => (time === undefined ? "–" : `${time.toFixed(time < 10 ? 2 : 0)} ms`);

export class Timing {
  times = [];

  /** The chart shows the first link's hops. Late ones are counted over all. */
  constructor(links, hasPictures) {
    this.links = links;
    this.budget = links[0].ready.hop_ms;
    setText("budget", `dashed: the budget, ${milliseconds(this.budget)}`);
    setText("latency", milliseconds(Math.max(...links.map((link) => link.ready.latency_ms.algorithmic))));
    setShown("frame-figure", hasPictures);
    this.add([]);
  }

  add(times) {
    this.times = [...this.times, ...times].slice(-TIMES_SHOWN);
    const sorted = this.times.toSorted((a, b) => a - b);
    const percentile = (share) => milliseconds(sorted[Math.floor(share * (sorted.length - 1))]);
    const total = (key) => this.links.reduce((sum, link) => sum + link.stats[key], 0);
    setText("median", percentile(0.5));
    setText("high", percentile(0.99));
    setText("late", `${total("late_hops")} of ${total("hops")}`);
    byId("late").className = total("late_hops") ? "problem" : "";
    this.draw();
  }

  /** What the page itself measures, with the network included. */
  showPlayback(delay, frameRate) {
    setText("delay", milliseconds(delay));
    setText("frames", frameRate?.toFixed(0) ?? "–");
  }

  draw() {
    const canvas = byId("times");
    const { width, height } = canvas;
    const pen = canvas.getContext("2d");
    const [fine, late] = ["--after", "--alarm"].map((name) => getComputedStyle(canvas).getPropertyValue(name));
    const [step, line] = [width / TIMES_SHOWN, 0.12 * height];
    pen.clearRect(0, 0, width, height);
    this.times.forEach((time, index) => {
      const size = Math.max((time / this.budget) * (height - line), 2);
      pen.fillStyle = time > this.budget ? late : fine;
      pen.fillRect(width - (this.times.length - index) * step, height - size, step - 2, size);
    });
    pen.fillStyle = late;
    for (let x = 0; x < width; x += 24) pen.fillRect(x, line, 12, 2);
  }
}
