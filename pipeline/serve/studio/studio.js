// Ties the page together: a source, its streams, and the panels that show them.

import { HopTimes, Spectrogram } from "./charts.js";
import { Server } from "./link.js";
import { Controls, byId, element, showEvent } from "./panels.js";
import { Pictures } from "./pictures.js";
import { Sound } from "./sound.js";

const STATS_MS = 200;
const TAIL_MS = 500;
const server = new Server();
const controls = new Controls();
let graph = null;
let run = null;
let lastSound = null;
let turn = Promise.resolve();

/** One start or stop at a time, however fast the clicks come. */
const inTurn = (work) => (turn = turn.then(work).catch((error) => notice(error.message, true)));
const takes = (kind) => graph.kinds.includes(kind);
const milliseconds = (time) => (time === undefined ? "–" : `${time.toFixed(time < 10 ? 2 : 0)} ms`);
const soundQuery = () => ({ rate: Math.max(...graph.rates), channels: graph.channels });
const frameSize = () => graph.sizes[byId("size").selectedIndex];

function notice(text, isProblem = false) {
  const sentence = isProblem ? text.charAt(0).toUpperCase() + text.slice(1) : text;
  Object.assign(byId("notice"), { textContent: sentence, className: isProblem ? "problem" : "" });
}

function status(text) {
  Object.assign(byId("status"), { textContent: text, className: text.toLowerCase() });
}

function choose() {
  for (const stream of run?.streams ?? []) stream.choose(byId("side-b").checked, byId("listen").checked);
}

function onMessage(message, link) {
  if (message.type === "event") showEvent(message.event);
  else if (message.type === "error") notice(message.message, true);
  else if (message.type === "draining") notice("The server is shutting down.", true);
  else if (message.type === "stats" && link === run?.streams[0].link) {
    run.times.add(message.hop_ms);
    byId("median").textContent = milliseconds(run.times.percentile(0.5));
    byId("high").textContent = milliseconds(run.times.percentile(0.99));
    byId("late").textContent = `${message.late_hops} of ${message.hops}`;
  }
}

function onClose(problem) {
  if (problem === null) return;
  notice(problem, true);
  inTurn(stop);
}

function watchSound(sound) {
  const charts = ["before", "after"].map((side) => [side, new Spectrogram(byId(side), sound[side].analyser)]);
  for (const label of document.querySelectorAll(".top")) label.textContent = `${charts[0][1].top / 1000} kHz`;
  document.querySelector("figure.after").hidden = !sound.link.ready.output;
  const draw = () => {
    if (sound.context.state === "closed") return;
    for (const [side, chart] of charts) byId(`${side}-level`).textContent = `${chart.draw().toFixed(0)} dB`;
    requestAnimationFrame(draw);
  };
  draw();
}

function showRun() {
  const links = run.streams.map((stream) => stream.link);
  const { hop_ms, latency_ms } = links[0].ready;
  controls.show(links);
  run.times = new HopTimes(byId("times"), hop_ms);
  run.timer = setInterval(() => links[0].tell({ type: "stats" }), STATS_MS);
  byId("budget").textContent = `dashed: the budget, ${milliseconds(hop_ms)}`;
  byId("latency").textContent = milliseconds(latency_ms.algorithmic);
  byId("words").hidden = !links.some((link) => link.ready.events);
  byId("compare").hidden = !links.some((link) => link.ready.output);
  byId("events").replaceChildren();
  byId("stop").hidden = false;
  choose();
  status("Live");
}

/** `source` has a media element, `connect` for its sound, and `release`. */
async function start(source) {
  const on = { message: onMessage, close: onClose };
  run = { source, streams: [] };
  status("Starting");
  try {
    if (source.connect && takes("audio")) {
      const { rate, channels } = soundQuery();
      const sound = await Sound.start(server, rate, channels, source.connect, on);
      run.streams.push(sound);
      lastSound = sound.link.ready.output && sound;
      byId("save").hidden = !lastSound;
      watchSound(sound);
    }
    const isFilmed = takes("video") && source.media?.videoWidth > 0;
    if (isFilmed) run.streams.push(await Pictures.start(server, frameSize(), source.media, byId("picture"), on));
    if (!run.streams.length) throw new Error("this graph needs video, and this source has none.");
    byId("picture").hidden = !isFilmed;
    showRun();
    await source.media?.play();
    notice(source.notice);
  } catch (error) {
    await stop();
    throw error;
  }
}

async function stop() {
  if (!run) return;
  const { source, streams, timer } = run;
  run = null;
  clearInterval(timer);
  source.release();
  status("Finishing");
  await Promise.all(streams.map((stream) => stream.stop()));
  byId("stop").hidden = true;
  status("Ready");
}

function loaded(media) {
  return new Promise((resolve, reject) => {
    media.onloadeddata = () => resolve(media);
    media.onerror = () => reject(new Error("this browser cannot play that file."));
  });
}

async function startDevice(wantsVideo) {
  await stop();
  if (!navigator.mediaDevices) throw new Error("browsers open devices only on localhost or over HTTPS.");
  const untouched = { echoCancellation: false, noiseSuppression: false, autoGainControl: false };
  const audio = takes("audio") && untouched;
  const stream = await navigator.mediaDevices.getUserMedia({ audio, video: wantsVideo }).catch((error) => {
    throw new Error(`cannot open the device: ${error.message}.`);
  });
  byId("listen").checked = false;
  await start({
    media: wantsVideo ? await loaded(element("video", { srcObject: stream, muted: true, playsInline: true, autoplay: true })) : null,
    connect: audio && ((context) => context.createMediaStreamSource(stream)),
    release: () => stream.getTracks().forEach((track) => track.stop()),
    notice: audio ? "Put headphones on before you tick Listen, or the microphone will feed back." : "",
  });
}

async function startFile(url, name, loop) {
  await stop();
  const media = await loaded(element("video", { src: url, loop, muted: !takes("audio"), playsInline: true }));
  media.onended = () => setTimeout(() => inTurn(() => run?.source.media === media && stop()), TAIL_MS);
  byId("listen").checked = true;
  await start({
    media,
    connect: (context) => context.createMediaElementSource(media),
    release() {
      media.pause();
      URL.revokeObjectURL(url);
    },
    notice: `Playing ${name}`,
  });
}

const openFile = (file) => file && graph && inTurn(() => startFile(URL.createObjectURL(file), file.name, false));

function save() {
  const href = URL.createObjectURL(lastSound.recording());
  element("a", { href, download: `${graph.name}.wav` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
}

async function showDrawings() {
  const [width, height] = frameSize() ?? [];
  const queries = [graph.rates.length && soundQuery(), width && { width, height }].filter(Boolean);
  const images = [];
  for (const query of queries) {
    const response = await server.fetch(`v1/graph.svg?${new URLSearchParams(query)}`);
    if (!response.ok) throw new Error(await response.text());
    const alt = "Each node of the graph, with its delay, cost and backend";
    images.push(element("img", { src: URL.createObjectURL(await response.blob()), alt }));
  }
  byId("drawings").replaceChildren(...images);
}

async function connect() {
  const response = await server.fetch("v1/graph");
  byId("login").hidden = response.status !== 401;
  if (response.status === 401) return notice("This server needs its token.", Boolean(server.token));
  const found = await response.json();
  byId("name").textContent = found.name;
  byId("description").textContent = found.description;
  document.title = `${found.name} · Hopline`;
  if (found.status === "compiling") {
    status("Compiling");
    return setTimeout(() => inTurn(connect), 500);
  }
  graph = found;
  for (const id of ["microphone", "sample", "spectra", "listening"]) byId(id).hidden = !takes("audio");
  for (const id of ["webcam", "size"]) byId(id).hidden = !takes("video");
  byId("picture").hidden = takes("audio");
  byId("open").hidden = false;
  byId("size").replaceChildren(...graph.sizes.map((size) => element("option", {}, size.join("×"))));
  notice("Pick a source, or drop a file anywhere on this page.");
  await showDrawings();
  status("Ready");
}

byId("microphone").onclick = () => inTurn(() => startDevice(false));
byId("webcam").onclick = () => inTurn(() => startDevice(true));
byId("sample").onclick = () => inTurn(() => startFile("studio/sample.flac", "a noisy sample, over and over.", true));
byId("open").onclick = () => byId("file").click();
byId("file").onchange = ({ target }) => {
  openFile(target.files[0]);
  target.value = "";
};
byId("size").onchange = () => inTurn(() => stop().then(showDrawings));
byId("stop").onclick = () => inTurn(stop);
byId("save").onclick = save;
for (const id of ["side-a", "side-b", "listen"]) byId(id).onchange = choose;
byId("login").onsubmit = (event) => {
  event.preventDefault();
  server.token = byId("token").value;
  inTurn(connect);
};
addEventListener("keydown", ({ key, target, ctrlKey, metaKey }) => {
  const isTyping = ["text", "password"].includes(target.type);
  if (!isTyping && !ctrlKey && !metaKey) byId(`side-${key.toLowerCase()}`)?.click();
});
for (const type of ["dragover", "dragleave", "drop"]) {
  addEventListener(type, (event) => {
    event.preventDefault();
    document.body.classList.toggle("dropping", type === "dragover");
    if (type === "drop") openFile(event.dataTransfer.files[0]);
  });
}

server.token = new URLSearchParams(location.hash.slice(1)).get("token") ?? "";
history.replaceState(null, "", location.pathname);
inTurn(connect);
