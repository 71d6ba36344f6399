"""Each operator that the importer has, beside ONNX Runtime."""

import re

import numpy as np
import onnx
import pytest
import torch

from hopline.compiler.importers import load_model
from hopline.compiler.importers.onnx.registry import OPERATORS
from hopline.errors import HoplineError

from support.saved_models import onnx_from_text, run_onnx


def ints(name, *values):
    return f"{name} = Constant<value_ints = {list(values)}>()\n"


def scalar(name, value):
    return f"{name} = Constant<value_{type(value).__name__} = {value}>()\n"


def floats(name, *values):
    return f"{name} = Constant<value = float[{len(values)}] {{{', '.join(map(str, values))}}}>()\n"


def resize(attributes, *scales):
    return floats("s", *scales) + f'y = Resize<{attributes}>(x, "", s)', {"x": (1, 2, 5, 6)}


def recurrent(name, gates, attributes, outputs, directions=1, opset=21):
    shapes = {"x": (5, 2, 3), "w": (directions, 4 * gates, 3), "r": (directions, 4 * gates, 4)}
    shapes |= {"b": (directions, 8 * gates), "h": (directions, 2, 4)}
    return f'{outputs} = {name}<hidden_size = 4{attributes}>(x, w, r, b, "", h)', shapes, opset


X, XZ = {"x": (2, 3, 4)}, {"x": (2, 3, 4), "z": (3, 1)}
PICTURE = {"x": (1, 4, 6, 7)}
WHOLE = (
    scalar("k", 9.0)
    + "a = Mul(x, k)\n b = Mul(z, k)\n i = Cast<to = 7>(a)\n c = Exp(z)\n d = Ceil(c)\n j = Cast<to = 7>(d)\n"
)
TRUTHS = "p = Less(x, z)\n n = Neg(z)\n q = Less(n, x)\n"
UNARY = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid HardSwish Identity IsInf IsNaN
LeakyRelu Log LogSoftmax LpNormalization Mish Neg Reciprocal Relu Round Selu Shape Sigmoid Sign Sin Sinh Size Softmax Softplus Softsign Sqrt Tan Tanh
ThresholdedRelu Transpose Flatten GlobalAveragePool GlobalMaxPool Dropout NonZero Trilu"""
BINARY = "Add Sub Mul Div Pow Max Min Mean Sum PRelu Equal Greater GreaterOrEqual Less LessOrEqual CastLike"
REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"

# Each has the nodes, the shapes of its random inputs, and perhaps an opset. Names that begin with y are outputs.
CASES = [
    *((f"y = {name}(x)", X) for name in UNARY.split()),
    *((f"y = {name}(x, z)", XZ) for name in BINARY.split()),
    *((ints("a", 0, -1) + f"y = Reduce{name}<keepdims = 0>(x, a)", X) for name in REDUCTIONS.split()),
    *((WHOLE + f"y = {name}(i, j)", XZ) for name in ("Div", "Mod", "BitwiseAnd", "BitwiseOr", "BitwiseXor")),
    *((TRUTHS + f"y = {name}(p, q)", XZ) for name in ("And", "Or", "Xor")),
    (TRUTHS + "m = Not(p)\n y = Where(m, x, z)", XZ),
    (WHOLE + "y = BitwiseNot(i)\n y1 = Mod<fmod = 1>(a, c)", XZ),
    ("y = Swish<alpha = 0.5>(x)", X, 24),
    ("y = ReduceMean<axes = [1]>(x)\n y1 = ReduceMax(x)", X, 13),
    ("y = ArgMax<axis = 1>(x)\n y1 = ArgMin<axis = -1, keepdims = 0, select_last_index = 1>(x)", X),
    ("y = Softmax<axis = 1>(x)\n y1 = Clip<min = -0.5, max = 0.25>(x)", X, 9),
    (scalar("m", 0.25) + 'y = Clip(x, "", m)', X),
    (scalar("a", 1) + "y = CumSum(x, a)\n y1 = CumSum<exclusive = 1, reverse = 1>(x, a)", X),
    (floats("s", 0.1, 0.02, 0.3) + "y = QuantizeLinear(x, s)\n y1 = DequantizeLinear(y, s)", X),
    # Shapes
    (ints("s", 0, -1, 2) + "y = Reshape(x, s)", X),
    (ints("a", -1, 0) + "y = Unsqueeze(x, a)\n y1 = Squeeze(y, a)\n y2 = Squeeze(y)", X),
    ("y = Unsqueeze<axes = [1]>(x)\n y1, y2 = Split<axis = 2, split = [1, 3]>(x)", X, 11),
    ("y, y1 = Split<axis = 1, num_outputs = 2>(x)\n y2 = Concat<axis = 1>(y1, y)", X),
    (ints("s", 2, 1, 5) + "y = Expand(z, s)\n y1 = Tile(x, s)\n y2 = ConstantOfShape<value = int32[1] {7}>(s)", XZ),
    (scalar("a", 7) + scalar("b", -2) + scalar("c", -3) + "y = Range(a, b, c)\n y1 = EyeLike<k = -1>(z)", XZ),
    *((ints("p", 1, 0, 2, 0, 2, 1) + f'y = Pad<mode = "{mode}">(x, p)', X) for mode in ("constant", "reflect", "edge", "wrap")),
    (ints("p", 2, -1) + ints("a", -1) + scalar("v", 3.0) + "y = Pad(x, p, v, a)", X),
    ("y = Pad<pads = [0, 0, 2, 0, 0, 1], value = 2.0>(x)\n y1 = Slice<starts = [1], ends = [-1], axes = [2]>(x)", X, 9),
    ('y = DepthToSpace<blocksize = 2>(x)\n y1 = DepthToSpace<blocksize = 2, mode = "CRD">(x)\n y2 = SpaceToDepth<blocksize = 2>(x)', {"x": (1, 8, 4, 6)}),
    # Indexing
    (ints("s", -1, 1) + ints("e", -(2**63) + 1, 99) + ints("a", 2, 1) + ints("t", -2, 2) + "y = Slice(x, s, e, a, t)", X),
    *((ints("i", *index) + "y = Gather<axis = 2>(x, i)", X) for index in ([0, 2], [1, 2], [3, 0, 0], [1, 1, 1, 2, 2, 3], [0, 1, 1, 2, 2, 3, 3, 3], [0, 3, 3], [-2, -1])),
    ("i = Constant<value = int64[2, 2] {1, 3, 2, 4}>()\n y = Gather<axis = 2>(x, i)", PICTURE),
    (scalar("i", -1) + "y = Gather<axis = 1>(x, i)", X),
    ("i = ArgMax<axis = 1>(x)\n y = GatherElements<axis = 1>(x, i)\n y1 = ScatterElements<axis = 1, reduction = \"add\">(x, i, y)", X),
    ("i = ArgMin<axis = 1>(x)\n u = ReduceMax<axes = [1]>(x)\n y = Scatter<axis = 1>(x, i, u)", X, 9),
    ("i = Constant<value = int64[2, 2] {1, 2, 0, -1}>()\n y = GatherND(x, i)\n y1 = GatherND<batch_dims = 1>(x, i)\n y2 = ScatterND(x, i, u)", X | {"u": (2, 4)}),
    ("i = Constant<value = int64[2, 2, 2] {0, 0, 0, 2, 1, 0, 1, 2}>()\n y = ScatterND(x, i, u)", X | {"u": (2, 2, 4)}),
    (ints("k", 2) + "r = Round(x)\n y, y1 = TopK(r, k)\n" + scalar("d", 4) + floats("v", -1.0, 3.0) + "y2 = OneHot<axis = 1>(y1, d, v)", X),
    ("k = Constant<value = bool[3] {1, 0, 1}>()\n y = Compress<axis = 1>(x, k)", X),
    # Layers
    *(
        (f"y = Conv<group = 2, {attributes}>(x, w, b)", PICTURE | {"w": (6, 2, 3, 2), "b": (6,)})
        for attributes in (
            "pads = [1, 2, 1, 2], dilations = [1, 2]",
            "pads = [2, 0, 0, 1], strides = [2, 1]",
            'auto_pad = "SAME_UPPER", strides = [2, 3]',
            'auto_pad = "SAME_LOWER"',
        )
    ),
    *(
        (f"y = ConvTranspose<strides = [2, 2], {attributes}>(x, w)", PICTURE | {"w": (4, 2, 3, 4)})
        for attributes in (
            "pads = [1, 0, 0, 2], output_padding = [1, 0]",
            "group = 2, dilations = [2, 1]",
            'auto_pad = "SAME_UPPER"',
            "output_shape = [12, 15]",
        )
    ),
    *(
        (f"y = {name}<kernel_shape = [3, 2], strides = [2, 2], {attributes}>(x)", PICTURE)
        for name in ("MaxPool", "AveragePool")
        for attributes in ("pads = [1, 0, 1, 0], ceil_mode = 1", "pads = [2, 0, 0, 1]", 'auto_pad = "SAME_UPPER"')
    ),
    ("y = AveragePool<kernel_shape = [3], pads = [2, 0], count_include_pad = 1>(x)", X),
    ("v = Exp(s)\n y = BatchNormalization(x, s, b, b, v)\n y1 = InstanceNormalization(x, s, b)", X | {"s": (3,), "b": (3,)}),
    ("y = GroupNormalization<num_groups = 2>(x, s, b)", PICTURE | {"s": (4,), "b": (4,)}),
    ("y = LayerNormalization<axis = 1>(x, s, s)\n y1 = RMSNormalization<axis = 1>(x, s)", X | {"s": (3, 4)}, 23),
    ("y = Gemm<transB = 1, alpha = 0.5, beta = 2.0>(a, b, c)\n y1 = MatMul(c, b)", {"a": (2, 3), "b": (4, 3), "c": (4,)}),
    ('y = Einsum<equation = "bij,bkj->bik">(x, x)', X),
    ("y = Attention<is_causal = 1, q_num_heads = 4, kv_num_heads = 2>(q, k, k)", {"q": (1, 5, 8), "k": (1, 5, 4)}, 23),
    *((f"y = RotaryEmbedding<interleaved = {n}>(x, c, s)", {"x": (1, 2, 5, 4), "c": (1, 5, 2), "s": (1, 5, 2)}, 23) for n in (0, 1)),
    ('y = GridSample<padding_mode = "border">(x, g)', PICTURE | {"g": (1, 3, 3, 2)}),
    recurrent("LSTM", 4, ', direction = "bidirectional"', "y, y1, y2", 2),
    recurrent("LSTM", 4, ', direction = "reverse"', "y, y1", opset=7),
    recurrent("GRU", 3, ", linear_before_reset = 1", "y, y1"),
    recurrent("GRU", 3, ', direction = "bidirectional"', "y, y1", 2),
    recurrent("RNN", 1, ', activations = ["Relu"]', "y, y1"),
    *(
        resize(f'mode = "{mode}", coordinate_transformation_mode = "{alignment}"', 1.0, 1.0, *scales)
        for mode in ("nearest", "linear", "cubic")
        for alignment in ("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel")
        for scales in ((2.0, 3.0), (1.5, 0.5))
    ),
    (ints("s", 1, 2, 7, 4) + 'y = Resize<nearest_mode = "floor">(x, "", "", s)', {"x": (1, 2, 5, 6)}),
    (floats("s", 1.0, 1.0, 2.0, 1.5) + 'y = Upsample(x, s)\n y1 = Upsample<mode = "linear">(x, s)', PICTURE, 9),
    # Signals
    ("y = DFT<onesided = 1>(x)\n y1 = DFT(x)\n y2 = DFT<inverse = 1>(y1)", {"x": (2, 8, 1)}),
    (scalar("h", 3) + scalar("n", 8) + "w = HannWindow(n)\n y = STFT(x, h, w)", {"x": (2, 20, 1)}),
    (scalar("n", 8) + "y = HammingWindow(n)\n y1 = BlackmanWindow<periodic = 0>(n)", X),
    (ints("i", 1, 11) + ints("b", 1, 5) + "y = Col2Im<strides = [1, 2]>(x, i, b)", {"x": (2, 10, 4)}),
    # Control flow
    (
        """m = ReduceSum(x)\n zero = Sub(m, m)\n p = Less(m, zero)
        y = If<then_branch = a () => (float[] t) {t = Add(x, z)}, else_branch = b () => (float[] e) {e = Mul(x, z)}>(p)""",
        XZ,
    ),
    (
        scalar("n", 3) + """y, y1 = Loop<body = g (int64 i, bool go, float[] h) => (bool on, float[] next, float[] out) {
        on = Identity(go)\n row = Gather<axis = 1>(x, i)\n next = Add(h, row)\n out = Tanh(next)}>(n, "", s)""",
        X | {"s": (2, 4)},
    ),
    (
        """y, y1 = Scan<num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [2], scan_input_directions = [1],
        body = g (float[] h, float[] row) => (float[] next, float[] out) {next = Mul(h, row)\n out = Tanh(next)}>(s, x)""",
        X | {"s": (2, 4)},
    ),
    (
        scalar("i", -1) + """s = SplitToSequence<axis = 1, keepdims = 0>(x)\n y = SequenceAt(s, i)\n y1 = SequenceLength(s)
        e = SequenceEmpty()\n f = SequenceInsert(e, y)\n g = SequenceConstruct(x, x)
        y2 = ConcatFromSequence<axis = 1, new_axis = 1>(f)\n y3 = ConcatFromSequence<axis = 0>(g)""",
        X,
    ),
]  # fmt: skip
NOISES = {
    "RandomNormal<shape = [200, 200], mean = 1.0, scale = 2.0>()": (1, 2),
    "RandomNormalLike(x)": (0, 1),
    "RandomUniform<shape = [200, 200], low = 2.0, high = 8.0>()": (5, 3**0.5),
    "RandomUniformLike(x)": (0.5, 12**-0.5),
}


def operators_in(text):
    return [name for name in re.findall(r"= (\w+)[<(]", text) if name != "Constant"]


@pytest.mark.parametrize("case", CASES, ids=lambda case: operators_in(case[0])[-1])
def test_an_operator_gives_what_onnx_runtime_gives(case, tmp_path):
    path = onnx_from_text(tmp_path / "model.onnx", *case)
    inputs = [torch.randn(shape) for shape in case[1].values()]
    found = load_model(path)(*inputs)
    found = found if isinstance(found, tuple) else (found,)
    for ours, theirs in zip(found, run_onnx(path, *inputs), strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs, rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize("node", NOISES)
def test_noise_has_its_mean_and_spread_and_is_drawn_anew(node, tmp_path):
    model = load_model(onnx_from_text(tmp_path / "model.onnx", f"y = {node}", {"x": (200, 200)}))
    first, second = model(torch.zeros(200, 200)), model(torch.zeros(200, 200))
    assert (first.mean(), first.std()) == pytest.approx(NOISES[node], abs=0.05)
    assert not torch.equal(first, second)


def test_every_operator_has_a_case():
    texts = [case[0] for case in CASES] + [f"y = {node}" for node in NOISES]
    assert {name for text in texts for name in operators_in(text)} == set(OPERATORS) - {"Constant"}


def test_all_that_it_lacks_is_named_at_once(tmp_path):
    nodes = "a = Det(x)\n b = com.microsoft.QuickGelu(a)\n y = Relu<slope = 2.0>(b)"
    path = onnx_from_text(tmp_path / "model.onnx", nodes, X)
    with pytest.raises(
        HoplineError, match=r"import: Det, Relu with slope, com\.microsoft\.QuickGelu"
    ):
        load_model(path)


def test_a_form_that_it_lacks_is_named_too(tmp_path):
    nodes, shapes, _ = recurrent("RNN", 1, ', activations = ["Softsign"]', "y")
    model = load_model(onnx_from_text(tmp_path / "model.onnx", nodes, shapes))
    with pytest.raises(HoplineError, match=r"'#1 RNN y'.*RNN with the activations \['Softsign'\]"):
        model(*map(torch.randn, shapes.values()))


def test_a_files_own_functions_are_expanded(tmp_path):
    text = """<ir_version: 9, opset_import: ["" : 18, "own" : 1]> g (float[3] x) => (float[3] y) {y = own.Twice(x)}
    <opset_import: ["" : 18], domain: "own"> Twice (a) => (b) {b = Add(a, a)}"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    assert load_model(tmp_path / "model.onnx")(torch.arange(3.0)).tolist() == [0, 2, 4]
