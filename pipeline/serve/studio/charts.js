// The spectrograms, and the chart of hop times.

const STOPS = [[5, 7, 11], [24, 22, 70], [84, 32, 124], [176, 54, 112], [243, 118, 72], [254, 200, 110], [255, 250, 214]];
const [QUIETEST, LOUDEST] = [-102, -30];
const [LOWEST_HERTZ, HIGHEST_HERTZ] = [400, 12000];
const SECONDS_SHOWN = 7;
const TIMES_SHOWN = 300;

const PALETTE = Array.from({ length: 256 }, (_, index) => {
  const place = (index / 255) * (STOPS.length - 1);
  const low = Math.min(Math.floor(place), STOPS.length - 2);
  return [...STOPS[low].map((x, c) => x + (STOPS[low + 1][c] - x) * (place - low)), 255];
});

export class Spectrogram {
  constructor(canvas, analyser) {
    Object.assign(analyser, { minDecibels: QUIETEST, maxDecibels: LOUDEST });
    Object.assign(this, { canvas, analyser, pen: canvas.getContext("2d"), power: 0 });
    this.bins = new Uint8Array(analyser.frequencyBinCount);
    this.samples = new Float32Array(analyser.fftSize);
    this.top = Math.min(HIGHEST_HERTZ, analyser.context.sampleRate / 2);
    this.drawn = this.columnNow();
    this.pen.clearRect(0, 0, canvas.width, canvas.height);
  }

  columnNow() {
    return Math.floor((this.analyser.context.currentTime * this.canvas.width) / SECONDS_SHOWN);
  }

  /** Scrolls to now, and returns the level in dB. Pitch is spaced as the ear hears it. */
  draw() {
    const { canvas, analyser, pen, bins } = this;
    const columns = Math.min(this.columnNow() - this.drawn, canvas.width);
    if (columns > 0) {
      this.drawn = this.columnNow();
      analyser.getByteFrequencyData(bins);
      const strip = pen.createImageData(columns, canvas.height);
      for (let y = 0; y < canvas.height; y++) {
        const hertz = LOWEST_HERTZ * ((1 + this.top / LOWEST_HERTZ) ** (1 - y / canvas.height) - 1);
        const place = Math.min((hertz * analyser.fftSize) / analyser.context.sampleRate, bins.length - 1.001);
        const low = Math.floor(place);
        const colour = PALETTE[Math.round(bins[low] + (bins[low + 1] - bins[low]) * (place - low))];
        for (let x = 0; x < columns; x++) strip.data.set(colour, 4 * (y * columns + x));
      }
      pen.drawImage(canvas, -columns, 0);
      pen.putImageData(strip, canvas.width - columns, 0);
      analyser.getFloatTimeDomainData(this.samples);
      const power = this.samples.reduce((sum, x) => sum + x * x, 0) / this.samples.length;
      this.power += (power - this.power) * Math.min(columns / 30, 1);
    }
    return 10 * Math.log10(this.power + 1e-12);
  }
}

export class HopTimes {
  times = [];

  constructor(canvas, budget) {
    Object.assign(this, { canvas, budget });
    this.add([]);
  }

  add(times) {
    this.times = [...this.times, ...times].slice(-TIMES_SHOWN);
    const { width, height } = this.canvas;
    const pen = this.canvas.getContext("2d");
    const colour = (name) => getComputedStyle(this.canvas).getPropertyValue(name);
    const [fine, late] = [colour("--after"), colour("--alarm")];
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

  percentile(share) {
    return this.times.toSorted((a, b) => a - b)[Math.floor(share * (this.times.length - 1))];
  }
}
