// The page's requests and sockets, with the token that they need.

export const LOST = "lost";

/** Why a socket ended. `reason` is the server's word for it, or LOST. */
export class Refusal extends Error {
  constructor({ reason, message } = { reason: LOST, message: "the connection to the server was lost." }) {
    super(message);
    this.reason = reason;
  }
}

export class Server {
  #token = "";

  get token() {
    return this.#token;
  }

  /** A copied token often brings a space or a line break with it. */
  set token(text) {
    this.#token = text.trim();
  }

  #url(path, query, hasToken) {
    const parameters = new URLSearchParams(hasToken ? { ...query, token: this.token } : query);
    return new URL(`${path}?${parameters}`, location.href);
  }

  /** The token stays out of the URL, and so out of logs, unless no header could hold it. */
  fetch(path, query = {}, signal = null) {
    const fitsHeader = /^[ -~]+$/.test(this.token);
    const headers = fitsHeader ? { Authorization: `Bearer ${this.token}` } : {};
    return fetch(this.#url(path, query, this.token && !fitsHeader), { headers, signal, cache: "no-store" });
  }

  socket(path, query = {}) {
    const url = this.#url(path, query, this.token);
    url.protocol = url.protocol.replace("http", "ws");
    return Object.assign(new WebSocket(url), { binaryType: "arraybuffer" });
  }
}
