"""Video files in and out, checked with the ffmpeg command."""

import numpy as np
import pytest

import hopline

from support.graphs import decibels, load
from support.programs import DATA, decode, ffmpeg, hopline_command, needs_data
from support.video import encoded, ffprobe, frames, make, psnr, run, stamps, through, tracks

PICTURE, HISS = "testsrc2=s=96x64:r=25:d=1", "anoisesrc=r=48000:d=1:a=0.1"
DOUBLED = "large: {type: resize, scale: 2}"
THROUGH_RGB = "input: {type: video_in}\noutput: {type: video_out}"


@pytest.fixture
def as_rgb(tmp_path):
    return load(tmp_path, THROUGH_RGB)


@pytest.mark.parametrize(
    ("codec", "suffix"),
    [("h264", "mp4"), ("hevc", "mov"), ("vp9", "webm"), ("av1", "mkv"), ("h264", "ts")],
)
def test_each_codec_goes_out_and_in(codec, suffix, tmp_path):
    source = make(tmp_path / "a.y4m", PICTURE)
    coded = run("copy", source, tmp_path / f"b.{suffix}", [codec], quality=10)
    assert tracks(coded)[0]["codec_name"] == codec
    back = run("copy", coded, tmp_path / "c.y4m")
    seen = frames(back, "gray")
    assert np.array_equal(seen, frames(coded, "gray")) and psnr(frames(source, "gray"), seen) > 38


@pytest.mark.parametrize("layout", ["yuv420p", "yuv444p"])
@pytest.mark.parametrize("size", ["96x64", "65x49"])
def test_y4m_and_ffv1_lose_nothing(layout, size, tmp_path):
    source = make(
        tmp_path / "a.y4m", f"testsrc=s={size}:r=30000/1001:d=0.3", options=f"-pix_fmt {layout}"
    )
    back = run("copy", run("copy", source, tmp_path / "b.mkv", ["ffv1"]), tmp_path / "c.y4m")
    assert encoded(back, 0) == encoded(source, 0)
    assert tracks(back)[0]["r_frame_rate"] == "30000/1001"


def test_quality_sets_the_size(tmp_path):
    source = make(tmp_path / "a.y4m", PICTURE)
    fine, rough = (run("copy", source, tmp_path / f"{crf}.mp4", quality=crf) for crf in (10, 40))
    assert fine.stat().st_size > 3 * rough.stat().st_size


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_uneven_frames_keep_their_times(suffix, tmp_path):
    kept = "testsrc2=s=96x64:r=30:d=1,select='eq(n,0)+eq(n,1)+eq(n,2)+eq(n,6)+eq(n,7)'"
    source = make(tmp_path / "a.mkv", kept, options="-fps_mode passthrough -c:v ffv1")
    found = stamps(run(through(tmp_path, DOUBLED), source, tmp_path / f"b.{suffix}"))
    np.testing.assert_allclose(found, [0, 0.033, 0.067, 0.2, 0.233], atol=0.0011)
    steady = frames(run("copy", source, tmp_path / "b.y4m"))
    assert np.array_equal(steady, frames(source)[[0, 1, 2, 2, 2, 2, 3, 4]])


def flash_and_click(path):
    """The time of each, by the file's own stamps."""
    start = float(tracks(path, "audio")[0]["start_time"])
    filling_holes = ("-af", "aresample=8000:async=1")
    sound = np.frombuffer(ffmpeg("-i", path, "-vn", *filling_holes, "-f", "f32le", "-"), "f")
    brightest = frames(path, "gray").mean((1, 2, 3)).argmax()
    return stamps(path)[brightest], start + abs(sound).argmax() / 8000


@pytest.mark.parametrize(
    ("thinning", "nodes", "suffix"),
    [
        ("", "small: {type: resize, width: 32}", "mp4"),
        (
            ",select='lt(mod(n*n,23),9)+between(t,599,600)'",
            "small: {type: resize, width: 32}",
            "mkv",
        ),
        (
            ",select='lt(mod(n*n,23),9)+between(t,599,600)'",
            "slow: {type: frame_rate, rate: 25}",
            "mp4",
        ),
    ],
    ids=["30000/1001", "variable", "variable to 25"],
)
@pytest.mark.long
def test_a_click_and_a_flash_stay_together_for_ten_minutes(thinning, nodes, suffix, tmp_path):
    flash = (
        f"color=black:s=16x16:r=30000/1001:d=600,negate=enable='between(t,599.49,599.56)'{thinning}"
    )
    click = "aevalsrc='0.8*between(t,599.499,599.5)':s=8000:d=600"
    source = make(
        tmp_path / "a.mkv", flash, click, options="-fps_mode passthrough -c:v ffv1 -c:a flac"
    )
    both = "sound: {type: audio_in}\nup: {type: resample, rate: 11025}\nheard: {type: audio_out}\npicture: {type: video_in, colour: native}\n"
    target = run(
        load(tmp_path, f"{both}{nodes}\nseen: {{type: video_out}}"),
        source,
        tmp_path / f"b.{suffix}",
    )
    flashed, clicked = flash_and_click(target)
    assert abs(clicked - 599.5) < 0.005 and abs(flashed - clicked) < 1001 / 30000


SOUND_AND_PICTURE = f"""
sound: {{type: audio_in}}
stft: {{type: stft, window: 512, hop: 256}}
istft: {{type: istft}}
heard: {{type: audio_out}}
picture: {{type: video_in, colour: native}}
{DOUBLED}
seen: {{type: video_out}}
"""


@pytest.mark.parametrize("processed", ["sound", "picture", "both"])
@pytest.mark.filterwarnings(r"ignore:.*lacks 0\.\d\d s of sound at 1")
def test_late_sound_with_a_hole_in_it_stays_with_the_picture(processed, tmp_path):
    flash = "color=black:s=32x32:r=25:d=3,negate=enable='between(t,2.39,2.41)'"
    click = "aevalsrc='0.8*between(t,2.399,2.4)':s=16000:d=3:n=320,aselect='between(t,0.5,1)+gte(t,1.6)'"
    options = "-c:v ffv1 -c:a pcm_s16le -copyts -output_ts_offset 7"
    source = make(tmp_path / "a.mkv", flash, click, options=options)
    graphs = {
        "sound": hopline.load("copy"),
        "picture": through(tmp_path, DOUBLED),
        "both": load(tmp_path, SOUND_AND_PICTURE),
    }
    target = run(graphs[processed], source, tmp_path / "b.mkv")
    assert float(tracks(target, "audio")[0]["start_time"]) == pytest.approx(0.5, abs=0.03)
    assert flash_and_click(target) == pytest.approx((2.4, 2.4), abs=0.005)


@pytest.fixture(scope="module")
def talk(tmp_path_factory):
    folder = tmp_path_factory.mktemp("talk")
    (words := folder / "words.srt").write_text("1\n00:00:00,200 --> 00:00:00,700\nHello\n")
    (marks := folder / "marks.txt").write_text(
        ";FFMETADATA1\ntitle=Talk\n[CHAPTER]\nTIMEBASE=1/1000\nSTART=0\nEND=900\ntitle=One\n"
    )
    inputs = ("-f", "lavfi", "-i", PICTURE, "-f", "lavfi", "-i", HISS, "-i", words, "-i", marks)
    options = "-map_metadata 3 -c:s mov_text -metadata:s:a language=fra"
    ffmpeg(*inputs, *options.split(), folder / "talk.mp4")
    return folder / "talk.mp4"


def test_an_audio_graph_copies_the_picture_the_subtitles_and_the_chapters(talk, tmp_path):
    hopline_command("run", "denoise", "-i", talk, "-o", clean := tmp_path / "clean.mp4")
    assert encoded(clean, "v") == encoded(talk, "v") and np.array_equal(stamps(clean), stamps(talk))
    assert b"00:00:00,200 --> 00:00:00,700\nHello" in ffmpeg("-i", clean, "-f", "srt", "-")
    assert decibels(decode(clean)) < decibels(decode(talk)) - 15
    assert tracks(clean, "audio")[0]["tags"]["language"] == "fra"
    assert ffprobe(clean, "-show_chapters")["chapters"][0]["tags"]["title"] == "One"


def test_a_video_graph_copies_the_sound(talk, tmp_path):
    large = run("upscale", talk, tmp_path / "large.mp4")
    assert encoded(large, "a") == encoded(talk, "a") and np.array_equal(decode(large), decode(talk))
    assert frames(large).shape == (25, 128, 192, 3)


@pytest.mark.long
def test_call_cleans_both_from_one_file_to_one(talk, tmp_path):
    said = hopline_command(
        "run", "call", "-i", talk, "-o", clean := tmp_path / "clean.mp4", "--duration", 0.6
    ).stderr
    assert "frames a second" in said and len(frames(clean)) == 15
    heard = decode(clean)
    assert abs(heard.shape[1] - 28800) < 1024 and decibels(heard) < decibels(decode(talk)) - 15


def test_what_a_format_cannot_hold_is_encoded_again_and_said(talk, tmp_path):
    with pytest.warns(hopline.HoplineWarning, match="cannot hold h264, so the video is encoded"):
        target = run("denoise", talk, tmp_path / "clean.webm")
    assert [track["codec_name"] for track in tracks(target)] == ["vp9", "opus", "webvtt"]
    assert psnr(frames(talk, "gray"), frames(target, "gray")) > 32


@pytest.mark.parametrize("suffix", ["mp3", "m4a", "flac"])
def test_cover_art_is_kept_and_not_taken_for_video(suffix, tmp_path):
    options = "-map 0 -map 1 -c:v png -disposition:v attached_pic"
    source = make(tmp_path / f"a.{suffix}", HISS, "testsrc=s=32x32:r=1:d=1", options=options)
    assert encoded(run("copy", source, tmp_path / f"b.{suffix}"), "v") == encoded(source, "v")
    with pytest.raises(hopline.HoplineError, match="has no video"):
        run("upscale", source, tmp_path / "c.mp4")


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_a_turned_clip_comes_out_upright(degrees, as_rgb, tmp_path):
    plain = make(tmp_path / "plain.mp4", PICTURE, HISS)
    turned = tmp_path / "turned.mp4"
    ffmpeg("-i", plain, "-c", "copy", "-metadata:s:v", f"rotate={degrees}", turned)
    if not tracks(turned)[0].get("side_data_list"):  # FFmpeg 6 has another option for it
        ffmpeg("-display_rotation", degrees, "-i", plain, "-c", "copy", turned)
    wanted, unturned = frames(turned, "gray"), frames(plain, "gray")
    assert wanted.shape != unturned.shape or psnr(wanted, unturned) < 15
    assert psnr(wanted, frames(run(as_rgb, turned, tmp_path / "a.mp4"), "gray")) > 30
    assert np.array_equal(wanted, frames(run("copy", turned, tmp_path / "b.mp4"), "gray"))
    assert psnr(wanted, frames(run("copy", turned, tmp_path / "c.ts"), "gray")) > 30


def test_odd_sides_go_to_h264_and_it_says_what_it_did(tmp_path):
    source = make(tmp_path / "a.y4m", "testsrc=s=65x49:d=0.2", options="-pix_fmt yuv420p")
    with pytest.warns(hopline.HoplineWarning, match="repeats an edge: 66×50"):
        seen = frames(run("copy", source, tmp_path / "b.mp4"), "gray")
    assert psnr(frames(source, "gray"), seen[:, :49, :65]) > 33


BARS = np.array(
    [(191, 191, 0), (0, 191, 191), (191, 0, 191), (191, 0, 0), (0, 0, 191), (255,) * 3, (0,) * 3]
)


def colour_bars(path, matrix, extent):
    options = f"-vf scale=out_color_matrix={matrix}:out_range={extent} -pix_fmt yuv420p -c:v ffv1"
    options += f" -colorspace {matrix} -color_range {extent}"
    options += f" -color_primaries {matrix} -color_trc {matrix}"
    pixels = np.tile(BARS.repeat(16, 0), (3, 32, 1, 1)).astype(np.uint8)
    given = ("-f", "rawvideo", "-pix_fmt", "rgb24", "-s", "112x32", "-i", "-")
    ffmpeg(*given, *options.split(), path, input=pixels.tobytes())
    return path


def assert_has_colour_bars(path, matrix, extent):
    assert abs(frames(path)[0, 16, 8::16] - BARS).max() <= 3
    (track,) = tracks(path)
    assert {track[f"color_{key}"] for key in ("space", "primaries", "transfer")} == {matrix}
    assert track["color_range"] == extent


@pytest.mark.parametrize("matrix", ["bt709", "smpte170m"])
@pytest.mark.parametrize("extent", ["tv", "pc"])
def test_colour_bars_keep_their_values_and_tags(matrix, extent, as_rgb, tmp_path):
    source = colour_bars(tmp_path / "a.mkv", matrix, extent)
    seen = np.load(run(as_rgb, source, tmp_path / "a.npy"))
    assert abs(seen[:, 16, 8::16, 0].T - BARS).max() <= 2
    for index, graph in enumerate([as_rgb, "copy"]):
        target = run(graph, source, tmp_path / f"{index}.mp4", quality=5)
        assert_has_colour_bars(target, matrix, extent)


@pytest.mark.long
def test_a_model_keeps_colour_bars_too(tmp_path):
    matrix, extent = "bt709", "pc"  # neither is what an untagged picture of this size would have
    source = colour_bars(tmp_path / "a.mkv", matrix, extent)
    target = run("video-denoise", source, tmp_path / "b.mp4", quality=5)
    assert_has_colour_bars(target, matrix, extent)


def test_the_shape_of_pixels_is_kept(tmp_path):
    source = make(tmp_path / "a.mp4", f"{PICTURE},setsar=4/3")
    assert tracks(run("upscale", source, tmp_path / "b.mp4"))[0]["sample_aspect_ratio"] == "4:3"


def test_a_cut_video_gives_what_it_has_and_says_so(tmp_path):
    source = make(tmp_path / "a.mkv", "testsrc2=s=96x64:d=8", options="-c:v ffv1")
    source.write_bytes(source.read_bytes()[: source.stat().st_size // 2])
    with pytest.warns(hopline.HoplineWarning, match=r"at [34]\.\d\d s"):
        assert 80 < len(frames(run("copy", source, tmp_path / "b.y4m"))) < 110


def test_of_two_inputs_the_shorter_holds_its_last_frame(tmp_path):
    short, long = (make(tmp_path / f"{n}.y4m", f"testsrc2=s=32x32:r=10:d={n}") for n in (1, 2))
    graph = load(
        tmp_path,
        "a: {type: video_in}\nb: {type: video_in}\nboth: {type: side_by_side, from: [a, b]}\nout: {type: video_out}",
    )
    seen = frames(run(graph, [f"a={short}", f"b={long}"], tmp_path / "c.y4m"))
    assert seen.shape == (20, 32, 64, 3) and np.array_equal(seen[19, :, :32], seen[9, :, :32])


@pytest.mark.parametrize(
    ("graph", "target", "options", "words"),
    [
        ("upscale", "b.wav", (), "cannot hold video"),
        ("upscale", "b.webm", ("--codec", "h264"), "Choose from: vp9, av1"),
        ("upscale", "b.mp4", ("--codec", "h265"), "no codec 'h265'"),
        ("upscale", "b.y4m", ("--quality", 3), "lossless"),
        ("denoise", "b.mp4", (), "has no sound"),
        ("upscale", "speaker", (), "cannot play video"),
    ],
)
def test_what_cannot_work_is_refused_and_leaves_nothing(graph, target, options, words, tmp_path):
    source = make(tmp_path / "a.y4m", PICTURE)
    command = ("run", graph, "-i", source, "-o", target, *options)
    assert words in hopline_command(*command, status=2, cwd=tmp_path).stderr
    assert list(tmp_path.iterdir()) == [source]


@needs_data
@pytest.mark.long
@pytest.mark.parametrize(
    "name",
    sorted(p.name for p in DATA.glob("formats/*") if p.name.startswith(("codecs", "phone", "web"))),
)
def test_videos_from_encoders_and_phones(name, tmp_path):
    source = DATA / "formats" / name
    graph = through(tmp_path, "small: {type: resize, width: 64, height: 64, method: area}")
    target = run(graph, source, tmp_path / "out.mkv", ["ffv1"], seconds=0.5)
    options = "-an -frames:v 1 -vf scale=64:64:flags=area -c:v ffv1"
    ffmpeg("-i", source, *options.split(), first := tmp_path / "first.mkv")
    assert psnr(frames(first, "gray")[0], frames(target, "gray")[0]) > 27
    assert len(tracks(target, "audio")) == len(tracks(source, "audio"))
