"""Small models of the kinds that people export, and the means to save them."""

import re
import warnings

import onnx
import onnxruntime
import torch
import torch.nn.functional as F
from torch import nn

from support.streams import Net

LENGTH = 48  # of the example that they are exported with


def _vocoder(first, up, dilated, norm, x):
    y = up(F.leaky_relu(first(x), 0.1))
    gate, value = dilated(F.pad(y, (4, 0))).chunk(2, 1)
    return norm(y + gate.sigmoid() * value.tanh())


def _unet(down, act, up, x):
    y = F.max_pool1d(act(down(F.pad(x, (3, 6), "reflect"))), 2)
    y = up(F.interpolate(F.interpolate(y, scale_factor=2.0), scale_factor=2.0, mode="linear"))
    return x + F.elu(y)[..., : x.shape[-1]]


def _recurrent(lstm, gru, norm, x):
    return F.gelu(norm(gru(lstm(x.transpose(1, 2))[0])[0])).transpose(1, 2)


def _dual_path(conv, across, along, x):
    y = conv(F.pad(x.transpose(1, 2)[:, None], (1, 1, 1, 0))).permute(0, 2, 3, 1)
    batch, steps, bins, channels = y.shape
    y = across(y.reshape(batch * steps, bins, channels))[0].reshape(batch, steps, bins, channels)
    y = along(y.transpose(1, 2).reshape(batch * bins, steps, channels))[0]
    return y.reshape(batch, bins, steps, channels).transpose(2, 3).reshape(batch, -1, steps)


def _attention(project, x):
    steps = x.shape[-1]
    query, key, value = (
        y.view(1, steps, 2, 3).transpose(1, 2) for y in project(x.transpose(1, 2)).chunk(3, -1)
    )
    gap = torch.arange(steps)[:, None] - torch.arange(steps)
    mixed = F.scaled_dot_product_attention(query, key, value, (gap >= 0) & (gap < 5))
    return mixed.transpose(1, 2).reshape(1, steps, 6).transpose(1, 2)


def _spectrum(x):
    pairs = torch.stft(x[0], 8, 4, window=torch.ones(8), center=False, return_complex=False)
    return pairs.square().sum(-1).add(1e-3).log()


def _written_in_place(x):
    y = torch.zeros_like(x)
    y[:, :2, 1:] = x[:, 2:, :-1]
    y[:, 2:] = x[:, :2].cumsum(-1)
    return y


def _video(conv, squeeze, x):
    y = conv(F.pad(x.reshape(1, 1, 2, 2, -1).permute(0, 1, 4, 2, 3), (1, 1, 1, 1, 2, 0)))
    frames = y[0].transpose(0, 1)
    frames = frames * F.hardsigmoid(squeeze(F.adaptive_avg_pool2d(frames, 1)))
    frames = F.interpolate(
        F.pixel_shuffle(F.hardswish(frames), 2), scale_factor=1.5, mode="bilinear"
    )
    return F.avg_pool2d(frames, 2).flatten(1).T


# Each takes (1, 4, time), and has time last in its output too.
MODELS = {
    "vocoder": lambda: Net(
        _vocoder,
        nn.Conv1d(4, 6, 5, padding=2),
        nn.ConvTranspose1d(6, 3, 8, 4, 2),
        nn.Conv1d(3, 6, 3, dilation=2),
        nn.BatchNorm1d(3),
    ),
    "unet": lambda: Net(_unet, nn.Conv1d(4, 6, 7, 2, groups=2), nn.PReLU(6), nn.Conv1d(6, 4, 1)),
    "recurrent": lambda: Net(
        _recurrent,
        nn.LSTM(4, 5, 2, batch_first=True),
        nn.GRU(5, 6, batch_first=True),
        nn.LayerNorm(6),
    ),
    "dual path": lambda: Net(
        _dual_path,
        nn.Conv2d(1, 6, (2, 3)),
        nn.GRU(6, 3, batch_first=True, bidirectional=True),
        nn.LSTM(6, 6, batch_first=True),
    ),
    "attention": lambda: Net(_attention, nn.Linear(4, 18)),
    "spectrum": lambda: Net(_spectrum),
    "frames": lambda: Net(lambda x: x.unfold(2, 6, 3).amax(3)),
    "written in place": lambda: Net(_written_in_place),
    "video": lambda: Net(_video, nn.Conv3d(1, 4, 3), nn.Conv2d(4, 4, 1)),
}


def made(name):
    torch.manual_seed(0)
    return MODELS[name]().eval()


def signal(steps=LENGTH):
    return torch.randn(1, 4, steps, generator=torch.Generator().manual_seed(steps))


def save_onnx(model, path, *, fixed=False, dynamo=False, opset=17, **options):
    if not fixed and dynamo:
        options["dynamic_shapes"] = (({2: torch.export.Dim.DYNAMIC},),)
    elif not fixed:
        options["dynamic_axes"] = {"x": {2: "time"}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model,
            (signal(),),
            path,
            input_names=["x"],
            dynamo=dynamo,
            opset_version=opset,
            verbose=False,
            **options,
        )
    return path


def run_onnx(path, *inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    feeds = {each.name: x.numpy() for each, x in zip(session.get_inputs(), inputs, strict=True)}
    return session.run(None, feeds)


def run_onnx_part(path, inputs, output, *tensors):
    """ONNX Runtime's output for the part of a file that onnx's own tool cuts out."""
    model = onnx.load(path)
    for name, x in zip(inputs, tensors, strict=True):
        model.graph.value_info.append(
            onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [None] * x.ndim)
        )
    part = onnx.utils.Extractor(model).extract_model(inputs, [output])
    return run_onnx(part.SerializeToString(), *tensors)[0]


PIPER_CUT = ["/Add_output_0", "/Cast_2_output_0"]  # the latent frames, and their mask


def piper_voice():
    from huggingface_hub import hf_hub_download

    return hf_hub_download(
        "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    )


def onnx_from_text(path, nodes, shapes, opset=21):
    """The inputs are floats of these shapes. The outputs are the tensors named y, y1, y2 and so on."""
    inputs = ", ".join(
        f"float[{', '.join(map(str, shape))}] {name}" for name, shape in shapes.items()
    )
    outputs = ", ".join(sorted(set(re.findall(r"\by\d?\b", nodes))))
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1]>'
    onnx.save(onnx.parser.parse_model(f"{header} g ({inputs}) => ({outputs}) {{{nodes}}}"), path)
    return path
