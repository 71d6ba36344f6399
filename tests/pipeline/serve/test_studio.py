"""The page, in a real Chromium whose microphone is a recording. All tests share one server."""

import contextlib
import itertools
import re
import signal
import time
from types import SimpleNamespace
from urllib.parse import urlsplit

import numpy as np
import pytest
from playwright.sync_api import expect

from hopline.tools import Client
from hopline.tools.commands.demo import CLIP
from hopline.tools.recordings import read_mono

from support import studio
from support.graphs import decibels, noise
from support.programs import decode, encode, ffmpeg, hopline_command
from support.server import serving

pytestmark = pytest.mark.loopback
expect.set_options(timeout=120_000)
RATE, TOKEN, SLOTS = 16000, "open+sesame", 2  # no browser runs its devices at this rate


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("studio")
    graph = studio.everything_graph(folder)
    microphone = encode(folder / "microphone.wav", read_mono(CLIP, 48000), 48000)
    with contextlib.ExitStack() as closing:

        def start(port=0):
            options = ("--rate", RATE, "--token", TOKEN, "--slots", SLOTS)
            site.server = closing.enter_context(serving(graph, *options, port=port))

        site = SimpleNamespace(
            start=start, browser=closing.enter_context(studio.chromium(microphone))
        )
        start()
        yield site


@pytest.fixture
def blank(site):
    """A page that may raise nothing, and ask nothing of any other site."""
    page, problems = site.browser.new_page(viewport={"width": 1360, "height": 900}), []
    page.set_default_timeout(120_000)
    page.add_init_script(studio.SPY)
    page.on("pageerror", lambda error: problems.append(error))
    page.on("request", lambda x: site.server.url in x.url or problems.append(x.url))
    yield page
    page.close()
    assert not problems


@pytest.fixture
def page(site, blank):
    blank.goto(f"{site.server.url}/#token={TOKEN}")
    says(blank, "Ready")
    return blank


def says(page, status):
    expect(page.locator("#status")).to_have_text(status)


def late_and_all(page):
    return [int(x) for x in re.findall(r"\d+", page.text_content("#late"))] or [0, 0]


def play_for(page, hops):
    until = late_and_all(page)[1] + hops
    while late_and_all(page)[1] < until:
        assert not page.locator("#notice.problem").count(), page.text_content("#notice")
        page.wait_for_timeout(50)


def go_live(page, source="#microphone"):
    page.click(source)
    says(page, "Live")


def processed(page):
    expect(page.locator("#notice")).to_contain_text(re.compile("processed in|: [A-Z]"))
    assert not page.locator("#notice.problem").count(), page.text_content("#notice")


def saved(page, button="#save"):
    with page.expect_download() as download:
        page.click(button)
    return download.value


def levels(page):
    return [int(page.text_content(f"#{side}-level").split()[0]) for side in ("before", "after")]


def quiet_and_loud(x):
    levels = [decibels(block) for block in x[: len(x) // 800 * 800].reshape(-1, 800)]
    return np.percentile([level for level in levels if level > -150], [15, 90])


def picture(page):
    """The colour at its centre, and the shape that it has on the screen."""
    read = "x => [...x.getContext('2d').getImageData(x.width / 2, x.height / 2, 1, 1).data]"
    box = (canvas := page.locator("#picture")).bounding_box()
    return canvas.evaluate(read)[:3], box["width"] / box["height"]


def eventually(page, condition):
    for _ in range(600):
        if condition():
            return
        page.wait_for_timeout(50)
    raise AssertionError(f"it never happened: {page.text_content('#notice')}")


def test_the_microphone_comes_back_cleaner_at_the_graph_s_rate_and_a_slider_takes_effect(page):
    sent = []
    page.on("websocket", lambda socket: socket.on("framesent", lambda data: sent.append(data)))
    go_live(page)
    play_for(page, 300)
    page.fill("input[name=gain]", "-40")
    expect(page.locator("label:has([name=gain])")).to_have_text("gain-40 dB")
    play_for(page, 150)
    before, after = levels(page)  # as measured on the way to the speakers
    assert before > -60 and -110 < after < before - 25
    page.click("#stop")
    says(page, "Ready")
    heard = decode(saved(page).path())[0]
    spoken = np.frombuffer(b"".join(data for data in sent if isinstance(data, bytes)), "f")
    assert len(heard) == len(spoken)
    earlier = itertools.takewhile(lambda data: isinstance(data, bytes) or "gain" not in data, sent)
    moved = sum(len(data) // 4 for data in earlier if isinstance(data, bytes))
    (noise_in, speech_in), (noise_out, speech_out) = (
        quiet_and_loud(x[:moved]) for x in (spoken, heard)
    )
    assert noise_out < noise_in - 10 and speech_out > speech_in - 4
    assert -50 < decibels(heard[moved + RATE :]) - decibels(spoken[moved + RATE :]) < -38


def test_the_page_s_resampler_keeps_a_tone_and_lets_none_alias(page):
    resample = """async ([from, to, hertz]) => {
      const resampler = new (await import("./studio/resampler.js")).Resampler(from, to);
      const ring = Float32Array.from({ length: 8192 }, (_, i) => Math.sin(2 * Math.PI * hertz * i / from));
      return Array.from({ length: 1000 }, (_, i) => resampler.read(ring, 200 + i));
    }"""
    for rates in [(44100, 16000), (16000, 48000), (48000, 44100), (48000, 48000)]:
        wanted = np.sin(2 * np.pi * 3000 * np.arange(200, 1200) / rates[1])
        assert abs(page.evaluate(resample, [*rates, 3000]) - wanted).max() < 0.002
    assert decibels(page.evaluate(resample, [44100, 16000, 9000])) < -60


def test_a_live_recording_of_620_seconds_keeps_its_start(page):
    record = """async () => {
      const recording = new (await import("./studio/recording.js")).Recording();
      for (let i = 1; i <= 6200; i++) recording.add(new Float32Array(800).fill(i), { rate: 8000, channels: 1 });
      const samples = new Float32Array(await recording.asWav().slice(44).arrayBuffer());
      return [samples.length, samples[0], samples.at(-1)];
    }"""
    assert page.evaluate(record) == [620 * 8000, 1, 6200]


def test_a_dropped_file_is_saved_as_hopline_run_writes_it_and_can_be_sought(page, tmp_path):
    rate = 44100  # not the server's own
    speech = read_mono(CLIP, rate)[: round(4.158 * rate)]
    x = np.stack([speech, np.roll(speech, 999)])
    x[:, 3 * rate :] = noise(2, x.shape[1] - 3 * rate, level=0.03)
    source = encode(tmp_path / "<u id=planted>.wav", x, rate)
    drop = """([bytes, name]) => {
      const dataTransfer = new DataTransfer();
      dataTransfer.items.add(new File([Uint8Array.from(bytes, (x) => x.charCodeAt())], name));
      dispatchEvent(new DragEvent("drop", { dataTransfer }));
    }"""
    page.evaluate(drop, [source.read_bytes().decode("latin-1"), source.name])
    processed(page)
    page.fill("#position", "2")
    page.fill("input[name=gain]", "-6")
    processed(page)  # again, and it keeps its place
    expect(page.locator("#time")).to_have_text("0:02.0 of 0:04.2")
    hopline_command("run", "denoise", "-i", source, "-o", tmp_path / "out.wav", "--set", "gain=-6")
    result = saved(page)
    assert result.suggested_filename.endswith(".wav")
    assert result.path().read_bytes() == (tmp_path / "out.wav").read_bytes()
    assert decode(result.path(), 2).shape == x.shape
    assert b"00:00:00,500 --> 00:00:01,000" in saved(page, "#save-words").path().read_bytes()

    page.get_by_role("button", name="Go to 0:00.5").click()
    expect(page.locator("#time")).to_have_text("0:00.5 of 0:04.2")
    expect(page.locator("#settled")).to_have_text("<img src=x id=planted> in auto")
    expect(page.locator("#notice")).to_contain_text("<u id=planted>")
    assert page.text_content("#name") == "<b id=planted>" and not page.locator("#planted").count()

    box = page.locator("#after").bounding_box()
    page.click("#after", position={"x": 0.77 * box["width"], "y": 99})  # where there is only noise
    expect(page.locator("#time")).to_have_text("0:03.2 of 0:04.2")
    # Only a second is left to play, so the page itself notes what it shows meanwhile.
    page.evaluate("""() => {
      const read = (id) => document.getElementById(id).textContent;
      window.seen = [];
      setInterval(() => seen.push([read("status"), read("before-level"), read("after-level")]), 20);
    }""")
    page.press("#play", "Enter")
    playing = (
        "seen.filter(([status, level]) => status.includes('Playing') && parseInt(level) > -36)"
    )
    eventually(page, lambda: page.evaluate(playing))
    says(page, "Ready")  # at its end, by when the model has long taken the noise for noise
    before, after = (int(level.split()[0]) for level in page.evaluate(playing)[-1][1:])
    assert after < before - 15
    expect(page.locator("#play")).to_have_text("Play")
    expect(page.locator("#play")).to_be_focused()
    page.press("#play", "Enter")
    expect(page.locator("#time")).to_contain_text(re.compile(r"^0:0[01]"))

    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_a_file_that_cannot_be_read_is_named_with_the_fix(page, tmp_path):
    (notes := tmp_path / "notes.wav").write_text("these are only words")
    page.set_input_files("#file", notes)
    expect(page.locator("#notice.problem")).to_contain_text("notes.wav: This is not a whole audio")
    says(page, "Ready")
    expect(page.locator("#save")).to_be_disabled()


def test_a_film_keeps_its_shape_and_shows_before_and_after_at_any_time(page, tmp_path):
    red_then_green = "color=red:96x40:10:1[a];color=lime:96x40:10:1[b];[a][b]concat"
    ffmpeg("-f", "lavfi", "-i", red_then_green, film := tmp_path / "film.mp4")
    page.set_input_files("#file", film)
    processed(page)
    for key, seconds, colour in [
        ("b", 0, "011"),
        ("a", 0, "100"),
        ("a", 1.5, "010"),
        ("b", 1.5, "101"),
    ]:
        page.press("#position", key)
        page.fill("#position", str(seconds))
        wanted = [255 * int(x) for x in colour]
        eventually(page, lambda wanted=wanted: np.allclose(picture(page)[0], wanted, atol=50))
    assert picture(page)[1] == pytest.approx(96 / 40, 0.01)


def test_the_webcam_is_shown_at_720p_before_and_after(page):
    page.select_option("#size", "720")
    go_live(page, "#webcam")  # Chromium's is green
    eventually(page, lambda: page.locator("#picture").evaluate("x => x.height") == 720)
    corner = "x => x.getContext('2d').getImageData(2, 700, 1, 1).data[2]"
    assert page.locator("#picture").evaluate(corner) > 200
    assert picture(page)[1] == pytest.approx(16 / 9, 0.01)
    page.keyboard.press("a")
    eventually(page, lambda: page.locator("#picture").evaluate(corner) < 50)


def test_sound_waits_for_slow_pictures_and_a_portrait_stays_one(page):
    page.evaluate(studio.CLAPPER)
    page.fill("input[name='flip.wait']", "0.12")  # so that frames take a quarter of a second
    page.keyboard.press("a")
    go_live(page, "#webcam")
    play_for(page, 100)
    assert int(page.text_content("#delay").split()[0]) > 200
    # At eight frames a second, a flash may be caught up to 120 ms after it began.
    assert -80 < np.median(page.evaluate(studio.FLASHES_AFTER_BEEPS, 3)) < 130
    assert picture(page)[1] == pytest.approx(9 / 16, 0.01)


def test_hops_that_were_due_while_the_server_stood_still_are_late(site, page):
    server = site.server
    before = server.metric("late_hops_total", Authorization=f"Bearer {TOKEN}")
    go_live(page)
    play_for(page, 20)
    server.process.send_signal(signal.SIGSTOP)
    try:
        began = time.monotonic()
        says(page, "No answer")
        due = (time.monotonic() - began) / 0.016
    finally:
        server.process.send_signal(signal.SIGCONT)
    says(page, "Live")
    play_for(page, 60)
    late, hops = late_and_all(page)
    assert 0.8 * due < late < hops
    assert server.metric("late_hops_total", Authorization=f"Bearer {TOKEN}") - before >= late
    eventually(page, lambda: int(page.text_content("#delay").split()[0]) < 500)


def test_the_keyboard_keeps_its_place_and_a_setting_outlasts_its_run(page):
    page.get_by_label("talk.language").fill("de")
    for _ in range(2):
        page.press("#sample", "Enter")
        expect(page.locator("#events li").first).to_contain_text("in de")
        expect(page.locator("#notice")).to_contain_text("Playing")
        expect(page.locator("#sample")).to_be_focused()
        page.press("#stop", "Enter")
        says(page, "Ready")
        expect(page.locator("#stop")).to_be_focused()
        expect(page.locator("#notice")).to_contain_text("Stopped")
        page.evaluate("document.getElementById('events').replaceChildren()")
    roles = r"^\s*- (?:button|slider|checkbox|radio|textbox|combobox|img|progressbar)\b(.*)"
    named = re.findall(roles, page.locator("body").aria_snapshot(), re.M)
    assert len(named) > 15 and all(name.startswith(' "') for name in named)


def test_solver_steps_are_a_control_and_the_graph_shows_each_node_s_time(page):
    drawing = page.locator("#drawings img").first
    expect(drawing).to_have_attribute(
        "alt", re.compile(r"flow, [^,]+, native #1, [^,]+ · [\d.]+ [µm]s")
    )
    queries = []
    page.on("websocket", lambda socket: queries.append(socket.url))
    go_live(page, "#sample")
    page.press("input[name=steps]", "ArrowRight")
    expect(page.locator("#drawings")).to_contain_text("with 1 solver step")
    play_for(page, 10)
    assert ["steps=1" in query for query in queries] == [False, True]
    expect(page.locator("input[name=steps]")).to_be_focused()


def test_a_wrong_token_is_said_and_one_with_spaces_around_it_works(site, blank):
    blank.goto(site.server.url)
    expect(blank.get_by_label("Token")).to_be_focused()
    blank.keyboard.type("wrong ✓\n")
    expect(blank.locator("#advice")).to_contain_text("does not take that token")
    blank.fill("#token", f" {TOKEN}\N{NO-BREAK SPACE} ")
    blank.keyboard.press("Enter")
    expect(blank.locator("#microphone")).to_be_focused()
    says(blank, "Ready")
    blank.keyboard.press("Enter")
    says(blank, "Live")


def test_a_full_server_is_said_until_it_has_room(site, page):
    with contextlib.ExitStack() as others:
        for _ in range(SLOTS):
            others.enter_context(Client(site.server.url, RATE, token=TOKEN))
        says(page, "Full")
        expect(page.locator("#advice")).to_contain_text("full")
        expect(page.locator("#microphone")).to_be_disabled()
    says(page, "Ready")
    go_live(page)
    expect(page.locator("#advice")).to_be_empty()


def test_a_stopped_server_is_said_and_the_page_goes_on_when_it_is_back(site, page, tmp_path):
    page.fill("input[name=gain]", "-3")
    go_live(page)
    play_for(page, 10)
    site.server.process.kill()
    site.server.process.wait()
    try:
        says(page, "Offline")
        expect(page.locator("#advice")).to_contain_text("cannot be reached")
        expect(page.locator("#microphone")).to_be_disabled()
        assert decode(saved(page).path()).size
        later = noise(2, 20 * RATE)  # which travels in several pieces
        page.set_input_files("#file", encode(tmp_path / "later.wav", later, RATE))
        expect(page.locator("#notice")).to_contain_text("as soon as the server can")
    finally:
        site.start(urlsplit(site.server.url).port)
    processed(page)
    assert decode(saved(page).path(), 2).shape == later.shape
    go_live(page)
    expect(page.locator("input[name=gain]")).to_have_value("-3")
