"""Regions, joins and the latency sum, against what a stream really does."""

from fractions import Fraction

import numpy as np
import pytest

import hopline
from hopline.graph import registry

from support.commands import invoke
from support.graphs import load, noise, streamed
from support.streams import assert_close

SPECTRAL = "s{0}: {{type: stft, window: {1}, hop: {2}}}\ni{0}: {{type: istft}}\n"
ROUND_TRIP = "d: {type: resample, rate: 16000}\n%su: {type: resample, like: input}\n"
CHAINS = {
    "one stft": (SPECTRAL.format(1, 64, 32), 16000),
    "two block sizes, fused": (SPECTRAL.format(1, 64, 32) + SPECTRAL.format(2, 96, 24), 16000),
    "whole ratio": (ROUND_TRIP % SPECTRAL.format(1, 64, 32), 48000),
    "fractional ratio": (ROUND_TRIP % SPECTRAL.format(1, 64, 32), 44100),
    "rebuffered": (SPECTRAL.format(1, 100, 50) + ROUND_TRIP % SPECTRAL.format(2, 64, 32), 32000),
    "dry and wet": (
        SPECTRAL.format(1, 64, 32)
        + "s2: {type: stft, window: 90, hop: 45, from: input}\ni2: {type: istft}\n"
        + "m: {type: mix, from: [i1, i2, input], gains: [0.5, 0.25, 0.25]}",
        16000,
    ),
}


@pytest.mark.parametrize("name", CHAINS)
def test_samples_are_released_when_the_plan_says(name, tmp_path):
    nodes, rate = CHAINS[name]
    graph, x = load(tmp_path, nodes), noise(6000)
    latency = graph.plan(rate)["latency_ms"]
    with graph.open(rate) as stream:
        released = np.cumsum([len(stream.push(x[n : n + 1])) for n in range(len(x))])
    # A sample's own duration is part of its wait.
    longest = (np.arange(1, len(x) + 1) - released).max() + 1
    planned = (latency["algorithmic"] + latency["rebuffering"]) * rate / 1000
    assert planned - rate / 16000 - 1 <= longest <= planned + 1
    assert (latency["rebuffering"] > 0) == (name == "rebuffered")


@pytest.mark.parametrize("block", [1, 128, 441, 1024])
def test_dry_and_wet_paths_are_aligned_at_any_block_size(block, tmp_path):
    x = noise(3000)
    assert_close(
        streamed(load(tmp_path, CHAINS["dry and wet"][0]), x, 16000, range(0, 3000, block)), x
    )


def test_an_impulse_in_the_last_sample_comes_out(tmp_path):
    x = np.zeros(1000, "f")
    x[-1] = 1
    assert_close(streamed(load(tmp_path, SPECTRAL.format(1, 512, 256)), x, 16000), x)


def test_neighbouring_tensor_nodes_fuse_and_a_resampler_parts_them():
    def regions(rate):
        return [region["nodes"] for region in hopline.load("denoise").plan(rate)["regions"]]

    front, back = ["centred", "stft", "flow", "istft", "envelope"], ["full", "level", "switch"]
    assert regions(16000) == [front + back]
    assert regions(44100) == [front, back]


def test_a_budget_that_cannot_be_met_shows_the_sum(tmp_path):
    graph = load(tmp_path, SPECTRAL.format(1, 512, 256), head="latency: 34ms\n")
    message = r":2: the latency budget is 34 ms.* 16 ms hop \+ 16 ms look-ahead .*= 36 ms.\nSet `latency: 36ms`"
    with pytest.raises(hopline.HoplineError, match=message):
        graph.open(16000)
    assert len(graph.process(noise(99), 16000)) == 99  # a file needs no compute allowance
    with pytest.raises(hopline.HoplineError, match="= 64 ms"):
        graph.process(noise(99), 8000)


def test_several_inputs_and_outputs_of_different_rates_and_lengths(tmp_path):
    nodes = """
        voice: {type: audio_in}
        music: {type: audio_in}
        up: {type: resample, like: voice}
        both: {type: mix, from: [voice, up]}
        mixed: {type: audio_out}
        alone: {type: audio_out, from: voice}
    """
    graph, voice, music = load(tmp_path, nodes), noise(2, 1000), noise(1, 900, seed=1)
    out = graph.process({"voice": voice, "music": music}, {"voice": 16000, "music": 8000})
    up = load(tmp_path, "up: {type: resample, rate: 16000}").process(music, 8000)
    assert_close(out["mixed"], np.pad(voice, ((0, 0), (0, 800))) + up)
    assert np.array_equal(out["alone"], voice)


def test_a_plug_in_registers_through_its_entry_point(tmp_path, monkeypatch):
    (tmp_path / "inverter.py").write_text(
        "import hopline\nclass Invert(hopline.TensorNode):\n"
        '    """Flips the sign."""\n    def build(self, inputs):\n        return lambda x: -x\n'
    )
    (info := tmp_path / "inverter-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: inverter\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[hopline.nodes]\ninvert = inverter:Invert\n")
    monkeypatch.syspath_prepend(tmp_path)
    # A process looks for plug-ins only once.
    monkeypatch.setattr(registry, "_plug_ins", registry._plug_ins.__wrapped__)
    assert load(tmp_path, "a: {type: invert}").open(8000).push([0.5]) == [-0.5]
    assert "Flips the sign." in invoke("nodes").output


def test_the_hop_setting_sizes_nodes_that_could_take_any(tmp_path):
    plan = load(tmp_path, "a: {type: delay, steps: 3}", head="hop: 10ms\n").plan(16000)
    assert (plan["nodes"][1]["hop"], Fraction(plan["latency_ms"]["algorithmic"])) == (160, 10)
