// Frames through the server and back to a canvas, with the A/B switch.

const MOST_IN_FLIGHT = 2;
const QUALITY = 0.95;

export class Pictures {
  static async start(server, [width, height], video, canvas, on) {
    const pictures = new Pictures(width, height, video, canvas);
    const query = { width, height, format: "jpeg" };
    const link = await server.open(query, { ...on, data: (x) => pictures.receive(x) });
    pictures.link = link;
    Object.assign(canvas, { width: link.ready.output?.width ?? width, height: link.ready.output?.height ?? height });
    pictures.timer = setInterval(() => pictures.capture(), 1000 / link.ready.rate);
    return pictures;
  }

  inFlight = [];
  shown = Promise.resolve();
  isAfter = true;

  constructor(width, height, video, canvas) {
    Object.assign(this, { video, canvas, frame: new OffscreenCanvas(width, height) });
  }

  /** A frame that finds the server busy is dropped, so that no delay builds up. */
  async capture() {
    const { video, frame, link } = this;
    const isBusy = this.isEncoding || this.inFlight.length >= MOST_IN_FLIGHT + link.ready.delay;
    if (isBusy || !video.videoWidth) return;
    this.isEncoding = true;
    const scale = Math.max(frame.width / video.videoWidth, frame.height / video.videoHeight);
    const [width, height] = [video.videoWidth * scale, video.videoHeight * scale];
    frame.getContext("2d").drawImage(video, (frame.width - width) / 2, (frame.height - height) / 2, width, height);
    const encoded = await frame.convertToBlob({ type: "image/jpeg", quality: QUALITY });
    link.send(await encoded.arrayBuffer());
    if (link.ready.output) this.inFlight.push(encoded);
    else this.show(encoded, encoded);
    this.isEncoding = false;
  }

  receive(buffer) {
    const after = new Blob([buffer], { type: "image/jpeg" });
    this.show(this.inFlight.shift() ?? this.pair[0], after);
  }

  show(...pair) {
    this.pair = pair;
    this.shown = this.shown.then(async () => {
      const image = await createImageBitmap(pair[Number(this.isAfter)]);
      this.canvas.getContext("2d").drawImage(image, 0, 0, this.canvas.width, this.canvas.height);
      image.close();
    });
  }

  choose(isAfter) {
    this.isAfter = isAfter;
    if (this.pair) this.show(...this.pair);
  }

  async stop() {
    clearInterval(this.timer);
    await this.link.end();
  }
}
