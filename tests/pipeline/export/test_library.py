"""The C export, built under the address and undefined-behaviour sanitizers, against its graph."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

import hopline
from hopline.export.targets import find_target
from hopline.models.header import shipped_models
from hopline.tools.commands.demo import CLIP
from hopline.tools.recordings import read_mono

from support.exported import (
    FLUSH,
    FOR_ARM,
    OTHER_STREAM,
    RESET,
    Exported,
    chunks,
    export_c,
    joined,
    on_stream,
)
from support.graphs import graph_file, noise
from support.programs import require
from support.streams import assert_close

BAD_COUNT, TOO_LOUD, FLUSHED, UNKNOWN_PARAMETER, OUT_OF_RANGE, TOO_LONG = range(-3, -9, -1)
SOUND = noise(2, 20011) + np.float32([[0.5], [0]])  # the offset decides how resamplers pad
VELOCITY = Path(__file__).parents[2] / "support" / "velocity.py"
on_x86 = pytest.mark.skipif(not find_target("x86-64").runs_here, reason="needs x86-64 with AVX2")


def speech(rate, channels):
    """With a pause. Every other channel is inverted, and all but the first have an offset."""
    clip = read_mono(CLIP, rate)[: 2 * rate + 17]
    clip = np.concatenate([clip[:rate], 0.001 * clip[: rate * 3 // 4], clip[rate:]])
    return np.float32([(-1) ** c * np.roll(clip, c) + 0.03 * c for c in range(channels)])


def assert_same_calls(exported, graph, calls, rate, channels=1):
    """Each call gives the same, at the same time."""
    found, wanted = exported.run(calls), on_stream(graph, calls, rate, channels)
    assert [getattr(x, "shape", x) for x in found] == [getattr(x, "shape", x) for x in wanted]
    assert_close(joined(found), joined(wanted))
    return found


@pytest.mark.parametrize("length", [1, 30, 200, 20011])
def test_a_users_model_gives_what_process_does(own, own_c, length):
    x = SOUND[:, :length]
    wanted = own.graph.process(x, own.rate)
    longest = [("push", x[:, start : start + 8192]) for start in range(0, length, 8192)]
    for calls in (chunks(x), chunks(x, seed=1), longest):
        assert_close(joined(own_c.run([*calls, FLUSH])), wanted)


def test_process_has_a_fixed_latency_in_place_and_at_any_chunk_size(own, own_c):
    calls = [*chunks(SOUND[:, :2000], call="in place", longest=1), *chunks(SOUND[:, 2000:], call="in place")]  # fmt: skip
    latency, *made = own_c.run([("latency",), *calls, FLUSH])
    assert [x.shape for x in made] == [*(x.shape for _, x in calls), (2, latency)]
    with own.graph.open(own.rate, 2, constant=True) as stream:
        assert latency == stream.delay
        assert_close(joined(made), np.concatenate([stream.push(SOUND), stream.flush()], -1))


def test_live_parameters_glide_as_a_streams_do(own, own_c):
    calls = [*chunks(SOUND, longest=700), FLUSH]
    changes = [("gain", 3), ("é.größe", -1.5), ("gain", -20), ("bypass", 1), ("bypass", 0), ("gain", 0)]  # fmt: skip
    for place, change in zip(np.linspace(0, len(calls), len(changes), False, dtype=int), changes, strict=True):  # fmt: skip
        calls.insert(place, ("set", *change))
    assert_same_calls(own_c, own.graph, calls, own.rate, 2)


def test_bad_input_counts_as_zeros(own, own_c):
    x = SOUND.copy()
    x[0, [0, 900]], x[1, 5000:5003], x[:, -1], x[:, 9000:12000] = np.nan, np.inf, -np.inf, 1e-41
    found = assert_same_calls(own_c, own.graph, [*chunks(x), FLUSH, ("bad samples",)], own.rate, 2)
    assert found[-1] == 7
    huge = joined(own_c.run([*chunks(SOUND * 3e38, call="process"), FLUSH]))
    assert np.isfinite(huge).all()


def test_streams_are_independent_and_reset_starts_afresh(own, own_c):
    first, second = [*chunks(SOUND), FLUSH], [("set", "gain", 5), *chunks(-SOUND, seed=1)]
    calls = [call for pair in zip(first, second * 9, strict=False) for x in pair for call in (x, OTHER_STREAM)]  # fmt: skip
    assert np.array_equal(joined(own_c.run(calls)[::4]), joined(own_c.run(first)))

    again = own_c.run([*second, FLUSH, RESET, *first])[-len(first) :]
    assert_close(joined(again), hopline.load(own.path, gain=5).process(SOUND, own.rate))


def test_a_refused_call_changes_nothing(own_c):
    refused = {
        BAD_COUNT: [("push", noise(2, 8193)), ("process", noise(2, 8193)), ("push", -1)],
        TOO_LOUD: [("push", 32768 * SOUND[:, :50])],
        UNKNOWN_PARAMETER: [("set", "gian", 0), ("set", "", 0)],
        OUT_OF_RANGE: [("set", "gain", 61), ("set", "gain", np.nan), ("set", "bypass", 0.5), ("set", "é.größe", np.inf)],
    }  # fmt: skip
    start, rest = ("push", SOUND[:, :3000]), [("push", SOUND[:, 3000:6000]), FLUSH]
    calls = [call for calls in refused.values() for call in calls]
    found = own_c.run([start, *calls, *rest, start, FLUSH])
    assert found[1:-4] == [result for result, calls in refused.items() for _ in calls]
    assert found[-2] == FLUSHED and found[-1].size == 0
    assert np.array_equal(joined(found), joined(own_c.run([start, *rest])))


def test_it_calls_nothing_that_could_block_but_to_create_and_destroy(own_c, tmp_path):
    driver = own_c.folder / f"{own_c.prefix}.c"
    flags = ["-O2", "-fno-stack-protector", "-U_FORTIFY_SOURCE", "-ffunction-sections"]
    subprocess.run(["gcc", *flags, "-c", driver, "-o", tmp_path / "driver.o"], check=True)
    listing = subprocess.check_output(["objdump", "-r", tmp_path / "driver.o"], text=True)
    users = [part.partition("]")[0] for part in listing.split("[")[1:] if "calloc" in part or "free" in part]  # fmt: skip
    assert sorted(users) == [f".text.{own_c.prefix}_{call}" for call in ("create", "destroy")]

    def symbols(*arguments):
        return subprocess.check_output(["nm", "-j", *arguments], text=True).split()

    model = own_c.folder / f"{own_c.prefix}_model.o"
    needed = {*symbols("-u", tmp_path / "driver.o"), *symbols("-u", model)} - {*symbols(model)}
    assert needed <= {"calloc", "free", "memcpy", "memset", "strcmp", "_GLOBAL_OFFSET_TABLE_"}
    for file in (model, tmp_path / "driver.o"):
        assert all(x.startswith(own_c.prefix) for x in symbols("-g", "--defined-only", file))


def test_two_exports_link_into_one_program(own_c, tmp_path):
    export_c(graph_file(tmp_path, "a: {type: gain, db: -20}", "timer.yaml"), tmp_path, "--no-check")
    (tmp_path / "main.cpp").write_text(f"""
        #include <cstdio>
        #include "hopline_timer.h"
        #include "{own_c.folder / own_c.prefix}.h"
        int main() {{
            hopline_timer *timer;
            {own_c.prefix} *other;
            float sample = 0.5f, *channels[] = {{&sample}};
            if (hopline_timer_create(&timer) || {own_c.prefix}_create(&other)) return 1;
            hopline_timer_process(timer, channels, 1, channels);
            std::printf("%.3f %s", sample, hopline_timer_notice());
        }}""")
    parts = [f"{prefix}{end}" for prefix in (own_c.folder / own_c.prefix, "hopline_timer") for end in (".c", "_model.o")]  # fmt: skip
    subprocess.run(["gcc", "main.cpp", *parts], cwd=tmp_path, check=True)
    notice = (tmp_path / "hopline_timer_NOTICE.txt").read_text()
    assert subprocess.check_output(tmp_path / "a.out", text=True) == f"0.050 {notice}"


@on_x86
@pytest.mark.parametrize(("cpu", "runs"), [("qemu64", False), ("Nehalem", False), ("max,-avx2", False), ("max,-fma", False), ("max,-xsave", False), ("max", True)])  # fmt: skip
def test_an_old_cpu_gets_an_error_and_no_crash(cpu, runs, plain_build):
    require("qemu-x86_64")
    done = subprocess.run(["qemu-x86_64", "-cpu", cpu, *plain_build], input="", capture_output=True, text=True)  # fmt: skip
    assert (done.returncode, "older --target" in done.stderr) == ((0, False) if runs else (2, True))


@pytest.fixture(scope="module")
def plain_build(own_c):
    return Exported(own_c.folder, ["cc", "-O0"]).command


FRAGILE = """
import torch.nn.functional as F

import hopline


class Fragile(hopline.TensorNode):
    def build(self, inputs):
        def model(x):
            # NaN from a high sample stays for ever. That from a low one leaves the filters again.
            high, low = (0.9 - x).sqrt(), F.pad((0.9 + x).sqrt(), (40, 0))
            total = hopline.scan(lambda s, v: (0.5 * s + v,) * 2, high.new_zeros(1), high)
            near = F.pad(low[..., 40:] + low[..., :-40], (0, 2))
            return 0.1 * (total + near[..., 2:] + near[..., :-2])

        return model
"""


def test_a_model_that_gives_nan_recovers_as_a_stream_does(tmp_path):
    (tmp_path / "fragile.py").write_text(FRAGILE)
    path = graph_file(tmp_path, "a: {type: 'fragile.py:Fragile'}")
    # A user may build with this flag, under which a compiler removes the usual tests for NaN.
    exported = Exported(export_c(path, tmp_path / "c", "--rate", 8000, "--no-check"), ["gcc", "-O1", "-ffast-math"])  # fmt: skip
    x = noise(1, 6000)
    x[0, [500, 5990]], x[0, 1000:5800:149] = 1, -1
    calls = [*chunks(x, longest=100), FLUSH, ("bad samples",)]
    assert assert_same_calls(exported, hopline.load(path), calls, 8000)[-1] > 30


CHOOSY = """
from typing import Literal

import hopline


class Scale(hopline.TensorNode):
    factor: hopline.Live[float] = 2.0

    def build(self, inputs):
        return lambda x: x * self.live("factor", x)


class Checked(Scale):
    def check_setting(self):
        if self.factor == 7:
            raise hopline.HoplineError("seven is unlucky.")


class Listed(Scale):
    factor: hopline.Live[Literal[1, 2, 4]] = 2


class Validated(Scale):
    def __post_init__(self):
        if self.factor < 0:
            raise ValueError("it cannot invert")
"""


def test_no_value_can_be_set_that_a_stream_would_refuse(tmp_path):
    (tmp_path / "choosy.py").write_text(CHOOSY)
    refused = {"Checked": 7, "Listed": 3, "Validated": -1}
    path = graph_file(
        tmp_path, "\n".join(f"{x}: {{type: 'choosy.py:{x}'}}" for x in ("Scale", *refused))
    )
    exported = Exported(export_c(path, tmp_path / "c", "--no-check"), ["gcc", "-O0"])
    with hopline.load(path).open(48000) as stream:
        for node, value in refused.items():
            with pytest.raises(hopline.HoplineError):
                stream.set(f"{node}.factor", value)
            assert exported.run([("set", f"{node}.factor", value)]) == [UNKNOWN_PARAMETER]
            assert f'"{node}.factor" was fixed' in exported.header
    x = SOUND[:1, :99]
    assert_close(
        joined(exported.run([("set", "Scale.factor", 1), RESET, ("push", x), FLUSH])), 8 * x
    )


@pytest.mark.long
def test_gate_with_the_compiled_forms_of_its_host_nodes(tmp_path):
    exported = Exported(export_c("gate", tmp_path / "c", "--rate", 44100, "--channels", 2, "--no-check"))  # fmt: skip
    x = speech(44100, 2)
    calls = [*chunks(x), FLUSH]
    calls.insert(len(calls) * 3 // 4, ("set", "threshold", 0.9))
    made = joined(assert_same_calls(exported, hopline.load("gate"), calls, 44100, 2))
    gains = made[1] / x[1]
    assert np.nanmin(gains) < 0.002 and np.nanmax(gains) > 0.999
    notice = (tmp_path / "c/hopline_gate_NOTICE.txt").read_text()
    assert "Weights: vad" in notice and "Apache-2.0" in notice and "LibriSpeech" in notice


@pytest.mark.long
def test_the_echo_canceller_with_its_two_inputs(tmp_path):
    folder = export_c("cancel-echo", tmp_path / "c", "--no-check")
    voice = speech(48000, 1)
    far = voice[:, ::-1]
    calls = [*chunks(np.concatenate([voice + 0.3 * np.roll(far, 900), far])), FLUSH]
    assert_same_calls(Exported(folder), hopline.load("cancel-echo"), calls, 48000)


FORMS = """
    input:   {type: audio_in}
    aligned: {type: align_polarity}
    mono:    {type: downmix}
    slow:    {type: 'chances.py:Chances'}
    vad:     {type: vad, shortest: 20ms, pause: 45ms}
    gate:    {type: gate, from: {in: aligned, active: vad.active}, db: -12}
"""
CHANCES = """
import hopline


class Chances(hopline.TensorNode):
    def build(self, inputs):
        return lambda x: (0.5 + 9 * x[..., ::56]).clamp(0, 1)
"""


@pytest.mark.long
def test_the_compiled_forms_make_each_decision_as_their_nodes_do(tmp_path):
    """Channels change their polarity, and chances hover round the threshold."""
    (tmp_path / "chances.py").write_text(CHANCES)
    path = graph_file(tmp_path, FORMS)
    exported = Exported(export_c(path, tmp_path / "c", "--rate", 8000, "--channels", 3))
    signs = np.sign(noise(3, 8, seed=1)).repeat(5000, 1)
    x = signs * noise(40000) + noise(3, 40000, seed=2, level=0.02) + np.float32([[0.01], [0], [-0.02]])  # fmt: skip
    for length in (40000, 39871, 100):
        assert_same_calls(exported, hopline.load(path), [*chunks(x[:, :length]), FLUSH], 8000, 3)


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "rate", "channels"),
    [("denoise", 16000, 1), ("denoise", 44100, 1), ("denoise", 48000, 1), ("denoise-fast", 48000, 2), ("dereverb", 16000, 1)],
)  # fmt: skip
def test_a_shipped_graph(name, rate, channels, tmp_path):
    folder = export_c(name, tmp_path / "c", "--rate", rate, "--channels", channels, "--no-check")
    graph, x = hopline.load(name), speech(rate, channels)
    assert_same_calls(Exported(folder), graph, [*chunks(x), FLUSH], rate, channels)
    size = sum(file.stat().st_size for file in folder.iterdir())
    assert size <= shipped_models()[name].stat().st_size + 10**6


@pytest.mark.long
@pytest.mark.parametrize(("name", "rate", "channels"), [("denoise", 44100, 1), ("gate", 16000, 1)])
def test_arm64_under_qemu(name, rate, channels, tmp_path):
    options = ["--rate", rate, "--channels", channels, "--target", "arm64", "--no-check"]
    exported = Exported(export_c(name, tmp_path / "c", *options), FOR_ARM, ["qemu-aarch64"])
    calls = [*chunks(speech(rate, channels)[:, : rate * 3 // 4]), FLUSH]
    assert_same_calls(exported, hopline.load(name), calls, rate, channels)


@on_x86
@pytest.mark.long
def test_the_older_target_runs_without_avx(own, tmp_path):
    folder = export_c(own.path, tmp_path / "c", *own.options, "--target", "x86-64-v2")
    exported = Exported(folder, ["cc", "-O0"], ["qemu-x86_64", "-cpu", "Nehalem"])
    assert_same_calls(exported, own.graph, [*chunks(SOUND), FLUSH], own.rate, 2)


@pytest.mark.long
def test_a_users_flow_draws_the_same_noise_and_has_fixed_steps(tmp_path):
    (tmp_path / "net.py").write_text(f"{VELOCITY.read_text()}\ndef make():\n    return seeded(Samples)\n")  # fmt: skip
    nodes = "flow: {type: flow, velocity: 'net.py:make', layout: BCT, sigma: 0.25, steps: $steps}"
    path = graph_file(tmp_path, nodes, head="params: {steps: 2}\n")
    exported = Exported(export_c(path, tmp_path / "c", "--rate", 16000))
    calls = [*chunks(SOUND[0]), FLUSH]
    refusal, *made = exported.run([("set", "steps", 1), *calls, RESET, *calls])
    assert_close(joined(made), np.tile(hopline.load(path).process(SOUND[:1], 16000), 2))
    assert refusal == UNKNOWN_PARAMETER and '"steps" was fixed' in exported.header


PLACED = """
import torch

import hopline


class Placed(hopline.TensorNode):
    def build(self, inputs):
        table = torch.linspace(0, 1, 30000)
        return lambda x: x + table[: x.shape[-1]]
"""


@pytest.mark.long
def test_features_at_another_rate_until_the_positions_run_out(tmp_path):
    (tmp_path / "placed.py").write_text(PLACED)
    nodes = """
        placed: {type: 'placed.py:Placed'}
        stft: {type: stft}
        levels: {type: magnitude}
        frames: {type: features_out}
    """
    path = graph_file(tmp_path, nodes)
    exported = Exported(export_c(path, tmp_path / "c", "--rate", 16000))
    calls = chunks(SOUND[0])
    assert_same_calls(exported, hopline.load(path), [*calls, FLUSH], 16000)
    *_, last, flushed, _, fresh = exported.run([*calls, *calls, FLUSH, RESET, calls[-1]])
    assert last == flushed == TOO_LONG and isinstance(fresh, np.ndarray)
