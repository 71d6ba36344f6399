// Sends a whole file to the server, and gathers the files that come back. upload.py is its other end.

import { Refusal } from "./server.js";

/**
 * `on.progress` hears a stage and its share, if that is known. `on.result` hears the run's figures
 * and files as soon as they are here. It resolves with the comparison's layout and all the files.
 */
export function upload(server, file, settings, on, signal) {
  const socket = server.socket("v1/file");
  const [pieces, files] = [[], {}];
  let sent = 0;
  return new Promise((resolve, reject) => {
    const handlers = {
      waiting: () => on.progress("waiting", null),
      progress: ({ stage, share }) => on.progress(stage, share),
      async more({ bytes }) {
        on.progress("sending", sent / file.size);
        const piece = await file.slice(sent, (sent += bytes)).arrayBuffer().catch(() => null);
        if (piece) socket.send(piece);
        else reject(new Error("it can no longer be read. Open it again."));
      },
      file: ({ role, suffix }) => (files[role] = { blob: new Blob(pieces.splice(0)), suffix }),
      result: (figures) => on.result(figures, files),
      comparison: (layout) => resolve({ layout, files }),
      error: (message) => reject(new Refusal(message)),
    };
    const suffix = file.name.match(/\.\w{1,5}$/)?.[0] ?? "";
    socket.onopen = () => socket.send(JSON.stringify({ type: "file", bytes: file.size, suffix, set: settings }));
    socket.onmessage = ({ data }) => {
      if (typeof data === "string") {
        const message = JSON.parse(data);
        return handlers[message.type]?.(message);
      }
      pieces.push(new Blob([data]));
      socket.send(JSON.stringify({ type: "more" }));
    };
    socket.onclose = () => reject(new Refusal());
    signal.addEventListener("abort", () => {
      socket.onmessage = null;
      reject(signal.reason);
    });
  }).finally(() => socket.close());
}
