// On the audio thread: sends the input out, and plays what comes back beside it, in step.
// Its first output is the input, delayed, and its second is the result.
// It runs at the device's own rate, and resamples to and from the graph's.

import { Resampler } from "./resampler.js";

const RING = 1 << 19;
const MASK = RING - 1;
const MARGIN = Math.round(0.02 * sampleRate);
const FAR_BEHIND = Math.round(0.3 * sampleRate);
const REVIEW_EVERY = 5 * sampleRate;
const RUNAWAY_LEVEL = 16;

const rings = (count) => Array.from({ length: count }, () => new Float32Array(RING));

registerProcessor("hopline", class extends AudioWorkletProcessor {
  // `captured`, `played` and `hold` count samples at the device's rate, and the others at the graph's.
  captured = 0;
  sent = 0;
  returned = 0;
  hold = 0;
  reviewedAt = 0;
  spare = Infinity;

  constructor({ processorOptions: { rate, channels, output, delay } }) {
    super();
    this.dry = rings(channels);
    this.wet = rings(output?.channels ?? 0);
    this.toGraph = new Resampler(sampleRate, rate);
    this.fromGraph = new Resampler(output?.rate ?? sampleRate, sampleRate);
    this.packet = Math.round(rate / 100);
    this.played = -Math.ceil(delay / this.fromGraph.step + this.packet * this.toGraph.step) - MARGIN;
    this.port.onmessage = ({ data }) => {
      if (data.samples) this.receive(data.samples);
      else if (data.isStopped) this.isStopped = true;
      else this.hold = data.holdSeconds * sampleRate;
    };
  }

  receive(samples) {
    const channels = this.wet.length;
    const isRunaway = samples.some((sample) => !(Math.abs(sample) < RUNAWAY_LEVEL));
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
    const [steps, channels] = [this.toGraph.available(this.captured) - this.sent, this.dry.length];
    if (steps < this.packet) return;
    const packet = new Float32Array(steps * channels);
    for (let i = 0; i < packet.length; i++) {
      packet[i] = this.toGraph.read(this.dry[i % channels], this.sent + Math.floor(i / channels));
    }
    this.sent += steps;
    this.port.postMessage({ packet, lagSeconds: (this.captured - this.played) / sampleRate }, [packet.buffer]);
  }

  /** Waits for a late result or for the pictures, and skips delay that is no longer needed. */
  canPlay(count) {
    const ready = this.wet.length ? this.fromGraph.available(this.returned) : this.captured;
    const inHand = this.played < 0 ? Infinity : ready - this.played - count;
    const room = Math.min(inHand, this.captured - this.played - this.hold);
    this.isWaiting = room < (this.isWaiting ? MARGIN : 0);
    this.spare = Math.min(this.spare, room);
    if (this.isWaiting || this.played < 0) return !this.isWaiting;
    // After a stall it catches up at once. A little delay goes only if it has long been spare.
    const isReviewed = this.captured > this.reviewedAt + REVIEW_EVERY;
    if (room > FAR_BEHIND || isReviewed) {
      const needless = room > FAR_BEHIND ? room : this.spare;
      if (needless > 3 * MARGIN) this.played += Math.floor(needless - MARGIN);
      [this.reviewedAt, this.spare] = [this.captured, Infinity];
    }
    return true;
  }

  process([input], [dry, wet]) {
    const count = dry[0]?.length;
    if (this.isStopped || !count) return !this.isStopped;
    this.capture(input, count);
    if (this.canPlay(count)) {
      for (let i = Math.max(-this.played, 0); i < count; i++) {
        const at = this.played + i;
        for (let c = 0; c < this.dry.length; c++) dry[c][i] = this.dry[c][at & MASK];
        for (let c = 0; c < this.wet.length; c++) wet[c][i] = this.fromGraph.read(this.wet[c], at);
      }
      this.played += count;
    }
    return true;
  }
});
