// Keeps all the sound that comes back in a live run, to be saved as a WAV of floats.

const MOST_BYTES = 2 ** 31;
const PACKETS_IN_A_BLOB = 1000;

export class Recording {
  blobs = [];
  recent = [];
  bytes = 0;
  isFull = false;

  /** Blobs can go to disk, so a long run does not fill the page's memory. */
  add(samples, format) {
    this.isFull ||= this.bytes + samples.byteLength > MOST_BYTES;
    if (this.isFull) return;
    this.format = format;
    this.bytes += samples.byteLength;
    if (this.recent.push(samples) >= PACKETS_IN_A_BLOB) this.blobs.push(new Blob(this.recent.splice(0)));
  }

  asWav() {
    const { rate, channels } = this.format;
    const words = (...numbers) => new Uint32Array(numbers);
    const halves = (...numbers) => new Uint16Array(numbers);
    const format = [words(16), halves(3, channels), words(rate, 4 * rate * channels), halves(4 * channels, 32)];
    const head = ["RIFF", words(36 + this.bytes), "WAVEfmt ", ...format, "data", words(this.bytes)];
    return new Blob([...head, ...this.blobs, ...this.recent], { type: "audio/wav" });
  }
}
