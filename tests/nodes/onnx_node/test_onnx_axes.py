"""The `onnx` node finds a model's axes and its steps, or says which parameter it needs."""

import numpy as np
import pytest
import torch

import hopline

from support.graphs import load, noise, streamed
from support.onnx_node import FEATURES, MAGNITUDES, SOUND, STFT, refused
from support.streams import assert_close


def running_sum(model, shape, time, state):
    """Along axis `time`, from call to call."""
    model(
        f"(float[{shape}] x, float[{state}] h) => (float[{shape}] y, float[{state}] hn)",
        "part = CumSum(x, axis) y = Add(part, h) all = ReduceSum(x, axes) hn = Add(h, all)",
        axis=time,
        axes=[time],
    )


@pytest.mark.parametrize(
    ("shape", "time", "state", "settings"),
    [
        ("1,4,8", 1, "1,1,8", "hop: 4"),
        ("1,8,4", 2, "1,8,1", "hop: 4"),
        ("4,1,8", 0, "1,1,8", "hop: 4"),
        ("1,1,8", 1, "1,1,8", "hop: 1"),
        ("?,?,8", 1, "?,1,8", "hop: 4"),
        ("frames,?,8", 0, "1,?,8", "hop: 4"),
        ("batch,time,bins", 1, "batch,1,8", "hop: 8"),
        ("1,8,8", 1, "1,1,8", "hop: 8, layout: BTF"),
        ("1,8,8", 2, "1,8,1", "hop: 8, layout: BFT"),
        ("1,2,4,8", 2, "1,2,1,8", "hop: 4"),
    ],
)
def test_frames_go_in_and_come_out_on_the_model_s_own_axes(
    shape, time, state, settings, model, graph, tmp_path
):
    running_sum(model, shape, time, state)
    frames = load(tmp_path, MAGNITUDES + FEATURES).process(SOUND, 8000)
    assert_close(streamed(graph(settings, MAGNITUDES, FEATURES), SOUND, 8000), frames.cumsum(-1))


@pytest.mark.parametrize(
    ("shape", "time", "state"), [("1,8,4,2", 2, "1,8,1,2"), ("1,2,4,8", 2, "1,2,1,8")]
)
def test_complex_parts_go_on_their_own_axis(shape, time, state, model, graph, tmp_path):
    running_sum(model, shape, time, state)
    spectrum = load(tmp_path, STFT + FEATURES).process(SOUND, 8000)
    assert_close(graph("hop: 4", STFT, FEATURES).process(SOUND, 8000), spectrum.cumsum(-1))


@pytest.mark.parametrize(
    ("shape", "time", "state", "settings", "message"),
    [
        ("1,8,8", 1, "1,1,8", "hop: 8", "could be BFT or BTF.\nSay which with `layout`"),
        ("1,4,8", 1, "1,1,8", "hop: 2", "takes 2 step.*\nSet hop"),
        ("1,4,8", 1, "1,1,8", "hop: 4, layout: BFT", "on axis T of BFT"),
        ("1,4,8", 1, "1,1,8", "hop: 4, layout: TF", "a letter for each axis"),
        ("?,1,8", 1, "?,1,8", "hop: 4", "Set hop"),  # the frames would be a batch
    ],
)
def test_axes_in_doubt_are_refused(shape, time, state, settings, message, model, graph):
    running_sum(model, shape, time, state)
    refused(graph(settings, MAGNITUDES, FEATURES), message)


def test_samples_are_split_over_two_axes_only_when_asked(model, graph):
    model("(float[1,4,16] x) => (float[1,4,16] y)", "y = CumSum(x, axis)", axis=2)
    refused(graph("hop: 64"), "`layout`")
    wanted = SOUND.reshape(2, -1, 16).cumsum(-1).reshape(2, -1)
    assert_close(graph("hop: 64, layout: BTT").process(SOUND, 8000), wanted)


@pytest.mark.parametrize("length", ["64", "T"])
@pytest.mark.parametrize("order", ["0,1,2", "0,2,1"])
@pytest.mark.parametrize("features", [3, 4, 16, 64])
def test_a_model_s_own_frames_keep_their_rate(length, order, features, model, graph):
    filters, x = noise(features, 1, 16, seed=1), SOUND[:, :1000]
    model(
        f"(float[1,1,{length}] x) => (float[1,?,?] y)",
        f"z = Conv<strides = [16]>(x, filters) y = Transpose<perm = [{order}]>(z)",
        filters=filters,
    )
    wanted = np.pad(x, ((0, 0), (0, 8))).reshape(2, -1, 16) @ filters[:, 0].T
    assert_close(streamed(graph("hop: 64", after=FEATURES), x, 8000), wanted.swapaxes(1, 2))


@pytest.mark.parametrize("length", ["64", "T"])
def test_sound_comes_out_at_the_model_s_own_rate(length, model, graph):
    model(
        f"(float[1,1,{length}] x) => (float[1,1,?] y)",
        "y = ConvTranspose<strides = [3]>(x, ones)",
        ones=np.ones((1, 1, 3), "f"),
    )
    assert_close(streamed(graph("hop: 64"), SOUND[:, :999], 8000), SOUND[:, :999].repeat(3, -1))
    assert_close(
        graph("hop: 64, delay: 5").process(SOUND, 8000)[:, :-15], SOUND[:, 5:].repeat(3, -1)
    )


@pytest.mark.parametrize(
    ("frames", "settings"),
    [("T", "hop: 1"), ("T", "hop: 3"), ("3", "hop: 3"), ("1", "out_layout: BCT")],
)
def test_a_vocoder_turns_frames_into_sound(frames, settings, model, graph, tmp_path):
    basis = noise(8, 1, 4, seed=1)
    model(
        f"(float[1,8,{frames}] x) => (float[1,1,?] y)",
        "y = ConvTranspose<strides = [4]>(x, basis)",
        basis=basis,
    )
    magnitudes = load(tmp_path, MAGNITUDES + FEATURES).process(SOUND, 8000)
    wanted = (magnitudes.swapaxes(1, 2) @ basis[:, 0]).reshape(2, -1)[:, :1024]
    assert_close(graph(settings, MAGNITUDES).process(SOUND, 8000), wanted)
    if frames == "1":
        refused(graph("hop: 1", MAGNITUDES, FEATURES), "`out_layout`")


def test_scores_of_a_whole_hop_are_one_frame(model, graph):
    weights = noise(64, 4, seed=1)
    model("(float[1,64] x) => (float[1,4] y)", "y = MatMul(x, weights)", weights=weights)
    wanted = (SOUND.reshape(2, -1, 64) @ weights).swapaxes(1, 2)
    assert_close(graph("hop: 64", after=FEATURES).process(SOUND, 8000), wanted)


@pytest.mark.parametrize("is_free", [True, False])
def test_steps_that_do_not_add_up_are_refused(is_free, model, graph):
    taps = noise(1, 1, 9, seed=1)
    signature = f"(float[1,1,{'T' if is_free else 72}] x) => (float[1,1,?] y)"
    wanted = [np.convolve(channel, taps[0, 0, ::-1])[:1024] for channel in SOUND]
    model(signature, "y = Conv(x, taps)", taps=taps)
    refused(graph("hop: 72"), "has 64 steps for a hop of 72")
    assert_close(graph("hop: 64, context: 8").process(SOUND, 8000), np.array(wanted))
    model(signature, "y = Conv<pads = [8, 0]>(x, taps)", taps=taps)
    refused(graph("hop: 64, context: 8"), "has 72 steps for a hop of 64")
    y = graph("hop: 64, context: 8, out_layout: BCT").process(SOUND, 8000)
    assert_close(y, np.array(wanted))


def test_an_offline_model_is_refused(model, graph):
    taps = noise(1, 1, 9, seed=1)
    model("(float[1,1,T] x) => (float[1,1,T] y)", "y = Conv<pads = [4, 4]>(x, taps)", taps=taps)
    refused(graph("hop: 64"), "no state, and gives other results a hop at a time")
    hops = [np.convolve(hop, taps[0, 0, ::-1], "same") for hop in SOUND.reshape(-1, 64)]
    y = graph("hop: 64, out_layout: BCT").process(SOUND, 8000)
    assert_close(y, np.reshape(hops, (2, -1)))


@pytest.mark.parametrize(
    ("body", "settings"),
    [
        ("y = Conv<pads = [1, 1]>(x, taps)", ""),
        ("low = Min(x, zero) y = Conv<pads = [1, 1]>(low, taps)", "hop: 64"),
        ("loud = Shrink<lambd = 0.8>(x) y = Conv<pads = [1, 1]>(loud, taps)", "hop: 64"),
        ("y = Conv<pads = [40000, 0], dilations = [20000]>(x, taps)", "hop: 64"),
        ("y = Conv<pads = [0, 1600], dilations = [800]>(x, taps)", "hop: 64"),
    ],
    ids=["no hop", "negative samples", "loud samples", "late echo", "early echo"],
)
def test_whatever_crosses_the_edge_of_a_hop_is_found(body, settings, model, graph):
    taps = noise(1, 1, 3, seed=1)
    model("(float[1,1,T] x) => (float[1,1,T] y)", body, taps=taps, zero=np.float32(0))
    refused(graph(settings), "no state, and gives other results a hop at a time")


def test_a_model_of_integers_is_tried_at_its_own_scale(model, graph):
    body = "real = Cast<to = 1>(x) loud = Shrink<lambd = 9.0>(real) y = CumSum(loud, axis)"
    model("(int16[1,T] x) => (float[1,T] y)", body, axis=1)
    refused(graph("hop: 64, scale: 32768"), "no state, and gives other results")


def test_an_offline_model_whose_axes_are_all_free_is_refused_without_a_hop(model, graph):
    model("(float[?,?,?] x) => (float[?,?,?] y)", "y = CumSum(x, axis)", axis=2)
    refused(graph(""), "Say which with `layout`")
    refused(graph("layout: BCT"), "no state, and gives other results")


@pytest.mark.parametrize("settings", ["", "hop: 64"])
def test_a_model_of_single_steps_needs_no_state(settings, model, graph):
    """Its NaN for negative samples is the same however the signal is cut."""
    model("(float[1,1,T] x) => (float[1,1,T] y)", "y = Sqrt(x)")
    assert_close(graph(settings).process(abs(SOUND), 8000), abs(SOUND) ** 0.5)


@pytest.mark.parametrize("features", [1, 8])
def test_a_hop_that_would_lose_or_add_frames_is_refused(features, model, graph):
    filters = noise(features, 1, 40, seed=1)
    model("(float[1,1,T] x) => (float[1,?,?] y)", "y = Conv<strides = [16]>(x, f)", f=filters)
    for settings in ("hop: 40", "hop: 48", "hop: 10, context: 30"):
        refused(graph(settings, after=FEATURES), "further hop adds")
    padded = torch.tensor(np.pad(SOUND, ((0, 0), (24, 0))))[:, None]
    wanted = torch.conv1d(padded, torch.tensor(filters), stride=16).squeeze(1)
    assert_close(graph("hop: 16, context: 24", after=FEATURES).process(SOUND, 8000), wanted)


@pytest.mark.parametrize(("shape", "letters"), [([1, 64, 1], "BFT"), ([1, 64], "BF")])
def test_as_many_features_as_a_hop_has_steps_are_not_taken_for_time(shape, letters, model, graph):
    weights, signature = noise(64, 64, seed=1), f"(float[1,1,64] x) => (float{shape} y)"
    model(signature, "z = MatMul(x, weights) y = Reshape(z, shape)", weights=weights, shape=shape)
    refused(graph("hop: 64", after=FEATURES), "`out_layout`")
    y = graph(f"hop: 64, out_layout: {letters}", after=FEATURES).process(SOUND, 8000)
    assert_close(y, (SOUND.reshape(2, -1, 64) @ weights).swapaxes(1, 2))
    model(signature, "y = Reshape(x, shape)", shape=shape)
    assert_close(graph("hop: 64").process(SOUND, 8000), SOUND)


def test_a_video_model_may_change_the_order_of_axes_and_the_frame_rate(model, tmp_path):
    def filmed(settings=""):
        nodes = f"in: {{type: video_in}}\nm: {{type: onnx, path: m.onnx{settings}}}"
        return load(tmp_path, nodes + "\nout: {type: video_out}")

    frames = np.random.default_rng(0).integers(0, 256, (2, 6, 4, 3), np.uint8)
    model("(float[1,?,?,3] x) => (float[1,3,?,?] y)", "y = Transpose<perm = [0,3,1,2]>(x)")
    assert np.array_equal(filmed().process(frames, 30), frames)
    model("(float[1,3,?,?] x) => (float[2,3,?,?] y)", "y = Concat<axis = 0>(x, x)")
    with pytest.raises(hopline.HoplineError, match="`out_layout`"):
        filmed().process(frames, 30)
    assert np.array_equal(filmed(", out_layout: TCHW").process(frames, 30), frames.repeat(2, 0))
