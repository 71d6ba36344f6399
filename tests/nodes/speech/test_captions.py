"""Captions from a real Whisper."""

import socket
import subprocess
import sys
import threading

import numpy as np
import pytest
from scipy.special import log_softmax

import hopline
from hopline.nodes.speech.whisper.running import RunningWhisper
from hopline.nodes.speech.whisper.vocabulary import vocabulary_of
from hopline.tools import Client, scoring
from hopline.tools.commands.demo import CLIP
from hopline.tools.recordings import read_mono
from hopline.tools.scoring.transcripts import word_errors

from support.commands import invoke
from support.graphs import noise
from support.programs import DATA, HOPLINE, encode, ffmpeg, needs_data
from support.server import serving
from support.speech import TINY, badly_recorded, placed


def test_a_file_becomes_subtitles_and_silence_none(whisper, phrase, tmp_path):
    source = encode(tmp_path / "talk.wav", placed(phrase, 2), 16000)
    settings = [word for pair in TINY.items() for word in ("--set", "=".join(pair))]
    invoke("run", "captions", "-i", source, "-o", tmp_path / "talk.srt", *settings)
    events = hopline.load("captions", **TINY).process(placed(phrase, 2), 16000)
    cues = ffmpeg("-i", tmp_path / "talk.srt", "-f", "webvtt", "-").decode()
    shown = " ".join(line for line in cues.splitlines()[1:] if "-->" not in line)
    errors, words = word_errors(" ".join(event.text for event in events), shown)
    assert words > 8 and errors <= 1
    assert abs(float(cues.split("-->")[0].rsplit(":")[-1]) - 2) < 0.1
    for quiet in (np.zeros(160000, "f"), noise(160000)):
        assert hopline.load("captions", **TINY).process(quiet, 16000) == []


@pytest.mark.long
def test_whisper_hears_at_any_level_offset_and_polarity(whisper, phrase):
    graph, x = hopline.load("captions", **TINY, pause="800ms"), placed(phrase, 1)
    wanted, found = (
        graph.process(each, 16000)[0].text for each in (x, badly_recorded(x, "all at once"))
    )
    errors, words = word_errors(wanted, found)
    assert words > 8 and errors <= 1


@pytest.mark.long
def test_the_sampled_padding_gives_the_chances_of_the_whole_window(whisper, phrase):
    model, vocabulary = RunningWhisper(whisper, "native"), vocabulary_of(whisper)

    def log_chances(whole_window):
        model.configure(1, whole_window)
        model.listen(phrase[:44000], lambda: None)
        steps = [[vocabulary.start, *vocabulary.task("en")], *([token] for token in said)]
        return log_softmax([model.read(tokens)[0] for tokens in steps], axis=1)

    said = vocabulary.prompt("Write the model once, in plain PyTorch.")[1:]
    whole, sampled = log_chances(True), log_chances(False)
    divergence = (np.exp(whole) * (whole - sampled)).sum(1)
    assert 0 < divergence.mean() < 0.002


@pytest.mark.long
def test_a_prompt_mends_a_name_and_words_keep_their_times_through_the_server(whisper):
    # The clip's first sentence ends at 2.9 s, and the name follows at 3.25 s. Here they are later.
    x = np.pad(np.insert(read_mono(CLIP, 16000), 49600, np.zeros(16000)), (32000, 0))
    graph = hopline.load("captions", **TINY, pause="2s", partials=0)
    (plain,) = graph.process(x, 16000)
    settings = [f"--set={name}={value}" for name, value in (TINY | {"pause": "2s"}).items()]
    server = serving("captions", *settings, "--rate", 16000)
    with server as served, Client(served.url, 16000) as client:
        client.set("prompt", "Hopline, PyTorch.")
        client.push(x)
        client.flush()
    final = client.events[-1]
    assert "Hopline" in final.text and "Hopline" not in plain.text
    assert " ".join(word.text for word in final.words) == final.text
    name = [word.text for word in final.words].index("Hopline")
    before, after = final.words[name - 1 : name + 1]
    np.testing.assert_allclose([before.end, after.start], [4.9, 6.25], atol=0.25)


@pytest.mark.long
def test_a_later_start_imports_neither_torch_nor_transformers(whisper):
    hopline.load("captions", **TINY).open(16000).close()
    script = (
        f"import hopline, sys; hopline.load('captions', **{TINY}).open(16000).close()\n"
        "assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.long
def test_a_live_run_says_when_it_listens(phrase, tmp_path):
    sound = encode(tmp_path / "talk.wav", phrase[:16000], 16000).read_bytes()
    with socket.create_server(("127.0.0.1", 0)) as server:

        def send():
            with server.accept()[0] as connection:
                connection.sendall(sound)

        threading.Thread(target=send, daemon=True).start()
        url = f"tcp://127.0.0.1:{server.getsockname()[1]}"
        command = [*HOPLINE, "run", "vad", "-i", url, "-o", tmp_path / "events.jsonl"]
        said = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "Listening." in said.splitlines()


@pytest.mark.long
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
