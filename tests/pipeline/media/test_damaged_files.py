"""Damage is found and placed, and a whole file is never called damaged."""

import warnings
from pathlib import Path

import numpy as np
import pytest

import hopline
from hopline.run.files import run_files
from hopline.tools.recordings import read_channels

from support.graphs import noise, tone
from support.programs import encode, hopline_command
from support.video import make

COPY = hopline.load("copy")
CUTTABLE = "wav aiff caf w64 au flac mp3 m4a aac opus ogg mka webm ts wma"


def copy(source, target, **options):
    """Returns the report."""
    return run_files(COPY, {"input": str(source)}, {"output": str(target)}, **options)


def ten_seconds(path):
    options = ("-movflags", "faststart") * (path.suffix == ".m4a")
    return encode(path, 0.3 * noise(160000) + tone(440, 16000, 10), 16000, *options)


@pytest.mark.parametrize("suffix", CUTTABLE.split())
def test_a_cut_file_is_never_reported_as_whole(suffix, tmp_path):
    content = (source := ten_seconds(tmp_path / f"in.{suffix}")).read_bytes()
    assert not copy(source, tmp_path / "whole.wav")["damaged"]
    for share, where in ((0.5, r"at [345]\.\d\d s"), (0.995, r"at (8|9|10)\.\d\d s")):
        source.write_bytes(content[: int(len(content) * share)])
        with pytest.warns(hopline.HoplineWarning, match=where):
            report = copy(source, tmp_path / "out.wav", force=True)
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
        assert not copy(source, tmp_path / "out.wav", force=True, **part)["damaged"]
    with pytest.warns(hopline.HoplineWarning, match=r"damaged at [45]\."):
        assert copy(source, tmp_path / "out.wav", force=True, seconds=6)["damaged"]


def test_a_hole_in_a_film_s_sound_is_placed(tmp_path):
    sound = "sine=r=16000:d=3,aselect='not(between(t,1,2))'"
    source = make(tmp_path / "in.mkv", sound, "color=s=16x16:d=3", options="-c:a flac")
    with pytest.warns(hopline.HoplineWarning, match=r"lacks 1\.0\d s of sound at 1\.0"):
        assert copy(source, tmp_path / "out.wav")["seconds"] == pytest.approx(3, abs=0.01)


@pytest.mark.parametrize(
    ("suffix", "options"), [("wav", ()), ("caf", ()), ("mp3", ("-write_xing", 0, "-q:a", 5))]
)
def test_a_tag_is_not_taken_for_a_header(suffix, options, tmp_path):
    x = np.append(np.zeros(32000), noise(32000))[:: 1 - 2 * (suffix != "mp3")]
    source = encode(
        tmp_path / f"in.{suffix}", x, 16000, "-metadata", "title=Big data Info SSND talk", *options
    )
    assert not copy(source, tmp_path / "out.wav")["damaged"]


@pytest.mark.parametrize("suffix", ["ogg", "opus", "ts"])
def test_streams_joined_end_to_end_are_whole(suffix, tmp_path):
    parts = [encode(tmp_path / f"{n}.{suffix}", noise(96000, seed=n), 48000) for n in (1, 2)]
    (joined := tmp_path / f"joined.{suffix}").write_bytes(b"".join(map(Path.read_bytes, parts)))
    report = copy(joined, tmp_path / "out.wav")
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
                outcomes.add(bool(copy(source, tmp_path / "out.wav", force=True)))
            except hopline.HoplineError:
                outcomes.add(False)
    assert True in outcomes
