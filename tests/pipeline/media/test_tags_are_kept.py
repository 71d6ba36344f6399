"""Tags, chapters, markers, subtitles and times of day: kept, shifted, or dropped once false."""

import struct
from fractions import Fraction

import av
import pytest

from hopline.media import timecode

from support.graphs import load, noise
from support.programs import decode, encode, ffmpeg
from support.video import encoded, ffprobe, make, quieter, run, tracks

PICTURE, TONE = "testsrc2=s=96x64:r=25:d=3", "sine=r=48000:d=3"


def tags_of(path):
    found = ffprobe(path, "-show_format", "-show_streams")
    holders = (*found["streams"], found["format"])
    return {key.lower(): value for x in holders for key, value in x.get("tags", {}).items()}


def chapters_of(path):
    chapters = ffprobe(path, "-show_chapters")["chapters"]
    return [
        (round(float(x["start_time"]), 3), x.get("tags", {}).get("title", "")) for x in chapters
    ]


def with_chunks(path, *chunks, order="<"):
    content = path.read_bytes()
    for name, body in chunks:
        content += name + struct.pack(f"{order}I", len(body)) + body + bytes(len(body) % 2)
    path.write_bytes(content[:4] + struct.pack(f"{order}I", len(content) - 8) + content[8:])
    return path


@pytest.mark.parametrize("suffix", ["flac", "mp3", "m4a", "opus", "mka", "aiff"])
def test_a_tag_in_windows_1252_keeps_its_letters(suffix, tmp_path):
    title = "Café “Noël”"
    stored = title.encode("cp1252").decode(errors="surrogateescape")
    source = encode(tmp_path / "in.wav", noise(999), 48000, "-metadata", f"title={stored}")
    assert tags_of(run("copy", source, tmp_path / f"out.{suffix}"))["title"] == title


def test_from_wav_to_wav_a_tag_in_any_encoding_keeps_its_bytes(tmp_path):
    title = "日本語の題".encode("shift_jis")
    stored = title.decode(errors="surrogateescape")
    source = encode(tmp_path / "in.wav", noise(999), 48000, "-metadata", f"title={stored}")
    assert title in run("copy", source, tmp_path / "out.wav").read_bytes()


@pytest.mark.parametrize("suffix", ["m4a", "mov", "mp3", "opus"])
def test_tags_of_any_name_are_kept(suffix, tmp_path):
    given = {"title": "One", "isrc": "X1", "com.apple.quicktime.model": "Télé", "artist": "Me"}
    options = [word for key, x in given.items() for word in ("-metadata", f"{key}={x}")]
    source = encode(tmp_path / "in.flac", noise(4800), 48000, *options)
    once = run("copy", source, tmp_path / f"once.{suffix}")
    assert given.items() <= tags_of(run("copy", once, tmp_path / f"twice.{suffix}")).items()


def test_a_wav_s_id3_tags_are_kept(tmp_path):
    frame = b"TPE2" + (5).to_bytes(4) + bytes(3) + b"Band"
    tag = b"ID3\4\0\0" + len(frame).to_bytes(4) + frame
    source = with_chunks(encode(tmp_path / "in.wav", noise(999), 8000, "-bitexact"), (b"id3 ", tag))
    assert b"TPE2" in run("copy", source, target := tmp_path / "out.wav").read_bytes()
    assert tags_of(run("copy", target, tmp_path / "out.flac"))["album_artist"] == "Band"


@pytest.mark.parametrize("suffix", ["flac", "mp3", "opus", "mka"])
def test_replaygain_stays_only_while_it_is_true(suffix, tmp_path):
    options = ("-metadata", "REPLAYGAIN_TRACK_GAIN=+12 dB", "-metadata", "R128_ALBUM_GAIN=9")
    source = encode(tmp_path / f"in.{suffix}", noise(48000), 48000, *options)
    measured = {"replaygain_track_gain", "r128_album_gain"}
    assert measured <= tags_of(run("copy", source, tmp_path / f"same.{suffix}")).keys()
    assert measured.isdisjoint(tags_of(run(quieter(), source, tmp_path / f"lower.{suffix}")))
    assert measured.isdisjoint(tags_of(run("copy", source, tmp_path / f"part.{suffix}", start=0.5)))


@pytest.mark.parametrize("key", ["location", "com.apple.quicktime.location.ISO6709"])
def test_only_the_film_says_where_it_was_filmed(key, tmp_path):
    options = f"-metadata {key}=+40.7388-073.9910/ -metadata title=Walk -movflags use_metadata_tags"
    source = make(tmp_path / "in.mov", PICTURE, TONE, options=options)
    assert "+40.7388" in tags_of(run("copy", source, tmp_path / "out.mov"))[key.lower()]
    for suffix in ("mp3", "m4a", "flac", "opus", "mka"):
        found = tags_of(run("copy", source, tmp_path / f"out.{suffix}"))
        assert found["title"] == "Walk" and "40.7" not in str(found)


def test_a_broadcast_wav_keeps_its_place_in_time(tmp_path):
    fields = "time_reference=4294967000 originator=Mixer description=Take origination_date=2024-05-06 origination_time=07:08:09"
    options = [word for field in fields.split() for word in ("-metadata", field)]
    source = encode(tmp_path / "in.wav", noise(96000), 48000, "-write_bext", 1, *options)
    xml = b"<TIMESTAMP_SAMPLES_SINCE_MIDNIGHT_HI>%d</a><TIMESTAMP_SAMPLES_SINCE_MIDNIGHT_LO>%d</b>"
    with_chunks(source, (b"iXML", xml % (0, 4294967000)))
    before, after = tags_of(source), tags_of(run("copy", source, tmp_path / "same.wav"))
    assert before.items() - after.items() == {("encoder", before["encoder"])}
    late = run("copy", source, tmp_path / "late.wav", start=1)
    assert tags_of(late)["time_reference"] == str(4294967000 + 48000)
    assert xml % divmod(4294967000 + 48000, 2**32) in late.read_bytes()
    nodes = (
        "input: {type: audio_in}\nhalf: {type: resample, rate: 24000}\noutput: {type: audio_out}"
    )
    halved = run(load(tmp_path, nodes), source, tmp_path / "halved.flac")
    assert tags_of(run("copy", halved, tmp_path / "back.wav"))["time_reference"] == "2147483500"


def test_markers_regions_and_loops_are_kept_and_shifted(tmp_path):
    places = {1: 4000, 2: 12000, 3: 20000}
    cues = b"".join(struct.pack("<II4sIII", n, at, b"data", 0, 0, at) for n, at in places.items())
    labels = b"".join(b"labl" + struct.pack("<II", 8, n) + b"M_%d\0" % n for n in places)
    region = b"ltxt" + struct.pack("<III4s8x", 20, 3, 800, b"rgn ")
    sampler = struct.pack("<15I", 0, 0, 125000, 60, 0, 0, 0, 1, 0, 0, 0, 9000, 9999, 0, 0)
    chunks = (b"cue ", b"\3\0\0\0" + cues), (b"LIST", b"adtl" + labels + region), (b"smpl", sampler)
    source = with_chunks(encode(tmp_path / "in.wav", noise(24001), 8000, "-c:a", "pcm_u8"), *chunks)
    late = run("copy", source, tmp_path / "late.wav", start=1)
    assert chapters_of(late) == [(0.5, "M_2"), (1.5, "M_3")] and decode(late).shape == (1, 16001)
    content = late.read_bytes()
    assert (
        struct.pack("<I4s", 800, b"rgn ") in content and struct.pack("<2I", 1000, 1999) in content
    )
    assert int.from_bytes(content[4:8], "little") == len(content) - 8
    aiff = run("copy", source, tmp_path / "out.aiff")
    assert struct.pack(">HIB", 2, 12000, 3) + b"M_2" in aiff.read_bytes()
    for suffix in ("wav", "flac", "m4a"):
        found = chapters_of(run("copy", aiff, tmp_path / f"back.{suffix}"))
        assert found[-3:] == [(0.5, "M_1"), (1.5, "M_2"), (2.5, "M_3")]


@pytest.mark.parametrize("suffix", ["mka", "m4a", "mp3", "flac", "opus", "wav"])
def test_chapters_are_cut_to_the_part_that_was_asked_for(suffix, tmp_path):
    chapter = "[CHAPTER]\nTIMEBASE=1/1000\nSTART={}\nEND={}\ntitle={}\n"
    spans = ((0, 300, "a"), (300, 1250, "b"), (1250, 2600, "c"), (2600, 3000, "d"))
    (notes := tmp_path / "notes.txt").write_text(
        ";FFMETADATA1\n" + "".join(chapter.format(*x) for x in spans)
    )
    ffmpeg("-f", "lavfi", "-i", TONE, "-i", notes, "-c:a", "flac", source := tmp_path / "in.mka")
    target = run("copy", source, tmp_path / f"out.{suffix}", start=0.5, seconds=2)
    assert chapters_of(target) == [(0, "b"), (0.75, "c")]


@pytest.mark.filterwarnings("ignore:.*encoded again")
@pytest.mark.parametrize(
    ("given", "codec", "made"),
    [
        ("mp4", "mov_text", "mkv"),
        ("mp4", "mov_text", "mp4"),
        ("mkv", "srt", "mp4"),
        ("mkv", "ass", "mov"),
        ("mkv", "srt", "webm"),
        ("mkv", "ass", "mkv"),
    ],
)
def test_text_subtitles_are_converted_and_shifted(given, codec, made, tmp_path):
    cue = "{}\n00:00:0{} --> 00:00:0{}\n{}\n\n"
    cues = (
        (1, "0,100", "0,400", "Gone"),
        (2, "0,500", "1,500", "Déjà\nvu"),
        (3, "2,000", "2,500", "<i>Two</i>"),
    )
    (words := tmp_path / "words.srt").write_text("".join(cue.format(*each) for each in cues))
    film, source = make(tmp_path / "film.mp4", PICTURE, TONE), tmp_path / f"in.{given}"
    options = f"-c:v copy -c:a alac -c:s {codec} -metadata:s:s language=fra"
    ffmpeg("-i", film, "-i", words, *options.split(), source)
    target = run("copy", source, tmp_path / f"out.{made}", start=1)
    shown = ffmpeg("-copyts", "-i", target, "-f", "srt", "-").decode().replace("\r", "")
    spans = [line for line in shown.splitlines() if "-->" in line]
    times = [float(time[6:].replace(",", ".")) for span in spans for time in span.split(" --> ")]
    assert times == pytest.approx([0, 0.5, 1, 1.5], abs=0.01)
    assert "Déjà\nvu" in shown and "<i>Two</i>" in shown
    assert tracks(target, "subtitle")[0]["tags"]["language"] == "fra"


def test_an_action_camera_s_telemetry_stays_in_its_film(tmp_path):
    # The ffmpeg command writes such a track's header, and PyAV then fills it.
    (nothing := tmp_path / "nothing").write_bytes(b"DEVC")
    marked = ("-c:d", "copy", "-tag:d", "gpmd", "-metadata:s:d", "handler_name=GoPro MET")
    inputs = ("-f", "lavfi", "-i", TONE, "-f", "data", "-i", nothing, "-map", 0, "-map", 1)
    ffmpeg(*inputs, *marked, header := tmp_path / "header.mov")
    with av.open(header) as given, av.open(source := tmp_path / "in.mp4", "w") as made:
        sound, data = (made.add_stream_from_template(x) for x in given.streams)
        reading = av.Packet(b"DEVC" * 4)
        reading.stream, reading.time_base = data, Fraction(1)
        reading.pts, reading.dts, reading.duration = 0, 0, 1
        made.mux(reading)
        for packet in (x for x in given.demux(audio=0) if x.size):
            packet.stream = sound
            made.mux(packet)
    assert encoded(run(quieter(), source, tmp_path / "out.mp4"), "d") == b"DEVC" * 4


@pytest.mark.parametrize("suffix", ["mov", "mp4", "mkv"])
def test_timecode_is_kept_and_shifted(suffix, tmp_path):
    source = make(tmp_path / "in.mov", PICTURE, TONE, options="-timecode 09:59:59:10")
    assert tags_of(run(quieter(), source, tmp_path / f"same.{suffix}"))["timecode"] == "09:59:59:10"
    late = run(quieter(), source, tmp_path / f"late.{suffix}", start=1.2)
    assert tags_of(late)["timecode"] == "10:00:00:15"


@pytest.mark.parametrize("codec", ["prores", "mjpeg"])
def test_timecode_stays_with_a_copied_track_that_states_no_frame_rate(codec, tmp_path):
    source = make(tmp_path / "in.mov", PICTURE, TONE, options=f"-c:v {codec} -timecode 01:00:00:00")
    (picture,) = tracks(run(quieter(), source, tmp_path / "out.mov"), "video")
    assert picture["tags"]["timecode"] == "01:00:00:00"


def test_a_cover_that_mp4_cannot_take_does_not_stop_the_run(tmp_path):
    options = "-map 0 -map 1 -c:v bmp"
    source = make(tmp_path / "in.mp3", TONE, "color=s=16x16:r=1:d=1", options=options)
    assert [x["codec_name"] for x in tracks(run("copy", source, tmp_path / "out.m4a"))] == ["aac"]
    (cover,) = tracks(run("copy", source, tmp_path / "out.mka"), "attachment")
    assert cover["tags"]["mimetype"] == "image/bmp"


@pytest.mark.parametrize(
    ("given", "frames", "expected"),
    [
        ("00:00:59;29", 1, "00:01:00;02"),
        ("00:09:59;29", 1, "00:10:00;00"),
        ("00:01:00;02", 17982, "00:11:00;02"),
        ("23:59:59:29", 2, "00:00:00:01"),
    ],
)
def test_drop_frame_timecode_skips_its_numbers(given, frames, expected):
    rate = Fraction(30000, 1001)
    assert timecode.moved(given, frames / rate, rate, rate) == expected
