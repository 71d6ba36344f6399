// Live sound through the server and back to the speakers.

import { byId, setShown } from "./dom.js";
import { Link } from "./link.js";
import { SIDES, Speakers } from "./speakers.js";
import { Spectrogram } from "./spectrogram.js";

const LONGEST_HOLD_MS = 1500;

export class Sound {
  /** `source` is an audio node. `on.samples` hears what comes back. */
  static async start(server, query, source, on, signal) {
    const sound = new Sound(source);
    const data = (buffer) => {
      const samples = new Float32Array(buffer);
      on.samples(samples, sound.link.ready.output);
      sound.node.port.postMessage({ samples });
    };
    sound.link = await Link.open(server, query, { ...on, data }, signal);
    sound.wire();
    sound.draw();
    return sound;
  }

  lagSeconds = 0;

  constructor(source) {
    Object.assign(this, { source, context: source.context, speakers: new Speakers(source.context) });
  }

  wire() {
    const { rate, channels, output, delay } = this.link.ready;
    this.node = new AudioWorkletNode(this.context, "hopline", {
      numberOfOutputs: 2,
      outputChannelCount: [channels, output?.channels ?? 1],
      channelCount: channels,
      channelCountMode: "explicit",
      processorOptions: { rate, channels, output, delay },
    });
    this.node.port.onmessage = ({ data }) => {
      this.link.send(data.packet);
      this.lagSeconds = data.lagSeconds;
    };
    this.source.connect(this.node);
    this.speakers.analysers.forEach((analyser, side) => this.node.connect(analyser, side));
    this.charts = SIDES.map((side) => new Spectrogram(byId(side), this.context.sampleRate, this.speakers.analysers[0].fftSize));
    setShown("after-figure", output !== null);
  }

  draw() {
    if (this.isStopped) return;
    this.charts.forEach((chart, side) => chart.scrollToNow(this.speakers.analysers[side]));
    this.speakers.showLevels();
    requestAnimationFrame(() => this.draw());
  }

  get speakerDelay() {
    return 1000 * (this.context.baseLatency + (this.context.outputLatency ?? 0));
  }

  /** The milliseconds from a sample's capture until it is heard. */
  get delay() {
    return 1000 * this.lagSeconds + this.speakerDelay;
  }

  /** Plays no sooner than this after the capture, so that slower pictures can keep up. */
  holdFor(ms) {
    this.node.port.postMessage({ holdSeconds: (Math.min(ms, LONGEST_HOLD_MS) - this.speakerDelay) / 1000 });
  }

  choose({ side, isHeard }) {
    this.speakers.choose({ side: this.link.ready.output ? side : 0, isHeard });
  }

  stop() {
    this.isStopped = true;
    this.node.port.postMessage({ isStopped: true });
    this.source.disconnect();
    this.node.disconnect();
    this.speakers.hideLevels();
    return this.link.end();
  }
}
