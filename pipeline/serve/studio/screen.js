// The canvas that shows video.

import { byId } from "./dom.js";

/** Draws a part of an image, at `shape`: its true width over its height. */
export function showFrame(image, [left, width, height], shape = width / height) {
  const canvas = byId("picture");
  const wide = Math.round(height * shape);
  if (canvas.width !== wide || canvas.height !== height) Object.assign(canvas, { width: wide, height });
  canvas.style.setProperty("--shape", shape);
  canvas.getContext("2d").drawImage(image, left, 0, width, height, 0, 0, wide, height);
}

export function clearScreen() {
  const canvas = byId("picture");
  canvas.getContext("2d").clearRect(0, 0, canvas.width, canvas.height);
}
