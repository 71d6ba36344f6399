// Sound through the server and back to the speakers, with the A/B switch.

const KEPT_SECONDS = 600;

export class Sound {
  /** `connect` makes the source's node in a given AudioContext. */
  static async start(server, rate, channels, connect, on) {
    const sound = new Sound();
    const context = (sound.context = new AudioContext({ sampleRate: rate }));
    try {
      await context.audioWorklet.addModule("studio/worklet.js");
      sound.link = await server.open({ rate, channels }, { ...on, data: (x) => sound.receive(x) });
      sound.wire(connect(context), channels);
    } catch (error) {
      await sound.stop();
      throw error;
    }
    return sound;
  }

  kept = [];
  keptSamples = 0;

  wire(source, channels) {
    const { context, link } = this;
    const { output, delay } = link.ready;
    this.node = new AudioWorkletNode(context, "hopline", {
      numberOfOutputs: 2,
      outputChannelCount: [channels, output?.channels ?? 1],
      channelCount: channels,
      channelCountMode: "explicit",
      processorOptions: { channels, output, delay },
    });
    this.node.port.onmessage = ({ data }) => link.send(data);
    source.connect(this.node);
    [this.before, this.after] = [0, 1].map((side) => {
      const analyser = new AnalyserNode(context, { fftSize: windowSize(context), smoothingTimeConstant: 0 });
      const volume = new GainNode(context, { gain: 0 });
      this.node.connect(analyser, side).connect(volume).connect(context.destination);
      return { analyser, volume };
    });
  }

  receive(buffer) {
    const samples = new Float32Array(buffer);
    const { rate, channels } = this.link.ready.output;
    this.kept.push(samples);
    this.keptSamples += samples.length;
    while (this.keptSamples > KEPT_SECONDS * rate * channels) this.keptSamples -= this.kept.shift().length;
    this.node?.port.postMessage(samples);
  }

  choose(isAfter, isHeard) {
    const playsResult = isAfter && this.link.ready.output !== null;
    for (const [side, isOn] of [[this.before, !playsResult], [this.after, playsResult]]) {
      side.volume.gain.setTargetAtTime(Number(isOn && isHeard), this.context.currentTime, 0.01);
    }
  }

  /** What came back, as a WAV of floats. */
  recording() {
    const { rate, channels } = this.link.ready.output;
    const bytes = 4 * this.keptSamples;
    const words = (...numbers) => new Uint32Array(numbers);
    const format = [words(16), new Uint16Array([3, channels]), words(rate, 4 * rate * channels), new Uint16Array([4 * channels, 32])];
    return new Blob(["RIFF", words(36 + bytes), "WAVEfmt ", ...format, "data", words(bytes), ...this.kept], { type: "audio/wav" });
  }

  async stop() {
    this.node?.port.postMessage(null);
    await this.context.close();
    await this.link?.end();
  }
}

const windowSize = ({ sampleRate }) => 2 ** Math.round(Math.log2(sampleRate / 30));
