// Takes the sound before and after, shows the level of each, and lets the chosen one be heard.

import { setText } from "./dom.js";
import { LOUDEST, QUIETEST, windowSize } from "./spectrogram.js";

export const SIDES = ["before", "after"];
const FADE_SECONDS = 0.01;

export class Speakers {
  constructor(context) {
    this.context = context;
    const fftSize = windowSize(context.sampleRate);
    const options = { fftSize, smoothingTimeConstant: 0, minDecibels: QUIETEST, maxDecibels: LOUDEST };
    /** Connect each side to its analyser. */
    this.analysers = SIDES.map(() => new AnalyserNode(context, options));
    this.volumes = SIDES.map(() => new GainNode(context, { gain: 0 }));
    this.analysers.forEach((analyser, side) => analyser.connect(this.volumes[side]).connect(context.destination));
    this.samples = new Float32Array(fftSize);
    this.powers = [0, 0];
  }

  /** `side` is 0 for before, and 1 for after. */
  choose({ side, isHeard }) {
    this.volumes.forEach(({ gain }, index) => {
      gain.setTargetAtTime(Number(isHeard && index === side), this.context.currentTime, FADE_SECONDS);
    });
  }

  showLevels() {
    const share = Math.min((this.context.currentTime - (this.shownAt ?? 0)) / 0.25, 1);
    this.shownAt = this.context.currentTime;
    this.analysers.forEach((analyser, side) => {
      analyser.getFloatTimeDomainData(this.samples);
      const power = this.samples.reduce((sum, x) => sum + x * x, 0) / this.samples.length;
      this.powers[side] += (power - this.powers[side]) * share;
      setText(`${SIDES[side]}-level`, `${(10 * Math.log10(this.powers[side] + 1e-12)).toFixed(0)} dB`);
    });
  }

  hideLevels() {
    for (const side of SIDES) setText(`${side}-level`, "");
  }
}
