"""Voice activity, keywords and captions."""

import importlib.util
import itertools
import json
import socket
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import hopline
from hopline import Event
from hopline.events import event_steps
from hopline.media.timeline import Timed
from hopline.media.transcripts import TranscriptWriter
from hopline.models import hub
from hopline.nodes.speech import captions
from hopline.nodes.speech.recogniser import Recogniser, Utterance
from hopline.testing import check
from hopline.tools import LiveRun, scoring
from hopline.tools.commands.demo import CLIP
from hopline.tools.recordings import read_mono, resampled
from hopline.tools.scoring.events import trimmed
from hopline.tools.scoring.transcripts import word_errors
from hopline.tools.train.words import read_words

from support import version1
from support.graphs import decibels, load, noise, streamed, tone
from support.programs import DATA, encode, ffmpeg, hopline_command, needs_data
from support.streams import assert_close, random_cuts
from support.video import frames, run

TINY = {"model": "openai/whisper-tiny", "language": "en"}


@pytest.fixture(scope="module")
def phrase():
    return trimmed(hopline.load("denoise").process(read_mono(CLIP, 16000), 16000))


def placed(phrase, *leads):
    """After each silence, of that many seconds, in noise 10 dB under it."""
    x = np.concatenate(
        [*(np.pad(phrase, (int(lead * 16000), 0)) for lead in leads), np.zeros(16000, "f")]
    )
    return x + noise(len(x), level=phrase.std() * 10**-0.5)


def in_chunks(graph, x, seed=0):
    cuts = random_cuts(len(x), seed, 30)
    with graph.open(16000) as stream:
        return [event for part in np.split(x, cuts) for event in stream.push(part)] + stream.flush()


@pytest.fixture(scope="module")
def whisper():
    try:
        return hub.fetch(TINY["model"])
    except hopline.HoplineError as error:
        pytest.skip(str(error))


def test_vad_finds_both_ends_of_speech_in_noise_however_it_is_cut(phrase):
    graph, x, length = (
        hopline.load("vad", pause="800ms"),
        placed(phrase, 1.3, 2),
        len(phrase) / 16000,
    )
    events = graph.process(x, 16000)
    assert [event.type for event in events] == ["speech_start", "speech_end"] * 2
    np.testing.assert_allclose(
        [(e.start, e.end) for e in events[1::2]],
        [(1.3, 1.3 + length), (3.3 + length, 3.3 + 2 * length)],
        atol=0.1,
    )
    assert in_chunks(graph, x) == events
    assert graph.process(x[:40000], 16000)[-1].end == pytest.approx(
        2.5, abs=0.1
    )  # cut off in mid-speech
    assert graph.process(noise(80000), 16000) == graph.process(np.zeros(80000, "f"), 16000) == []


def boundaries(events):
    return [(e.start, e.end) for e in events if e.type == "speech_end"]


def spoilt(x, how):
    """The same recording, as a bad cable or a gain left at zero would give it."""
    return {
        "quiet": x * 1e-3,
        "very quiet": x * 1e-5,
        "offset": x * 0.01 + 0.3,
        "inverted": np.stack([x, -x]),
        "all at once": np.stack([x * 1e-3 + 0.2, x * -0.9e-3 - 0.5]),
        "two of six inverted": np.stack([x, -x, 0 * x, 0 * x + 0.1, -x, x]),
    }[how]


FAULTS = ["quiet", "very quiet", "offset", "inverted", "all at once", "two of six inverted"]


@pytest.mark.parametrize("how", FAULTS)
def test_vad_hears_at_any_level_offset_and_polarity(how, phrase):
    graph, x = hopline.load("vad", pause="800ms"), resampled(placed(phrase, 1, 2), 16000, 48000)
    wanted = boundaries(graph.process(x, 48000))
    assert len(wanted) == 2
    np.testing.assert_allclose(boundaries(graph.process(spoilt(x, how), 48000)), wanted, atol=0.1)


def test_vad_hears_a_quiet_voice_after_a_loud_one(phrase):
    x = placed(phrase, 1)
    found = boundaries(hopline.load("vad", pause="800ms").process(np.r_[x, 1e-4 * x], 16000))
    np.testing.assert_allclose(np.subtract(found[1], len(x) / 16000), found[0], atol=0.1)


@pytest.mark.parametrize("how", ["very quiet", "all at once"])
def test_keywords_and_the_gate_hear_it_too(how):
    x = version1.speech()
    last_word = spoilt(x[34000:], how)
    assert [e.text for e in hopline.load("keywords").process(last_word, 16000)] == ["stop"]
    gate, given = hopline.load("gate"), spoilt(x, how)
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


@pytest.mark.parametrize("name", ["vad", "gate", "keywords"])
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


def test_a_file_becomes_subtitles_and_silence_none(whisper, phrase, tmp_path):
    source = encode(tmp_path / "talk.wav", placed(phrase, 2), 16000)
    settings = [word for pair in TINY.items() for word in ("--set", "=".join(pair))]
    hopline_command("run", "captions", "-i", source, "-o", tmp_path / "talk.srt", *settings)
    words = " ".join(
        e.text for e in hopline.load("captions", **TINY).process(placed(phrase, 2), 16000)
    )
    cues = ffmpeg("-i", tmp_path / "talk.srt", "-f", "webvtt", "-").decode()
    assert (
        len(words.split()) > 8
        and word_errors(
            words, " ".join(line for line in cues.splitlines()[1:] if "-->" not in line)
        )[0]
        <= 1
    )
    assert abs(float(cues.split("-->")[0].rsplit(":")[-1]) - 2) < 0.1
    for quiet in (np.zeros(160000, "f"), noise(160000)):
        assert hopline.load("captions", **TINY).process(quiet, 16000) == []


def test_whisper_hears_at_any_level_offset_and_polarity(whisper, phrase):
    graph, x = hopline.load("captions", **TINY, pause="800ms"), placed(phrase, 1)
    wanted, found = (graph.process(each, 16000)[0].text for each in (x, spoilt(x, "all at once")))
    errors, words = word_errors(wanted, found)
    assert words > 8 and errors <= 1


@needs_data
def test_captions_follow_a_change_of_language(whisper, phrase):
    german = decode_part(DATA / "speech48/kerstin-de.opus", start=30, seconds=6)
    x = np.concatenate([np.pad(each, (0, 24000)) for each in (phrase, german, phrase)])
    graph = hopline.load("captions", model=TINY["model"], pause="800ms")
    before, foreign, after = (event.text for event in graph.process(x, 16000))
    errors, words = word_errors(before, after)
    assert "Richtung" in foreign and errors < words / 3


def decode_part(path, start, seconds):
    options = ("-ss", start, "-t", seconds, "-i", path, "-ar", 16000, "-ac", 1, "-f", "f32le", "-")
    return np.frombuffer(ffmpeg(*options), "f")


def test_pooled_streams_each_have_their_language(whisper, phrase):
    with hopline.load("captions", **TINY, partials=0).open_pool(2, 16000, realtime=False) as pool:
        english, russian = pool.open(), pool.open()
        russian.set("language", "RU")
        with pytest.raises(hopline.HoplineError, match="no language 'klingon'"):
            english.set("language", "klingon")
        early = pool.push([english, russian], [phrase, phrase])
        texts = [
            "".join(e.text for e in events + stream.flush())
            for events, stream in zip(early, (english, russian), strict=True)
        ]
    assert texts[0].isascii() and len(texts[0]) > 30 and texts[1] != texts[0]


@needs_data
@pytest.mark.long
def test_captions_are_as_right_as_the_same_model_offline(whisper, some_speech):
    found = scoring.means(list(scoring.cases(hopline.load("captions", **TINY), some_speech)))
    assert found["output"]["wer"] < found["offline"]["wer"] + 2 < 15


class Scripted:
    """A recogniser that waits to be let go, and says a word for each half second."""

    def __init__(self):
        self.batches, self.going = [], threading.Event()

    def transcribe(self, utterances, languages):
        self.batches.append([len(x) / 16000 for x in utterances])
        self.going.wait()
        turn = len(self.batches)
        return [
            " ".join(f"w{n}" for n in range(len(x) // 8000)) + f" guess{turn}" for x in utterances
        ]


@pytest.fixture
def scripted(whisper, monkeypatch):
    recogniser = Recogniser(model := Scripted())
    monkeypatch.setattr(captions, "recogniser_for", lambda *_: recogniser)
    yield model
    model.going.set()
    recogniser.close()


def test_partial_text_settles_and_one_final_text_follows(scripted, phrase):
    scripted.going.set()
    with hopline.load("captions", **TINY, pause="800ms").open(16000) as stream:
        events = [
            event
            for part in np.array_split(placed(phrase, 1), 100)
            for event in (time.sleep(0.004) or stream.push(part))
        ] + stream.flush()
    *partials, final = events
    assert (
        len(partials) >= 3 and {e.type for e in partials} == {"partial"} and final.type == "final"
    )
    for before, after in itertools.pairwise(partials):
        assert (
            after.settled > before.settled
            and after.text.startswith(before.text[: before.settled])
            and "guess" not in after.text[: after.settled]
        )


def test_a_stuck_recogniser_never_holds_up_the_audio_and_then_takes_a_batch(scripted, phrase):
    x = placed(phrase, 1)
    with hopline.load("denoise-captions", **TINY).open_pool(3, 16000, realtime=False) as pool:
        streams = [pool.open() for _ in range(3)]
        made = [pool.push(streams, [part] * 3) for part in np.array_split(x, 20)]
        assert sum(len(each[0]["output"]) for each in made) > len(x) - 600
        leaving = threading.Thread(target=lambda: made.append([streams[0].flush()]))
        leaving.start()
        time.sleep(0.2)
        assert (
            leaving.is_alive() and len(streams[1].push(x[:4096])["output"]) == 4096
        )  # while that one waits for its text
        scripted.going.set()
        leaving.join()
    assert [e.type for each in made for e in each[0]["text"]] == ["final"] * (
        len(made[-1][0]["text"])
    )
    assert (
        len(scripted.batches[1]) >= 3 and len(scripted.batches) == 2
    )  # no partial text was worked on after the first


def test_partial_texts_are_dropped_while_a_final_one_waits():
    recogniser = Recogniser(model := Scripted())
    first = recogniser.submit(Utterance(np.zeros(8000), "en"), is_optional=True)
    while not model.batches:
        time.sleep(0.001)
    partial, final = (
        recogniser.submit(Utterance(np.zeros(16000), "en"), is_optional)
        for is_optional in (True, False)
    )
    model.going.set()
    assert (
        final.result() == "w0 w1 guess2" and first.result() == "w0 guess1" and partial.cancelled()
    )
    recogniser.close()


def test_speech_without_a_pause_is_cut_to_fit_and_memory_stays_flat(scripted, phrase):
    scripted.going.set()
    with hopline.load("captions", **TINY, partials=0, pause="5s").open(16000) as stream:
        events, held = [], []
        for _ in range(20):
            events += stream.push(phrase)
            held.append(len(stream.feed.host_nodes[-1]._audio) / 16000)
        events += stream.flush()
    assert max(held) < 30 > max(max(batch) for batch in scripted.batches)
    assert [e.start for e in events[1:]] == [e.end for e in events[:-1]] and events[
        -1
    ].end > 19.9 * len(phrase) / 16000


def test_a_lone_stream_waits_for_the_recogniser_and_loses_nothing(scripted, phrase, monkeypatch):
    monkeypatch.setattr(captions, "_MOST_WAITING", 1)
    graph, x = hopline.load("captions", **TINY, partials=0, pause="800ms"), placed(phrase, 1, 2, 2)
    pool = graph.open_pool(2, 16000, realtime=False)
    with pool, pytest.warns(hopline.HoplineWarning, match="minutes behind"):
        pool.open().push(x)
    threading.Timer(0.5, scripted.going.set).start()
    assert [event.type for event in in_chunks(graph, x)] == ["final"] * 3


def test_speech_that_gives_no_text_is_reported(scripted, phrase, tmp_path):
    source = encode(tmp_path / "talk.wav", placed(phrase, 1)[:40000], 16000)
    scripted.going.set()
    run(hopline.load("captions", **TINY), source, tmp_path / "words.txt")
    scripted.transcribe = lambda utterances, _: [""] * len(utterances)
    with pytest.warns(hopline.HoplineWarning, match="has sound, but no speech was found"):
        run(hopline.load("captions", **TINY), source, tmp_path / "none.txt")


@pytest.fixture
def talk(phrase, tmp_path):
    sound = encode(tmp_path / "talk.wav", placed(phrase[:32000], 1), 16000)
    ffmpeg(
        "-f",
        "lavfi",
        "-i",
        "color=gray:s=160x120:r=10:d=4",
        "-i",
        sound,
        "-c:v",
        "ffv1",
        "-c:a",
        "flac",
        path := tmp_path / "talk.mkv",
    )
    return path


def lettered(path):
    return np.flatnonzero(frames(path, "gray").max((1, 2, 3)) > 200)


def test_text_stands_over_the_frames_in_which_it_is_said(scripted, talk, tmp_path):
    scripted.going.set()
    target = run(hopline.load("subtitle", **TINY), talk, tmp_path / "out.mkv")
    assert (
        len(frames(target)) == 40
        and 9 <= lettered(target)[0] <= 12
        and 27 <= lettered(target)[-1] <= 31
    )


@pytest.mark.loopback
def test_live_text_crosses_from_the_sound_to_the_pictures(scripted, talk, tmp_path):
    scripted.going.set()
    with socket.create_server(("127.0.0.1", 0)) as server:

        def send():
            with server.accept()[0] as connection:
                for piece in np.array_split(np.frombuffer(talk.read_bytes(), "u1"), 40):
                    connection.sendall(piece.tobytes())
                    time.sleep(0.1)

        (graph := hopline.load("subtitle", **TINY)).plan(
            {"sound": 16000, "picture": 10}, size=(160, 120)
        )
        threading.Thread(target=send).start()
        with LiveRun(
            graph, f"tcp://127.0.0.1:{server.getsockname()[1]}", str(tmp_path / "out.mkv")
        ) as live:
            live.wait()
    assert lettered(tmp_path / "out.mkv")[0] > 15 and live.report()["video"]["frames"] == 40


HOSTILE = "a --> b <i>c</i> {\\an8} &amp; \x1b[31m\n\n7\x9b"


def written(target, capsys=None):
    writer = TranscriptWriter(str(target))
    writer.write(
        Timed(
            "events",
            event_steps(
                1, [Event("partial", 1, 2, "so far"), Event("final", 3601, 3602.5, HOSTILE)]
            ),
            0,
        )
    )
    writer.finish()
    return capsys.readouterr().out if capsys else target.read_text("utf-8")


@pytest.mark.parametrize("suffix", ["srt", "vtt"])
def test_text_stays_text_in_subtitles(suffix, tmp_path):
    content = written(path := tmp_path / f"a.{suffix}")
    assert content.count("-->") == 1 and "\x1b" not in content and "so far" not in content
    (cue,) = [
        line
        for line in ffmpeg("-i", path, "-f", "ass", "-").decode().splitlines()
        if line.startswith("Dialogue")
    ]
    assert "1:00:01.00,1:00:02.50" in cue and "{\\i1}" not in cue and "{\\an8}" not in cue
    assert "a --> b <i>c</i>" in cue.replace("\u2060", "").replace("\\N", " ")


def test_text_stays_text_in_a_terminal_and_in_json(tmp_path, capsys):
    assert (
        written("terminal", capsys)
        == "01:00:01.00  01:00:02.50  a --> b <i>c</i> {\\an8} &amp; [31m 7\n"
    )
    lines = written(tmp_path / "a.jsonl").splitlines()
    assert [json.loads(line)["text"] for line in lines] == ["so far", HOSTILE] and "".join(
        lines
    ).isprintable()


def test_events_go_to_the_terminal_unless_told_otherwise(phrase, tmp_path):
    source = encode(tmp_path / "a.wav", placed(phrase[:32000], 1), 16000)
    assert "[speech]" in hopline_command("run", "vad", "-i", source).stdout
    assert (
        json.loads(hopline_command("run", "vad", "-i", source, "-o", "-").stdout.splitlines()[0])[
            "type"
        ]
        == "speech_start"
    )
    assert (
        "cannot hold events"
        in hopline_command("run", "vad", "-i", source, "-o", tmp_path / "b.wav", status=2).stderr
    )
