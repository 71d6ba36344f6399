"""The live session between a simulated microphone and a simulated speaker."""

import collections
import gc
import itertools
import threading
import tracemalloc

import numpy as np
import pytest

import hopline
from hopline.engine import cost
from hopline.engine.engine import Engine
from hopline.live import realtime
from hopline.live.budget import calibrate
from hopline.tools.bench.day import live_through
from hopline.tools.bench.room import Room
from hopline.tools.commands.demo import CLIP
from hopline.tools.recordings import read_mono

from support.graphs import decibels, load, noise
from support.streams import assert_close

SLOW = 3  # Hz: a period long enough to read any latency from its phase
FRAMED = "s: {type: stft, window: 256, hop: 128}\ni: {type: istft}"


def sine(hertz):
    return lambda times: 0.5 * np.sin(2 * np.pi * hertz * times)


def assert_on_plan(room, within=0.0002):
    assert room.measured(SLOW) == pytest.approx(room.planned(), abs=within)


def test_what_is_played_is_the_file_run_at_the_planned_latency():
    graph, x = hopline.load("denoise"), read_mono(CLIP, 16000)[:40000]

    def speech_after_a_second(times):
        return np.take(np.append(0, x), np.rint(times * 16000 - 16000).astype(int), mode="clip")

    room = Room(graph, speech_after_a_second, 16000)
    start = room.capture.position
    room.run(2)
    sound, times = room.heard(1.5)
    wanted = graph.process(np.append(np.zeros(16001), x)[start:], 16000)
    first = round((times[0] - room.planned()) * 16000) - start
    assert_close(sound, wanted[first : first + len(sound)])
    room.session.finish()
    assert room.session.report()["hops"] == 125


def test_a_microphone_at_48_khz_is_resampled_and_the_delay_counted(tmp_path):
    graph = load(tmp_path, f"d: {{type: resample, rate: 16000}}\n{FRAMED}")
    room = Room(graph, sine(SLOW), 48000, out_rate=44100)
    room.run(2)
    assert room.session.latency_ms(0, 0)["algorithmic"] == pytest.approx(16 + 1.875, abs=0.01)
    assert_on_plan(room)
    assert room.session.figures.dropouts == 0


@pytest.mark.long
def test_a_day_has_no_drift_in_position_or_memory():
    rows = live_through(hours=24, parts=6, hop=1000, hertz=0.1)
    assert all(abs(row["ms off the planned latency"]) < 2 and not row["dropouts"] for row in rows)
    assert rows[-1]["live blocks"] - rows[0]["live blocks"] < 1000  # in 72,000 hops


@pytest.mark.long
def test_an_hour_with_clocks_apart_has_no_dropout_and_no_growth():
    ppm = -200
    room = Room(hopline.load("copy"), sine(SLOW), 1000, block=0.05, ppm=ppm, jitter=0.001)
    for _ in range(12):
        room.run(300)
        assert_on_plan(room, 0.001)
    report = room.session.report()
    assert (report["dropouts"], report["late_hops"]) == (0, 0)
    assert report["drift_ppm"] == pytest.approx(-ppm, abs=15)


def test_drift_correction_is_inaudible():
    room = Room(hopline.load("copy"), sine(1000), 16000, block=0.02, ppm=200)
    room.run(90)
    sound, _ = room.heard(1)
    spectrum = abs(np.fft.rfft(sound * np.kaiser(len(sound), 14))) ** 2
    assert room.session.speaker.keeper.correction
    assert (spectrum[:990].sum() + spectrum[1010:].sum()) / spectrum.sum() < 1e-7


@pytest.mark.parametrize("stalled", ["thread", "microphone"])
@pytest.mark.parametrize("ppm", [200, -200])
def test_latency_returns_to_plan_after_a_stall_and_the_gap_is_faded(stalled, ppm, tmp_path):
    room = Room(load(tmp_path, FRAMED), sine(SLOW), 8000, ppm=ppm, cost=lambda _: 0.001)
    room.run(20.08)
    if stalled == "thread":
        room.stall(0.2)
    else:
        room.deaf_until = room.now + 0.2
    room.run(2)
    sound, _ = room.heard(2.5)
    assert (sound == 0).sum() > 1000 and abs(np.diff(sound)).max() < 0.04
    assert_on_plan(room, 0.0015)
    room.run(20)
    assert_on_plan(room, 0.0015)
    assert room.session.figures.dropouts == 1 and room.session.figures.late_hops > 5


def test_input_that_a_heavy_graph_could_not_catch_up_on_is_skipped(tmp_path):
    room = Room(load(tmp_path, FRAMED), sine(SLOW), 8000, cost=lambda _: 0.012)
    room.run(1)
    room.stall(3)
    room.run(1.3)
    assert_on_plan(room)
    assert 2.8 < room.session.figures.lost_seconds < 3.1
    assert abs(np.diff(room.heard(4.5)[0])).max() < 0.04


def test_the_fail_policy_stops_at_the_first_late_hop(tmp_path):
    room = Room(load(tmp_path, FRAMED, head="overload: fail\n"), sine(SLOW), 8000)
    room.run(1)
    room.stall(0.1)
    with pytest.raises(hopline.RunError, match="overload policy is `fail`"):
        room.run(1)


@pytest.mark.long
def test_under_load_the_solver_takes_fewer_steps_and_then_climbs_back():
    load_factor = [1]
    room = Room(
        hopline.load("denoise", steps=4),
        sine(200),
        16000,
        levels=(4, 2, 1, 0),
        cost=lambda steps: load_factor[0] * (0.0005 + 0.001 * steps),
    )
    seen = []
    for load_factor[0] in (1, 3, 12, 1):
        room.run(2 if load_factor[0] > 1 else 8)
        late = room.session.figures.late_hops
        room.run(0.9)
        seen.append((room.engine.regions[0].steps, room.session.figures.late_hops - late))
    assert seen == [(4, 0), (2, 0), (0, 0), (4, 0)]


@pytest.mark.long
def test_a_switch_of_solver_steps_does_not_click():
    graph = hopline.load("denoise", steps=2, solver="midpoint")
    x = read_mono(CLIP, 16000)[: 256 * 200]

    def run_at(steps_in_turn):
        with graph.open(16000) as stream:
            region, parts = stream.feed.engine.regions[0], []
            for chunk, steps in zip(np.split(x, 50), itertools.cycle(steps_in_turn), strict=False):
                region.prepare(steps)
                region.use(steps)
                parts.append(stream.push(chunk))
            return np.concatenate([*parts, stream.flush()])

    switched = run_at([2, 0, 1, 2, 1, 0])
    steady = [
        hopline.load("denoise", steps=steps, solver="midpoint").process(x, 16000)
        for steps in (0, 1, 2)
    ]
    apart = max(abs(a - b).max() for a in steady for b in steady)
    assert 0 < abs(switched - steady[2]).max() <= 1.25 * apart
    assert decibels(switched - steady[2]) < decibels(steady[0] - steady[2])


@pytest.mark.long
def test_a_thread_making_cyclic_garbage_causes_no_long_collection_and_no_dropout(tmp_path):
    """Each collection stalls the simulated thread for a microsecond for each object it could visit."""
    room = Room(load(tmp_path, FRAMED), sine(SLOW), 8000)
    heap = [[] for _ in range(300_000)]

    def litter():
        for _ in range(200):
            cycle = []
            cycle.append(cycle)

    def live_with_garbage(rounds):
        for _ in range(rounds):
            (thread := threading.Thread(target=litter)).start()
            thread.join()
            room.stall(len(gc.get_objects()) * 1e-6)
            gc.collect()
            room.run(0.3)
        return room.session.figures.dropouts

    with realtime.quiet_interpreter():
        assert live_with_garbage(5) == 0
    assert live_with_garbage(1) > 0 and heap


def test_a_running_session_holds_on_to_no_more_memory():
    graph = hopline.load("denoise")
    graph.open(48000, backend="native").close()  # compiling is slow while memory is traced
    # The room is made afterwards. Its untraced floats would be replaced one by one, like a leak.
    tracemalloc.start()
    try:
        room = Room(graph, sine(200), 48000)
        room.played = collections.deque(maxlen=0)
        room.run(4)
        before = tracemalloc.get_traced_memory()[0]
        room.run(8)
        assert tracemalloc.get_traced_memory()[0] - before < 4096
    finally:
        tracemalloc.stop()


def test_a_graph_that_cannot_keep_up_is_refused_with_a_setting_that_fits(monkeypatch):
    def measure(engine, hops=24):
        seconds = 0.002 + 0.005 * engine.regions[0].steps
        return cost.Cost(seconds, seconds, "flow")

    monkeypatch.setattr(cost, "measure", measure)

    def calibrated(**settings):
        return calibrate(Engine(hopline.load("denoise", **settings).plan_at(16000, 1, "native")))

    message = r"denoise.yaml:\d+: a hop takes 22 ms .* node 'flow', .* every 16 ms.\nThis would fit:  the setting flow.steps=2"
    with pytest.raises(hopline.HoplineError, match=message):
        calibrated(steps=4)
    message = r"over the 36 ms budget.\n.*steps=0  or  the setting latency=43ms"
    with pytest.raises(hopline.HoplineError, match=message):
        calibrated(steps=1, latency="36ms")
    assert calibrated(steps=1).costs == {1: 0.007, 0: 0.002}


GATED = """
import threading, hopline
class Gated(hopline.HostNode):
    slow, backlog_seconds = True, %s
    began, may_end = threading.Semaphore(0), threading.Semaphore(0)
    def process(self, chunk):
        self.began.release()
        assert self.may_end.acquire(timeout=30)
        return chunk
"""


@pytest.mark.parametrize(("backlog", "kept"), [(0, range(0, 30, 3)), (1, range(30))])
def test_a_consumer_at_10_fps_of_30_stalls_nothing_and_takes_the_newest(backlog, kept, tmp_path):
    (tmp_path / "gated.py").write_text(GATED % backlog)
    nodes = "output: {type: audio_out}\ns: {type: 'gated.py:Gated'}\nlater: {type: audio_out}"
    engine = Engine(load(tmp_path, nodes).plan_at(3000, 1, "native"), live=True)
    node, frames, later = engine.plan.nodes["s"].node, noise(30, 100), []
    with hopline.Stream(hopline.Feed(engine)) as stream:
        for index, frame in enumerate(frames):
            ready = stream.push(frame)
            assert np.array_equal(ready["output"], frame)
            later.append(ready["later"])
            if index % 3 == 0:  # the consumer ends one frame, and starts its next
                if index:
                    node.may_end.release()
                assert node.began.acquire(timeout=30)
        node.may_end.release(30)
        later = np.concatenate([*later, stream.flush()["later"]]).reshape(30, 100)
    kept = sorted({*kept, 29})
    assert np.flatnonzero(later.any(1)).tolist() == kept
    assert np.array_equal(later[kept], frames[kept])
    assert stream.feed.slow_node_drops == 30 - len(kept)
