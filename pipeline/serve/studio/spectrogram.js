// Draws spectra: scrolling for live sound, or a whole file at once.

// These agree with the server's overview.py.
export const [QUIETEST, LOUDEST] = [-102, -30];
export const windowSize = (rate) => 2 ** Math.round(Math.log2(rate / 30));
const HIGHEST_HERTZ = 12000;

const STOPS = [[5, 7, 11], [24, 22, 70], [84, 32, 124], [176, 54, 112], [243, 118, 72], [254, 200, 110], [255, 250, 214]];
const EVEN_BELOW_HERTZ = 400;
const SECONDS_SHOWN = 7;

const PALETTE = Array.from({ length: 256 }, (_, index) => {
  const place = (index / 255) * (STOPS.length - 1);
  const low = Math.min(Math.floor(place), STOPS.length - 2);
  return [...STOPS[low].map((x, c) => x + (STOPS[low + 1][c] - x) * (place - low)), 255];
});

export class Spectrogram {
  /** Its spectra come from windows of `size` samples at `rate`. */
  constructor(canvas, rate, size) {
    Object.assign(this, { canvas, pen: canvas.getContext("2d") });
    const top = Math.min(HIGHEST_HERTZ, rate / 2);
    // The bin that each row shows. Pitch is spaced as the ear hears it.
    this.places = Array.from({ length: canvas.height }, (_, y) => {
      const hertz = EVEN_BELOW_HERTZ * ((1 + top / EVEN_BELOW_HERTZ) ** (1 - y / canvas.height) - 1);
      return (hertz * size) / rate;
    });
    this.pen.clearRect(0, 0, canvas.width, canvas.height);
    canvas.parentElement.querySelector(".top").textContent = `${Number((top / 1000).toFixed(1))} kHz`;
  }

  paintColumn(image, x, bins) {
    this.places.forEach((place, y) => {
      const low = Math.min(Math.floor(place), bins.length - 2);
      const level = bins[low] + (bins[low + 1] - bins[low]) * Math.min(place - low, 1);
      image.data.set(PALETTE[Math.round(level)], 4 * (y * image.width + x));
    });
  }

  /** `levels` holds a spectrum for each column of the canvas, one after another. */
  showWhole(levels) {
    const { width, height } = this.canvas;
    const [image, bins] = [this.pen.createImageData(width, height), levels.length / width];
    for (let x = 0; x < width; x++) this.paintColumn(image, x, levels.subarray(x * bins, (x + 1) * bins));
    this.pen.putImageData(image, 0, 0);
  }

  scrollToNow(analyser) {
    const { canvas, pen } = this;
    const now = Math.floor((analyser.context.currentTime * canvas.width) / SECONDS_SHOWN);
    const columns = Math.min(now - (this.drawn ?? now), canvas.width);
    this.drawn = now;
    if (columns < 1) return;
    const [strip, bins] = [pen.createImageData(columns, canvas.height), new Uint8Array(analyser.frequencyBinCount)];
    analyser.getByteFrequencyData(bins);
    for (let x = 0; x < columns; x++) this.paintColumn(strip, x, bins);
    pen.globalCompositeOperation = "copy";
    pen.drawImage(canvas, -columns, 0);
    pen.putImageData(strip, canvas.width - columns, 0);
  }
}
