// A run on a microphone, a webcam or the sample: its streams, from their start to their end.

import { byId, download, notice, sentence, setShown } from "./dom.js";
import { Pictures } from "./pictures.js";
import { Recording } from "./recording.js";
import { clearScreen } from "./screen.js";
import { sizeFor } from "./sizes.js";
import { Sound } from "./sound.js";
import { Timing } from "./timing.js";
import { addEvent, clearWords } from "./words.js";

const TICK_MS = 200;
const FLUSH_MS = 10000;

export class LiveRun {
  /** Its word on the page while it runs, and then null. */
  status = "Starting";
  recording = new Recording();
  connection = new AbortController();
  ended = Promise.resolve();

  /** `openSource` is one of those in sources.js. */
  constructor(studio, openSource) {
    Object.assign(this, { studio, openSource });
  }

  get streams() {
    return [this.sound, this.pictures].filter(Boolean);
  }

  get canSave() {
    return this.recording.bytes > 0;
  }

  get isOver() {
    return ["Finishing", null].includes(this.status);
  }

  setStatus(status) {
    this.status = status;
    this.studio.render();
  }

  async start() {
    if (this.isOver) return;
    notice("Starting. If the browser asks to use a device, allow it.");
    try {
      const source = await this.openSource((error) => this.fail(error));
      if (this.isOver) return source.release();
      this.source = source;
    } catch (error) {
      return this.fail(error);
    }
    byId("listen").checked = Boolean(this.source.isHeard);
    clearWords();
    clearScreen();
    setShown("transport", false);
    setShown("save-words", false);
    setShown("picture", Boolean(this.source.video));
    setShown("spectra", Boolean(this.source.sound));
    await this.connect();
  }

  /** Opens the streams. For another size or number of solver steps, it opens them anew. */
  async connect() {
    const { studio, source } = this;
    const { signal } = this.disconnect();
    this.setStatus("Starting");
    notice("Starting. The server compiles each size and number of steps when it is first asked for.");
    const on = {
      message: (message, link) => this.hear(message, link),
      samples: (samples, format) => this.record(samples, format),
      failure: (error) => this.fail(error),
    };
    try {
      await this.ended;
      const size = source.video && sizeFor(source.video, studio.graph.sizes, Number(byId("size").value));
      const queries = studio.queries(size);
      // Pictures go first, since a server that runs its user's Python compiles only while it is empty.
      if (size) this.pictures = await Pictures.start(studio.server, queries.video, source.video, on, signal);
      if (source.sound) this.sound = await Sound.start(studio.server, queries.audio, source.sound, on, signal);
      studio.drawings.show(Object.values(queries));
      this.goLive();
    } catch (error) {
      if (!signal.aborted) this.fail(error);
    }
  }

  goLive() {
    const links = this.streams.map((stream) => stream.link);
    this.timing = new Timing(links, Boolean(this.pictures));
    this.timer = setInterval(() => this.tick(), TICK_MS);
    setShown("timing", true);
    setShown("words", links.some((link) => link.ready.events));
    setShown("switch", links.some((link) => link.ready.output));
    notice(this.source.notice);
    for (const entry of Object.entries(this.studio.controls.chosen)) this.move(...entry);
    this.choose();
    this.setStatus("Live");
  }

  /** Whichever of the sound and the pictures comes back sooner waits for the other. */
  tick() {
    const { sound, pictures } = this;
    for (const stream of this.streams) stream.link.tell({ type: "stats" });
    if (sound && pictures) {
      sound.holdFor(pictures.delay);
      pictures.soundDelay = sound.delay;
    }
    this.timing.showPlayback((sound ?? pictures).delay, pictures?.frameRate);
    this.studio.render();
  }

  hear(message, link) {
    if (message.type === "event") addEvent(message.event);
    else if (message.type === "error") notice(sentence(message.message), true);
    else if (message.type === "draining") this.studio.watch.check();
    else if (message.type === "stats" && link === this.timing.links[0]) this.timing.add(message.hop_ms);
  }

  record(samples, format) {
    if (this.recording.isFull) return;
    this.recording.add(samples, format);
    if (this.recording.isFull) notice("The recording has reached 2 GiB. What follows will not be saved.", true);
  }

  choose() {
    for (const stream of this.streams) stream.choose(this.studio.choice);
  }

  move(name, value) {
    if (this.status === "Live") notice(this.source.notice); // in place of a complaint about the last value
    if (this.studio.parameters[name].in_url) return;
    for (const { link } of this.streams) if (name in link.ready.parameters) link.tell({ type: "set", name, value });
  }

  settle(name) {
    if (this.studio.parameters[name].in_url) this.reconnect();
  }

  reconnect() {
    if (this.source && !this.isOver) this.connect();
  }

  save() {
    download(this.recording.asWav(), `${this.studio.graph.name}.wav`);
  }

  /** Ends the streams, and waits a while for their last output. Gives the next connection's controller. */
  disconnect() {
    const old = this.connection;
    clearInterval(this.timer);
    const flushed = Promise.all([this.ended, ...this.streams.map((stream) => stream.stop())]);
    if (this.status !== "Live") old.abort(); // it may still be opening a stream
    this.sound = this.pictures = null;
    const patience = new Promise((resolve) => {
      this.giveUp = resolve;
      setTimeout(resolve, FLUSH_MS);
    });
    this.ended = Promise.race([flushed, patience]).then(() => old.abort());
    return (this.connection = new AbortController());
  }

  async stop(problem = null) {
    if (!this.isOver) {
      const saved = this.canSave ? "Stopped. You can save what came back, or start again." : "Stopped.";
      notice(problem ?? saved, problem !== null);
      this.disconnect();
      this.source?.release();
      this.setStatus("Finishing");
    }
    await this.ended;
    this.setStatus(null);
  }

  fail(error) {
    if (this.isOver) return;
    this.stop(sentence(error.message));
    this.studio.watch.check();
  }

  serverChanged(state) {
    if (this.isOver && ["silent", "offline"].includes(state)) this.giveUp();
  }

  close() {
    return this.stop();
  }
}
