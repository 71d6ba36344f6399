"""Captions from a real Whisper."""

import numpy as np
import pytest

import hopline
from hopline.tools import scoring
from hopline.tools.scoring.transcripts import word_errors

from support.graphs import noise
from support.programs import DATA, encode, ffmpeg, hopline_command, needs_data
from support.speech import TINY, badly_recorded, placed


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
    wanted, found = (
        graph.process(each, 16000)[0].text for each in (x, badly_recorded(x, "all at once"))
    )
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
