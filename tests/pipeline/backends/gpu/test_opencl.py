"""The generated kernels on a real OpenCL driver. In CI that is PoCL, which runs them on the CPU."""

import functools
import os
import random
import signal

import numpy as np
import pytest
import torch
from torch import nn

import hopline
from hopline.backends import choice
from hopline.backends.gpu import opencl
from hopline.backends.gpu.generated import obstacle
from hopline.backends.gpu.kernel_executor import KernelExecutor
from hopline.graph import reader
from hopline.program import ops
from hopline.program.program import Program
from hopline.program.value import DOUBLE
from hopline.runtime import replay
from hopline.runtime.runner import Runner

from support import layers
from support.gpu_programs import GRID, ONE_BLOCK, every_function, every_kind, results_in_a_pool
from support.graphs import graph_file, load, noise, streamed
from support.programs import hopline_command
from support.segmenter import made_up_segmenter
from support.small_programs import given
from support.sofa import write_sofa
from support.streams import assert_close, assert_streams

ECHOING = (
    "low: {type: highpass, hz: 200}\nlate: {type: delay, time: 30ms}\nquiet: {type: gain, db: -6}"
)


@pytest.fixture
def unoptimised(monkeypatch):
    """PoCL spends most of its time on optimising. The quick tests and `denoise` leave that on, and
    so do all when HOPLINE_TEST_OPENCL is set.
    """
    if not os.environ.get("HOPLINE_TEST_OPENCL"):
        monkeypatch.setenv("PYOPENCL_BUILD_OPTIONS", "-cl-opt-disable")


def assert_all_close(found, wanted):
    for pair in zip(found, wanted, strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("target", [None, ONE_BLOCK, GRID], ids=["its own", "one block", "grid"])
def test_every_kind_of_nest_agrees_in_a_pool(target):
    program, device = every_kind(), opencl.OpenClDevice(opencl.device_numbered(0))
    device.target = target or device.target
    found = results_in_a_pool(KernelExecutor(program, 3, device))
    assert_all_close(found, results_in_a_pool(choice.start("native", program, 3)))


def test_every_function_and_cast_agrees_also_on_special_values():
    program, rng = every_function(), np.random.default_rng(0)
    floats = [0.0, -0.0, 0.5, -0.5, 1, -1, 2.5, -3, 1e-6, 30, -30, np.inf, -np.inf, np.nan]
    numbers = {"f": floats, "i": [0, 1, -1, 7, -9, 40, 2**63 - 1, -(2**63)], "b": [False, True]}
    ours, theirs = (choice.start(backend, program, 400) for backend in ("opencl", "native"))
    for name, x in ours.inputs.items():
        x[:] = theirs.inputs[name][:] = rng.choice(
            np.array(numbers[x.dtype.kind], x.dtype), x.shape
        )
    ours.step(), theirs.step()
    for value, found, wanted in zip(program.outputs, ours.outputs, theirs.outputs, strict=True):
        given = [ours.inputs.get(getattr(arg.op, "name", ""), 0) for arg in value.args]
        is_defined = np.ones(found.shape, bool)
        if value.op.opcode == "cast" and found.dtype.kind == "i":
            is_defined &= np.isfinite(given[0])
        elif value.op.opcode == "shift":
            is_defined &= (given[1] >= 0) & (given[1] < 64)
        elif value.op.opcode == "pow":
            with np.errstate(all="ignore"):
                wanted = np.power(*given)
        tolerance = {"float32": 2e-5, "float64": 1e-12}.get(found.dtype.name, 0)
        compare = functools.partial(
            np.testing.assert_allclose, rtol=tolerance, atol=tolerance / 100
        )
        (compare if tolerance else np.testing.assert_array_equal)(
            found[is_defined], wanted[is_defined], err_msg=str(value)
        )


def in_a_pool(streaming, backend, units):
    """For noise in the last of three slots, while the first is fed louder noise beside it."""
    runner = Runner(streaming, choice.start(backend, streaming.program, 3))
    neighbour = runner.start(0)
    for queue, x in zip(neighbour.inputs, replay.noise(streaming, units // 2, 1), strict=True):
        queue.put(x)
    return replay.streamed(runner, replay.noise(streaming, units, 0), slot=2)


def assert_pools_agree(streaming):
    units = (streaming.hops_before_output + 6) * streaming.hop
    found, wanted = (in_a_pool(streaming, backend, units) for backend in ("opencl", "native"))
    for ours, theirs in zip(found, wanted, strict=True):
        if theirs.dtype == np.uint8:  # a pixel may be rounded to the next level
            assert abs(ours.astype(int) - theirs).max() <= 1 < np.ptp(theirs)
        else:
            assert_close(ours, theirs)


@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", reader.shipped())
def test_a_shipped_graph_agrees_in_a_pool(name, tmp_path, request):
    if name != "denoise":
        request.getfixturevalue("unoptimised")
    files = {"sofa": write_sofa(tmp_path / "head.sofa")} if name == "hrtf" else {}
    files |= {"model": made_up_segmenter(tmp_path)} if name == "blur" else {}
    graph = hopline.load(name, **files)
    rate = 48000 if name == "denoise" else 16000  # which spares the others its top band
    kinds = {port: graph.kinds(port) for port in graph.inputs}
    sizes = {port: (160, 96) for port in kinds if kinds[port] == ("video",)}
    plan = graph.plan_at(
        {port: 30 if port in sizes else rate for port in kinds}, 1, "native", sizes
    )
    for region in plan.regions:
        assert_pools_agree(region.lowered(plan.hop))


def assert_random_network_agrees(seed):
    rng = random.Random(seed)
    always_stream = [build for build in layers.SMOOTH if build is not layers.mirrored]
    model = nn.Sequential(*(rng.choice(always_stream)(rng) for _ in range(rng.randint(2, 5))))
    stream = assert_streams(model, torch.randn(1, layers.CHANNELS, 300), "opencl")
    assert_pools_agree(stream.runner.streaming)


@pytest.mark.parametrize("seed", range(4))
def test_a_random_network_streams_exactly_and_agrees_in_a_pool(seed):
    assert_random_network_agrees(seed)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(4, 40))
def test_so_do_many_more_random_networks(seed, unoptimised):
    assert_random_network_agrees(seed)


@pytest.mark.parametrize("order", [("opencl", "native"), ("torch", "opencl")], ids="-".join)
def test_saved_state_moves_between_the_device_and_the_cpu(order, tmp_path):
    graph, x = load(tmp_path, ECHOING), noise(3000)
    with (
        graph.open(16000, backend=order[0]) as first,
        graph.open(16000, backend=order[1]) as second,
    ):
        parts = [first.push(x[:1234])]
        second.load_state(first.save_state())
        parts += [second.push(x[1234:]), second.flush()]
    assert_close(np.concatenate(parts), streamed(graph, x, 16000))


def test_a_live_parameter_moves_as_it_does_on_the_cpu(tmp_path):
    graph, x = load(tmp_path, ECHOING), noise(3000)

    def turned_down(backend):
        with graph.open(16000, backend=backend) as stream:
            before = stream.push(x[:1500])
            stream.set("quiet.db", -30)
            return np.concatenate([before, stream.push(x[1500:]), stream.flush()])

    assert_close(found := turned_down("opencl"), turned_down("native"))
    assert found[-500:].std() < 0.1 * found[1000:1500].std()


def test_a_device_is_picked_by_its_number_and_named_in_the_plan(tmp_path):
    graph, name = load(tmp_path, ECHOING), opencl.devices()[0].name.strip()
    (region,) = graph.plan(16000, backend="opencl:0")["regions"]
    assert region["backend"] == "opencl:0" and name in region["why"]
    with pytest.raises(hopline.HoplineError, match=r"(?s)no OpenCL device 99.*opencl:0 is "):
        graph.plan(16000, backend="opencl:99")


def test_without_a_driver_the_message_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setenv("OCL_ICD_VENDORS", str(tmp_path))
    said = hopline_command("plan", graph_file(tmp_path, ECHOING), "--backend", "opencl", status=2)
    assert "Install your GPU's OpenCL driver" in said.stderr


def test_an_operation_that_the_device_lacks_is_named_and_runs_on_the_cpu(monkeypatch):
    def precise(x):
        return (x.double() * 3.1).float()

    monkeypatch.setattr(opencl, "has_float64", lambda device: False)
    with pytest.warns(
        hopline.HoplineWarning,
        match=r"runs on native: cast at .*test_opencl.py:\d+.* needs float64",
    ):
        assert hopline.streamify(precise, torch.randn(1, 40), backend="opencl").backend == "native"


def test_a_generator_runs_on_the_cpu_if_the_device_cannot_prepare_its_context(monkeypatch):
    class Biased(nn.Embedding):
        def forward(self, tokens, bias):
            return super().forward(tokens) + (bias.double() * 3.1).float()

    monkeypatch.setattr(opencl, "has_float64", lambda device: False)
    with pytest.warns(hopline.HoplineWarning, match="runs on native: .* needs float64"):
        generate = hopline.generator(
            Biased(5, 5), backend="opencl", context={"bias": torch.randn(5)}
        )
    assert generate.backend == "native"


def test_float64_that_is_only_read_and_a_ring_past_32_bits_are_obstacles():
    x = given(3, dtype=DOUBLE)
    narrowing = Program.build([x], [x.map("float32")], {})
    assert "needs float64" in obstacle(narrowing, has_float64=False)
    assert obstacle(narrowing, has_float64=True) is None
    x = given(4)
    delayed = Program.build([x], [ops.history(x, 0, 2**30 + 2**20, "ring")], {})
    assert "too many for a kernel" in obstacle(delayed, has_float64=True)


def test_devices_that_were_given_two_contexts_share_no_memory(monkeypatch):
    """As two threads may be, if they start together."""
    monkeypatch.setattr(opencl, "_context", opencl._context.__wrapped__)
    program = every_kind()
    both = [choice.start("opencl", program, 3) for _ in range(2)]
    assert_all_close(*map(results_in_a_pool, both))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_gets_an_error_and_does_not_hang():
    program = every_kind()
    executor = choice.start("opencl", program)
    if not (child := os.fork()):
        status = 1
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            for use in (executor.step, lambda: choice.start("opencl", program)):
                with pytest.raises(hopline.HoplineError, match=r"(?s)forked.*spawn"):
                    use()
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    executor.step()


def test_too_little_memory_is_a_clear_error():
    class Full(opencl.OpenClDevice):
        def memory(self, size):
            return super().memory(size + opencl.devices()[0].max_mem_alloc_size)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(opencl, "OpenClDevice", Full)
        with pytest.raises(
            hopline.HoplineError, match=r"(?s)opencl backend failed to start.*fewer streams"
        ):
            choice.start("opencl", every_kind())


@pytest.fixture
def fails_after(monkeypatch):
    """Makes `wait` or `upload` fail for good, after so many more calls."""

    def arm(method, calls):
        left, works = iter(range(calls)), getattr(opencl.OpenClDevice, method)

        def failing(*arguments):
            if next(left, None) is None:
                raise RuntimeError("clWaitForEvents failed: OUT_OF_RESOURCES")
            works(*arguments)

        monkeypatch.setattr(opencl.OpenClDevice, method, failing)

    return arm


@pytest.mark.parametrize("method", ["wait", "upload"])
def test_a_lost_device_ends_the_stream_and_its_finished_hops_can_be_taken(
    method, fails_after, tmp_path
):
    graph, x = load(tmp_path, ECHOING), noise(100 * 32)
    wanted = streamed(graph, x, 16000)
    with graph.open(16000, backend="opencl") as stream:
        before = stream.push(x[: 50 * 32])
        fails_after(method, 7)
        with pytest.raises(
            hopline.RunError, match=r"OpenCL device .* failed while running: .*OUT_OF_RES"
        ):
            stream.push(x[50 * 32 :])
        assert_close(np.append(before, stream.take()), wanted[: 57 * 32])
