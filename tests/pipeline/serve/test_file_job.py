"""What the server does with a dropped file: its run, and the comparison that the page plays."""

import socket as sockets

import numpy as np
import pytest

import hopline
from hopline.run.recipe import Recipe
from hopline.serve import comparison, file_job, limits, offer
from hopline.serve.overview import Overview

from support.graphs import graph_file, load, noise, tone
from support.programs import decode, encode, ffmpeg

GAIN = "level: {type: gain, db: 0}"
PICKY = """
import hopline

class Picky(hopline.HostNode):
    factor: hopline.Live[float] = 1.0

    def check_setting(self):
        if self.factor < 0:
            raise hopline.HoplineError("it cannot invert.")
"""


def run_job(folder, source, nodes=GAIN, **settings):
    return file_job.run(Recipe(str(graph_file(folder, nodes)), settings), source)


PLAYLISTS = {
    "concat": "ffconcat version 1.0\nfile private.wav\n",
    "hls": "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{file}\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n",
    "dash": '<MPD profiles="urn:mpeg:dash:profile:isoff-live:2011"><BaseURL>{url}</BaseURL></MPD>',
}


@pytest.mark.parametrize("kind", PLAYLISTS)
@pytest.mark.parametrize("name", ["upload", "upload.wav"])
def test_a_playlist_leads_to_no_other_file_or_host(tmp_path, kind, name):
    private = encode(tmp_path / "private.wav", noise(800), 8000)
    with sockets.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a.wav"
        (tmp_path / name).write_text(PLAYLISTS[kind].format(file=private, url=url))
        with pytest.raises(hopline.HoplineError, match="not a playlist"):
            run_job(tmp_path, tmp_path / name)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize(
    ("limit", "value", "says"),
    [("FILE_HOURS", 1e-4, "hours"), ("FILE_RATE", 4000, "4000 Hz"), ("CHANNELS", 1, "1 channels")],
)
def test_a_small_file_that_holds_too_much_is_refused(tmp_path, monkeypatch, limit, value, says):
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises(hopline.HoplineError, match=says):
        run_job(tmp_path, encode(tmp_path / "upload.flac", noise(2, 8000), 8000))


def test_the_comparison_holds_both_sides_in_step_at_the_result_s_rate(tmp_path):
    x = tone(440, 8000)
    source = encode(tmp_path / "upload.wav", x, 8000)
    outcome = run_job(tmp_path, source, "wide: {type: resample, rate: 16000}")
    before, after = decode(comparison.make(source, outcome).media, 2)
    assert len(after) == 16000 and np.allclose(after, decode(outcome.result)[0], atol=1e-4)
    assert np.allclose(before, after, atol=1e-3)


def test_a_film_is_compared_at_its_true_shape_within_720p_and_with_its_sound(tmp_path):
    squeezed = ("-f", "lavfi", "-i", "color=red:1440x1080:10:0.2,setsar=4/3")
    ffmpeg(*squeezed, "-f", "lavfi", "-i", "sine=d=0.2", source := tmp_path / "upload.mp4")
    outcome = run_job(tmp_path, source, "in: {type: video_in}\nout: {type: video_out}")
    layout = comparison.make(source, outcome).layout
    assert layout["sizes"] == [(1280, 720)] * 2 and layout["sound"]["channels"] == 1


def test_the_overview_shows_a_tone_when_and_where_it_is_whatever_the_blocks():
    x = np.zeros((2, 80000), "f")
    x[1, 40000:] = tone(1000, 8000, 5, 0.01)
    whole, cut = Overview(8000, 10), Overview(8000, 10)
    whole.add(x)
    for block in np.array_split(x, 777, 1):
        cut.add(block)
    levels = whole.levels()
    assert (
        np.array_equal(levels, cut.levels()) and not levels[0].any() and not levels[1, :447].any()
    )
    assert (levels[1, 453:].argmax(1) == 1000 * whole.layout["window"] // 8000).all()


def test_a_graph_that_the_studio_cannot_feed_says_why(tmp_path):
    nodes = "near: {type: audio_in}\nfar: {type: audio_in}\nmix: {type: mix, from: [near, far]}"
    with pytest.raises(
        hopline.HoplineError, match=r"since it has several inputs of audio(?s:.*)run"
    ):
        offer.sources_by_kind(load(tmp_path, nodes))


def test_a_node_may_refuse_a_setting_for_a_file_as_it_may_for_a_stream(tmp_path):
    (tmp_path / "picky.py").write_text(PICKY)
    source = encode(tmp_path / "upload.wav", noise(800), 8000)
    with pytest.raises(hopline.HoplineError, match="node 'a': it cannot invert"):
        run_job(tmp_path, source, "a: {type: picky.py:Picky}", **{"a.factor": -1})
