"""The onnx node gives what the model means, or says which parameter it needs."""

import importlib.util
import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper, parser

import hopline
from hopline.tools.commands.demo import CLIP
from hopline.tools.recordings import read_mono

from support.graphs import graph_file, load, noise, streamed
from support.programs import hopline_command
from support.streams import assert_close

SOUND = noise(2, 1024)
STFT = "s: {type: stft, window: 14, hop: 4}\n"  # 8 bins
MAGNITUDES = STFT + "a: {type: magnitude}\n"
FEATURES = "\nout: {type: features_out}"


@pytest.fixture
def model(tmp_path):
    """Saves a model in ONNX's text form. Each keyword is a constant."""

    def save(signature, body, **constants):
        header = '<ir_version: 9, opset_import: ["": 18]>'
        parsed = parser.parse_model(f"{header} g {signature} {{ {body} }}")
        for name, value in constants.items():
            parsed.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        onnx.save(parsed, tmp_path / "m.onnx")

    return save


@pytest.fixture
def graph(tmp_path):
    return lambda settings, before="", after="": load(
        tmp_path, f"{before}m: {{type: onnx, path: m.onnx, {settings}}}{after}"
    )


def refused(graph, message):
    with pytest.raises(hopline.HoplineError, match=message):
        graph.plan(8000, 2)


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


def two_states(model, h, c, next_h, next_c, signal_last=False):
    """Adds the hop before, and twice the one before that. Its outputs are in the other order."""
    inputs, outputs = ["x", f'"{h}"', f'"{c}"'], ["y", f'"{next_c}"', f'"{next_h}"']
    inputs, outputs = (
        ", ".join(f"float[1,8] {name}" for name in (names[::-1] if signal_last else names))
        for names in (inputs, outputs)
    )
    model(
        f"({inputs}) => ({outputs})",
        f'y = Sum(x, "{h}", "{c}", "{c}") "{next_h}" = Identity(x) "{next_c}" = Identity("{h}")',
    )
    padded = np.pad(SOUND, ((0, 0), (16, 0)))
    return SOUND + padded[:, 8:-8] + 2 * padded[:, :-16]


@pytest.mark.parametrize(
    "names",
    [
        "h_in c_in h_out c_out",
        "h0 c0 hn cn",
        "hiddenIn cellIn hiddenOut cellOut",
        "in_cache0 in_cache1 out_cache0 out_cache1",
        "cached_1 cached_10 new_cached_1 new_cached_10",
        "r1i r2i r1o r2o",
        "past_key_values.0.key past_key_values.0.value present.0.key present.0.value",
    ],
)
def test_state_pairs_up_by_name(names, model, graph):
    wanted = two_states(model, *names.split())
    assert_close(streamed(graph("hop: 8"), SOUND, 8000), wanted)


def test_the_signal_need_not_come_first(model, graph):
    wanted = two_states(model, "h_in", "c_in", "h_out", "c_out", signal_last=True)
    assert_close(graph("hop: 8").process(SOUND, 8000), wanted)


@pytest.mark.parametrize(
    "names",
    [
        "a b p q",
        "input_1 input_2 output_2 output_1",
        "s_1 s_2 new_s_0 new_s_1",
        "h0 h1 h1Out h2Out",
    ],
)
def test_state_that_only_its_order_would_pair_is_refused(names, model, graph):
    h, c, next_h, next_c = names.split()
    wanted = two_states(model, h, c, next_h, next_c)
    refused(graph("hop: 8"), "nothing tells whether its input.*\nAdd  state:")
    y = graph(f"hop: 8, state: {{{h}: {next_h}, {c}: {next_c}}}").process(SOUND, 8000)
    assert_close(y, wanted)


@pytest.mark.parametrize(
    ("form", "taken", "given"),
    [
        ("float[1]", "gain", "vad"),
        ("float[1]", "input_2", "output_2"),
        ("float[1,8]", "speaker", "embedding"),
        ("int64[1]", "length", "encoded_lengths"),
        ("int64[1]", "input_lengths", "output_lengths"),
    ],
)
def test_a_setting_is_not_taken_for_state(form, taken, given, model, graph):
    model(
        f"(float[1,8] audio, {form} {taken}) => (float[1,8] enhanced, {form} {given})",
        f"k = Cast<to = 1>({taken}) enhanced = Mul(audio, k) {given} = Neg({taken})",
    )
    refused(graph("hop: 8"), f"constants: {{{taken}: VALUE}}")
    assert_close(graph(f"hop: 8, constants: {{{taken}: 2}}").process(SOUND, 8000), 2 * SOUND)


@pytest.mark.parametrize("order", [1, -1])
def test_the_state_of_a_keras_export_pairs_up_by_shape(order, model, graph):
    """DTLN has such names."""
    inputs = ["float[1,1,8] input_4", "float[1,2,4,2] input_5"][::order]
    outputs = ["float[1,1,8] conv1d_3", "float[1,2,4,2] tf_op_layer_stack_5"][::order]
    model(
        f"({', '.join(inputs)}) => ({', '.join(outputs)})",
        "count = ReduceMean<keepdims = 0>(input_5) conv1d_3 = Add(input_4, count)"
        " tf_op_layer_stack_5 = Add(input_5, one)",
        one=np.float32(1),
    )
    assert_close(graph("hop: 8").process(SOUND, 8000), SOUND + np.arange(1024) // 8)


def one_state(model, names, input_order=1, output_order=1):
    """Adds twice the hop before."""
    x, tail, y, next_tail = names.split()
    inputs = ", ".join(f"float[1,8] {name}" for name in [x, tail][::input_order])
    outputs = ", ".join(f"float[1,8] {name}" for name in [y, next_tail][::output_order])
    model(
        f"({inputs}) => ({outputs})", f"{y} = Sum({x}, {tail}, {tail}) {next_tail} = Identity({x})"
    )
    return SOUND + 2 * np.pad(SOUND, ((0, 0), (8, 0)))[:, :-8]


@pytest.mark.parametrize("orders", [(1, 1), (1, -1), (-1, 1), (-1, -1)])
@pytest.mark.parametrize(
    "names",
    [
        "input overlap_in output overlap_out",
        "mic rest_in clean rest_out",
        "audio_in rest_in audio_out rest_out",
        "audio prev_audio audio_out next_audio",
    ],
)
def test_names_tell_the_signal_from_state_of_its_shape(names, orders, model, graph):
    wanted = one_state(model, names, *orders)
    assert_close(graph("hop: 8").process(SOUND, 8000), wanted)


def test_a_signal_that_only_its_order_would_tell_is_refused(model, graph):
    wanted = one_state(model, "aIn bIn aOut bOut", -1, -1)
    refused(graph("hop: 8"), "which of its inputs is the signal.*\nAdd  input:")
    assert_close(graph("hop: 8, input: aIn").process(SOUND, 8000), wanted)
    model("(float[1,8] x) => (float[1,8] a, float[1,8] b)", "a = Abs(x) b = Neg(x)")
    refused(graph("hop: 8"), "which of its outputs is the signal.*\nAdd  output:")
    assert_close(graph("hop: 8, output: b").process(SOUND, 8000), -SOUND)


@pytest.mark.parametrize(("element", "value"), [("int64", 0.5), ("int16", 48000), ("bool", 2)])
def test_a_value_that_its_input_cannot_hold_is_refused(element, value, model, graph):
    model(f"(float[1,8] x, {element}[1] g) => (float[1,8] y)", "k = Cast<to = 1>(g) y = Mul(x, k)")
    refused(graph(f"hop: 8, constants: {{g: {value}}}"), f"'g' .* takes {element}")
    assert_close(graph("hop: 8, constants: {g: 1.0}").process(SOUND, 8000), SOUND)


@pytest.mark.parametrize(
    "keep",
    [
        "next = Slice(both, minus_three, end, axis)",
        "n = Shape<start = 1>(past) from = Neg(n) next = Slice(both, from, end, axis)",
    ],
)
def test_state_of_a_free_size_must_be_given_one(keep, model, graph):
    model(
        "(float[1,8] x, float[1,kept] past) => (float[1,8] y, float[1,?] next)",
        f"both = Concat<axis = 1>(past, x) y = Slice(both, start, eight, axis) {keep}",
        minus_three=[-3],
        end=[99],
        axis=[1],
        start=[0],
        eight=[8],
    )
    refused(graph("hop: 8"), r"'past' \[1, kept\] free.*\nAdd  shapes: {past: \[1, SIZE\]}")
    y = graph("hop: 8, delay: 3, shapes: {past: [1, 3]}").process(SOUND, 8000)
    assert_close(y, SOUND)


def test_a_cache_may_start_empty(model, graph):
    model(
        "(float[1,1] x, float[1,N] past) => (float[1,1] y, float[1,M] present)",
        "present = Concat<axis = 1>(past, x) y = ReduceMean(present, axis)",
        axis=[1],
    )
    refused(graph("hop: 1"), r"comes back as \[1, 2\]")
    means = SOUND[:, :50].cumsum(-1) / np.arange(1, 51)
    assert_close(graph("shapes: {past: [1, 0]}").process(SOUND[:, :50], 8000), means)


@pytest.mark.parametrize(("element", "scale"), [("double", 1), ("int16", 32768)])
def test_the_signal_goes_in_as_the_model_s_type(element, scale, model, graph):
    model(f"({element}[1,8] x) => ({element}[1,8] y)", "y = Identity(x)")
    y = graph(f"hop: 8, scale: {scale}").process(SOUND, 8000)
    np.testing.assert_allclose(y, SOUND, atol=2**-16)
    if scale > 1:
        refused(graph("hop: 8"), "takes int16.*\nSet `scale`")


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


def test_a_graph_reads_its_model_once_and_a_new_graph_reads_it_again(model, graph):
    model("(float[1,8] x) => (float[1,8] y)", "y = Identity(x)")
    with graph("hop: 8").open(8000, 2) as stream:
        model("(float[1,8] x) => (float[1,8] y)", "y = Neg(x)")
        assert_close(stream.push(SOUND), SOUND)
        state = stream.save_state()
    assert_close(graph("hop: 8").process(SOUND, 8000), -SOUND)
    with (
        graph("hop: 8").open(8000, 2) as stream,
        pytest.raises(hopline.HoplineError, match="other weights"),
    ):
        stream.load_state(state)


# Gives its input three steps late, times a gain that is state too. Its cache starts too long.
LAGGING = """
<ir_version: 9, opset_import: ["": 18]>
lagging (float[1, 8] x, float[1, N] cache, float[1] gain) => (float[1, 8] y, float[1, M] next, float[1] same) {
    three = Constant<value_ints = [-3]>()
    eleven = Constant<value_ints = [-11]>()
    end = Constant<value_ints = [99]>()
    axis = Constant<value_ints = [1]>()
    both = Concat<axis = 1>(cache, x)
    late = Slice(both, eleven, three, axis)
    rounded = Round(late)
    y = Mul(rounded, gain)
    next = Slice(both, three, end, axis)
    same = Identity(gain)
}
"""


def test_an_onnx_model_with_delay_scale_and_state_that_changes_shape(tmp_path):
    onnx.save(parser.parse_model(LAGGING), tmp_path / "m.onnx")
    np.save(tmp_path / "cache.npy", np.zeros((1, 20), "f"))
    node = "m: {type: onnx, path: m.onnx, hop: 8, delay: 3, scale: 32768, initial: {gain: 0.5, cache: cache.npy}%s}"
    graph, x = load(tmp_path, node % ""), noise(2, 1003)
    assert_close(streamed(graph, x, 8000), x / 2)
    assert graph.plan(8000)["latency_ms"]["algorithmic"] == 11 / 8
    with graph.open(8000, 2) as first, graph.open(8000, 2) as second:
        first.push(x[:, :77])
        second.load_state(first.save_state())
        assert np.array_equal(first.push(x[:, 77:]), second.push(x[:, 77:]))
    with pytest.raises(hopline.HoplineError, match="Did you mean 'cache'"):
        load(tmp_path, node % ", state: {cach: next}").plan()
    if not torch.cuda.is_available():
        with pytest.raises(
            hopline.HoplineError,
            match=r"could not load its cuda provider|needs ONNX Runtime's GPU build",
        ):
            load(tmp_path, node % ", provider: cuda").plan()


def test_silero_vad_matches_its_own_package(tmp_path):
    if not importlib.util.find_spec("silero_vad"):
        pytest.skip("needs silero-vad")
    import silero_vad

    path, x = Path(silero_vad.__file__).parent / "data" / "silero_vad.onnx", read_mono(CLIP, 16000)
    nodes = f"""
        vad: {{type: onnx, path: '{path}', rate: 16000, hop: 512, context: 64, constants: {{sr: 16000}}}}
        speech: {{type: features_out}}
    """
    wanted = silero_vad.load_silero_vad(onnx=True).audio_forward(torch.tensor(x), 16000)[0]
    assert wanted.min() < 0.1 and wanted.max() > 0.9
    assert_close(streamed(load(tmp_path, nodes), x, 16000), wanted)


@pytest.mark.parametrize(
    ("nodes", "channels"),
    [
        (STFT + "g: {type: gain, db: -20}\ni: {type: istft}", 1),
        (STFT + FEATURES, 1),
        (MAGNITUDES + FEATURES, 2),
        ("l: {type: compressor}", 2),
    ],
)
def test_an_export_describes_itself(nodes, channels, graph, tmp_path):
    source = graph_file(tmp_path, nodes, "source.yaml")
    hopline_command(
        "export", source, "-o", tmp_path / "m.onnx", "--rate", "8k", "--channels", channels
    )
    x, sink = 5 * SOUND[:, :999], FEATURES if FEATURES in nodes else ""
    wanted = hopline.load(source).process(x, 8000)
    assert_close(streamed(graph("", after=sink), x, 8000), wanted)
    with pytest.raises(hopline.HoplineError, match="exported for 8000 Hz, but gets 16000 Hz"):
        graph("", after=sink).plan(16000, 2)
    if not sink:
        about = json.loads(onnx.load(tmp_path / "m.onnx").metadata_props[0].value)
        hop, delay = about["inputs"][0]["hop"], about["outputs"][0]["delay"]
        assert_close(graph(f"hop: {hop}, delay: {delay}").process(x, 8000), wanted)
