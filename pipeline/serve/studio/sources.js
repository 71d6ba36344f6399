// What a live run can start from. Each source has a `sound` node or a `video` element or both,
// a `notice` for the user, and `release`.

import { element } from "./dom.js";

const UNTOUCHED = { echoCancellation: false, noiseSuppression: false, autoGainControl: false };
const HD = { width: { ideal: 1280 }, height: { ideal: 720 }, frameRate: { ideal: 30 } };
const DEVICE_PROBLEMS = {
  NotAllowedError: "was not allowed. Allow it in the browser's settings for this page, and try again",
  NotFoundError: "was not found. Plug one in, and try again",
  NotReadableError: "is in use, or out of order. Close other programs that use it, and try again",
};

/** It keeps the device's own rate, since Firefox connects a microphone at no other. */
async function audioContext() {
  if (!isSecureContext) throw new Error("browsers run live sound only on localhost or over HTTPS. A file still works.");
  const context = new AudioContext();
  await context.audioWorklet.addModule("studio/worklet.js");
  return context;
}

export async function openDevices({ hasSound, hasVideo }, onEnded) {
  if (!navigator.mediaDevices) throw new Error("browsers open devices only on localhost or over HTTPS. A file still works.");
  const name = [hasVideo && "webcam", hasSound && "microphone"].filter(Boolean).join(" or ");
  const wanted = { audio: hasSound && UNTOUCHED, video: hasVideo && HD };
  const stream = await navigator.mediaDevices.getUserMedia(wanted).catch((error) => {
    throw new Error(`the ${name} ${DEVICE_PROBLEMS[error.name] ?? `cannot be opened: ${error.message}`}.`);
  });
  for (const track of stream.getTracks()) track.onended = () => onEnded(new Error(`the ${name} has gone.`));
  const source = {
    notice: hasSound ? "Put headphones on before you tick Listen, or the microphone will feed back." : "The webcam is on.",
    release() {
      for (const track of stream.getTracks()) track.stop();
      source.sound?.context.close();
    },
  };
  try {
    if (hasSound) source.sound = (await audioContext()).createMediaStreamSource(stream);
    if (hasVideo) source.video = element("video", { srcObject: stream, muted: true, playsInline: true });
    await source.video?.play();
  } catch (error) {
    source.release();
    throw error;
  }
  return source;
}

export async function openSample() {
  const bytes = await (await fetch("studio/sample.flac")).arrayBuffer();
  const context = await audioContext();
  const sound = new AudioBufferSourceNode(context, { buffer: await context.decodeAudioData(bytes), loop: true });
  sound.start();
  return { sound, isHeard: true, notice: "Playing a noisy sample, over and over.", release: () => context.close() };
}
