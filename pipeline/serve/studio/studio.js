// The state of the page: how the server is, which graph it serves, and the run that is on.

import { Controls } from "./controls.js";
import { byId, element, notice, setEnabled, setShown, setText } from "./dom.js";
import { Drawings } from "./drawing.js";
import { Server } from "./server.js";
import { defaultSize, sizeNames } from "./sizes.js";
import { STATES, Watch } from "./watch.js";

const INVITATION = "Pick a source, or drop a file anywhere on this page.";

export class Studio {
  server = new Server();
  watch = new Watch(this.server, (...news) => this.hear(...news));
  drawings = new Drawings(this.server);
  controls = new Controls({
    move: (name, value) => this.run?.move(name, value),
    settle: (name) => this.run?.settle(name),
  });
  state = STATES.connecting;
  graph = null;
  /** A LiveRun or a FileRun. It stays after its end, so that its result can be saved. */
  run = null;
  /** From when the server stops until it can take work again. */
  isAway = false;
  hasDrawings = false;

  takes(kind) {
    return this.graph.kinds.includes(kind);
  }

  get parameters() {
    return Object.assign({}, ...Object.values(this.graph.parameters));
  }

  get choice() {
    return { side: Number(byId("side-b").checked), isHeard: byId("listen").checked };
  }

  /** For each kind of stream, what its URL asks for. */
  queries(size) {
    const { rates, channels, sizes, parameters } = this.graph;
    const [width, height] = size ?? sizes[0] ?? [];
    const forms = { audio: rates.length && { rate: Math.max(...rates), channels }, video: width && { width, height } };
    const queries = Object.entries(forms).filter(([, form]) => form);
    for (const [kind, form] of queries) {
      const [steps, chosen] = [parameters[kind].steps, this.controls.chosen.steps];
      if (steps?.in_url && chosen !== undefined && chosen !== steps.value) form.steps = chosen;
    }
    return Object.fromEntries(queries);
  }

  async begin(run) {
    const closing = this.run?.close();
    this.run = run;
    this.render();
    await closing;
    if (this.run === run) await run.start();
  }

  hear(name, graph) {
    const wasAway = [STATES.offline, STATES.draining].includes(this.state) || this.isAway;
    this.state = STATES[name] ?? STATES.ready;
    const isUp = Boolean(graph && this.state.takesFiles);
    this.isAway = wasAway && !isUp;
    if (graph) this.showName(graph);
    if (isUp) this.showGraph(graph);
    if (isUp && wasAway && !this.run?.status) notice(`The server is back. ${INVITATION}`);
    if (isUp && (wasAway || !this.hasDrawings)) this.showDrawings();
    this.showLogin(name === "locked", isUp);
    this.run?.serverChanged(name);
    this.render();
  }

  showName({ name, description }) {
    setText("name", name);
    setText("description", description);
    document.title = `${name} · Hopline`;
  }

  /** A server that comes back with the same graph leaves the user's settings as they are. */
  showGraph(graph) {
    const identity = ({ status, video_load, ...lasting }) => JSON.stringify(lasting);
    if (this.graph && identity(graph) === identity(this.graph)) return;
    this.graph = graph;
    this.hasDrawings = false;
    for (const kind of graph.kinds) this.drawings.usualSteps[kind] = graph.parameters[kind].steps?.value;
    this.controls.show(this.parameters);
    for (const id of ["microphone", "sample"]) setShown(id, graph.rates.length > 0);
    for (const id of ["webcam", "size"]) setShown(id, this.takes("video"));
    for (const id of ["open", "compare"]) setShown(id, true);
    const options = sizeNames(graph.sizes).map((name) => element("option", { value: name }, `Up to ${name}p`));
    byId("size").replaceChildren(...options);
    byId("size").value = defaultSize(graph);
    if (this.run) return;
    setShown("spectra", this.takes("audio"));
    setShown("picture", !this.takes("audio"));
    notice(INVITATION);
  }

  async showDrawings() {
    this.hasDrawings = true;
    await this.drawings.show(Object.values(this.queries()));
    this.hasDrawings = byId("drawings").hasChildNodes();
  }

  /** The form stays until the sources can take over the focus from it. */
  showLogin(isLocked, isUp) {
    if (isUp) setShown("login", false);
    if (!isLocked || !byId("login").hidden) return;
    setShown("login", true);
    byId("token").focus();
  }

  render() {
    const { state, run } = this;
    const isBusy = Boolean(run?.status);
    // Our own stream may be the one that fills the server, or that it compiles for.
    const isOurDoing = isBusy && (state === STATES.full || (state === STATES.compiling && run.status === "Starting"));
    const isWell = state === STATES.ready || isOurDoing;
    const word = (isWell && run?.status) || state.word;
    const isWrongToken = state === STATES.locked && this.server.token;
    setText("status", word);
    setText("advice", isWell ? "" : isWrongToken ? "This server does not take that token." : state.advice);
    byId("status").className = isWell ? (isBusy ? "busy" : "") : state === STATES.connecting ? "" : "problem";
    for (const id of ["microphone", "webcam", "sample"]) setEnabled(id, state.takesStreams || run?.status === "Live");
    setEnabled("open", state.takesFiles);
    setEnabled("stop", isBusy);
    setEnabled("save", Boolean(run?.canSave));
  }
}
