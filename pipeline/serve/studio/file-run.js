// A run on a file: the server processes it whole, and again whenever a parameter changes.

import { byId, clock, download, notice, sentence, setShown } from "./dom.js";
import { Player } from "./player.js";
import { clearScreen } from "./screen.js";
import { LOST } from "./server.js";
import { upload } from "./upload.js";
import { clearWords, listEvents, showCaption } from "./words.js";

const STAGES = {
  waiting: "Waiting for the server to finish another file before",
  sending: "Sending",
  run: "Processing",
  comparison: "You can save the result. Preparing to play",
};
// Perhaps it is this file that makes the server fail, so it is not sent for ever.
const MOST_LOSSES = 3;
const USUAL_START_MS = 3000;

export class FileRun {
  job = null;
  files = {};
  events = [];
  warnings = [];
  losses = 0;

  constructor(studio, file) {
    Object.assign(this, { studio, file });
  }

  /** Its word on the page while it is at work, and otherwise null. */
  get status() {
    if (this.job) return "Processing";
    if (this.isPending) return "Waiting";
    return this.player?.isPlaying ? "Playing" : null;
  }

  get canSave() {
    return Boolean(this.files.result ?? this.files.events);
  }

  start() {
    byId("listen").checked = true;
    clearWords();
    clearScreen();
    for (const id of ["before", "after"]) byId(id).getContext("2d").reset();
    for (const id of ["timing", "transport", "save-words"]) setShown(id, false);
    return this.process();
  }

  async process() {
    const { studio, file } = this;
    this.cancel();
    [this.files, this.warnings] = [{}, []];
    if (!studio.state.takesFiles) return this.waitForServer();
    const { signal } = (this.job = new AbortController());
    const on = { progress: (...news) => this.showProgress(...news), result: (...news) => this.takeResult(...news) };
    this.showProgress("sending", 0);
    try {
      const { layout, files } = await upload(studio.server, file, studio.controls.chosen, on, signal);
      const events = (await files.events?.blob.text())?.split("\n").filter(Boolean).map((line) => JSON.parse(line));
      const player = await Player.open(layout, files, () => this.followPlayer());
      if (signal.aborted) return player.close();
      this.cancel();
      this.showResult(player, events);
    } catch (error) {
      if (!signal.aborted) this.fail(error);
    }
    studio.render();
  }

  showProgress(stage, share) {
    if (stage !== this.stage) [this.stage, this.stageBegan] = [stage, performance.now()];
    const isSlowToStart = stage === "run" && share === null && performance.now() > this.stageBegan + USUAL_START_MS;
    const why = isSlowToStart ? " The server compiles the graph once for each kind of file." : "";
    this.say(`${STAGES[stage]} ${this.file.name}…${why}`);
    setShown("progress", true);
    if (share === null) byId("progress").removeAttribute("value");
    else byId("progress").value = share;
    this.studio.render();
  }

  /** A result can be saved before it can be played, so its warnings go with every notice. */
  say(text, isProblem = false) {
    const warnings = this.warnings.map((warning) => `Warning: ${warning}.`);
    notice([text, ...warnings].join(" "), isProblem || warnings.length > 0);
  }

  takeResult({ warnings, ...figures }, files) {
    Object.assign(this, { figures, files, warnings, losses: 0 });
    this.studio.render();
  }

  /** A new result takes over from the last one where that had got to. */
  showResult(player, events) {
    const { seconds, took } = this.figures;
    const old = this.player;
    [this.player, this.events] = [player, events ?? []];
    if (old) player.seek(old.seconds);
    if (old?.isPlaying) player.toggle();
    old?.close();
    player.show();
    this.choose();
    for (const id of ["after-figure", "switch"]) setShown(id, Boolean(this.files.result));
    setShown("words", Boolean(events));
    setShown("save-words", Boolean(events && this.files.result));
    listEvents(this.events, (start) => player.seek(start));
    this.say(`${this.file.name}: ${clock(seconds)} processed in ${took.toFixed(1)} s.`);
  }

  followPlayer() {
    const seconds = this.player?.seconds;
    showCaption(this.events.find(({ type, start, end }) => type === "final" && start <= seconds && seconds <= end));
    this.studio.render();
  }

  fail(error) {
    this.cancel();
    const isPassing = ["busy", "draining"].includes(error.reason) || (error.reason === LOST && ++this.losses < MOST_LOSSES);
    const earlier = this.player ? " What plays is the earlier result." : "";
    if (isPassing) this.waitForServer();
    else this.say(`${this.file.name}: ${sentence(error.message)}${earlier}`, true);
  }

  waitForServer() {
    this.isPending = true;
    this.say(`${this.file.name} will be processed as soon as the server can take it.`);
    this.studio.render();
  }

  serverChanged() {
    if (this.isPending && this.studio.state.takesFiles) this.process();
  }

  choose() {
    this.player?.choose(this.studio.choice);
  }

  move() {}

  settle() {
    this.process();
  }

  save(saved = this.files.result ?? this.words) {
    const stem = this.file.name.replace(/\.\w{1,5}$/, "");
    if (saved) download(saved.blob, `${stem}-${this.studio.graph.name}${saved.suffix}`);
  }

  get words() {
    return this.files.captions ?? this.files.events;
  }

  cancel() {
    this.job?.abort();
    [this.job, this.isPending] = [null, false];
    setShown("progress", false);
  }

  stop() {
    if (this.job || this.isPending) this.say(this.player ? "Stopped. What plays is the earlier result." : "Stopped.");
    this.cancel();
    this.player?.media.pause();
    this.studio.render();
  }

  close() {
    this.cancel();
    this.player?.close();
  }
}
