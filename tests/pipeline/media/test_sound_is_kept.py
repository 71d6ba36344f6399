"""With no flag, sound keeps its codec, bit rate, level and length, or the run is refused."""

import numpy as np
import pytest

import hopline
from hopline.run.files import run_files
from hopline.tools.recordings import read_whole

from support.graphs import load, noise, tone
from support.programs import decode, encode, ffmpeg
from support.video import encoded, make, quieter, run, sound_of, track_and_size, tracks

GAIN = "input: {{type: audio_in}}\nlevel: {{type: gain, db: {}}}\noutput: {{type: audio_out}}"
PICTURE, HISS = "testsrc2=s=96x64:r=25:d=2", "anoisesrc=r=48000:d=2:a=0.1"


@pytest.mark.parametrize(
    ("suffix", "codec", "expected"),
    [
        ("mov", "pcm_s24le", "pcm_s24le"),
        ("mov", "pcm_s16be", "pcm_s16be"),
        ("mov", "alac", "alac"),
        ("aiff", "pcm_s16le", "pcm_s16le"),
        ("ogg", "flac", "flac"),
        ("mka", "pcm_f32le", "pcm_f32le"),
        ("mka", "tta", "flac"),
        ("mp4", "flac", "flac"),
    ],
)
def test_lossless_sound_stays_lossless(suffix, codec, expected, tmp_path):
    options = ("-c:a", codec, "-strict", "experimental")
    source = encode(tmp_path / f"in.{suffix}", noise(2, 48000), 48000, *options)
    given = decode(source, 2)
    for start in (0, 0.5):
        target = run("copy", source, tmp_path / f"{start}.{suffix}", start=start)
        assert sound_of(target)["codec_name"] == expected
        assert np.array_equal(decode(target, 2), given[:, round(start * 48000) :])


def test_lossless_sound_that_we_cannot_write_in_its_format_is_refused(tmp_path):
    options = ("-c:a", "s302m", "-strict", "experimental")
    source = encode(tmp_path / "in.ts", noise(2, 48000), 48000, *options)
    with pytest.raises(hopline.HoplineError, match="pass codec='aac'"):
        run("copy", source, tmp_path / "out.ts")
    assert sound_of(run("copy", source, tmp_path / "out.ts", ["aac"]))["codec_name"] == "aac"


def test_another_kind_of_file_gets_its_usual_codec(tmp_path):
    source = encode(tmp_path / "in.mov", noise(9000), 48000, "-c:a", "pcm_s16le")
    for suffix, codec in {"mp4": "aac", "m4a": "aac", "ogg": "opus", "mka": "flac"}.items():
        assert sound_of(run("copy", source, tmp_path / f"out.{suffix}"))["codec_name"] == codec


@pytest.mark.parametrize(
    ("suffix", "options"),
    [
        ("mp3", "-b:a 320k"),
        ("mp3", "-q:a 0"),
        ("m4a", "-b:a 288k"),
        ("aac", "-b:a 288k"),
        ("opus", "-b:a 256k"),
        ("ogg", "-c:a libvorbis -q:a 5"),
        ("ogg", "-c:a libvorbis -q:a 10"),
        ("mka", "-c:a libmp3lame -b:a 256k"),
        ("mp4", "-c:a ac3 -b:a 448k"),
        ("mka", "-c:a eac3 -b:a 640k"),
        ("ts", "-c:a mp2 -b:a 384k"),
    ],
)
def test_a_lossy_codec_stays_itself_and_its_bit_rate_does_not_fall(suffix, options, tmp_path):
    x = np.stack([noise(96000, seed=seed) + tone(440, 48000, 2) / 2 for seed in (1, 2)])
    source = encode(tmp_path / f"in.{suffix}", x, 48000, *options.split())
    target = run(quieter(), source, tmp_path / f"out.{suffix}")
    (before, bytes_before), (after, bytes_after) = map(track_and_size, (source, target))
    assert after["codec_name"] == before["codec_name"] and bytes_after > 0.95 * bytes_before


@pytest.mark.parametrize("suffix", ["flac", "mp3", "opus"])
@pytest.mark.parametrize("peak", [1.3, 30])
def test_a_float_file_over_full_scale_is_not_flattened(suffix, peak, tmp_path):
    x = np.append(0.1 * noise(48000), peak * np.sin(np.arange(480) / 8))
    source, target = (
        encode(tmp_path / "in.wav", x, 48000, "-c:a", "pcm_f32le"),
        tmp_path / f"out.{suffix}",
    )
    with pytest.raises(hopline.HoplineError, match=r"(?s)over full scale.*allow_loss='clipping'"):
        run("copy", source, target)
    assert list(tmp_path.iterdir()) == [source]
    with pytest.warns(hopline.HoplineWarning, match="samples clipped"):
        assert decode(run("copy", source, target, allow=["clipping"])).max() > 0.9


@pytest.mark.parametrize("suffix", ["wav", "aiff", "mka"])
def test_a_format_that_holds_floats_keeps_what_is_over_full_scale(suffix, tmp_path):
    source = encode(tmp_path / "in.wav", 9 * tone(100, 8000), 8000, "-c:a", "pcm_f32le")
    assert np.array_equal(decode(run("copy", source, tmp_path / f"out.{suffix}")), decode(source))


def test_a_loud_mp3_goes_through_and_a_gain_that_would_flatten_it_does_not(tmp_path):
    source = encode(tmp_path / "in.mp3", np.tanh(8 * tone(220, 44100) + 3 * noise(44100)), 44100)
    with pytest.warns(hopline.HoplineWarning, match="samples clipped"):
        run("copy", source, tmp_path / "out.flac")
    with pytest.raises(hopline.HoplineError, match="over full scale"):
        run(load(tmp_path, GAIN.format(4)), source, tmp_path / "louder.flac")


def clipped_recording(rate):
    hiss = np.random.default_rng(0).standard_normal(rate)
    return (8 * hiss + 8 * np.sin(np.arange(rate) / 9)).clip(-1, 1).astype(np.float32)


@pytest.mark.parametrize(
    ("suffix", "options"), [("mp3", "-b:a 64k"), ("m4a", "-b:a 48k"), ("opus", "-b:a 24k")]
)
def test_a_hot_lossy_master_is_never_refused(suffix, options, tmp_path):
    source = encode(tmp_path / f"in.{suffix}", clipped_recording(48000), 48000, *options.split())
    assert np.abs(read_whole(source)[0]).max() > 2
    for graph, name in (("copy", "out.wav"), (quieter(), f"out.{suffix}")):
        with pytest.warns(hopline.HoplineWarning, match="samples clipped"):
            run(graph, source, tmp_path / name)


@pytest.mark.parametrize("codec", ["pcm_s16le", "pcm_f32le"])
def test_a_clipped_recording_goes_through_a_resampler(codec, tmp_path):
    square = np.sign(tone(3000, 48000))
    source = encode(tmp_path / "in.wav", square, 48000, "-c:a", codec)
    graph = load(tmp_path, GAIN.replace("gain, db", "resample, rate").format(16000))
    with pytest.warns(hopline.HoplineWarning, match="samples clipped"):
        run(graph, source, tmp_path / "out.flac")


def test_a_lossy_file_that_is_truly_over_full_scale_is_not_flattened(tmp_path):
    source = make(tmp_path / "in.ogg", "aevalsrc=3*sin(2000*t):d=1", options="-c:a libvorbis")
    with pytest.raises(hopline.HoplineError, match="over full scale"):
        run("copy", source, tmp_path / "out.flac")


@pytest.mark.parametrize(
    ("suffix", "first", "second"),
    [
        ("opus", "", ""),
        ("ogg", "-c:a libvorbis", "-c:a libvorbis"),
        ("ogg", "-c:a libvorbis", "-c:a libopus"),
        ("mp3", "-write_xing 0", "-write_xing 0 -id3v2_version 0"),
        ("aac", "", ""),
    ],
)
def test_dull_mono_followed_by_bright_stereo_keeps_both(suffix, first, second, tmp_path):
    bright = np.stack([tone(9000, 48000, 2), -tone(9000, 48000, 2)])
    parts = (
        encode(tmp_path / f"1.{suffix}", dull := tone(500, 16000, 2), 16000, *first.split()),
        encode(tmp_path / f"2.{suffix}", bright, 48000, *second.split()),
    )
    (joined := tmp_path / f"in.{suffix}").write_bytes(b"".join(x.read_bytes() for x in parts))
    sound = decode(run("copy", joined, tmp_path / "out.wav"), 2)
    assert 3.99 < sound.shape[1] / 48000 < (4.01 if suffix in ("opus", "ogg") else 4.2)
    for part, given, hertz in (
        (sound[:, 24000:72000], dull, 500),
        (sound[:, -72000:-24000], bright, 9000),
    ):
        assert abs(np.fft.rfft(part)).argmax(1).tolist() == [hertz, hertz]
        np.testing.assert_allclose(part.std(1), given.std(), rtol=0.1)
    late = decode(run("copy", joined, tmp_path / "late.wav", start=3), 2)
    assert np.array_equal(late, sound[:, 3 * 48000 :])


@pytest.mark.long
@pytest.mark.parametrize("length", [0, 1, 15, 700])
@pytest.mark.parametrize(
    "suffix", ["wav", "aiff", "flac", "mp3", "m4a", "opus", "mka", "webm", "mov"]
)
def test_what_is_written_from_a_tiny_input_is_read_back_at_its_length(suffix, length, tmp_path):
    source = encode(tmp_path / "in.wav", noise(length), 48000)
    back = run("copy", run("copy", source, tmp_path / f"out.{suffix}"), tmp_path / "back.wav")
    assert decode(back).shape == (1, max(length, 48) if suffix == "webm" else length)


def test_a_wave64_is_exact_and_an_output_that_could_not_be_read_is_refused(tmp_path):
    source = encode(tmp_path / "in.wav", noise(1001), 48000)
    assert np.array_equal(decode(run("copy", source, tmp_path / "out.w64")), decode(source))
    with pytest.raises(hopline.HoplineError, match="nothing to write"):
        run("copy", source, tmp_path / "empty.w64", seconds=0)
    assert not (tmp_path / "empty.w64").exists()


@pytest.mark.parametrize("rate", [16000, 44100, 48000])
def test_opus_shorter_than_a_packet_keeps_its_sound_in_place(rate, tmp_path):
    source = encode(tmp_path / "in.wav", tone(1000, rate, 0.01), rate)
    heard = read_whole(run("copy", source, tmp_path / "out.webm"))[0][0]
    assert np.corrcoef(heard, tone(1000, 48000, 0.01))[0, 1] > 0.9


@pytest.fixture
def two_languages(tmp_path):
    options = "-map 0 -map 1 -map 2 -c:v libx264 -c:a flac -metadata:s:a:1 language=fra"
    return make(tmp_path / "in.mkv", PICTURE, HISS, "sine=r=48000:d=2", options=options)


@pytest.mark.filterwarnings("ignore:.*encoded again")
@pytest.mark.parametrize("suffix", ["mkv", "mka", "m4a", "mov", "webm"])
def test_other_sound_tracks_are_kept_and_cut_with_the_first(suffix, two_languages, tmp_path):
    target = run(quieter(), two_languages, tmp_path / f"out.{suffix}", start=0.5, seconds=1)
    _, second = tracks(target, "audio")
    assert second["tags"]["language"] == "fra"
    heard, given = (
        np.frombuffer(ffmpeg("-i", path, "-map", "0:a:1", "-f", "f32le", "-"), "f")
        for path in (target, two_languages)
    )
    assert 0 <= len(heard) - 48000 < 1024
    assert np.corrcoef(heard[:48000], given[24000:72000])[0, 1] > 0.99


def test_sound_that_is_copied_into_an_mp4_begins_exactly_at_start(tmp_path):
    source = make(tmp_path / "in.mp4", PICTURE, HISS, options="-aac_pns 0")
    graph = load(tmp_path, "input: {type: video_in}\noutput: {type: video_out}")
    target = run(graph, source, tmp_path / "out.mp4", start=0.4)
    assert np.array_equal(decode(target)[:, :9000], decode(source)[:, 19200:28200])


@pytest.mark.parametrize("suffix", ["ogg", "webm"])
def test_vorbis_keeps_its_time_and_its_length(suffix, tmp_path):
    x = noise(2, 44100, level=0.01)
    x[:, 22050] = 0.9
    source = encode(tmp_path / f"in.{suffix}", x, 44100, "-c:a", "libvorbis")
    given, made = (
        decode(path, 2) for path in (source, run("copy", source, tmp_path / f"out.{suffix}"))
    )
    assert made[0].argmax() == given[0].argmax() and made.shape[1] == read_whole(source)[0].shape[1]
    assert not read_whole(run("copy", source, tmp_path / f"empty.{suffix}", seconds=0))[0].size


def test_a_format_of_one_track_takes_only_the_graph_s(two_languages, tmp_path):
    assert len(tracks(run(quieter(), two_languages, tmp_path / "out.mp3"))) == 1


def test_sound_that_a_graph_only_listens_to_stays_in_the_film(two_languages, tmp_path):
    nodes = "a: {type: audio_in}\nspectrum: {type: stft}\nlevels: {type: magnitude}\nf: {type: features_out}\nv: {type: video_in}\nseen: {type: video_out}"
    graph, target = load(tmp_path, nodes), tmp_path / "out.mkv"
    inputs = dict.fromkeys(("a", "v"), str(two_languages))
    run_files(graph, inputs, {"f": str(tmp_path / "f.npy"), "seen": str(target)})
    assert encoded(target, "a:0") == encoded(two_languages, "a:0")
