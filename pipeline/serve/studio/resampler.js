// Reads a ring of samples at another rate, through a windowed sinc.

const PHASES = 512;
const ZERO_CROSSINGS = 16;
const PASSED_SHARE = 0.92; // of the lower rate's band

export class Resampler {
  constructor(fromRate, toRate) {
    this.step = fromRate / toRate;
    const cutoff = PASSED_SHARE * Math.min(1, 1 / this.step);
    /** How many samples it reads on each side of a position. */
    this.reach = this.step === 1 ? 0 : Math.ceil(ZERO_CROSSINGS / cutoff);
    const taps = 2 * this.reach;
    this.weights = Float32Array.from({ length: PHASES * taps }, (_, index) => {
      const distance = (index % taps) - this.reach + 1 - (Math.floor(index / taps) + 0.5) / PHASES;
      const turn = (Math.PI * distance) / this.reach;
      const blackman = 0.42 + 0.5 * Math.cos(turn) + 0.08 * Math.cos(2 * turn);
      return (blackman * Math.sin(Math.PI * cutoff * distance)) / (Math.PI * distance);
    });
  }

  /** How many samples at the new rate can be made once the ring has been given `count`. */
  available(count) {
    return Math.floor((count - this.reach) / this.step);
  }

  /** The sample with this index at the new rate. The ring's length is a power of two. */
  read(ring, index) {
    const { reach, weights } = this;
    const [position, mask] = [index * this.step, ring.length - 1];
    if (!reach) return ring[index & mask];
    const whole = Math.floor(position);
    const row = Math.floor((position - whole) * PHASES) * 2 * reach;
    let sum = 0;
    for (let tap = 0; tap < 2 * reach; tap++) sum += weights[row + tap] * ring[(whole - reach + 1 + tap) & mask];
    return sum;
  }
}
