"""The flow node with a user's network, against a plain solver loop."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hopline
from hopline.engine import cost
from hopline.engine.engine import Engine
from hopline.graph.spec import Spec
from hopline.live.budget import require_fit
from hopline.models import spectral
from hopline.models.flow.factoring import factor
from hopline.models.flow.solvers import Tableau
from hopline.models.flow.tasks import VelocityConfig
from hopline.models.storage import serialise_velocity

from support import velocity
from support.graphs import load, noise, streamed
from support.streams import Net, assert_close, random_cuts
from support.velocity import RALSTON, Pictures, Samples, Spectra, plain_loop, seeded

RATE = 1000  # a low one keeps the traces short
SOLVERS = ["euler", "midpoint", "heun", RALSTON]
SAMPLES = f"{Path(velocity.__file__)}:Samples"


def graph_of(network, **settings):
    build = hopline.GraphBuilder()
    build.add("audio_out", build.add("flow", build.add("audio_in"), velocity=network, **settings))
    return build.build()


def started(x, sigma, seed=0):
    """The path's start and its condition, with each channel as an item of the batch."""
    given = torch.tensor(np.atleast_2d(x))
    return (given + sigma * hopline.noise(given, seed=seed))[:, None], [given[:, None]]


@pytest.mark.parametrize("solver", SOLVERS, ids=str)
def test_sound_equals_the_plain_loop(solver):
    net, x = seeded(Samples), noise(700)
    found = streamed(graph_of(net, sigma=0.25, solver=solver, steps=2), x, RATE)
    assert_close(found, plain_loop(net, *started(x, 0.25), solver, 2)[0, 0])


@pytest.mark.parametrize(
    ("solver", "layout"), list(zip(SOLVERS, itertools.cycle(["BCHW", "BCTHW"]))), ids=str
)
def test_pictures_equal_the_plain_loop(solver, layout):
    net, build = seeded(Pictures, clips="T" in layout), hopline.GraphBuilder()
    settings = {"layout": layout, "sigma": 0.1, "solver": solver, "steps": 2}
    build.add("video_out", build.add("flow", build.add("video_in"), velocity=net, **settings))
    frames = np.random.default_rng(0).random((3, 6, 8, 9), np.float32)
    plan = build.build().plan_for({"video_in": Spec.video(25, 8, 6).but(dtype="float32")})
    with hopline.Feed(Engine(plan)) as feed:
        cuts = itertools.pairwise(random_cuts(9, 0))
        parts = [*(feed.push({"video_in": frames[..., a:b]}) for a, b in cuts), feed.flush()]
    found = np.concatenate([part["video_out"] for part in parts], -1)

    def in_layout(video):
        video = torch.as_tensor(video)
        return video.movedim(-1, 1)[None] if "T" in layout else video.movedim(-1, 0)

    start = torch.tensor(frames) + 0.1 * hopline.noise(torch.tensor(frames))
    wanted = plain_loop(net, in_layout(start), [in_layout(frames)], solver, 2)
    assert_close(in_layout(found), wanted)


def test_each_channel_gets_its_own_seeded_noise_and_early_skip_starts_late():
    net, x = seeded(Samples), noise(2, 500)
    found = streamed(graph_of(net, sigma=0.5, seed=7, skip=0.5, steps=2), x, RATE)
    assert_close(found, plain_loop(net, *started(x, 0.5, seed=7), steps=2, skip=0.5)[:, 0])


def test_conditions_come_in_order_and_guidance_leans_away_from_zeros():
    net, x, build = seeded(Samples, conditions=2), noise(500), hopline.GraphBuilder()
    audio = build.add("audio_in")
    late = build.add(Net(lambda x: F.pad(x, (3, -3))), audio)
    flow = build.add("flow", audio, late, velocity=net, sigma=0.2, steps=2, guidance=2.5)
    build.add("audio_out", flow)

    def guided(x, t, *given):
        return 2.5 * net(x, t, *given) - 1.5 * net(x, t, *map(torch.zeros_like, given))

    start, (given,) = started(x, 0.2)
    wanted = plain_loop(guided, start, [given, F.pad(given, (3, -3))], steps=2)
    assert_close(streamed(build.build(), x, RATE), wanted[0, 0])


def test_guidance_hides_even_the_signs_of_a_condition():
    """A zero that kept its sign would show the network a phase."""
    net = Net(lambda x, t, given: torch.atan2(given, given) - x)
    assert not streamed(graph_of(net, sigma=0, steps=1, guidance=0), noise(100), RATE).any()


def test_guidance_on_a_spectrum():
    net, x, build = seeded(Spectra), noise(1, 400), hopline.GraphBuilder()
    frames = build.add("stft", build.add("audio_in"), window=32, hop=16)
    made = build.add("flow", frames, velocity=net, layout="BTF", sigma=0, steps=1, guidance=2)
    build.add("audio_out", build.add("istft", made))
    z = spectral.Stft(32, 16)(torch.tensor(x))
    end = plain_loop(lambda x, t: 2 * net(x, t, z) - net(x, t, 0 * z), z, [], steps=1)
    assert_close(streamed(build.build(), x, RATE), spectral.Istft(32, 16)(end)[:, :400])


def test_a_refusal_offers_steps_that_a_learned_solver_would_not_refuse(tmp_path, monkeypatch):
    config = VelocityConfig(solver="learned", learned=Tableau.from_json(RALSTON))
    (tmp_path / "net.safetensors").write_bytes(serialise_velocity(seeded(Samples), config))
    node = f"type: flow, velocity: '{SAMPLES}', weights: net.safetensors, solver: learned"
    engine = Engine(load(tmp_path, f"flow: {{{node}}}").plan_at(RATE, 1, "auto"))
    monkeypatch.setattr(cost, "measure", lambda *_: cost.Cost(0, 0, "flow"))
    with pytest.raises(hopline.HoplineError, match=r"flow\.steps=1 and .* flow\.solver=euler"):
        require_fit(engine, cost.Cost(1, 1, "flow"))


def test_a_network_may_take_no_conditions():
    class Decay(nn.Module):
        def forward(self, x, t):
            return -x * t

    x = noise(500)
    found = streamed(graph_of(Decay(), sigma=0.2, steps=2), x, RATE)
    assert_close(found, plain_loop(Decay(), started(x, 0.2)[0], [], steps=2)[0, 0])


def test_a_network_may_predict_the_end():
    net, x = seeded(Samples), noise(500)

    def slope(x, t, given):
        return (net(x, t, given) - x) / (1 - t)

    found = streamed(graph_of(net, sigma=0.2, solver="midpoint", steps=2, predicts="end"), x, RATE)
    assert_close(found, plain_loop(slope, *started(x, 0.2), "midpoint", 2)[0, 0])


@pytest.mark.parametrize("from_noise", [False, True])
def test_compressed_spectra_equal_the_plain_loop(from_noise):
    net, x, build = seeded(Spectra), noise(2, 400), hopline.GraphBuilder()
    frames = build.add("stft", build.add("audio_in"), window=32, hop=16)
    given = build.add("compress_spectrum", frames, exponent=0.3)
    settings = {"layout": "BTF", "sigma": 0.3, "steps": 2}
    if from_noise:
        given = build.add("magnitude", given)
        settings |= {"noise_shape": [1, 17], "complex_noise": True}
    made = build.add("flow", given, velocity=net, **settings)
    build.add("audio_out", build.add("istft", build.add("expand_spectrum", made, exponent=0.3)))

    z = spectral.compress(spectral.Stft(32, 16)(torch.tensor(x)), 0.3)
    start = 0.3 * hopline.noise(z, time_axis=1) + (0 if from_noise else z)
    end = plain_loop(net, start, [z.abs() if from_noise else z], steps=2)
    wanted = spectral.Istft(32, 16)(spectral.expand(end, 0.3))[:, :400]
    assert_close(streamed(build.build(), x, RATE), wanted)


@pytest.mark.parametrize("exponent", [0.1, 0.3, 0.5, 1.0])
def test_expansion_undoes_compression_at_every_level(exponent):
    z = torch.polar(torch.logspace(-8, 2, 500), torch.arange(500.0))
    for spectrum in (z, z.abs()):
        back = spectral.expand(spectral.compress(spectrum, exponent), exponent)
        assert ((back - spectrum).abs() / z.abs()).max() < 1e-4
    assert not spectral.expand(torch.zeros(3), exponent).any()


def test_with_magnitude_joins_one_spectrums_phase_to_anothers_level():
    build, x = hopline.GraphBuilder(), noise(400)
    frames = build.add("stft", build.add("audio_in"), window=32, hop=16)
    phase = build.add(Net(lambda z: -5 * z), frames)
    joined = build.add("with_magnitude", phase, build.add("magnitude", frames))
    build.add("audio_out", build.add("istft", joined))
    assert_close(streamed(build.build(), x, RATE), -x)


def test_conditions_may_differ_in_kind_rate_and_layout():
    def forward(up, x, t, samples, frames):
        return up(frames.mT)[..., : x.shape[-1]] * samples - x

    net = seeded(lambda: Net(forward, nn.ConvTranspose1d(17, 1, 16, 16)))
    build, x = hopline.GraphBuilder(), noise(400)
    audio = build.add("audio_in")
    sizes = build.add("magnitude", build.add("stft", audio, window=32, hop=16))
    settings = {"layout": ["BCT", "BTF"], "sigma": 0.1, "steps": 2}
    build.add("audio_out", build.add("flow", audio, sizes, velocity=net, **settings))
    start, (given,) = started(x, 0.1)
    frames = spectral.Stft(32, 16)(given[0]).abs()
    wanted = plain_loop(net, start, [given, frames], steps=2)
    assert_close(streamed(build.build(), x, RATE), wanted[0, 0])


def test_pictures_can_start_from_noise_of_another_size():
    net = Net(lambda x, t, small: F.interpolate(small, scale_factor=2) - x * t[:, None, None, None])
    build = hopline.GraphBuilder()
    settings = {"noise_shape": [3, 4, 6], "sigma": 0.1, "steps": 2}
    build.add("video_out", build.add("flow", build.add("video_in"), velocity=net, **settings))
    frames = np.random.default_rng(0).integers(0, 256, (5, 2, 3, 3), np.uint8)
    given = torch.tensor(frames).movedim(-1, 1) / 255
    start = 0.1 * hopline.noise(torch.zeros(5, 3, 4, 6), time_axis=0)
    wanted = 255 * plain_loop(net, start, [given], steps=2).clamp(0, 1).movedim(1, -1).numpy()
    assert abs(build.build().process(frames, 25) - wanted).max() < 0.51


def test_features_keep_their_kind():
    net = seeded(lambda: Net(lambda mix, x, t, given: mix(given) - x * t, nn.Conv1d(17, 17, 1)))
    build, x = hopline.GraphBuilder(), noise(400)
    sizes = build.add("magnitude", build.add("stft", build.add("audio_in"), window=32, hop=16))
    build.add("features_out", build.add("flow", sizes, velocity=net, sigma=0, steps=2))
    given = spectral.Stft(32, 16)(torch.tensor(x)[None]).abs().mT
    found = streamed(build.build(), x, RATE)
    assert_close(found, plain_loop(net, given, [given], steps=2)[0, :, : found.shape[-1]])


def test_a_vocoder_makes_samples_from_frames():
    def forward(up, x, t, frames):
        return up(frames).tanh() - x

    net = seeded(lambda: Net(forward, nn.ConvTranspose1d(17, 1, 16, 16)))
    build, x = hopline.GraphBuilder(), noise(400)
    sizes = build.add("magnitude", build.add("stft", build.add("audio_in"), window=32, hop=16))
    made = build.add("flow", sizes, velocity=net, noise_shape=[1], upsample=16, steps=2)
    build.add("audio_out", made)
    given = spectral.Stft(32, 16)(torch.tensor(x)[None]).abs().mT
    start = hopline.noise(torch.zeros(1, 1, 16 * given.shape[-1]))
    wanted = plain_loop(net, start, [given], steps=2)[0, 0, :400]
    assert_close(streamed(build.build(), x, RATE), wanted)


def test_a_weights_file_brings_its_compression_and_its_learned_solver(tmp_path):
    net, x = seeded(Samples, width=16), noise(500)
    assert factor(net, 2) == 1
    learned = Tableau.from_json(RALSTON)
    config = VelocityConfig(rank=2, solver="learned", learned=learned)
    (tmp_path / "net.safetensors").write_bytes(serialise_velocity(net, config))
    node = f"velocity: '{SAMPLES}', args: {{width: 16}}, weights: net.safetensors, sigma: 0.25"
    graph = load(tmp_path, f"flow: {{type: flow, {node}}}")
    assert_close(streamed(graph, x, RATE), plain_loop(net, *started(x, 0.25), "ralston", 1)[0, 0])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (f"velocity: '{SAMPLES}', model: rephase", "not both"),
        (f"velocity: '{SAMPLES}', steps: 0", "at least 1 step"),
        (f"velocity: '{SAMPLES}', strength: 0.5", "go with `model`"),
        (f"velocity: '{SAMPLES}', upsample: 2", "`upsample` goes with `noise_shape`"),
        (f"velocity: '{SAMPLES}', solver: learned", "no learned solver"),
        (f"velocity: '{SAMPLES}', rate: 16000", "needs 16000 Hz, but 'input' gives"),
        (f"velocity: '{SAMPLES}', channels: [1, 1]", "lists 2"),
        ("sigma: 0.1", "`sigma` goes with `velocity`"),
        ("from: [input, input]", "takes 1 input"),
    ],
)
def test_settings_that_do_not_fit_are_refused(tmp_path, settings, message):
    with pytest.raises(hopline.HoplineError, match=message):
        load(tmp_path, f"flow: {{type: flow, {settings}}}").check(RATE)


def test_a_network_with_other_arguments_is_refused():
    with pytest.raises(hopline.HoplineError, match="does not take x, t and the node's 1 input"):
        graph_of(nn.Conv1d(1, 1, 1)).check(RATE)


def test_a_result_of_another_shape_is_refused_instead_of_broadcast():
    net = Net(lambda x, t, given: (x - given).mean(1, keepdim=True))
    with pytest.raises(hopline.HoplineError, match=r"gives real \(1, 1, \d+\) for an x that is"):
        graph_of(net, channels=2).open(RATE, 2)
