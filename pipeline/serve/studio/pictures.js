// Live frames through the server and back to the screen, each shown when its sound is heard.

import { Link } from "./link.js";
import { showFrame } from "./screen.js";

const MOST_IN_FLIGHT = 2;
const QUALITY = 0.92;
const RECENT_MS = 2000;
const DECODING_MS = 20;

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

export class Pictures {
  static async start(server, query, video, on, signal) {
    const pictures = new Pictures(query, video);
    pictures.link = await Link.open(server, { ...query, format: "jpeg" }, { ...on, data: (x) => pictures.receive(x) }, signal);
    pictures.timer = setInterval(() => pictures.capture(), 1000 / pictures.link.ready.rate);
    return pictures;
  }

  /** How long after its capture the sound is heard. Frames wait until then. */
  soundDelay = 0;
  side = 1;
  sent = new Map();
  sentCount = 0;
  receivedCount = 0;
  waiting = [];
  trips = [];
  shownAt = [];

  constructor({ width, height }, video) {
    Object.assign(this, { video, canvas: new OffscreenCanvas(width, height) });
  }

  /** The frames that go in for each that comes out. */
  get ratio() {
    const { rate, output } = this.link.ready;
    return rate / (output?.rate ?? rate);
  }

  /** The longest that a frame has lately needed from the camera to the screen. */
  get delay() {
    return Math.max(0, ...this.trips.map((trip) => trip.ms)) + DECODING_MS;
  }

  get frameRate() {
    this.shownAt = this.shownAt.filter((time) => time > performance.now() - 1000);
    return this.shownAt.length;
  }

  /** A frame that finds the server busy is skipped, so that no delay builds up. */
  async capture() {
    const { video, canvas, link, ratio } = this;
    const inFlight = link.ready.output ? this.sentCount - this.receivedCount * ratio : 0;
    const isBusy = inFlight >= (MOST_IN_FLIGHT + link.ready.delay) * Math.max(ratio, 1);
    if (this.isEncoding || isBusy || link.socket.bufferedAmount || !video.videoWidth) return;
    this.isEncoding = true;
    // The whole picture is sent. If the server has no size of its shape, it is stretched to the
    // nearest, and stretched back on the screen.
    const stretch = (video.videoWidth / video.videoHeight) * (canvas.height / canvas.width);
    const frame = { at: performance.now(), stretch };
    canvas.getContext("2d").drawImage(video, 0, 0, canvas.width, canvas.height);
    frame.before = await canvas.convertToBlob({ type: "image/jpeg", quality: QUALITY });
    link.send(await frame.before.arrayBuffer());
    if (link.ready.output) this.sent.set(this.sentCount++, frame);
    else this.enqueue({ ...frame, after: frame.before });
    this.isEncoding = false;
  }

  receive(buffer) {
    const number = Math.min(Math.floor(this.receivedCount++ * this.ratio), this.sentCount - 1);
    for (const earlier of this.sent.keys()) if (earlier < number) this.sent.delete(earlier);
    this.enqueue({ ...this.sent.get(number), after: new Blob([buffer], { type: "image/jpeg" }) });
  }

  async enqueue(frame) {
    const now = performance.now();
    this.trips = [...this.trips.filter((trip) => trip.ended > now - RECENT_MS), { ended: now, ms: now - frame.at }];
    if (this.waiting.push(frame) > 1) return; // the loop below is running already
    const msLeft = (each) => each.at + this.soundDelay - performance.now();
    for (; this.waiting.length; this.waiting.shift()) {
      const [first, second] = this.waiting;
      if (second && msLeft(second) < 0) continue;
      await this.show(first, () => sleep(msLeft(first)));
      this.shownAt.push(performance.now());
    }
  }

  async show(frame, untilDue = () => null) {
    const image = await createImageBitmap(this.side ? frame.after : frame.before);
    await untilDue();
    if (!this.isStopped) showFrame(image, [0, image.width, image.height], (image.width / image.height) * frame.stretch);
    image.close();
  }

  choose({ side }) {
    this.side = side;
  }

  stop() {
    this.isStopped = true;
    clearInterval(this.timer);
    return this.link.end();
  }
}
