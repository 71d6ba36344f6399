"""When texts come, and where subtitles stand, with a recogniser that the test controls."""

import itertools
import socket
import threading
import time

import numpy as np
import pytest

import hopline
from hopline.models.speech.transcript import Transcript
from hopline.nodes.speech import captions
from hopline.nodes.speech.recogniser import Recogniser, Utterance
from hopline.tools import LiveRun

from support.programs import encode, ffmpeg
from support.speech import TINY, in_chunks, placed
from support.video import frames, run


class Scripted:
    """A recogniser that waits to be let go, and says a word for each half second."""

    def __init__(self):
        self.begun, self.ended, self.going = [], [], threading.Event()

    def configure(self, *settings):
        self.settings = settings

    def transcribe(self, samples, language, prompt, between_steps):
        self.begun.append(len(samples) / 16000)
        while not self.going.wait(0.001):
            between_steps()
        self.ended.append(len(samples) / 16000)
        words = [(f" w{n}", (n / 2, n / 2 + 0.5)) for n in range(len(samples) // 8000)]
        return Transcript.of([*words, (f" guess{len(self.begun)} {prompt}", (99, 99))])


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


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


@pytest.mark.long
def test_a_stuck_recogniser_never_holds_up_the_audio(scripted, phrase):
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
    assert min(scripted.ended) > len(phrase) / 16000 - 1  # every partial text gave way


def test_partial_texts_give_way_to_a_final_one(scripted):
    recogniser, model = captions.recogniser_for(), scripted
    begun = recogniser.submit(Utterance(np.zeros(8000), "en", gives_way=True), is_optional=True)
    wait_until(lambda: model.begun)
    waiting = recogniser.submit(Utterance(np.zeros(8000), "en", gives_way=True), is_optional=True)
    final = recogniser.submit(Utterance(np.zeros(16000), "en"))
    assert begun.result(30).text == ""
    model.going.set()
    assert final.result().text == "w0 w1 guess2" and waiting.cancelled()


def test_a_final_text_is_begun_in_the_pause_from_the_same_sound(scripted, phrase):
    graph = hopline.load("captions", **TINY, partials=0, pause="2s", whole_window=True)
    x = placed(phrase, 1)
    longer = np.concatenate([x, x[-16000:], x[-16000:]])
    with graph.open(16000) as stream:
        assert stream.push(x) == []
        scripted.going.set()
        wait_until(lambda: scripted.ended)
        (live,) = stream.push(longer[len(x) :]) + stream.flush()
    (on_file,) = graph.process(longer, 16000, threads=1)
    assert scripted.settings == (1, True)
    assert scripted.begun[0] == scripted.begun[1] and len(scripted.begun) == 2
    assert live.words[:-1] == on_file.words[:-1] and live.end == on_file.end
    assert live.words[1].start == pytest.approx(live.start + 0.25, abs=0.002)


@pytest.mark.parametrize("change", ["speech resumes", "prompt"])
def test_a_text_begun_in_a_pause_is_not_final_after_a_change(scripted, phrase, change):
    x = placed(phrase, 1)
    with hopline.load("captions", **TINY, partials=0, pause="2s").open(16000) as stream:
        stream.push(x)
        wait_until(lambda: scripted.begun)
        if change == "prompt":
            stream.set("prompt", "Zoë")
        stream.push(x[16000:] if change == "speech resumes" else np.tile(x[-16000:], 2))
        wait_until(lambda: len(scripted.begun) == 2)  # so the first was stopped midway
        scripted.going.set()
        (final,) = stream.flush()
    assert final.text.endswith("guess2 Zoë" if change == "prompt" else "guess2")
    assert len(scripted.ended) == 1 and (change == "prompt" or final.end > 2 * len(phrase) / 16000)


def test_speech_without_a_pause_is_cut_to_fit_and_memory_stays_flat(scripted, phrase):
    scripted.going.set()
    with hopline.load("captions", **TINY, partials=0, pause="5s").open(16000) as stream:
        events, held = [], []
        for _ in range(20):
            events += stream.push(phrase)
            held.append(len(stream.feed.host_nodes[-1]._audio) / 16000)
        events += stream.flush()
    assert max(held) < 30 > max(scripted.begun)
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
    scripted.transcribe = lambda *_: Transcript()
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
