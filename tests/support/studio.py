"""The studio in a real Chromium, and one served graph with a little of everything."""

import contextlib
import shutil
from pathlib import Path

from playwright.sync_api import sync_playwright

import hopline.graphs

from support.programs import require

FLAGS = [
    "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
    "--disable-component-update", "--disable-sync", "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--use-fake-ui-for-media-stream", "--use-fake-device-for-media-stream",
]  # fmt: skip
NODES = """
import time, hopline
from hopline.events import event_steps

class Talker(hopline.HostNode):
    language: hopline.Live[str] = "auto"

    def output_specs(self, inputs):
        return hopline.Spec.events(inputs["in"].rate)

    def open(self, inputs):
        self.said = None

    def process(self, x):
        said, self.said = self.said, f"<img src=x id=planted> in {self.setting('language')}"
        caption = hopline.Event("final", 0.5, 1, self.said)
        return event_steps(x.shape[-1], [caption] * (said != self.said))

class Negative(hopline.HostNode):
    wait: hopline.Live[float] = 0.0

    def process(self, frames):
        time.sleep(float(self.live("wait", frames.shape[-1]).sum()))
        return 255 - frames
"""
MORE = """
  talk:   {type: nodes.py:Talker, from: input}
  text:   {type: events_out}
  camera: {type: video_in}
  flip:   {type: nodes.py:Negative}
  screen: {type: video_out}
"""
# Firefox's refusal, which Chromium does not have. Tests also listen in on the page's analysers.
SPY = """
const deviceRate = new AudioContext().sampleRate;
const connect = AudioContext.prototype.createMediaStreamSource;
AudioContext.prototype.createMediaStreamSource = function (stream) {
  if (this.sampleRate !== deviceRate) throw new Error("Connecting AudioNodes at another rate.");
  return connect.call(this, stream);
};
window.analysers = [];
window.AnalyserNode = class extends AnalyserNode {
  constructor(...given) { super(...given); analysers.push(this); }
};
"""
# A portrait camera and a microphone, which flash and beep together once a second.
CLAPPER = """() => {
  const context = new AudioContext();
  const canvas = Object.assign(document.createElement("canvas"), { width: 180, height: 320 });
  const [volume, microphone] = [new GainNode(context), new MediaStreamAudioDestinationNode(context)];
  const tone = new OscillatorNode(context);
  tone.connect(volume).connect(microphone);
  tone.start();
  setInterval(() => {
    const [isOn, pen] = [performance.now() % 1000 < 500, canvas.getContext("2d")];
    volume.gain.value = isOn ? 0.3 : 0;
    pen.fillStyle = isOn ? "white" : "black";
    pen.fillRect(0, 0, 180, 320);
  }, 10);
  const tracks = [...canvas.captureStream(30).getTracks(), ...microphone.stream.getTracks()];
  navigator.mediaDevices.getUserMedia = async () => new MediaStream(tracks);
}"""
# By how many milliseconds each of the next flashes is shown after its beep is heard.
FLASHES_AFTER_BEEPS = """async (count) => {
  const [analyser, samples, flashes, beeps] = [analysers.at(-2), new Float32Array(128), [], []];
  const { baseLatency, outputLatency } = analyser.context;
  const pen = document.getElementById("picture").getContext("2d");
  let [wasLoud, wasBright] = [true, true];
  while (flashes.length < count || beeps.length < count) {
    await new Promise((resolve) => setTimeout(resolve, 5));
    analyser.getFloatTimeDomainData(samples);
    const [isLoud, isBright] = [Math.max(...samples) > 0.1, pen.getImageData(9, 9, 1, 1).data[0] > 128];
    if (isLoud && !wasLoud) beeps.push(performance.now() + 1000 * (baseLatency + outputLatency));
    if (isBright && !wasBright) flashes.push(performance.now());
    [wasLoud, wasBright] = [isLoud, isBright];
  }
  return flashes.map((flash) => ((flash - beeps.at(-1) + 100500) % 1000) - 500);
}"""


def everything_graph(folder):
    """`denoise`, with captions beside it and a branch of video. Its name is markup."""
    denoise = Path(hopline.graphs.__file__).with_name("denoise.yaml").read_text()
    (folder / "nodes.py").write_text(NODES)
    path = folder / "<b id=planted>.yaml"
    path.write_text(denoise.replace("description: ", "description: <i id=planted>") + MORE)
    return path


@contextlib.contextmanager
def chromium(microphone):
    require("chromium")
    flags = [*FLAGS, f"--use-file-for-fake-audio-capture={microphone}"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        yield browser
        browser.close()
