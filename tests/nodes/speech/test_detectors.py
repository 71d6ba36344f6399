"""Voice activity, the gate and keywords."""

import importlib.util
import itertools
import json
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

import hopline
from hopline.nodes.speech.activity import Vad
from hopline.testing import check
from hopline.tools import scoring
from hopline.tools.recordings import resampled
from hopline.tools.train.words import read_words

from support import version1
from support.commands import invoke
from support.graphs import decibels, load, noise, streamed, tone
from support.programs import DATA, encode, hopline_command, needs_data
from support.speech import badly_recorded, in_chunks, placed
from support.streams import assert_close
from support.video import run


def test_vad_finds_both_ends_of_speech_in_noise_however_it_is_cut(phrase):
    graph = hopline.load("vad", pause="800ms")
    x, length = placed(phrase, 1.3, 2), len(phrase) / 16000
    events = graph.process(x, 16000)
    assert [event.type for event in events] == ["speech_start", "speech_end"] * 2
    np.testing.assert_allclose(
        [(e.start, e.end) for e in events[1::2]],
        [(1.3, 1.3 + length), (3.3 + length, 3.3 + 2 * length)],
        atol=0.1,
    )
    assert in_chunks(graph, x) == events
    cut_off_in_speech = x[:40000]
    assert graph.process(cut_off_in_speech, 16000)[-1].end == pytest.approx(2.5, abs=0.1)
    assert graph.process(noise(80000), 16000) == graph.process(np.zeros(80000, "f"), 16000) == []


def test_vad_gives_early_notice_of_pauses_and_changes_nothing_else():
    def events(early_notice):
        vad = Vad(early_notice=early_notice)
        vad.open({"in": hopline.Spec("features", Fraction(125, 2), (1,))})
        # Gaps of 5, 15 and 30 frames, where a pause takes 10 and an end 25. The last has a click.
        chances = np.repeat([1, 0, 1, 0, 1, 0, 1, 0], [10, 5, 10, 15, 10, 12, 2, 16])
        return [
            (e.type, round(e.end * 62.5)) for e in hopline.events_in(vad.process(chances[None])[0])
        ]

    assert events(False) == [("speech_start", 0), ("speech_end", 50)]
    assert events(True) == [
        ("speech_start", 0), ("speech_pause", 25), ("speech_resume", 25), ("speech_pause", 50),
        ("speech_end", 50),
    ]  # fmt: skip


def boundaries(events):
    return [(e.start, e.end) for e in events if e.type == "speech_end"]


FAULTS = ["quiet", "very quiet", "offset", "inverted", "all at once", "two of six inverted"]


@pytest.mark.parametrize("how", FAULTS)
def test_vad_hears_at_any_level_offset_and_polarity(how, phrase):
    graph, x = hopline.load("vad", pause="800ms"), resampled(placed(phrase, 1, 2), 16000, 48000)
    wanted = boundaries(graph.process(x, 48000))
    assert len(wanted) == 2
    np.testing.assert_allclose(
        boundaries(graph.process(badly_recorded(x, how), 48000)), wanted, atol=0.1
    )


def test_vad_hears_a_quiet_voice_after_a_loud_one(phrase):
    x = placed(phrase, 1)
    found = boundaries(hopline.load("vad", pause="800ms").process(np.r_[x, 1e-4 * x], 16000))
    np.testing.assert_allclose(np.subtract(found[1], len(x) / 16000), found[0], atol=0.1)


@pytest.mark.long
@pytest.mark.parametrize("how", ["very quiet", "all at once"])
def test_keywords_and_the_gate_hear_it_too(how):
    x = version1.speech()
    last_word = badly_recorded(x[34000:], how)
    assert [e.text for e in hopline.load("keywords").process(last_word, 16000)] == ["stop"]
    gate, given = hopline.load("gate"), badly_recorded(x, how)
    is_open = abs(gate.process(x, 16000)) > 0.5 * abs(x)
    is_open_now = np.atleast_2d(abs(gate.process(given, 16000)) > 0.5 * abs(given))[0]
    assert is_open.mean() > 0.5 and np.mean(is_open_now != is_open) < 0.1


@pytest.mark.parametrize("name", ["vad", "keywords"])
def test_faint_noise_hum_and_offsets_do_not_become_speech(name):
    graph, hiss = hopline.load(name), noise(64000, level=1)
    sounds = [hiss, np.r_[0 * hiss, hiss], tone(50, 16000, 4, 1), np.round(0.2 * hiss), 0 * hiss]
    for sound, level, offset in itertools.product(sounds, (1e-3, 3e-5, 1e-6), (0, 0.25)):
        assert graph.process(sound * level + offset, 16000) == []


def test_polarity_is_followed_as_it_changes_and_ordinary_stereo_is_left_alone(phrase, tmp_path):
    graph = load(tmp_path, "a: {type: align_polarity}")
    x = np.stack([np.tile(phrase, 2), np.r_[-phrase, phrase]])
    y = streamed(graph, x, 16000)
    assert np.array_equal(y, graph.process(x, 16000))
    for half in np.split(y.mean(0), 2):
        assert decibels(np.diff(half)) > decibels(np.diff(phrase)) - 1
    for ordinary in (np.stack([phrase, 0.3 * phrase]), noise(2, 16000)):
        assert np.array_equal(graph.process(ordinary, 16000), ordinary)
    assert "within" in check(graph, rate=44100, channels=3)["offline"]


@pytest.mark.parametrize(
    ("name", "missed", "suffix"),
    [("vad", "speech", "txt"), ("gate", "speech", "wav"), ("keywords", "keyword", "txt")],
)
def test_a_file_with_sound_and_no_speech_is_named(name, missed, suffix, tmp_path):
    def run_on(stem, x):
        run(name, encode(tmp_path / f"{stem}.wav", x, 16000), tmp_path / f"{stem}-out.{suffix}")

    with pytest.warns(hopline.HoplineWarning, match=f"hiss.wav has sound, but no {missed} was"):
        run_on("hiss", noise(32000))
    run_on("silence", np.full(32000, 0.1, "f"))
    run_on("speech", version1.speech())


def test_silero_serves_as_the_detector(phrase, tmp_path):
    if not (found := importlib.util.find_spec("silero_vad")):
        pytest.skip("needs silero-vad")
    path = Path(found.origin).parent / "data/silero_vad.onnx"
    nodes = f"p: {{type: onnx, path: '{path}', hop: 512, context: 64, constants: {{sr: 16000}}}}\nv: {{type: vad, pause: 800ms}}\ne: {{type: events_out}}"
    _, end = load(tmp_path, nodes).process(placed(phrase, 1), 16000)
    np.testing.assert_allclose((end.start, end.end), (1, 1 + len(phrase) / 16000), atol=0.2)


def test_the_gate_passes_speech_whole_and_mutes_the_rest(phrase):
    graph, x = hopline.load("gate", pause="800ms"), placed(phrase, 1, 3)
    y, end = graph.process(x, 16000), 16000 + len(phrase)
    assert_close(y[16400:end], x[16400:end])
    assert decibels(y[:13000]) < decibels(x[:13000]) - 55 > decibels(y[end + 16000 :][:24000])
    with graph.open(16000) as first, graph.open(16000) as second:
        head = first.push(x[:20001])
        second.load_state(first.save_state())
        assert_close(np.concatenate([head, second.push(x[20001:]), second.flush()]), y)


@pytest.mark.parametrize(
    "nodes", ["a: {type: speech_probability}", "a: {type: keyword_probability}"]
)
def test_the_detectors_stream_as_they_run_offline(nodes, tmp_path):
    assert (
        "within"
        in check(load(tmp_path, f"{nodes}\nb: {{type: features_out}}"), rate=16000)["offline"]
    )


@pytest.mark.parametrize(
    "name",
    [
        "vad",
        pytest.param("gate", marks=pytest.mark.long),
        pytest.param("keywords", marks=pytest.mark.long),
    ],
)
def test_hopline_check_takes_graphs_with_events(name):
    assert "within" in check(hopline.load(name), rate=44100, channels=2)["offline"]


@needs_data
@pytest.mark.long
def test_vad_boundaries_in_noise_that_it_never_heard():
    steady, recorded = (
        scoring.means(list(scoring.cases(hopline.load("vad"), *folders)))["output"]
        for folders in (
            [DATA / "speech/test"],
            [DATA / "voicebank/clean", DATA / "voicebank/noisy"],
        )
    )
    assert max(steady["start_error"], steady["end_error"]) < 100
    assert steady["within"] > 90 and recorded["within"] > 75


@needs_data
@pytest.mark.long
def test_keywords_of_speakers_not_trained_on(tmp_path):
    found = scoring.means(
        list(scoring.cases(hopline.load("keywords"), DATA / "speech/test", words=DATA / "keywords"))
    )["output"]
    assert found["accuracy"] >= 85 and found["false_alarms"] < 100
    said = {each.word: each.samples for each in read_words(DATA / "keywords") if each.is_kept_back}
    x = np.concatenate([np.pad(said[word], 8000) for word in ("stop", "yes", "left")]) + noise(
        96000, level=1e-3
    )
    events = hopline.load("keywords").process(x, 16000)
    assert [(e.text, int(e.end // 2)) for e in events] == [("stop", 0), ("yes", 1), ("left", 2)]
    assert [(e.text, e.end) for e in in_chunks(hopline.load("keywords"), x)] == [
        (e.text, e.end) for e in events
    ]


def test_events_go_to_the_terminal_unless_told_otherwise(phrase, tmp_path):
    source = encode(tmp_path / "a.wav", placed(phrase[:32000], 1), 16000)
    assert "[speech]" in invoke("run", "vad", "-i", source).stdout
    piped = hopline_command("run", "vad", "-i", source, "-o", "-").stdout
    assert json.loads(piped.splitlines()[0])["type"] == "speech_start"
    with pytest.raises(hopline.HoplineError, match="cannot hold events"):
        invoke("run", "vad", "-i", source, "-o", tmp_path / "b.wav")
