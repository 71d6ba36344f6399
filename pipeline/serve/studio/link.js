// One live stream's socket.

import { Refusal } from "./server.js";

export class Link {
  /**
   * Resolves once the server is ready. `on` hears each `data` and `message`, and of a `failure`.
   * The signal cuts the socket without a word, whether it is ready or not.
   */
  static open(server, query, on, signal) {
    signal.throwIfAborted();
    const socket = server.socket("v1/stream", query);
    return new Promise((resolve, reject) => {
      let link = null;
      let problem = new Refusal();
      socket.onmessage = ({ data }) => {
        if (typeof data !== "string") return on.data(data);
        const message = JSON.parse(data);
        if (message.type === "ready") resolve((link = new Link(socket, message)));
        else if (message.type === "end") problem = null;
        else if (message.type === "error" && message.reason !== "bad_message") problem = new Refusal(message);
        else if (message.type === "stats") on.message((link.stats = message), link);
        else on.message(message, link);
      };
      socket.onclose = () => {
        link?.markClosed();
        if (!link) reject(problem);
        else if (problem) on.failure(problem);
      };
      signal.addEventListener("abort", () => {
        socket.onmessage = socket.onclose = null;
        socket.close();
        link?.markClosed();
        reject(signal.reason);
      });
    });
  }

  stats = { hops: 0, late_hops: 0 };

  constructor(socket, ready) {
    Object.assign(this, { socket, ready });
    this.closed = new Promise((resolve) => (this.markClosed = resolve));
  }

  send(data) {
    if (this.socket.readyState === WebSocket.OPEN && !this.hasEnded) this.socket.send(data);
  }

  tell(message) {
    this.send(JSON.stringify(message));
  }

  /** Resolves once the last output has come. */
  end() {
    this.tell({ type: "end" });
    this.hasEnded = true;
    return this.closed;
  }
}
