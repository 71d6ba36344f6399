"""The cases whose files lie in tests/compatibility/version1, for recording and for checking."""

import json
import runpy
import wave

import numpy as np
import onnxruntime

import hopline

from support.programs import ROOT

FOLDER = ROOT / "tests/compatibility/version1"
RATE = 16000
GRAPH_STATES = {
    "denoise-16k": ("denoise", 16000),
    "denoise-48k": ("denoise", 48000),
    "denoise-fast": ("denoise-fast", 16000),
    "dereverb": ("dereverb", 16000),
    "postfilter": ("postfilter", 16000),
    "podcast": ("podcast", 16000),
    "gate": ("gate", 16000),
    "vad": ("vad", 16000),
    "keywords": ("keywords", 16000),
    "own": (FOLDER / "own.yaml", 16000),
}
MODEL_STATES = ["Recurrent", "WindowedAttention", "CentredStft", "CastsAndPositions"]
TRAINING = [
    *("train", "denoise", "--from", "start.safetensors", "-o", "trained.safetensors"),
    *("--speech", "speech", "--noise", "noise", "--batch", 1, "--device", "cpu"),
    *("--steps", 54, "--polish-steps", 0, "--flow-steps", 2),
]
FOLDER_RUN = ["run", "copy", "-i", "takes/", "-o", "clean/", "--jobs", 1]


def read_wav(path):
    with wave.open(str(path)) as file:
        return np.frombuffer(file.readframes(file.getnframes()), "<i2").astype("f") / 32768


def write_wav(path, samples):
    path.parent.mkdir(exist_ok=True)
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes(np.round(samples * 32767).astype("<i2").tobytes())


def speech(rate=RATE):
    """Noisy speech, a pause, the word "stop" and another pause: no offset, at an ordinary level.

    The speech is from the demo clip, and the word is synthesised by eSpeak NG.
    """
    samples = read_wav(FOLDER / "speech.wav")
    times = np.arange(len(samples) * rate // RATE) * RATE / rate
    return np.interp(times, np.arange(len(samples)), samples).astype("f")


def open_graph(name, backend="native"):
    """A lower threshold keeps the keyword clear of it, whatever is corrected in the features."""
    graph, rate = GRAPH_STATES[name]
    settings = {"threshold": 0.6} if name == "keywords" else {}
    return hopline.load(graph, **settings).open(rate, backend=backend)


def graph_signal(name):
    """What came before the state was saved, and what follows. The cut is inside the last word."""
    rate = GRAPH_STATES[name][1]
    return np.split(speech(rate), [int(2.7 * rate) + 1])


def model_signal():
    """The same for a model, cut in the middle of a hop."""
    return np.split(speech()[None, None, 16000:17600], [1003], -1)


def own_model(name):
    return runpy.run_path(str(FOLDER / "own.py"))[name]()


def model_stream(name, backend="native"):
    return hopline.streamify(own_model(name), model_signal()[0][..., :320], hop=32, backend=backend)


def excerpt():
    return speech()[16000:20000]


def frames():
    ramps = np.indices((3, 16, 24, 3)).T @ [9, 5, 7, 40]
    return (128 + 100 * np.sin(ramps.T / 20)).astype("uint8")


def upscaled(weights):
    with hopline.load("upscale", model=str(weights)).open(rate=30, size=(24, 16)) as stream:
        return np.concatenate([stream.push(frames()), stream.flush()])


def open_call():
    return hopline.load("call").open({"sound": RATE, "picture": 30}, size=(24, 16))


def call_signal(seed):
    """A tenth of a second of a still, noisy picture, with its sound."""
    noise = np.random.default_rng(seed).integers(-20, 21, (3, 16, 24, 3))
    return {"sound": excerpt()[:1600], "picture": (frames()[0] + noise).astype("uint8")}


def write_training_data(folder):
    write_wav(folder / "speech/a.wav", speech())
    write_wav(folder / "noise/a.wav", 0.1 * np.sin(0.7 * np.arange(50000.0) ** 2))


def run_exported(path, samples):
    """As docs/onnx.md shows it. Returns the metadata and the output."""
    session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    about = json.loads(session.get_modelmeta().custom_metadata_map["hopline"])
    state = {s["input"]: np.full(s["shape"], s["initial"], s["dtype"]) for s in about["state"]}
    wanted, parts = ["output0", *(s["output"] for s in about["state"])], []
    for chunk in samples.reshape(-1, 1, 1, about["inputs"][0]["hop"]):
        output, *fresh = session.run(wanted, {"input0": chunk, **state})
        state = dict(zip(state, fresh, strict=True))
        parts.append(output.ravel())
    return about, np.concatenate(parts)[about["outputs"][0]["delay"] :]
