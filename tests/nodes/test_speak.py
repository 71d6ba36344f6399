"""`speak`, with a tiny voice. tests/graphs/test_speak_published.py has a real one."""

import dataclasses
import json
import os
import re
import shutil

import numpy as np
import pytest

import hopline
from hopline.models.voice.config import read_config
from hopline.models.voice.phonemes import pronounce
from hopline.nodes.voice import synthesis
from hopline.nodes.voice.compiled import Delivery
from hopline.run.live_options import LiveOptions
from hopline.run.text import run_text
from hopline.text import MOST_WAITING_CHARACTERS

from support.programs import decode, require
from support.voices import whole_sentence, write_config, write_voice

SENTENCE = "Dr. Smith paid 1,000, or 3.5 times as much."
TEXT = f"{SENTENCE} Was that naïve? It was."
RATE = 16000


@pytest.fixture(scope="module")
def voice(tmp_path_factory):
    require("espeak-ng")
    return write_voice(tmp_path_factory.mktemp("voice") / "tiny.onnx")


@pytest.fixture(scope="module")
def graph(voice):
    return hopline.load("speak", voice=str(voice.parent))


@pytest.fixture(scope="module")
def whole(graph):
    return graph.process(TEXT)


def joined(pieces):
    pieces = list(pieces)
    return np.concatenate([x["speech"] for x in pieces]), [e for x in pieces for e in x["words"]]


def without_noise(voice, text, **settings):
    graph = hopline.load("speak", voice=str(voice), noise_scale=0, noise_w=0, **settings)
    return graph.process(text)["speech"], pronounce(text, read_config(str(voice))).ids


@pytest.mark.parametrize(("speaker", "number"), [("ann", 0), (2, 2), ("2", 1), (3922, 2)])
def test_each_speaker_equals_onnx_runtime(voice, speaker, number):
    for text in (SENTENCE, "A"):
        found, ids = without_noise(voice, text, speaker=speaker, speed=1.5)
        wanted = whole_sentence(voice, ids, 1.2 / 1.5, sid=[number])
        assert wanted.std() > 0.01
        np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_a_voice_with_one_speaker_from_another_opset(voice, tmp_path):
    other = write_voice(tmp_path / "one.onnx", has_speakers=False, opset=11)
    other.with_name("one.onnx.json").rename(tmp_path / "config.json")
    found, ids = without_noise(other, SENTENCE)
    np.testing.assert_allclose(found, whole_sentence(other, ids, 1.2), atol=1e-5)


def test_a_backend_that_differs_from_onnx_runtime_is_refused(voice):
    loaded = synthesis.load_voice(voice)
    trial = dataclasses.replace(
        loaded.compiled.trial, sound=np.roll(loaded.compiled.trial.sound, 1)
    )
    wrong = dataclasses.replace(loaded, compiled=dataclasses.replace(loaded.compiled, trial=trial))
    with pytest.raises(hopline.HoplineError, match="on the onnx backend, the voice differs"):
        synthesis.start_verified(wrong, Delivery(0, 0, 1, 0, 0), "onnx")


def test_tokens_give_the_whole_texts_speech_in_short_pieces(graph, whole):
    with graph.open() as stream:
        assert stream.rate == RATE
        pieces = list(stream.say(re.findall(r".{1,3}", TEXT)))
    speech, events = joined(pieces)
    assert np.array_equal(speech, whole["speech"]) and events == whole["words"]
    assert pieces[0]["words"] and 0 < len(pieces[0]["speech"]) < events[0].end * RATE / 10
    with graph.open() as stream:
        assert np.array_equal(joined([*map(stream.push, TEXT), stream.flush()])[0], speech)


def test_the_seed_decides_the_noise(voice, whole):
    other = hopline.load("speak", voice=str(voice), seed=1).process(TEXT)["speech"]
    assert abs(other[:2000] - whole["speech"][:2000]).max() > 0.01


def test_phrases_have_pauses_between_them_and_their_words_in_order(whole):
    first, second, last = whole["words"]
    assert first.text == SENTENCE and first.start == 0 and last.end == len(whole["speech"]) / RATE
    assert second.start - first.end == pytest.approx(0.2)
    assert not whole["speech"][round(first.end * RATE) : round(second.start * RATE)].any()
    assert [word.text for event in whole["words"] for word in event.words] == TEXT.split()
    times = [
        t
        for e in whole["words"]
        for t in (e.start, *(t for w in e.words for t in (w.start, w.end)), e.end)
    ]
    assert times == sorted(times) and all(word.start < word.end for word in first.words)


def test_a_cancel_fades_out_and_the_next_text_starts_clean(graph, whole):
    with graph.open() as stream:
        heard = 0
        for piece in stream.say([TEXT, " And more."]):
            heard += len(piece["speech"])
            if heard > 1000:
                fade = stream.cancel()["speech"]
        assert heard < 2000 and not stream.has_more and len(fade) == RATE // 100
        shape = np.cos(np.linspace(0, np.pi / 2, len(fade))) ** 2
        np.testing.assert_allclose(
            fade, whole["speech"][heard : heard + len(fade)] * shape, atol=1e-6
        )
        stream.queue("Half a sent")
        assert not len(stream.cancel()["speech"])
        speech, events = joined(stream.say(TEXT))
        assert np.array_equal(speech, whole["speech"])
        assert events[0].start == (heard + len(fade)) / RATE
        assert np.array_equal(joined(stream.say(TEXT))[0], speech)  # with no pause before it


def test_a_token_that_comes_after_a_cancel_is_not_spoken(graph):
    def tokens():
        yield "Half a sent"
        stream.cancel()
        yield "ence is here. And more"

    with graph.open() as stream:
        assert not list(stream.say(tokens())) and not len(stream.flush()["speech"])


def test_other_nodes_can_follow(voice, whole, tmp_path):
    def chain(build, first):
        build.add("audio_out", build.add("gain", build.add("resample", first, rate=22050), db=-6))
        return build.build()

    speaking, hearing = hopline.GraphBuilder(), hopline.GraphBuilder()
    included = speaking.add(hopline.load("speak", voice=str(voice)), speaking.add("text_in"))
    speaking, hearing = chain(speaking, included), chain(hearing, hearing.add("audio_in"))
    wanted = hearing.process(whole["speech"], RATE)
    np.testing.assert_allclose(speaking.process(TEXT), wanted, atol=1e-6)
    with speaking.open() as stream:
        pieces = [*stream.say(TEXT), stream.flush()]
        np.testing.assert_allclose(np.concatenate(pieces), wanted, atol=1e-6)
    with speaking.open() as stream:
        stream.push(TEXT)
        assert abs(stream.cancel()[-5:]).max() < 1e-3  # the resampler holds none of the fade back


def test_a_rate_is_that_of_the_speech(graph, whole):
    assert graph.check(8000)["speech"].rate == 8000
    with graph.open(8000) as stream:
        speech, events = joined([stream.push(TEXT), stream.flush()])
        assert stream.rate == 8000 and len(speech) == len(whole["speech"]) // 2
        assert events == whole["words"]


def test_a_pool_keeps_its_streams_apart(graph, whole):
    with graph.open_pool(2) as pool:
        streams = [pool.open(), pool.open()]
        pieces = [
            pool.push(streams, ["Something else! ", TEXT])[1],
            pool.push(streams, ["", ""])[1],
        ]
        streams[0].cancel()
        assert np.array_equal(joined([*pieces, streams[1].flush()])[0], whole["speech"])


def test_limits(graph):
    with graph.open() as stream:
        with pytest.raises(hopline.HoplineError, match="100,001 characters would wait"):
            stream.push("a" * (MOST_WAITING_CHARACTERS + 1))
        assert not stream.has_more
        stream.push("Some words. " * 100)
        with pytest.raises(hopline.HoplineError, match="would wait"):
            stream.push(" " * (MOST_WAITING_CHARACTERS - 1000))
        stream.cancel()
        assert not list(stream.say(" ... \n\n --- \x00\ud800"))
        _, events = joined(stream.say("777 " * 40))  # too many phonemes for one phrase
        assert len(events) > 1 and " ".join(x.text for x in events).split() == ["777"] * 40
    assert graph.process("")["speech"].shape == (0,)


def test_misuse_is_named(graph, voice, tmp_path):
    (tmp_path / "pointer.onnx").write_text("version https://git-lfs.github.com/spec/v1")
    shutil.copy(voice, tmp_path / "alone.onnx")
    build = hopline.GraphBuilder()
    build.add(
        "audio_out",
        build.add(
            "mix", build.add("speak", build.add("text_in"), voice=str(voice)), build.add("audio_in")
        ),
    )

    def opening(voice, **settings):
        return lambda: hopline.load("speak", voice=str(voice), **settings).open()

    with graph.open() as stream, hopline.load("copy").open(RATE) as other:
        for action, said in [
            (lambda: stream.push(b"bytes"), "takes text, not bytes"),
            (stream.save_state, "cannot be saved"),
            (other.cancel, "takes no text"),
            (hopline.load("copy").open, "needs a rate"),
            (lambda: graph.open(constant=True), "Leave out `constant`"),
            (lambda: build.build().check(RATE), "a graph of its own"),
            (opening(voice, speaker=3), "from 0 to 2"),
            (opening(voice, speaker="anne"), "ann"),
            (opening("ljspeech"), "a name like"),
            (opening(tmp_path), "holds alone.onnx, pointer.onnx"),
            (opening(tmp_path / "alone.onnx"), "no .*alone.onnx.json"),
            (opening(write_config(tmp_path / "pointer.onnx")), "Git LFS"),
        ]:
            with pytest.raises(hopline.HoplineError, match=said):
                action()


def spoken(graph, source, folder):
    sinks = {"speech": str(folder / "speech.wav"), "words": str(folder / "words.jsonl")}
    run_text(graph, str(source), sinks, LiveOptions(force=True, threads=1))
    return (folder / "speech.wav").read_bytes()


def test_a_file_gives_the_same_speech_however_it_was_saved(graph, whole, tmp_path):
    (path := tmp_path / "text.txt").write_text(TEXT, "utf-8")
    wanted = spoken(graph, path, tmp_path)
    np.testing.assert_allclose(decode(tmp_path / "speech.wav")[0], whole["speech"], atol=1e-4)
    assert json.loads((tmp_path / "words.jsonl").read_text().splitlines()[0])["text"] == SENTENCE
    for encoding in ("utf-8-sig", "utf-16", "utf-16-be"):
        path.write_bytes(f"{TEXT.replace(' ', chr(13) + chr(10))}\r\n\r\n".encode(encoding))
        assert spoken(graph, path, tmp_path) == wanted
    reading, writing = os.pipe()
    os.write(writing, TEXT.encode("utf-16")), os.close(writing)
    kept = os.dup(0)
    os.dup2(reading, 0)
    try:
        assert spoken(graph, "-", tmp_path) == wanted
    finally:
        os.dup2(kept, 0), os.close(kept), os.close(reading)


@pytest.mark.parametrize(
    ("content", "said"),
    [(b"", "nothing to say"), (b" \r\n...", "nothing to say"), (b"a\nna\xefve", "text.txt:2: this is not UTF-8"), (b"RIFF\0\0\0", "not plain text")],
)  # fmt: skip
def test_a_file_that_cannot_be_spoken_leaves_no_output(graph, tmp_path, content, said):
    (tmp_path / "text.txt").write_bytes(content)
    with pytest.raises(hopline.HoplineError, match=said):
        spoken(graph, tmp_path / "text.txt", tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["text.txt"]
