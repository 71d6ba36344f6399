"""Compiling is quick because it traces seldom and computes little, so these tests count."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hopline
from hopline.compiler.analysis import Analysis
from hopline.compiler.options import Options
from hopline.compiler.tracing.result_shapes import result_on_meta, tensors_in
from hopline.compiler.tracing.traced_model import TracedModel

from support.streams import Net, assert_close, assert_streams, run_chunked

aten = torch.ops.aten
X, PICTURES = torch.randn(3, 5, 40), torch.randn(3, 4, 9, 7)
LSTM = nn.LSTM(40, 6, 2, bidirectional=True, proj_size=4)
CALLS = [
    (aten.add.Tensor, X.transpose(0, 2), torch.ones(5, 1, dtype=torch.float64)),
    (aten.gt.Scalar, X.mT, 0),
    (aten.where.self, X[:1] > 0, X, X[:, :1]),
    (aten.floor_divide.default, X.long(), torch.zeros(40, dtype=torch.long) + 2),
    (aten.cummax.default, X, 2),
    (aten.slice_scatter.default, X, X[..., :4], 2, 0, 4),
    (aten.sum.dim_IntList, X > 0, [0, -1]),
    (aten.max.dim, X, 1, True),
    (aten.max.other, X, X[0]),
    (aten.mean.default, X),
    (aten.argmin.default, X, -1),
    (aten.matmul.default, X[:, None], torch.ones(2, 40, 7)),
    (aten.matmul.default, X, torch.ones(40)),
    (aten.matmul.default, torch.ones(5), X),
    (aten.cat.default, [torch.empty(0), X, X.double()[:, :2]], -2),
    (aten.conv1d.default, X, torch.ones(4, 5, 3), None, [2], [1], [3]),
    (aten.conv1d.default, X[0], torch.ones(4, 5, 3)),
    (aten.conv_transpose2d.input, PICTURES, torch.ones(4, 2, 3, 3), None, [2, 1]),
    (aten.avg_pool2d.default, PICTURES, [2, 2], [], [0, 0], True),
    (aten.upsample_nearest2d.vec, PICTURES, None, [2.0, 3.0]),
    (aten.upsample_linear1d.vec, X, None, False, [0.7]),
    (aten.upsample_bilinear2d.default, PICTURES, [5, 12], True),
    (aten.grid_sampler.default, PICTURES, torch.zeros(3, 6, 8, 2), 0, 0, True),
    (aten.pad.default, X, [3, 1], "reflect"),
    (aten.pad.default, X, [0, -2, 0, 0, 1, -2]),
    (aten.fft_rfft.default, X, 64, -1),
    (aten.index.Tensor, X, [None, torch.zeros(7, 2, dtype=torch.long)]),
    (aten.lstm.input, X, [torch.zeros(4, 5, 4), torch.zeros(4, 5, 6)], list(LSTM.parameters()), True, 2, 0.0, False, True, False),
    (aten.new_full.default, X.long(), [4, 9], 1),
    (aten.arange.default, 7),
    (aten.arange.default, 7.5),
    (aten.arange.start_step, 9, -4, -3),
    (aten.reshape.default, X, [15, 40]),
    (aten.reshape.default, X.mT, [3, 200]),
]  # fmt: skip


@pytest.mark.parametrize("call", CALLS, ids=lambda call: str(call[0]))
def test_a_result_has_the_shape_and_type_that_torch_gives(call):
    func, *args = call
    with torch.inference_mode():
        (found, is_view), real = result_on_meta(func, args, {}), tensors_in(func(*args))
    assert [(y.shape, y.dtype) for y in tensors_in(found)] == [(y.shape, y.dtype) for y in real]
    assert is_view == (real[0].data_ptr() == X.data_ptr())
    if torch.Tag.pointwise in func.tags:
        assert found.stride() == real[0].stride()


@pytest.mark.parametrize(
    "call",
    [
        (aten.add.Tensor, X, X[..., :39]),
        (aten.matmul.default, X, torch.ones(39, 4)),
        (aten.cat.default, [X, X[..., :39]], 1),
        (aten.conv1d.default, X, torch.ones(4, 5, 41)),
        (aten.upsample_nearest1d.vec, X, None, [0.01]),
    ],
)
def test_a_wrong_call_fails_without_values_too(call):
    with pytest.raises(RuntimeError), torch.inference_mode():
        result_on_meta(call[0], call[1:], {})


def strided(strides, offset=0):
    def forward(convs, x):
        for conv in convs:
            x = conv(F.pad(x, (0, -(x.shape[-1] + offset) % conv.stride[0])))
        return x

    return Net(forward, nn.ModuleList(nn.Conv1d(1, 1, stride, stride) for stride in strides))


def analysed(model, example, axis=-1, **options):
    return Analysis(TracedModel(model, example, axis), Options(**options))


def test_two_probes_find_where_every_layer_s_padding_jumps():
    model, x = strided([4, 5, 6, 2]), torch.randn(1, 1, 4096)
    assert len(analysed(model, x).probes.traces) == 6
    assert_streams(model, x)


def test_padding_that_jumps_off_a_round_number_is_still_found():
    assert_streams(strided([7, 3], offset=2), torch.randn(1, 1, 500))


def windowed_attention(window):
    def attend(x):
        distance = torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])
        return F.scaled_dot_product_attention(x, x, x, (distance >= 0) & (distance < window))

    return attend


def test_one_more_probe_finds_a_long_window_and_the_check_just_passes_it():
    lengths = []

    def model(x):
        lengths.append(x.shape[1])
        return windowed_attention(250)(x)

    hopline.streamify(model, torch.randn(1, 12, 8), 1)
    assert len([length for length in lengths if length > 50]) <= 5
    assert [length for length in lengths if 250 < length < 270]


def test_a_limit_on_the_context_needs_no_second_set_of_probes():
    lengths = []

    def model(x):
        lengths.append(x.shape[1])
        return windowed_attention(10**9)(x)

    analysed(model, torch.randn(1, 12, 8), 1, max_context=100)
    assert len(lengths) == len(set(lengths)) <= 7


def test_more_sinks_than_a_mask_would_be_searched_for():
    x = torch.randn(1, 120, 8)
    with pytest.warns(hopline.HoplineWarning, match="first 70"):
        stream = hopline.streamify(windowed_attention(10**9), x, 1, max_context=5, sinks=70)
    distance = torch.arange(120)[:, None] - torch.arange(120)
    mask = (distance >= 0) & ((distance < 5) | (torch.arange(120) < 70))
    assert_close(run_chunked(stream, x, 1, 1), F.scaled_dot_product_attention(x, x, x, mask))


def test_a_model_that_reads_values_which_a_probe_skipped_is_refused_for_that():
    def model(x):
        loud = x.repeat(1, 64, 1).tanh()
        while loud.abs().max() > 0.5:
            loud = loud * 0.1
        return loud

    with pytest.raises(hopline.NotStreamable, match="left torch"):
        hopline.streamify(model, torch.randn(1, 1, 4096))


@pytest.mark.long
def test_a_usual_model_compiles_without_the_slow_parts_of_torch():
    script = """
import sys, torch, hopline
model = torch.nn.Sequential(torch.nn.Conv1d(1, 64, 5, 2), torch.nn.GELU(), torch.nn.Conv1d(64, 1, 3))
model.extend([torch.nn.Mish(), torch.nn.Softplus(), torch.nn.Hardswish(), torch.nn.Hardsigmoid()])
hopline.streamify(lambda x: torch.cat([y := model(x), y.lerp(y.cos(), 0.9)], 1).softmax(1), torch.randn(1, 1, 4096))
print({"torch._dynamo", "sympy"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def with_positions(count, attend):
    return Net(lambda table, x: attend(x + table(torch.arange(x.shape[1]))), nn.Embedding(count, 8))


def at_most(count, attend):
    return lambda x: attend(x) if x.shape[1] <= count else 1 / 0


@pytest.mark.parametrize("bounded", [with_positions, at_most])
def test_the_search_for_a_window_stays_within_what_the_model_takes(bounded):
    model, x = bounded(120, windowed_attention(100)), torch.randn(1, 120, 8)
    stream = hopline.streamify(model, x[:, :12], 1)
    assert_close(run_chunked(stream, x, 1, 1), model(x).detach())


def test_a_context_as_long_as_the_table_of_positions_is_told_the_most_that_works():
    model, x = with_positions(120, windowed_attention(10**9)), torch.randn(1, 112, 8)
    with pytest.raises(hopline.NotStreamable, match="attends to the whole past"):
        hopline.streamify(model, x[:, :12], 1)
    with pytest.raises(hopline.NotStreamable, match="at most 112 steps"):
        hopline.streamify(model, x[:, :12], 1, max_context=120)
    with pytest.warns(hopline.HoplineWarning):
        stream = hopline.streamify(model, x[:, :12], 1, max_context=112)
    assert_close(run_chunked(stream, x, 1, 1), model(x).detach())


@pytest.mark.parametrize(("least", "checked"), [(1, 3), (4, 12)])
def test_large_pictures_are_checked_on_few_frames_if_the_model_takes_so_few(least, checked):
    lengths = []

    def model(x):
        assert x.shape[-1] >= least
        lengths.append(x.shape[-1])
        return x + F.pad(x, (1, -1))

    hopline.streamify(model, torch.zeros(1, 900, 900, 4))
    assert lengths[-1] == checked
