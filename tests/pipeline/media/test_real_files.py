"""Files as people have them: every depth, rate and name, with their tags, and damaged."""

import json
import os
import shutil
import socket
import subprocess
import threading
import warnings
from pathlib import Path

import numpy as np
import pytest

import hopline
from hopline.run.files import run_files
from hopline.tools.recordings import read_channels, read_whole

from support.graphs import noise, tone
from support.programs import DATA, decode, encode, ffmpeg, hopline_command, needs_data

GRAPHS = {name: hopline.load(name) for name in ("copy", "denoise")}
pytestmark = pytest.mark.xdist_group("real files")


def run(graph, source, target, **options):
    return run_files(GRAPHS[graph], {"input": str(source)}, {"output": str(target)}, **options)


def describe(path):
    shown = ("-show_streams", "-show_format", "-show_chapters", "-of", "json")
    found = json.loads(subprocess.check_output(["ffprobe", "-v", "error", *shown, f"file:{path}"]))
    streams = found["streams"]
    covers = [x for x in streams if x["disposition"]["attached_pic"]]
    sound = next((x for x in streams if x["codec_type"] == "audio"), {})
    tags = found["format"].get("tags", {}) | sound.get("tags", {})
    return {
        "sound": sound,
        "covers": [(x["codec_name"], x["width"]) for x in covers],
        "video": next((x for x in streams if x["codec_type"] == "video" and x not in covers), {}),
        "tags": {key.lower(): value for key, value in tags.items()},
        "chapters": [
            (round(float(x["start_time"]), 2), x["tags"]["title"]) for x in found["chapters"]
        ],
    }


def shown_size(video):
    turns = [abs(x.get("rotation", 0)) for x in video.get("side_data_list", [])]
    return (
        (video["height"], video["width"])
        if {90, 270} & {*turns}
        else (video["width"], video["height"])
    )


@needs_data
@pytest.mark.parametrize("graph", GRAPHS)
@pytest.mark.parametrize("name", sorted(path.name for path in (DATA / "formats").glob("*")))
def test_files_from_encoders_editors_and_phones(name, graph, tmp_path):
    source = DATA / "formats" / name
    target = tmp_path / f"out{source.suffix.replace('.webm', '.mkv').replace('.wma', '.wav')}"
    if name.endswith(".wma") or (name.startswith("codecs") and graph == "denoise"):
        with pytest.raises(hopline.HoplineError, match=r"has no sound|cannot decode"):
            run(graph, source, target)
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert not run(graph, source, target)["damaged"]
    assert all("clipped" in str(x.message) for x in caught)
    before, after = describe(source), describe(target)
    if before["video"]:
        assert shown_size(after["video"]) == shown_size(before["video"])
        assert len(ffmpeg("-i", target, "-an", "-f", "framecrc", "-").split(b"\n0,")) == len(
            ffmpeg("-i", source, "-an", "-f", "framecrc", "-").split(b"\n0,")
        )
    if before["sound"]:
        for key in ("sample_rate", "channels", "channel_layout"):
            assert after["sound"].get(key) == before["sound"].get(key, after["sound"].get(key))
        (given, rate), (made, _) = read_whole(source), read_whole(target)
        assert abs(made.shape[1] - given.shape[1]) <= (rate // 100 if before["video"] else 0)
        by_ffmpeg = decode(source, len(given))
        assert abs(given.shape[1] - by_ffmpeg.shape[1]) <= 2112  # the command keeps AAC's padding
        if before["sound"]["codec_name"].startswith(("pcm", "flac", "alac")):
            assert after["sound"]["codec_name"] == before["sound"]["codec_name"]
            assert graph != "copy" or np.array_equal(decode(target, len(given)), by_ffmpeg)
    kept = ("title", "artist", "album", "genre", "composer", "date")
    assert {k: after["tags"].get(k) for k in kept} == {k: before["tags"].get(k) for k in kept}
    assert sorted(after["covers"]) == sorted(before["covers"])


@pytest.mark.parametrize("suffix", ["mp3", "m4a", "flac", "opus", "mka"])
def test_tags_chapters_and_cover_go_to_each_format_that_has_them(suffix, tmp_path):
    chapter = "[CHAPTER]\nTIMEBASE=1/1000\nSTART={}\nEND={}\ntitle={}\n"
    text = (
        ";FFMETADATA1\ntitle=Héllo\n"
        + chapter.format(0, 1250, "Eins")
        + chapter.format(1250, 2000, "二")
    )
    (notes := tmp_path / "notes.txt").write_text(text)
    ffmpeg("-f", "lavfi", "-i", "color=red:32x32", "-frames:v", 1, cover := tmp_path / "cover.png")
    inputs = ("-i", encode(tmp_path / "a.wav", noise(32000), 16000), "-i", cover, "-i", notes)
    ffmpeg(
        *inputs,
        "-map",
        0,
        "-map",
        1,
        "-map_metadata",
        2,
        "-c:v",
        "copy",
        book := tmp_path / "book.mp3",
    )
    run("denoise", book, once := tmp_path / f"once.{suffix}")
    run("copy", once, twice := tmp_path / f"twice.{suffix}")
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
    for graph in GRAPHS:
        run(graph, source, target := tmp_path / f"{graph}.{suffix}")
        sound = describe(target)["sound"]
        assert (sound["codec_name"], int(sound["sample_rate"])) == (codec, rate)
        assert decode(target).shape == (1, rate // 2 + 1)
    assert np.array_equal(decode(tmp_path / f"copy.{suffix}"), decode(source))


@pytest.mark.parametrize("suffix", ["wav", "flac", "m4a", "opus"])
def test_each_channel_of_5_1_stays_in_its_place(suffix, tmp_path):
    pitches = [300, 400, 500, 60, 700, 800]
    x = np.stack([tone(hertz, 48000) for hertz in pitches])
    source = encode(tmp_path / "in.flac", x, 48000, "-af", "channelmap=channel_layout=5.1(side)")
    run("copy", source, target := tmp_path / f"out.{suffix}")
    assert abs(np.fft.rfft(decode(target, 6)[:, :48000])).argmax(1).tolist() == pitches


@pytest.mark.parametrize("length", [1, 46, 48, 3476, 4586])
def test_an_mp3_is_exactly_as_long_as_its_input(length, tmp_path):
    run("copy", encode(tmp_path / "in.wav", noise(length), 44100), tmp_path / "out.mp3")
    assert decode(tmp_path / "out.mp3").shape == (1, length)


def test_digital_silence_stays_silent(tmp_path):
    source = encode(tmp_path / "in.wav", np.zeros(48000), 16000, "-c:a", "pcm_f32le")
    assert run("denoise", source, tmp_path / "out.wav")["bad_samples"] == 0
    assert abs(decode(tmp_path / "out.wav")).max() < 1e-5


@pytest.mark.parametrize("suffix", ["wav", "mp3", "m4a"])
def test_a_float_file_with_nan_and_huge_values_is_written_and_warned_of(suffix, tmp_path):
    x = noise(16000)
    x[[5, 900, 4000]] = np.nan, np.inf, 1e30
    source = encode(tmp_path / "in.wav", x, 16000, "-c:a", "pcm_f32le")
    with pytest.warns(hopline.HoplineWarning):
        assert run("copy", source, target := tmp_path / f"out.{suffix}")["bad_samples"] == 2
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
    run("copy", pipe, tmp_path / "out.wav")
    assert np.array_equal(decode(tmp_path / "out.wav"), decode(tmp_path / "in.wav"))


@pytest.mark.parametrize("graph", GRAPHS)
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
    endless = ffmpeg(
        "-f",
        "lavfi",
        "-i",
        "anullsrc=r=192000:cl=7.1",
        "-t",
        0.01,
        "-c:a",
        "pcm_f64le",
        "-f",
        "wav",
        "-",
    )
    source.write_bytes(endless)
    os.truncate(
        source, endless.index(b"data") + 8 + 351 * 192000 * 64
    )  # a hole, which takes no room
    try:
        run("copy", source, target)
        with target.open("rb") as file:
            assert file.read(4) == b"RF64" and file.seek(0, 2) > 2**32
        assert describe(target)["sound"]["duration_ts"] == 351 * 192000
    finally:
        target.unlink(missing_ok=True)


CUTTABLE = [
    "wav",
    "aiff",
    "caf",
    "w64",
    "au",
    "flac",
    "mp3",
    "m4a",
    "aac",
    "opus",
    "ogg",
    "mka",
    "webm",
    "ts",
    "wma",
]


def ten_seconds(path):
    options = ("-movflags", "faststart") * (path.suffix == ".m4a")
    return encode(path, 0.3 * noise(160000) + tone(440, 16000, 10), 16000, *options)


@pytest.mark.parametrize("suffix", CUTTABLE)
def test_a_cut_file_is_never_reported_as_whole(suffix, tmp_path):
    content = (source := ten_seconds(tmp_path / f"in.{suffix}")).read_bytes()
    assert not run("copy", source, tmp_path / "whole.wav")["damaged"]
    for share, where in ((0.5, r"at [345]\.\d\d s"), (0.995, r"at (8|9|10)\.\d\d s")):
        source.write_bytes(content[: int(len(content) * share)])
        with pytest.warns(hopline.HoplineWarning, match=where):
            report = run("copy", source, tmp_path / "out.wav", force=True)
        assert report["damaged"] == [str(source)] and report["seconds"] > 10 * share - 1.2


@pytest.mark.parametrize("suffix", ["flac", "m4a", "opus", "ogg", "mka", "webm", "wv"])
def test_damage_in_the_middle_is_placed_and_what_follows_keeps_its_time(suffix, tmp_path):
    content = bytearray((source := ten_seconds(tmp_path / f"in.{suffix}")).read_bytes())
    whole, middle, count = read_channels(source, 16000)[0], len(content) // 2, len(content) // 200
    content[middle : middle + count] = np.random.default_rng(0).bytes(count)
    source.write_bytes(content)
    with pytest.warns(hopline.HoplineWarning, match=r"damaged at [45]\.\d\d s"):
        damaged = read_channels(source, 16000)[0]
    assert abs(len(damaged) - len(whole)) <= 16
    lag = np.correlate(damaged[139900:156100], whole[140000:156000]).argmax() - 100
    assert abs(lag) <= 16


def test_damage_counts_only_in_the_part_that_was_asked_for(tmp_path):
    content = bytearray((source := ten_seconds(tmp_path / "in.flac")).read_bytes())
    content[len(content) // 2 : len(content) // 2 + 99] = bytes(99)
    source.write_bytes(content)
    for part in ({"seconds": 4.5}, {"start": 6}):
        assert not run("copy", source, tmp_path / "out.wav", force=True, **part)["damaged"]
    with pytest.warns(hopline.HoplineWarning, match=r"damaged at [45]\."):
        assert run("copy", source, tmp_path / "out.wav", force=True, seconds=6)["damaged"]


def test_a_hole_in_a_film_s_sound_is_placed(tmp_path):
    sound = "sine=r=16000:d=3,aselect='not(between(t,1,2))'"
    ffmpeg(
        "-f",
        "lavfi",
        "-i",
        sound,
        "-f",
        "lavfi",
        "-i",
        "color=s=16x16:d=3",
        "-c:a",
        "flac",
        source := tmp_path / "in.mkv",
    )
    with pytest.warns(hopline.HoplineWarning, match=r"lacks 1\.0\d s of sound at 1\.0"):
        assert run("copy", source, tmp_path / "out.wav")["seconds"] == pytest.approx(3, abs=0.01)


@pytest.mark.parametrize(
    ("suffix", "options"), [("wav", ()), ("caf", ()), ("mp3", ("-write_xing", 0, "-q:a", 5))]
)
def test_a_tag_is_not_taken_for_a_header(suffix, options, tmp_path):
    x = np.append(np.zeros(32000), noise(32000))[:: 1 - 2 * (suffix != "mp3")]
    source = encode(
        tmp_path / f"in.{suffix}", x, 16000, "-metadata", "title=Big data Info SSND talk", *options
    )
    assert not run("copy", source, tmp_path / "out.wav")["damaged"]


@pytest.mark.parametrize("suffix", ["ogg", "opus", "ts"])
def test_streams_joined_end_to_end_are_whole(suffix, tmp_path):
    parts = [encode(tmp_path / f"{n}.{suffix}", noise(96000, seed=n), 48000) for n in (1, 2)]
    (joined := tmp_path / f"joined.{suffix}").write_bytes(b"".join(map(Path.read_bytes, parts)))
    report = run("copy", joined, tmp_path / "out.wav")
    assert not report["damaged"] and 3.98 < report["seconds"] < 4.05


def test_the_command_says_that_its_input_was_damaged(tmp_path):
    source = ten_seconds(tmp_path / "in.opus")
    source.write_bytes(source.read_bytes()[:-999])
    said = hopline_command("run", "copy", "-i", source, "-o", tmp_path / "out.wav").stderr
    assert "is cut off" in said and said.endswith("from a damaged input.\n")


@pytest.mark.parametrize("suffix", ["wav", "flac", "mp3", "m4a", "opus", "mka"])
def test_a_mangled_file_is_read_or_refused(suffix, tmp_path):
    source, rng = encode(tmp_path / f"in.{suffix}", noise(24000), 8000), np.random.default_rng(0)
    content, outcomes = np.frombuffer(source.read_bytes(), np.uint8), set()
    for _ in range(40):
        mangled = content[
            : len(content) if rng.random() < 0.7 else rng.integers(len(content))
        ].copy()
        places = rng.integers(0, min(len(mangled), rng.choice([300, 9999])) or 1, 3)[: len(mangled)]
        mangled[places] = rng.integers(0, 256, len(places))
        source.write_bytes(mangled.tobytes())
        with warnings.catch_warnings(action="ignore"):
            try:
                outcomes.add(bool(run("copy", source, tmp_path / "out.wav", force=True)))
            except hopline.HoplineError:
                outcomes.add(False)
    assert True in outcomes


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
            run("copy", playlist, tmp_path / "out.wav")
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
