"""The page, in a real Chromium whose microphone is a recording."""

import contextlib
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from hopline.tools.commands.demo import CLIP
from hopline.tools.recordings import read_mono

from support.graphs import decibels, graph_file, noise
from support.programs import decode, encode, ffmpeg, hopline_command, require
from support.server import serving

QUIET = [
    "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
    "--disable-component-update", "--disable-sync", "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--use-fake-ui-for-media-stream", "--use-fake-device-for-media-stream",
]  # fmt: skip
expect.set_options(timeout=60_000)


@contextlib.contextmanager
def studio(url, microphone=None, width=1360):
    require("chromium")
    flags = QUIET + [f"--use-file-for-fake-audio-capture={microphone}"] * bool(microphone)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        page, problems = browser.new_page(viewport={"width": width, "height": 900}), []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda x: url.partition("#")[0] in x.url or problems.append(x.url))
        page.goto(url)
        expect(page.locator("#status")).to_have_text("Ready")
        yield page
        browser.close()
    assert not problems


def play_for(page, hops):
    def count():
        words = page.text_content("#late").split()
        return int(words[-1]) if len(words) == 3 else 0

    until = count() + hops
    while count() < until:
        assert not page.locator("#notice.problem").count(), page.text_content("#notice")
        page.wait_for_timeout(50)


def quiet_and_loud(x):
    levels = [decibels(block) for block in x[: len(x) // 2400 * 2400].reshape(-1, 2400)]
    return np.percentile([level for level in levels if level > -150], [15, 90])


@pytest.mark.loopback
def test_the_page_returns_cleaner_audio_and_a_slider_takes_effect(tmp_path):
    recording = encode(tmp_path / "microphone.wav", read_mono(CLIP, 48000), 48000)
    with serving("denoise", "--rate", 48000) as server, studio(server.url, recording) as page:
        sent = []
        page.on("websocket", lambda socket: socket.on("framesent", lambda data: sent.append(data)))
        page.click("#microphone")
        play_for(page, 350)
        moved = sum(len(data) // 4 for data in sent if isinstance(data, bytes))
        page.fill("input[name=gain]", "-40")
        play_for(page, 150)
        before, after = (
            int(page.text_content(f"#{side}-level").split()[0]) for side in ("before", "after")
        )
        assert before > -60 and -110 < after < before - 25  # as measured on the way to the speakers
        page.click("#stop")
        expect(page.locator("#status")).to_have_text("Ready")
        with page.expect_download() as download:
            page.click("#save")
        heard = decode(download.value.path())[0]
        assert page.locator("#drawings img").evaluate("image => image.naturalWidth") > 300
    spoken = np.frombuffer(b"".join(data for data in sent if isinstance(data, bytes)), "f")
    assert len(heard) == len(spoken)
    (noise_in, speech_in), (noise_out, speech_out) = (
        quiet_and_loud(x[:moved]) for x in (spoken, heard)
    )
    assert noise_out < noise_in - 10 and speech_out > speech_in - 4
    assert -50 < decibels(heard[moved + 48000 :]) - decibels(spoken[moved + 48000 :]) < -38


TALKER = """
import hopline
from hopline.events import event_steps

class Talker(hopline.HostNode):
    def output_specs(self, inputs):
        return hopline.Spec.events(inputs["in"].rate)

    def process(self, x):
        return event_steps(x.shape[-1], [hopline.Event("final", 0, 1, "<img src=x id=planted>")])
"""


@pytest.mark.loopback
def test_names_and_captions_stay_text_and_the_page_fits_a_phone(tmp_path):
    (tmp_path / "talker.py").write_text(TALKER)
    nodes = "out: {type: audio_out}\ntalk: {type: talker.py:Talker}\ntext: {type: events_out}"
    graph = graph_file(
        tmp_path, nodes, "<b id=planted>.yaml", "description: <i id=planted>hello</i>\n"
    )
    dropped = encode(tmp_path / "<u id=planted>.wav", noise(16000), 16000)
    with (
        serving(graph, "--token", "sesame") as server,
        studio(f"{server.url}/#token=sesame", width=360) as page,
    ):
        page.set_input_files("#file", dropped)
        expect(page.locator("#settled")).to_have_text("<img src=x id=planted>")
        expect(page.locator("#notice")).to_contain_text("<u id=planted>")
        assert (
            page.text_content("#name") == "<b id=planted>" and not page.locator("#planted").count()
        )
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        expect(page.locator("#status")).to_have_text("Ready")  # at the file's end


NEGATIVE = """
import hopline

class Negative(hopline.HostNode):
    def process(self, frames):
        return 255 - frames
"""


@pytest.mark.loopback
def test_the_switch_shows_the_webcam_or_a_file_before_and_after(tmp_path):
    (tmp_path / "negative.py").write_text(NEGATIVE)
    graph = graph_file(
        tmp_path, "in: {type: video_in}\nflip: {type: negative.py:Negative}\nout: {type: video_out}"
    )
    ffmpeg("-f", "lavfi", "-i", "color=red:64x48:10:30", film := tmp_path / "red.webm")
    with serving(graph) as server, studio(server.url) as page:

        def shows(channel, least):
            read = "canvas => [...canvas.getContext('2d').getImageData(2, 90, 1, 1).data]"
            for _ in range(400):
                if (pixel := page.locator("#picture").evaluate(read))[channel] > least:
                    return pixel[:3]
                page.wait_for_timeout(50)
            raise AssertionError(pixel)

        page.click("#webcam")  # Chromium's is green
        assert shows(2, 200)[0] > 200
        page.keyboard.press("a")
        page.set_input_files("#file", film)
        expect(page.locator("#notice")).to_contain_text("red.webm")
        play_for(page, 15)
        assert shows(0, 200)[2] < 50
        page.keyboard.press("b")
        assert shows(2, 200)[0] < 50


def test_plan_draws_each_node_with_its_delay_cost_and_backend():
    drawing = ElementTree.fromstring(hopline_command("plan", "dereverb", "--svg").stdout)
    words = [text.text or "" for text in drawing.iter("{http://www.w3.org/2000/svg}text")]
    _, backend, figures = words[words.index("flow") + 1 :][:3]
    assert (
        backend == "native #1"
        and figures.startswith("delay 1.88 ms")
        and figures.endswith(("µs", " ms"))
        and " · " in figures
    )
    assert len(drawing.findall("{http://www.w3.org/2000/svg}path")) == 17
