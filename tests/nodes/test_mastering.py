import numpy as np
import pytest
from scipy import signal

import hopline
from hopline.testing import check
from hopline.tools.commands.demo import CLIP
from hopline.tools.recordings import read_mono

from support.graphs import decibels, fixed_denoiser, load, noise, streamed, tone
from support.programs import encode, ffmpeg, meter
from support.streams import assert_close
from support.video import run


@pytest.mark.parametrize(
    "node",
    [
        "highpass",
        "eq, bands: [{hz: 300, db: 5}]",
        "compressor, threshold: -30",
        "loudness",
        "limiter, ceiling: -15",
    ],
)
def test_each_streams_as_it_runs_offline(node, tmp_path):
    assert (
        "within" in check(load(tmp_path, f"a: {{type: {node}}}"), rate=16000, channels=2)["offline"]
    )


@pytest.mark.parametrize(("hertz", "order", "rate"), [(20, 8, 96000), (300, 2, 8000)])
def test_highpass_is_butterworths(hertz, order, rate, tmp_path):
    x = noise(20001) + 0.2
    wanted = signal.sosfilt(signal.butter(order, hertz, "highpass", fs=rate, output="sos"), x)
    assert_close(
        load(tmp_path, f"a: {{type: highpass, hz: {hertz}, order: {order}}}").process(x, rate),
        wanted,
    )


@pytest.mark.parametrize(
    ("shape", "gains"),
    [("peak", (0, 9, 0)), ("low_shelf", (9, 4.5, 0)), ("high_shelf", (0, 4.5, 9))],
)
def test_eq_gives_its_gain_where_it_says(shape, gains, tmp_path):
    graph = load(
        tmp_path,
        f"a: {{type: eq, bands: [{{hz: 1000, db: 9, shape: {shape}}}, {{hz: 30000, db: 3}}]}}",
    )
    response = abs(np.fft.rfft(graph.process(signal.unit_impulse(48000, dtype="f"), 48000)))
    np.testing.assert_allclose(20 * np.log10(response[[10, 1000, 23000]]), gains, atol=0.05)


def test_the_compressor_follows_its_curve_and_a_live_change(tmp_path):
    with load(tmp_path, "a: {type: compressor, threshold: -30, ratio: 4}").open(16000) as stream:
        levels = [
            decibels(stream.push(tone(1000, 16000, level=2**0.5 * 10 ** (db / 20)))[-1600:])
            for db in (-50, -10)
        ]
        stream.set("a.ratio", 2)
        levels.append(decibels(stream.push(tone(1000, 16000, level=2**0.5 * 10**-0.5))[-1600:]))
    np.testing.assert_allclose(levels, (-50, -25, -20), atol=0.1)


def test_the_limiter_holds_peaks_between_samples_and_spares_the_rest(tmp_path):
    x = 0.1 * tone(500, 48000, 2)
    # This burst is never sampled at its top.
    x[48000:49000] = 4 * np.hanning(1000) * np.sin(np.pi / 2 * np.arange(1000) + np.pi / 4)
    x[70000] = 3
    y = streamed(load(tmp_path, "a: {type: limiter, ceiling: -3}"), x, 48000)
    assert -3.3 < meter(encode(tmp_path / "a.wav", y, 48000, "-c:a", "pcm_f32le"))[1] <= -2.9
    assert_close(y[:47000], x[:47000])


def test_loudness_holds_its_gain_through_a_long_pause(tmp_path):
    x = np.concatenate(
        [tone(1000, 16000, 8, 0.02), noise(320000, level=2e-4), tone(1000, 16000, 1, 0.02)]
    )
    y = load(tmp_path, "a: {type: loudness, lufs: -20}").process(x, 16000)
    assert decibels(y[112000:128000]) == pytest.approx(-20, abs=0.5) == decibels(y[-16000:])


@pytest.fixture(scope="module")
def voice():
    """20 seconds, at an RMS level of 1."""
    x = np.resize(fixed_denoiser().process(read_mono(CLIP, 16000), 16000), 20 * 16000)
    return x / x.std()


@pytest.fixture(scope="module")
def leveller(tmp_path_factory):
    return load(tmp_path_factory.mktemp("graph"), "a: {type: loudness}")


@pytest.mark.parametrize("opening", ["speech", "music"])
@pytest.mark.parametrize(("name", "within"), [("loudness", 1.5), ("podcast", 3)])
def test_loudness_soon_recovers_from_a_loud_opening(name, within, opening, voice, leveller):
    """In `podcast`, the denoiser and two stages of loudness settle one after another."""
    graph, x = leveller if name == "loudness" else hopline.load(name), 0.004 * voice
    wanted = decibels(graph.process(x, 16000)[12 * 16000 :])
    x[:48000] = 0.15 * voice[:48000] if opening == "speech" else tone(440, 16000, 3, 0.9)
    assert decibels(graph.process(x, 16000)[12 * 16000 :]) == pytest.approx(wanted, abs=within)


def test_loudness_follows_steady_sound_that_gets_quieter(leveller):
    y = leveller.process(np.r_[tone(1000, 16000, 3, 0.9), tone(1000, 16000, 9, 0.02)], 16000)
    assert decibels(y[-32000:]) == pytest.approx(-16, abs=0.5)


@pytest.mark.parametrize("huge", [1, 1e3, 1e12])
def test_one_huge_sample_does_not_move_the_loudness(huge, voice, leveller, tmp_path):
    x = 0.005 * voice
    wanted = decibels(leveller.process(x, 16000)[80000:112000])
    x[64000] = huge
    source = encode(tmp_path / "a.wav", x, 16000, "-c:a", "pcm_f32le")
    y = np.load(run(leveller, source, tmp_path / "b.npy"))[0]
    assert decibels(y[80000:112000]) == pytest.approx(wanted, abs=1)


@pytest.mark.parametrize("room", ["hiss", "ticks", "coughs"])
def test_loudness_takes_no_noise_in_a_pause_for_a_quieter_voice(room, voice, leveller):
    pause = noise(20 * 16000, level=1e-3)
    if room == "ticks":
        pause[::8000] = 0.1
    if room == "coughs":
        pause.reshape(4, -1)[:, 52000:56000] *= 10
    x = np.r_[0.1 * voice, pause]
    y = leveller.process(x, 16000)
    before, after = (
        decibels(y[part]) - decibels(x[part]) for part in (np.s_[304000:320000], np.s_[-16000:])
    )
    assert after == pytest.approx(before, abs=1)


@pytest.mark.parametrize(
    ("name", "layout", "levels"),
    [
        ("loudness", "stereo", (1, 1)),
        pytest.param("loudness", "2.1", (1, 1, 8), marks=pytest.mark.long),
        pytest.param("loudness", "3.0", (1, 1, 8), marks=pytest.mark.long),
        pytest.param("loudness", "quad", (0, 0, 1, 1), marks=pytest.mark.long),
        ("loudness", "5.1", (0, 0, 1, 8, 0, 0)),
        pytest.param("loudness", "7.1", (1, 0, 0, 3, 1, 1, 1, 1), marks=pytest.mark.long),
        pytest.param("podcast", "quad", (0, 0, 1, 1), marks=pytest.mark.long),
    ],
)
def test_loudness_weighs_channels_as_ffmpegs_meter(name, layout, levels, voice, leveller, tmp_path):
    x = np.outer(levels, 0.01 * voice if name == "podcast" else tone(1000, 16000, 20, 0.02))
    options = ("-af", f"channelmap=channel_layout={layout}", "-c:a", "pcm_f32le")
    source = encode(tmp_path / "a.wav", x.astype("f"), 16000, *options)
    made = run(leveller if name == "loudness" else name, source, tmp_path / "b.wav")
    ffmpeg("-ss", 5, "-i", made, "-c", "copy", settled := tmp_path / "c.wav")
    assert meter(settled)[0] == pytest.approx(-16, abs=0.7 if name == "podcast" else 0.2)


@pytest.mark.long
def test_six_channels_without_names_are_5_1_unless_weighed_otherwise(leveller, tmp_path):
    x = np.outer((0, 0, 1, 3, 0, 0), tone(1000, 16000, 5, 0.03)).astype("f")
    tracks = load(tmp_path, "a: {type: loudness, channel_weights: [1, 1, 1, 1, 1, 1]}")
    levels = [decibels(graph.process(x, 16000)[2, -8000:]) for graph in (leveller, tracks)]
    np.testing.assert_allclose(levels, (-16, -26), atol=0.3)
    with pytest.raises(hopline.HoplineError, match="2 channels but 6 channel_weights"):
        tracks.plan(16000, 2)


def test_a_filter_above_the_signal_is_refused(tmp_path):
    with pytest.raises(hopline.HoplineError, match="Keep hz under 4000"):
        load(tmp_path, "a: {type: highpass, hz: 5000}").plan(8000)
