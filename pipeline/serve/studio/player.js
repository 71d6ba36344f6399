// Plays and seeks a file's comparison, which holds before and after side by side. See comparison.py.

import { byId, clock, element, notice, setShown, setText } from "./dom.js";
import { showFrame } from "./screen.js";
import { SIDES, Speakers } from "./speakers.js";
import { Spectrogram } from "./spectrogram.js";

export class Player {
  static async open(layout, { comparison, overview }, onChange) {
    const type = layout.sizes ? "video/mp4" : "audio/flac";
    const src = URL.createObjectURL(new Blob([comparison.blob], { type }));
    const media = element("video", { src, playsInline: true, preload: "auto" });
    await new Promise((resolve, reject) => {
      media.onloadeddata = resolve;
      media.onerror = () => {
        URL.revokeObjectURL(src);
        reject(new Error("this browser cannot play the result, but you can save it."));
      };
    });
    const levels = overview && new Uint8Array(await overview.blob.arrayBuffer());
    return new Player(layout, media, levels, onChange);
  }

  side = 1;

  /** `onChange` hears whenever it has moved, started or stopped. */
  constructor({ sound, sizes }, media, levels, onChange) {
    Object.assign(this, { sound, sizes, media, levels, onChange });
    if (sound) this.wire(sound.channels);
    media.onplay = media.onpause = media.onseeked = media.ontimeupdate = () => this.draw();
  }

  /** The first half of the channels is the input, and the second the result. */
  wire(channels) {
    const context = new AudioContext();
    const splitter = new ChannelSplitterNode(context, { numberOfOutputs: 2 * channels });
    context.createMediaElementSource(this.media).connect(splitter);
    this.speakers = new Speakers(context);
    this.speakers.analysers.forEach((analyser, side) => {
      const merger = new ChannelMergerNode(context, { numberOfInputs: channels });
      for (let channel = 0; channel < channels; channel++) splitter.connect(merger, side * channels + channel, channel);
      merger.connect(analyser);
    });
  }

  /** Takes over the page's screen, spectrograms and transport. */
  show() {
    const { sound, levels } = this;
    setShown("picture", Boolean(this.sizes));
    setShown("spectra", Boolean(sound));
    setShown("transport", true);
    byId("position").max = this.media.duration;
    for (const [index, side] of sound ? SIDES.entries() : []) {
      const own = levels.subarray((index * levels.length) / 2, ((index + 1) * levels.length) / 2);
      new Spectrogram(byId(side), sound.rate, sound.window).showWhole(own);
    }
    this.draw();
  }

  get isPlaying() {
    return !this.media.paused;
  }

  get seconds() {
    return this.media.currentTime;
  }

  draw() {
    if (this.isClosed) return;
    const { media, sizes, side, seconds } = this;
    const time = `${clock(seconds)} of ${clock(media.duration)}`;
    Object.assign(byId("position"), { value: seconds, ariaValueText: time });
    byId("spectra").style.setProperty("--played", seconds / media.duration);
    setText("time", time);
    setText("play", this.isPlaying ? "Pause" : "Play");
    if (sizes) showFrame(media, [side * sizes[0][0], ...sizes[side]]);
    if (this.isPlaying) this.speakers?.showLevels();
    else this.speakers?.hideLevels();
    cancelAnimationFrame(this.nextDraw);
    if (this.isPlaying) this.nextDraw = requestAnimationFrame(() => this.draw());
    this.onChange();
  }

  toggle() {
    if (this.isPlaying) return this.media.pause();
    this.speakers?.context.resume();
    this.media.play().catch((error) => error.name === "AbortError" || notice(`Cannot play: ${error.message}`, true));
  }

  seek(seconds) {
    this.media.currentTime = Math.min(Math.max(seconds, 0), this.media.duration);
    this.draw();
  }

  choose(choice) {
    this.side = choice.side;
    this.speakers?.choose(choice);
    this.draw();
  }

  close() {
    this.isClosed = true;
    this.media.pause();
    URL.revokeObjectURL(this.media.src);
    this.speakers?.hideLevels();
    this.speakers?.context.close();
  }
}
