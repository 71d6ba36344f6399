// The page's requests and sockets.

export class Server {
  token = "";

  fetch(path) {
    return fetch(path, { headers: this.token ? { Authorization: `Bearer ${this.token}` } : {} });
  }

  /** Resolves with a Link once the server is ready. `on` has `data`, `message` and `close`. */
  open(query, on) {
    const parameters = new URLSearchParams(this.token ? { ...query, token: this.token } : query);
    const url = new URL(`v1/stream?${parameters}`, location.href);
    url.protocol = url.protocol.replace("http", "ws");
    const socket = new WebSocket(url);
    socket.binaryType = "arraybuffer";
    return new Promise((resolve, reject) => {
      let problem = "the connection to the server was lost.";
      let link = null;
      socket.onmessage = ({ data }) => {
        if (typeof data !== "string") return on.data(data);
        const message = JSON.parse(data);
        if (message.type === "ready") return resolve((link = new Link(socket, message)));
        if (message.type === "end") problem = null;
        if (message.type === "error" && message.reason !== "bad_message") problem = message.message;
        else on.message(message, link);
      };
      socket.onclose = () => (link ? on.close(problem) : reject(new Error(problem)));
    });
  }
}

class Link {
  constructor(socket, ready) {
    this.socket = socket;
    this.ready = ready;
    this.closed = new Promise((resolve) => socket.addEventListener("close", resolve));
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
