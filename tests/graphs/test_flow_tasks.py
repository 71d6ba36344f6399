"""The shipped graphs of the flow family, other than `denoise`."""

import numpy as np
import pytest

import hopline
from hopline.engine.engine import Engine
from hopline.engine.stream import Stream
from hopline.models.flow.solvers import SOLVERS
from hopline.models.flow.tasks import TASKS, config_for
from hopline.models.header import shipped_models
from hopline.testing import check
from hopline.tools import scoring
from hopline.tools.commands.demo import CLIP
from hopline.tools.recordings import read_mono
from hopline.tools.scoring import binaural

from support.commands import invoke
from support.graphs import decibels, fixed_denoiser, load, noise, streamed
from support.programs import DATA, decode, needs_data
from support.streams import assert_close

SPEECH = DATA / "speech/test"
# These two call their networks many times, and so are slow to compile.
SLOW = ("rephase", "binaural")
OTHERS = [
    pytest.param(name, marks=[pytest.mark.long] if name in SLOW else [])
    for name in TASKS
    if name != "denoise"
]


@pytest.fixture(scope="module")
def speech():
    return fixed_denoiser().process(read_mono(CLIP, 16000)[8000:40000], 16000)


def means(name, clean=SPEECH, **sources):
    return scoring.means(list(scoring.cases(hopline.load(name), clean, **sources)))


def test_each_shipped_model_is_small_and_has_a_card():
    assert shipped_models().keys() >= {*TASKS, "upscale", "video-denoise"}
    for path in shipped_models().values():
        assert path.stat().st_size < (10e6 if path.stem == "codec" else 5e6)
        assert "Credits" in path.with_suffix(".md").read_text("utf-8")


@pytest.mark.parametrize("name", OTHERS)
def test_it_streams_as_it_runs_offline(name):
    """Ten calls for a phase blow rounding up past any tolerance, so those two take fewer here."""
    settings = {"solver": "euler", "steps": 2} if TASKS[name].family == "rephaser" else {}
    assert "within" in check(hopline.load(name, **settings), rate=config_for(name).rate)["offline"]


@pytest.mark.parametrize("name", OTHERS)
def test_silence_stays_silent_and_chunks_make_no_difference(name, speech):
    graph, rate = hopline.load(name), config_for(name).rate
    x = np.pad(speech[:8000], (4000, 0))
    whole = streamed(graph, x, rate, [0])
    assert np.array_equal(streamed(graph, x, rate), whole)
    assert abs(whole[..., :3000]).max() < 1e-4 < abs(whole).max() < 2


@pytest.mark.parametrize("name", [*OTHERS, "codec"])
def test_an_offset_makes_no_difference(name, speech):
    """Some of them make their own phase, so this compares levels, 32 ms at a time."""
    graph, x = hopline.load(name), 0.1 * speech
    plain, shifted = (
        streamed(graph, each, 16000, [0]).reshape(-1, 500).std(1) for each in (x, x + 0.05)
    )
    assert np.linalg.norm(shifted - plain) < 0.15 * np.linalg.norm(plain)


@pytest.mark.parametrize(
    "rate",
    [
        16000,
        pytest.param(44100, marks=pytest.mark.long),
        pytest.param(48000, marks=pytest.mark.long),
    ],
)
def test_denoise_fast_is_that_at_any_rate(rate):
    latency = hopline.load("denoise-fast").plan(rate)["latency_ms"]
    assert latency["algorithmic"] <= 12 and latency["total"] <= 16


def test_an_asymmetric_window_gives_its_input_back_within_its_short_latency(tmp_path):
    graph = load(tmp_path, "a: {type: stft, window: 400, hop: 32, synthesis: 96}\nb: {type: istft}")
    assert graph.plan(16000)["latency_ms"]["algorithmic"] == 6
    assert_close(streamed(graph, x := noise(2, 1501), 16000), x)


@pytest.mark.long
def test_widen_leaves_the_low_band_and_doubles_the_rate_of_a_telephone(speech):
    spectrum = np.fft.rfft(speech * np.hanning(len(speech)))[:8001]
    narrow = (np.fft.irfft(spectrum) / 2).astype("f")
    wide = np.fft.rfft(hopline.load("widen").process(narrow, 8000))
    assert len(wide) == 16001
    assert decibels(abs(wide[:7600] - spectrum[:7600])) < decibels(abs(spectrum)) - 45
    assert decibels(abs(wide[8200:])) > decibels(abs(spectrum)) - 40


def features_of(x, node, folder):
    nodes = f"a: {{type: stft}}\nb: {{type: {node}}}\nc: {{type: features_out}}"
    return load(folder, nodes).process(x, 16000)


@pytest.mark.long
@pytest.mark.parametrize(("name", "node"), [("vocode", "mel"), ("rephase", "magnitude")])
def test_features_come_from_python_or_a_file(name, node, speech, tmp_path):
    graph = hopline.load(name)
    features = features_of(speech, node, tmp_path)
    made = graph.from_features().process(features, 16000)
    assert made.shape == speech.shape and abs(decibels(made) - decibels(speech)) < 2
    assert np.corrcoef(features_of(made, node, tmp_path).ravel(), features.ravel())[0, 1] > 0.97
    with graph.from_features().open(16000) as stream:
        parts = [stream.push(features[:, :7]), stream.push(features[:, 7:]), stream.flush()]
    assert np.array_equal(np.concatenate(parts), made)
    np.save(path := tmp_path / "features.npy", features.astype(float))
    invoke("run", name, "-i", path, "-o", tmp_path / "made.wav")
    assert abs(decode(tmp_path / "made.wav")[0] - made).max() < 1e-4
    np.save(path, features.T)
    with pytest.raises(hopline.HoplineError, match="Swap its last two axes"):
        invoke("run", name, "-i", path, "-o", tmp_path / "no.wav")
    with pytest.raises(hopline.HoplineError, match="Pass rate=16000"):
        graph.from_features().open(22050)
    with pytest.raises(hopline.HoplineError, match="does not take features"):
        hopline.load("denoise").from_features()


@pytest.mark.parametrize(
    ("graph", "settings", "words"),
    [
        ("denoise", {"model": "vocode"}, "mel: {type: mel}"),
        ("denoise", {"model": "binaural"}, "Use a `spatial_flow` node"),
        ("denoise", {"solver": "learned"}, "hopline train solver"),
        ("rephase", {"solver": "learned", "steps": 3}, "takes 10 steps"),
        ("denoise", {"solver": {"rows": [[], [0.5]], "weights": [1, 1]}}, "weights must sum to 1"),
    ],
)
def test_a_model_or_solver_that_does_not_fit_is_named(graph, settings, words):
    with pytest.raises(hopline.HoplineError, match=words):
        hopline.load(graph, **settings).plan(16000)


def test_frames_that_do_not_fit_the_model_are_told_the_right_ones(tmp_path):
    graph = load(
        tmp_path, "a: {type: stft}\nb: {type: flow, model: denoise-fast}\nc: {type: istft}"
    )
    with pytest.raises(hopline.HoplineError, match="window: 512, hop: 64, synthesis: 128"):
        graph.plan(16000)


HEUN = {"rows": [[], [1]], "weights": [0.5, 0.5]}


def test_a_tableau_in_the_graph_is_read_as_the_solver_that_it_spells():
    flow = hopline.load("denoise", solver=HEUN).definition.nodes["flow"].node
    assert flow._schedule.tableau == SOLVERS["heun"] and flow._schedule.steps == 1


@pytest.mark.long
def test_a_tableau_in_the_graph_sounds_as_the_solver_that_it_spells():
    spelt, heun, midpoint = (
        streamed(hopline.load("denoise", solver=solver), noise(2000), 16000)
        for solver in (HEUN, "heun", "midpoint")
    )
    assert np.array_equal(spelt, heun) and not np.array_equal(heun, midpoint)


@pytest.mark.long
def test_under_overload_a_learned_solver_falls_to_fewer_euler_steps(speech):
    engine = Engine(hopline.load("vocode").plan_at(16000, 1, "native"))
    (region,), parts = engine.regions, []
    with Stream(hopline.Feed(engine)) as stream:
        for steps, part in zip((10, 2, 0, 10), np.split(speech, 4), strict=True):
            region.prepare(steps)
            region.use(steps)
            parts.append(stream.push(part))
            assert abs(decibels(parts[-1]) - decibels(part)) < 6 and region.steps == steps


@pytest.mark.long
def test_binaural_takes_six_calls_and_follows_a_live_turn():
    graph, x = hopline.load("binaural", azimuth=60), noise(24000)
    assert len(graph.plan_at(48000, 1, "auto").nodes["flow"].node.solver_plan().call_times) == 6
    with graph.open(48000) as stream:
        left = stream.push(x)
        stream.set("yaw", 120)
        right = stream.push(x)[:, 4800:]
    assert binaural.level_difference(left) > 6 and binaural.level_difference(right) < -6
    assert 400 < binaural.time_difference(left) < 750
    assert -750 < binaural.time_difference(right) < -400


@needs_data
@pytest.mark.long
def test_denoise_fast_on_voicebank():
    found = means("denoise-fast", DATA / "voicebank/clean", noisy=DATA / "voicebank/noisy")
    assert found["output"]["pesq"] >= 2.0


@needs_data
@pytest.mark.long
def test_binaural_in_directions_not_trained_on():
    found = means("binaural", sofa=DATA / "hrtf/mit-kemar.sofa")
    assert found["output"]["itd_error"] < 100 < found["input"]["itd_error"]
    assert found["output"]["ild_error"] < 2 < found["input"]["ild_error"]
