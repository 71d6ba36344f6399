from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.signal import upfirdn

import hopline
from hopline.backends import choice
from hopline.backends.cpu.executor import CpuExecutor
from hopline.runtime.queue_bank import FEWEST_IN_BLOCK
from hopline.runtime.resampler import resample_whole
from hopline.sinc import RateChange, polyphase_filters

from support.graphs import decibels, load, noise, streamed, tone
from support.streams import ON_A_CARD, assert_close

PAIRS = [
    (44100, 16000),
    (16000, 44100),
    (48000, 16000),
    (8000, 48000),
    (39000, 16000),
    (16000, 16001),
]


@pytest.mark.parametrize(("rate", "new_rate"), PAIRS)
@pytest.mark.parametrize("length", [1, 5003])
def test_it_equals_its_filter_applied_to_the_whole_signal(rate, new_rate, length, tmp_path):
    ratio, x = Fraction(new_rate, rate), noise(2, length)
    (up, down), reach = ratio.as_integer_ratio(), int(np.ceil(30 / min(ratio, 1)))
    response = polyphase_filters(up, reach, 30, ratio)[:, ::-1].T.ravel()
    lead = -reach * up % down
    whole = upfirdn(np.pad(response, (lead, 0)), x, up, down)[:, (reach * up + lead) // down :]
    y = streamed(load(tmp_path, f"a: {{type: resample, rate: {new_rate}}}"), x, rate)
    assert_close(y, whole[:, : -(-length * up // down)])
    assert_close(resample_whole(x, RateChange(up, down, 30)), y)  # which is the offline form


@pytest.mark.parametrize(("rate", "new_rate"), PAIRS)
def test_a_tone_keeps_its_level_and_its_time(rate, new_rate, tmp_path):
    hertz = 0.42 * min(rate, new_rate)
    y = load(tmp_path, f"a: {{type: resample, rate: {new_rate}}}").process(tone(hertz, rate), rate)
    assert_close(y[500:-500], tone(hertz, new_rate)[500:-500], 1e-3)


@pytest.mark.parametrize("hertz", [8300, 12000, 20000])
def test_what_the_new_rate_cannot_hold_is_rejected(hertz, tmp_path):
    x = tone(hertz, 44100)
    y = load(tmp_path, "a: {type: resample, rate: 16000}").process(x, 44100)
    assert decibels(y[500:-500]) < decibels(x) - 78


@pytest.mark.parametrize("length", [1, 20, 900])
def test_an_offset_that_is_kept_makes_no_click_at_either_end(length, tmp_path):
    graph = load(tmp_path, "a: {type: resample, rate: 16000, keep_offset: true}")
    y = streamed(graph, np.full(length, 0.5, "f"), 44100)
    assert_close(y, np.full(-(-length * 160 // 441), 0.5))


def test_a_control_signal_holds_its_first_and_last_values(tmp_path):
    (tmp_path / "kinds.py").write_text(
        "import hopline\nclass As(hopline.HostNode):\n    kind: str\n"
        "    def output_specs(self, inputs):\n        return inputs['in'].but(kind=self.kind)\n"
        "    def process(self, x):\n        return x\n"
    )
    resample, x = "b: {type: resample, rate: 16000}", noise(500)
    nodes = f"a: {{type: kinds.py:As, kind: features}}\n{resample}\nc: {{type: kinds.py:As, kind: audio}}"
    y = streamed(load(tmp_path, nodes), x, 8000)
    assert_close(y, load(tmp_path, resample).process(np.pad(x, 50, "edge"), 8000)[100:-100])


@pytest.mark.parametrize(
    ("backend", "runs_on"),
    [
        ("auto", "native"),
        ("native+int8", "native"),
        ("torch", "native"),
        ("onnx-cuda", "native"),
        ("cuda:1+fp16+compile", "cuda:1"),
        ("cuda+graph+bf16", "cuda+graph"),
        ("opencl", "opencl"),
    ],
)
def test_the_plan_says_where_it_runs(backend, runs_on, tmp_path, monkeypatch):
    monkeypatch.setattr(choice, "require_usable", lambda backend: None)
    plan = load(tmp_path, "a: {type: resample, rate: 16000}").plan_at(8000, 1, backend)
    assert [row.backend for row in plan.rows() if row.name == "a"] == [runs_on]


@pytest.fixture
def card(monkeypatch):
    """`cuda` is torch's step on the CPU. A `gain` other than 1 makes it a faulty card."""
    card, start = SimpleNamespace(gain=1, steps=0), choice.start

    def start_on_cpu(backend, program, *options):
        if backend != "cuda":
            return start(backend, program, *options)
        executor = start("torch", program, *options)
        step = executor.step

        def counted_step():
            step()
            executor.outputs[0] *= card.gain
            card.steps += 1

        executor.step = counted_step
        return executor

    monkeypatch.setattr(choice, "require_usable", lambda backend: None)
    monkeypatch.setattr(choice, "start", start_on_cpu)
    return card


@pytest.mark.parametrize("slots", [1, 3, FEWEST_IN_BLOCK])
def test_on_a_gpu_a_hop_takes_one_step(slots, card, tmp_path):
    graph, x = load(tmp_path, "a: {type: resample, rate: 16000}"), noise(slots, 5 * 441)
    with graph.open_pool(slots, 44100, backend="cuda", realtime=False) as pool:
        streams, card.steps = [pool.open() for _ in x], 0
        parts = [pool.push(streams, hop) for hop in np.split(x, 5, 1)]
        assert card.steps == 5
        y = np.concatenate([*parts, [stream.flush() for stream in streams]], 1)
    assert_close(y, graph.process(x, 44100, backend="native"))


def test_a_gpu_that_gives_a_wrong_output_is_refused(card, tmp_path):
    card.gain = 1.01
    with pytest.raises(hopline.HoplineError, match="node 'a': on cuda it differs"):
        load(tmp_path, "a: {type: resample, rate: 16000}").open(44100, backend="cuda")


@pytest.mark.parametrize("backend", ["opencl", *ON_A_CARD])
@pytest.mark.parametrize(("rate", "slots"), [(44100, FEWEST_IN_BLOCK + 1), (48000, 1)])
def test_on_a_device_it_gives_the_cpu_s_output_and_takes_over_its_state(
    backend, rate, slots, tmp_path
):
    nodes = "a: {type: resample, rate: 16000}\nb: {type: resample, like: input}"
    graph, x = load(tmp_path, nodes), noise(slots, 2, 12000)
    with (
        graph.open_pool(slots, rate, 2, backend=backend, realtime=False) as pool,
        graph.open(rate, 2, backend="native") as on_cpu,
    ):
        streams = [pool.open() for _ in x]
        assert not any(isinstance(each, CpuExecutor) for each in streams[0].feed.engine.executors)
        heard = [[on_cpu.push(x[0, :, :100])], *([] for _ in x[1:])]
        streams[0].load_state(on_cpu.save_state())
        for start, end in [(0, 700), (700, 711), (711, 12000)]:
            chunks = [x[0, :, max(start, 100) : end], *x[1:, :, start:end]]
            for parts, made in zip(heard, pool.push(streams, chunks), strict=True):
                parts.append(made)
        for parts, stream, given in zip(heard, streams, x, strict=True):
            found = np.concatenate([*parts, stream.flush()], -1)
            assert_close(found, graph.process(given, rate, backend="native"), 1e-5)
