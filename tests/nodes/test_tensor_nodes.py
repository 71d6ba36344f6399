"""Every built-in tensor node: against its offline form on every backend, and for what it means."""

import numpy as np
import pytest
import torch

import hopline
from hopline.graph import registry
from hopline.graph.node import TensorNode
from hopline.testing import check

from support.graphs import load, noise, tone
from support.streams import assert_close

GRAPHS = {
    "gain": "a: {type: gain, db: -7}",
    "delay mix": "a: {type: delay, time: 3ms}\nb: {type: mix, from: [a, input], gains: [2, -1]}",
    "bypass": "a: {type: gain, db: 6}\nb: {type: bypass, from: [a, input], enabled: true}",
    "split merge downmix": "a: {type: split}\nb: {type: downmix, from: input}\nc: {type: merge, from: [a.1, b, a.0]}",
    "stft istft": "a: {type: stft, window: 400, hop: 160}\nb: {type: istft}",
    "mel": "a: {type: stft}\nb: {type: mel}\nc: {type: features_out}",
    "compress_spectrum with_magnitude expand_spectrum": """
        s: {type: stft}
        c: {type: compress_spectrum, exponent: 0.3}
        m: {type: magnitude}
        w: {type: with_magnitude, from: [s, m]}
        e: {type: expand_spectrum, exponent: 0.3}
        i: {type: istft}
    """,
    "flow envelope top_band": """
        s: {type: stft}
        f: {type: flow, solver: midpoint, steps: 2, strength: 0.9}
        i: {type: istft}
        e: {type: envelope, from: f.gain}
        half: {type: gain, from: input, db: -6}
        t: {type: top_band, from: [i, input, half, e]}
    """,
}
ELSEWHERE = {
    "test_offset.py": "remove_offset",
    "test_user_models.py": "torch",
    "test_mastering.py": "highpass eq compressor loudness limiter",
    "test_codec.py": "encode decode",
    "speech/test_detectors.py": "speech_probability keyword_probability",
    "test_video_nodes.py": "optical_flow warp",
    "test_video_models.py": "upscale video_denoise",
    "test_blur.py": "background",
    "test_cancel_echo.py": "cancel_echo",
    "test_flow_tasks.py": "magnitude spatial_flow",
}


@pytest.mark.parametrize("name", GRAPHS)
def test_it_streams_exactly_on_every_backend(name, tmp_path):
    assert {"offline", "onnx backend", "torch backend"} < set(
        check(load(tmp_path, GRAPHS[name]), rate=16000, channels=2)
    )


def test_no_tensor_node_goes_untested():
    tensor_nodes = {
        name for name in registry.node_types() if issubclass(registry.node_class(name), TensorNode)
    }
    assert tensor_nodes == set(" ".join([*GRAPHS, *ELSEWHERE.values()]).split())


def test_levels_delay_and_channels(tmp_path):
    x = noise(2, 500)
    late = np.pad(x, ((0, 0), (24, 0)))[:, :500]
    wanted = {"gain": x * 10**-0.35, "delay mix": 2 * late - x, "bypass": x, "stft istft": x}
    wanted["split merge downmix"] = np.stack([x[1], x.mean(0), x[0]])
    wanted["compress_spectrum with_magnitude expand_spectrum"] = x
    for name, y in wanted.items():
        assert_close(load(tmp_path, GRAPHS[name]).process(x, 8000), y)


def test_stft_is_torchs_with_a_root_hann_window(tmp_path):
    x = noise(1, 2560)
    frames = load(tmp_path, "a: {type: stft}\nb: {type: features_out}").process(x, 16000)
    taper = torch.hann_window(512).sqrt()
    wanted = torch.stft(
        torch.tensor(x), 512, 256, 512, taper, True, "constant", True, return_complex=True
    )
    assert_close(frames, wanted[..., :10])


def test_mel_bands_are_slaneys(tmp_path):
    utils = pytest.importorskip("transformers.audio_utils")
    x = (tone(1000, 16000) + noise(16000))[None]
    frames = load(tmp_path, "a: {type: stft}\nb: {type: features_out}").process(x, 16000)
    filters = utils.mel_filter_bank(257, 80, 0, 8000, 16000, "slaney", "slaney")
    assert_close(
        load(tmp_path, GRAPHS["mel"]).process(x, 16000), np.log(filters.T @ abs(frames) + 1e-5)
    )


def test_levels_and_frequencies_may_be_written_with_their_units(tmp_path):
    nodes = "a: {type: stft}\nb: {type: mel, low_hz: 50Hz, high_hz: 7kHz}\nc: {type: features_out}"
    mel = load(tmp_path, nodes).definition.nodes["b"].node
    assert (mel.low_hz, mel.high_hz) == (50, 7000)
    assert hopline.load("gate", db="-40dB").definition.nodes["gate"].node.db == -40
