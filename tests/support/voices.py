"""A tiny voice with random weights, in the form in which Piper publishes its own."""

import json
import warnings

import numpy as np
import onnx
import onnxruntime
import torch
from torch import nn
from torch.nn import functional

SYMBOLS = "_^$ !'(),-.:;?abcdefghijklmnopqrstuvwxyz" + "æçðøŋœɐɑɒɔəɚɛɜɡɪɬɹɾʁʃʊʌʒʔˈˌːθᵻ\u0303\u0329"
WIDTH = 8


class Coupling(nn.Module):
    def __init__(self):
        super().__init__()
        self.gates = nn.Conv1d(WIDTH // 2, WIDTH, 5, padding=2)
        self.speaker = nn.Conv1d(4, 2 * WIDTH, 1)

    def forward(self, x, mask, speaker):
        kept, moved = x.flip(1).split(WIDTH // 2, 1)
        gates = self.gates(kept * mask)
        if speaker is not None:
            gates = gates + self.speaker(speaker)[:, WIDTH:]
        shift = gates[:, : WIDTH // 2].tanh() * gates[:, WIDTH // 2 :].sigmoid()
        return torch.cat([kept, (moved - shift) * mask], 1)


class TinyVoice(nn.Module):
    """It has VITS's parts in their order, and gives 64 samples for a frame."""

    def __init__(self):
        super().__init__()
        self.phonemes, self.speakers = nn.Embedding(len(SYMBOLS), WIDTH), nn.Embedding(3, 4)
        self.prior = nn.Conv1d(WIDTH, 2 * WIDTH + 1, 3, padding=1)
        self.flow = nn.ModuleList([Coupling(), Coupling()])
        self.entry, self.speaker = nn.Conv1d(WIDTH, WIDTH, 7, padding=3), nn.Conv1d(4, WIDTH, 1)
        self.upsamplers = nn.ModuleList(nn.ConvTranspose1d(WIDTH, n, 16, 8, 4) for n in (WIDTH, 1))

    def forward(self, ids, lengths, scales, number=None):
        speaker = None if number is None else self.speakers(number)[..., None]
        inside = (torch.arange(ids.shape[1])[None] < lengths[:, None])[:, None]
        mean, spread, pace = self.prior(self.phonemes(ids).transpose(1, 2)).split(WIDTH, 1)
        pace = 1.5 + 0.3 * (pace + scales[2] * torch.randn_like(pace)).tanh()
        durations = (pace.exp() * inside * scales[1]).ceil()
        ends, frames = durations.cumsum(2), torch.arange(durations.sum().long())
        path = ((frames[:, None] < ends) & (frames[:, None] >= ends - durations)).float()
        mask = (frames[None] < durations.sum((1, 2))[:, None]).float()[:, None]
        mean, spread = (x @ path.transpose(1, 2) for x in (mean, spread))
        x = mean + torch.randn_like(mean) * (0.1 * spread).exp() * scales[0]
        for coupling in self.flow:
            x = coupling(x, mask, speaker)
        x = self.entry(x * mask)
        x = x if speaker is None else x + self.speaker(speaker)
        for upsampler in self.upsamplers:
            x = upsampler(functional.leaky_relu(x, 0.1))
        return (0.5 * x.tanh())[:, None]


def write_config(model, **changes):
    config = {
        "audio": {"sample_rate": 16000},
        "espeak": {"voice": "en-us"},
        "inference": {"noise_scale": 0.5, "length_scale": 1.2, "noise_w": 0.7},
        "phoneme_id_map": {symbol: [number] for number, symbol in enumerate(SYMBOLS)},
        "num_speakers": 3,
        "speaker_id_map": {"ann": 0, "2": 1, "3922": 2},
    }
    model.with_name(f"{model.name}.json").write_text(json.dumps(config | changes))
    return model


def write_voice(path, has_speakers=True, opset=15):
    """Its tensors are only numbered, as older exporters left them."""
    example = torch.arange(20)[None], torch.tensor([20]), torch.ones(3), torch.tensor([0])
    names = ["input", "input_lengths", "scales", "sid"][: 3 + has_speakers]
    with torch.random.fork_rng(), warnings.catch_warnings(action="ignore"):
        torch.manual_seed(0)
        torch.onnx.export(
            TinyVoice().eval(), example[: len(names)], path, input_names=names, output_names=["output"],
            dynamic_axes={"input": {1: "phonemes"}, "output": {3: "time"}}, opset_version=opset, dynamo=False,
        )  # fmt: skip
    model = onnx.load(path)
    made = (name for node in model.graph.node for name in node.output if name != "output")
    numbers = {name: str(number) for number, name in enumerate(made)}
    for node in model.graph.node:
        node.name = ""
        for tensors in (node.input, node.output):
            tensors[:] = [numbers.get(name, name) for name in tensors]
    onnx.save(model, path)
    return write_config(path, **({} if has_speakers else {"num_speakers": 1, "speaker_id_map": {}}))


def whole_sentence(path, ids, length_scale, **inputs):
    """What ONNX Runtime gives for the file as it is, without noise."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    inputs |= {
        "input": [ids],
        "input_lengths": [len(ids)],
        "scales": np.float32([0, length_scale, 0]),
    }
    session = onnxruntime.InferenceSession(path, options)
    return session.run(None, {name: np.array(x) for name, x in inputs.items()})[0].ravel()
