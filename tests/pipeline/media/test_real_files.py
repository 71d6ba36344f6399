"""Files as people have them: every depth, rate and name, with their tags."""

import os
import shutil
import socket
import threading
from pathlib import Path

import numpy as np
import pytest

import hopline
from hopline.run.files import run_files

from support.graphs import noise, tone
from support.programs import decode, encode, ffmpeg, hopline_command
from support.video import ffprobe, make, quieter

COPY, QUIETER = hopline.load("copy"), quieter()


def run(graph, source, target, **options):
    """Returns the report."""
    (port_in,), (port_out,) = graph.inputs, graph.outputs
    return run_files(graph, {port_in: str(source)}, {port_out: str(target)}, **options)


def describe(path):
    found = ffprobe(path, "-show_streams", "-show_format", "-show_chapters")
    covers = [x for x in found["streams"] if x["disposition"]["attached_pic"]]
    sound = next(x for x in found["streams"] if x["codec_type"] == "audio")
    tags = found["format"].get("tags", {}) | sound.get("tags", {})
    return {
        "sound": sound,
        "covers": [(x["codec_name"], x["width"]) for x in covers],
        "tags": {key.lower(): value for key, value in tags.items()},
        "chapters": [
            (round(float(x["start_time"]), 2), x["tags"]["title"]) for x in found["chapters"]
        ],
    }


@pytest.fixture(scope="module")
def book(tmp_path_factory):
    folder = tmp_path_factory.mktemp("book")
    chapter = "[CHAPTER]\nTIMEBASE=1/1000\nSTART={}\nEND={}\ntitle={}\n"
    chapters = chapter.format(0, 1250, "Eins") + chapter.format(1250, 2000, "二")
    (notes := folder / "notes.txt").write_text(f";FFMETADATA1\ntitle=Héllo\n{chapters}")
    cover = make(folder / "cover.png", "color=red:32x32", options="-frames:v 1")
    inputs = ("-i", encode(folder / "a.wav", noise(32000), 16000), "-i", cover, "-i", notes)
    ffmpeg(*inputs, "-map", 0, "-map", 1, "-map_metadata", 2, "-c:v", "copy", folder / "book.mp3")
    return folder / "book.mp3"


@pytest.mark.parametrize("suffix", ["mp3", "m4a", "flac", "opus", "mka"])
def test_tags_chapters_and_cover_go_to_each_format_that_has_them(suffix, book, tmp_path):
    run(QUIETER, book, once := tmp_path / f"once.{suffix}")
    run(COPY, once, twice := tmp_path / f"twice.{suffix}")
    for found in map(describe, (once, twice)):
        assert (found["tags"]["title"], found["covers"]) == ("Héllo", [("png", 32)])
        assert found["chapters"] == [(0, "Eins"), (1.25, "二")]


@pytest.mark.parametrize(
    ("codec", "suffix", "rate"),
    [
        ("pcm_u8", "wav", 8000),
        ("pcm_mulaw", "wav", 8000),
        ("pcm_alaw", "wav", 8000),
        ("pcm_s8", "aiff", 16000),
        ("pcm_s24be", "aiff", 192000),
        ("pcm_s32le", "wav", 16000),
        ("pcm_f64le", "w64", 16000),
        ("pcm_f64le", "wav", 192000),
        ("alac", "m4a", 16000),
    ],
)
def test_depth_and_rate_are_kept(codec, suffix, rate, tmp_path):
    source = encode(tmp_path / f"in.{suffix}", noise(rate // 2 + 1), rate, "-c:a", codec)
    for graph in (QUIETER, COPY):
        run(graph, source, target := tmp_path / f"out.{suffix}", force=True)
        sound, samples = describe(target)["sound"], decode(target)
        assert (sound["codec_name"], int(sound["sample_rate"])) == (codec, rate)
        assert samples.shape == (1, rate // 2 + 1)
    assert np.array_equal(samples, decode(source))


@pytest.mark.parametrize("suffix", ["wav", "flac", "m4a", "opus"])
def test_each_channel_of_5_1_stays_in_its_place(suffix, tmp_path):
    pitches = [300, 400, 500, 60, 700, 800]
    x = np.stack([tone(hertz, 48000) for hertz in pitches])
    source = encode(tmp_path / "in.flac", x, 48000, "-af", "channelmap=channel_layout=5.1(side)")
    run(COPY, source, target := tmp_path / f"out.{suffix}")
    assert abs(np.fft.rfft(decode(target, 6)[:, :48000])).argmax(1).tolist() == pitches


@pytest.mark.parametrize("length", [1, 46, 48, 3476, 4586])
def test_an_mp3_is_exactly_as_long_as_its_input(length, tmp_path):
    run(COPY, encode(tmp_path / "in.wav", noise(length), 44100), tmp_path / "out.mp3")
    assert decode(tmp_path / "out.mp3").shape == (1, length)


def test_digital_silence_stays_silent(tmp_path):
    source = encode(tmp_path / "in.wav", np.zeros(3 * 48000), 48000, "-c:a", "pcm_f32le")
    assert run(hopline.load("denoise"), source, tmp_path / "out.wav")["bad_samples"] == 0
    assert abs(decode(tmp_path / "out.wav")).max() < 1e-5


@pytest.mark.parametrize("suffix", ["wav", "mp3", "m4a"])
def test_a_float_file_with_nan_and_huge_values_is_written_and_warned_of(suffix, tmp_path):
    x = noise(16000)
    x[[5, 900, 4000]] = np.nan, np.inf, 1e30
    source = encode(tmp_path / "in.wav", x, 16000, "-c:a", "pcm_f32le")
    with pytest.warns(hopline.HoplineWarning):
        assert run(COPY, source, target := tmp_path / f"out.{suffix}")["bad_samples"] == 2
    assert np.isfinite(y := decode(target)[0]).all() and 0.05 < y[8000:16000].std() < 0.15


@pytest.mark.parametrize(
    "name", ["really-flac.MP3", "mic:take 1.wav", "%03d.wav", "-x", "pipe:0", "a=b.wav"]
)
def test_a_name_is_only_a_name(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = encode(tmp_path / name, noise(999), 8000, "-f", "flac", "-sample_fmt", "s16")
    hopline_command("run", "copy", f"--input={name}", "-o", "speaker:tâke %d.WAV")
    assert np.array_equal(decode(tmp_path / "speaker:tâke %d.WAV"), decode(source))


def test_a_named_pipe_of_no_length_is_read_to_its_end(tmp_path):
    content = ffmpeg("-i", encode(tmp_path / "in.wav", noise(50001), 8000), "-f", "wav", "-")
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[content], daemon=True).start()
    run(COPY, pipe, tmp_path / "out.wav")
    assert np.array_equal(decode(tmp_path / "out.wav"), decode(tmp_path / "in.wav"))


@pytest.mark.parametrize("graph", [COPY, QUIETER], ids=["copy", "quieter"])
def test_a_false_length_and_a_change_of_rate_go_through(graph, tmp_path):
    content = encode(source := tmp_path / "in.wav", noise(9000), 16000).read_bytes()
    at = content.index(b"data") + 4
    source.write_bytes(content[:at] + b"\xff" * 4 + content[at + 4 :])
    assert run(graph, source, tmp_path / "out.wav")["seconds"] == 9000 / 16000
    bare = ("-write_xing", 0, "-id3v2_version", 0)
    parts = [encode(tmp_path / f"{rate}.mp3", noise(rate), rate, *bare) for rate in (48000, 44100)]
    (joined := tmp_path / "joined.mp3").write_bytes(b"".join(map(Path.read_bytes, parts)))
    report = run(graph, joined, tmp_path / "joined.wav")
    assert 2 < report["seconds"] < 2.15 and not report["damaged"]


@pytest.mark.long
def test_past_4_gb_a_wav_is_rf64(tmp_path):
    if shutil.disk_usage(tmp_path).free < 2**34:
        pytest.skip("needs 16 GiB of disk")
    source, target = tmp_path / "in.wav", tmp_path / "big.wav"
    silence = ("-f", "lavfi", "-i", "anullsrc=r=192000:cl=7.1", "-t", 0.01)
    source.write_bytes(endless := ffmpeg(*silence, "-c:a", "pcm_f64le", "-f", "wav", "-"))
    size = endless.index(b"data") + 8 + 351 * 192000 * 64
    os.truncate(source, size)  # this leaves a hole, which takes no room
    try:
        run(COPY, source, target)
        with target.open("rb") as file:
            assert file.read(4) == b"RF64" and file.seek(0, 2) > 2**32
        assert describe(target)["sound"]["duration_ts"] == 351 * 192000
    finally:
        target.unlink(missing_ok=True)


PLAYLISTS = {
    "m3u8": "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nhttp://127.0.0.1:{}/a.ts\n#EXT-X-ENDLIST\n",
    "ffconcat": "ffconcat version 1.0\nfile tcp://127.0.0.1:{}\n",
}


@pytest.mark.parametrize("suffix", PLAYLISTS)
def test_a_playlist_cannot_open_the_network(suffix, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (playlist := tmp_path / f"list.{suffix}").write_text(
            PLAYLISTS[suffix].format(listener.getsockname()[1])
        )
        with pytest.raises(hopline.HoplineError, match="cannot decode"):
            run(COPY, playlist, tmp_path / "out.wav")
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
