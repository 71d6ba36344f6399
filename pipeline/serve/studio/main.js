// Connects the page's buttons and keys to the studio, and starts it.

import { byId, onPress } from "./dom.js";
import { FileRun } from "./file-run.js";
import { LiveRun } from "./live-run.js";
import { openDevices, openSample } from "./sources.js";
import { Studio } from "./studio.js";

const SEEK_KEYS = { ArrowLeft: -1, ArrowDown: -1, ArrowRight: 1, ArrowUp: 1 };
const LONGEST_SEEK_SECONDS = 5;
const studio = new Studio();

const openFile = (file) => file && studio.begin(new FileRun(studio, file));

function goLive(hasVideo) {
  const hasSound = studio.graph.rates.length > 0;
  studio.begin(new LiveRun(studio, (onEnded) => openDevices({ hasSound, hasVideo }, onEnded)));
}

function useToken(token) {
  studio.server.token = token;
  studio.watch.check();
}

/** A link may end in #token=…, which then leaves the address bar. A + in it is no space. */
function useTokenOfLink() {
  const written = location.hash.match(/^#token=(.*)/)?.[1];
  history.replaceState(null, "", location.pathname);
  try {
    useToken(written ? decodeURIComponent(written) : studio.server.token);
  } catch {
    useToken(written); // it holds a % of its own
  }
}

onPress("microphone", () => goLive(false));
onPress("webcam", () => goLive(true));
onPress("sample", () => studio.begin(new LiveRun(studio, openSample)));
onPress("open", () => byId("file").click());
onPress("stop", () => studio.run.stop());
onPress("save", () => studio.run.save());
onPress("save-words", () => studio.run.save(studio.run.words));
onPress("play", () => studio.run.player?.toggle());
for (const id of ["side-a", "side-b", "listen"]) byId(id).onchange = () => studio.run?.choose();
byId("size").onchange = () => studio.run?.source?.video && studio.run.reconnect();
byId("file").onchange = ({ target }) => {
  openFile(target.files[0]);
  target.value = "";
};
byId("login").onsubmit = (event) => {
  event.preventDefault();
  useToken(byId("token").value);
};

byId("position").oninput = ({ target }) => studio.run.player?.seek(target.valueAsNumber);
byId("position").onkeydown = (event) => {
  const { player } = studio.run;
  if (!player || !SEEK_KEYS[event.key]) return;
  event.preventDefault();
  player.seek(player.seconds + SEEK_KEYS[event.key] * Math.min(player.media.duration / 20, LONGEST_SEEK_SECONDS));
};
for (const side of ["before", "after"]) {
  byId(side).onclick = ({ offsetX, target }) => {
    studio.run?.player?.seek((offsetX / target.clientWidth) * studio.run.player.media.duration);
  };
}

addEventListener("keydown", ({ key, target, ctrlKey, metaKey, altKey }) => {
  const isTyping = ["text", "password"].includes(target.type);
  if (!isTyping && !ctrlKey && !metaKey && !altKey) byId(`side-${key?.toLowerCase()}`)?.click();
});
for (const type of ["dragover", "dragleave", "drop"]) {
  addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.toggle("dropping", type === "dragover");
    if (type === "drop") openFile(event.dataTransfer.files[0]);
  });
}
addEventListener("hashchange", useTokenOfLink);

studio.render();
useTokenOfLink();
