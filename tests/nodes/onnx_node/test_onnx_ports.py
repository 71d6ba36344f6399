"""The `onnx` node tells a model's signal from its state and its settings, or asks."""

import numpy as np
import pytest

from support.graphs import streamed
from support.onnx_node import SOUND, refused
from support.streams import assert_close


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
