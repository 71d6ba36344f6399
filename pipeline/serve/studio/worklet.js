// On the audio thread: sends the input out, and plays what comes back beside it, in step.
// Outputs: 0 is the input, delayed; 1 is the result.

const RING = 1 << 19;
const MASK = RING - 1;
const rings = (count) => Array.from({ length: count }, () => new Float32Array(RING));

function between(ring, position) {
  const at = Math.floor(position);
  const t = position - at;
  const a = ring[(at - 1) & MASK];
  const b = ring[at & MASK];
  const c = ring[(at + 1) & MASK];
  const d = ring[(at + 2) & MASK];
  return b + 0.5 * t * (c - a + t * (2 * a - 5 * b + 4 * c - d + t * (3 * (b - c) + d - a)));
}

registerProcessor("hopline", class extends AudioWorkletProcessor {
  constructor({ processorOptions: { channels, output, delay } }) {
    super();
    this.dry = rings(channels);
    this.wet = rings(output?.channels ?? 0);
    this.ratio = (output?.rate ?? sampleRate) / sampleRate;
    this.packet = 128 * Math.ceil(sampleRate / 100 / 128);
    this.margin = Math.round(0.02 * sampleRate);
    this.least = Math.ceil(delay / this.ratio) + this.packet + this.margin;
    this.captured = this.sent = this.returned = 0;
    this.played = -this.least;
    this.spare = Infinity;
    this.port.onmessage = ({ data }) => (data ? this.receive(data) : (this.stopped = true));
  }

  receive(samples) {
    const channels = this.wet.length;
    const isRunaway = samples.some((sample) => !(Math.abs(sample) < 16));
    for (let i = 0; i < samples.length; i++) {
      const at = (this.returned + Math.floor(i / channels)) & MASK;
      this.wet[i % channels][at] = isRunaway ? 0 : samples[i];
    }
    this.returned += samples.length / channels;
  }

  capture(input, count) {
    this.dry.forEach((ring, channel) => {
      for (let i = 0; i < count; i++) ring[(this.captured + i) & MASK] = input[channel]?.[i] ?? 0;
    });
    this.captured += count;
    if (this.captured - this.sent < this.packet) return;
    const channels = this.dry.length;
    const packet = new Float32Array((this.captured - this.sent) * channels);
    for (let i = 0; i < packet.length; i++) {
      packet[i] = this.dry[i % channels][(this.sent + Math.floor(i / channels)) & MASK];
    }
    this.sent = this.captured;
    this.port.postMessage(packet, [packet.buffer]);
  }

  /** Waits for a late result. Delay that has not been needed for five seconds is dropped. */
  canPlay(count) {
    const ahead = this.wet.length ? (this.returned - 3) / this.ratio - this.played - count : count;
    if (this.played >= 0 && ahead < (this.isWaiting ? this.margin : 0)) {
      this.isWaiting = true;
      this.spare = 0;
      return false;
    }
    this.isWaiting = false;
    this.spare = Math.min(this.spare, ahead);
    if (this.captured % (128 * Math.round((5 * sampleRate) / 128)) < count) {
      if (this.spare > 3 * this.margin) this.played += Math.floor(this.spare - this.margin);
      this.spare = Infinity;
    }
    return true;
  }

  process([input], [dry, wet]) {
    const count = dry[0].length;
    this.capture(input, count);
    if (this.canPlay(count)) {
      for (let i = Math.max(-this.played, 0); i < count; i++) {
        const at = this.played + i;
        for (let c = 0; c < this.dry.length; c++) dry[c][i] = this.dry[c][at & MASK];
        for (let c = 0; c < this.wet.length; c++) wet[c][i] = between(this.wet[c], at * this.ratio);
      }
      this.played += count;
    }
    return !this.stopped;
  }
});
