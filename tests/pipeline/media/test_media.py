"""Files in and out, checked with the ffmpeg command."""

from contextlib import closing

import numpy as np
import pytest

import hopline
from hopline.media.reader import MediaReader
from hopline.run.files import run_files

from support.graphs import noise, tone
from support.programs import decode, encode, ffmpeg
from support.streams import assert_close
from support.video import ffprobe


def copy(source, target, **options):
    run_files(hopline.load("copy"), {"input": str(source)}, {"output": str(target)}, **options)
    return target


def read(path):
    with closing(MediaReader(str(path))) as reader:
        reader.decode_sound()
        return np.concatenate([item.data for item in reader.items()], 1)


@pytest.mark.parametrize("suffix", ["wav", "flac", "mp3", "m4a", "opus"])
def test_a_click_keeps_its_time_and_a_file_its_length_in_and_out(suffix, tmp_path):
    x = np.zeros(48000 * 3 + 517, "f")
    x[96000] = 0.9
    ours = copy(encode(tmp_path / "click.wav", x, 48000), tmp_path / f"ours.{suffix}")
    assert abs(decode(ours).argmax() - 96000) <= 48
    assert read(ours).shape == (1, len(x))
    theirs = read(encode(tmp_path / f"theirs.{suffix}", x, 48000))
    assert abs(theirs.argmax() - 96000) <= 48 and abs(theirs.shape[1] - len(x)) <= 48 * (
        suffix == "m4a"
    )


@pytest.mark.parametrize("codec", ["pcm_s16le", "pcm_s24le", "pcm_f32le", "pcm_f64le"])
def test_a_copy_keeps_every_bit_the_layout_and_the_tags(codec, tmp_path):
    options = ("-c:a", codec, "-metadata", "title=Héllo")
    source = encode(tmp_path / "a: 100% 音.WAV", noise(6, 999), 96000, "-f", "wav", *options)
    target = copy(source, tmp_path / "b: %d 音.WAV")
    assert np.array_equal(decode(target, 6), decode(source, 6))
    found = ffprobe(target, "-show_streams", "-show_format")
    assert [found["streams"][0][key] for key in ("codec_name", "channel_layout")] == [codec, "5.1"]
    assert found["format"]["tags"]["title"] == "Héllo"


def test_two_mp3s_of_different_rates_joined_both_keep_their_pitch(tmp_path):
    parts = [
        encode(
            tmp_path / f"{rate}.mp3", tone(1000, rate), rate, "-write_xing", 0, "-id3v2_version", 0
        )
        for rate in (44100, 48000)
    ]
    (joined := tmp_path / "joined.mp3").write_bytes(b"".join(part.read_bytes() for part in parts))
    y = read(joined)[0]
    for part in (y[4410:26460], y[-26460:-4410]):
        assert abs(np.fft.rfft(part)).argmax() == 500


@pytest.mark.parametrize("length", [0, 2 * 10**9, 0xFFFFFFFF])
def test_a_wav_with_a_false_length_is_read_to_its_end(length, tmp_path):
    path = encode(tmp_path / "a.wav", x := noise(1, 9000), 8000)
    content = path.read_bytes()
    at = content.index(b"data") + 4
    path.write_bytes(content[:at] + length.to_bytes(4, "little") + content[at + 4 :])
    assert_close(read(path), x, 1e-3)


@pytest.mark.parametrize("length", [0, 1])
@pytest.mark.parametrize("graph", ["copy", "denoise"])
def test_the_shortest_files(length, graph, tmp_path):
    source, target = encode(tmp_path / "a.wav", noise(length), 44100), tmp_path / "b.wav"
    run_files(hopline.load(graph), {"input": str(source)}, {"output": str(target)})
    assert decode(target).shape == (1, length)


def test_a_track_is_chosen_by_number(tmp_path):
    first, second = (encode(tmp_path / f"{n}.wav", noise(999, seed=n), 8000) for n in (1, 2))
    ffmpeg(
        "-i", first, "-i", second, "-map", 0, "-map", 1, "-c", "copy", both := tmp_path / "both.mka"
    )
    assert np.array_equal(decode(copy(both, tmp_path / "out.wav", track=2)), decode(second))
    with pytest.raises(hopline.HoplineError, match="Choose from 1 to 2"):
        copy(both, tmp_path / "none.wav", track=3)
