// Asks the server every second how it is, so that the page never claims more than is true.

const EVERY_MS = 1000;
const PATIENCE_MS = 1500;
const GIVE_UP_MS = 10000;

/** For each state of the server: its word on the page, and what the user should know. */
export const STATES = {
  connecting: { word: "Connecting", advice: "" },
  ready: { word: "Ready", advice: "", takesStreams: true, takesFiles: true },
  full: { word: "Full", advice: "The server is full. You can go live as soon as it has room.", takesFiles: true },
  compiling: { word: "Compiling", advice: "The server is compiling the graph. That takes longest the first time." },
  draining: { word: "Shutting down", advice: "The server is shutting down." },
  locked: { word: "Locked", advice: "This server needs its token." },
  refused: { word: "Refused", advice: "The server refuses this page. Start it with --allow-host or --allow-origin." },
  silent: { word: "No answer", advice: "The server does not answer. The page goes on when it does." },
  offline: { word: "Offline", advice: "The server cannot be reached. The page goes on when it is back." },
};

export class Watch {
  /** `report` hears the server's state, and its description of the graph if it gave one. */
  constructor(server, report) {
    Object.assign(this, { server, report });
  }

  /** Asks now, and then goes on asking. */
  async check() {
    clearTimeout(this.next);
    const asking = (this.latest = {});
    const tell = (...news) => asking === this.latest && this.report(...news);
    const impatience = setTimeout(() => tell("silent"), PATIENCE_MS);
    const news = await this.ask().catch((error) => [error.name === "TimeoutError" ? "silent" : "offline"]);
    clearTimeout(impatience);
    if (asking !== this.latest) return;
    this.next = setTimeout(() => this.check(), EVERY_MS);
    tell(...news);
  }

  async ask() {
    const response = await this.server.fetch("v1/graph", {}, AbortSignal.timeout(GIVE_UP_MS));
    // The server answers 503 when it has too many connections, and a proxy 502 when it is gone.
    if (!response.ok) return [{ 401: "locked", 403: "refused", 503: "full" }[response.status] ?? "offline"];
    const graph = await response.json();
    return [graph.status, graph];
  }
}
