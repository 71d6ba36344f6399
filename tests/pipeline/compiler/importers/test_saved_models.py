"""Models that come as files stream with the output of the model that was saved."""

import warnings

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hopline
from hopline.compiler.importers import as_module, load_model
from hopline.errors import HoplineError

from support.programs import hopline_command
from support.saved_models import (
    MODELS,
    PIPER_CUT,
    made,
    onnx_from_text,
    piper_voice,
    run_onnx,
    run_onnx_part,
    save_onnx,
    signal,
)
from support.streams import Net, assert_close, run_chunked

LONGER = signal(120)


def streamed(model, x=LONGER, **options):
    return run_chunked(hopline.streamify(model, signal(), **options), x)


def save_exported(model, path, **options):
    torch.export.save(torch.export.export(model, (signal(),), **options), path)
    return path


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize(
    ("name", "opset"),
    [("vocoder", 9), ("unet", 11), ("recurrent", 13), ("attention", 14), ("spectrum", 17), ("written in place", 18), ("video", 20)],
)  # fmt: skip
def test_onnx_from_the_torchscript_exporter(name, opset, tmp_path):
    path = save_onnx(made(name), tmp_path / "model.onnx", opset=opset)
    assert_close(streamed(path), run_onnx(path, LONGER)[0])


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "opset"),
    [("vocoder", 18), ("unet", 18), ("dual path", 18), ("attention", 18), ("attention", 23), ("spectrum", 20), ("frames", 21), ("written in place", 18), ("video", 20)],
)  # fmt: skip
def test_onnx_from_the_dynamo_exporter(name, opset, tmp_path):
    path = save_onnx(made(name), tmp_path / "model.onnx", opset=opset, dynamo=True)
    assert_close(streamed(path), run_onnx(path, LONGER)[0])


@pytest.mark.long
def test_an_lstm_whose_export_kept_its_length_in_spite_of_a_dynamic_axis(tmp_path):
    path = save_onnx(made("recurrent"), tmp_path / "model.onnx", dynamo=True, opset=18)
    assert_close(streamed(path), made("recurrent")(LONGER))


@pytest.mark.parametrize("name", ["unet", "dual path", "written in place", "video"])
def test_onnx_of_a_fixed_length_takes_others(name, tmp_path):
    model = load_model(save_onnx(made(name), tmp_path / "model.onnx", fixed=True))
    assert_close(model(LONGER), made(name)(LONGER))


@pytest.mark.long
@pytest.mark.parametrize("name", ["recurrent", "dual path", "frames", "written in place"])
def test_onnx_of_a_fixed_length_from_the_dynamo_exporter(name, tmp_path):
    path = save_onnx(made(name), tmp_path / "model.onnx", fixed=True, dynamo=True, opset=18)
    assert_close(streamed(path), made(name)(LONGER))


def test_a_length_that_cannot_be_freed_is_refused_with_a_remedy_that_works(tmp_path):
    model, path = made("attention"), tmp_path / "model.onnx"
    with pytest.raises(
        HoplineError, match=r"(?s)layer '#\d+ Add.*\(1, 4, 48\) only.*dynamic time axis"
    ):
        streamed(save_onnx(model, path, fixed=True))
    assert_close(streamed(save_onnx(model, path)), model(LONGER))


def test_a_gru_as_keras_exports_it(tmp_path):
    nodes = "y = GRU<hidden_size = 2>(x, w, r)"
    path = onnx_from_text(
        tmp_path / "model.onnx", nodes, {"x": ("time", 1, 4), "w": (1, 6, 4), "r": (1, 6, 2)}
    )
    x, weights = torch.randn(90, 1, 4), (torch.randn(1, 6, 4), torch.randn(1, 6, 2))
    stream = hopline.streamify(path, (x[:32], *weights), (0, None, None))
    assert_close(run_chunked(stream, x, 0, 0), run_onnx(path, x, *weights)[0])


def test_weights_in_another_file(tmp_path):
    path = save_onnx(made("vocoder"), tmp_path / "model.onnx")
    onnx.save(
        onnx.load(path), path, save_as_external_data=True, location="weights.bin", size_threshold=0
    )
    assert_close(load_model(path)(LONGER), made("vocoder")(LONGER))
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(HoplineError, match=r"keeps in another file.*weights\.bin"):
        load_model(path)


def test_weights_in_another_file_as_a_hubs_cache_links_them(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir(), snapshot.mkdir()
    path = save_onnx(made("vocoder"), snapshot / "model.onnx")
    onnx.save(
        onnx.load(path), path, save_as_external_data=True, location="weights.bin", size_threshold=0
    )
    for file, digest in ((path, "a1"), (snapshot / "weights.bin", "b2")):
        file.symlink_to(file.rename(blobs / digest))
    assert_close(load_model(path)(LONGER), made("vocoder")(LONGER))
    (blobs / "b2").symlink_to((blobs / "b2").rename(tmp_path / "elsewhere"))
    with pytest.raises(HoplineError, match="keeps in another file"):
        load_model(path)


def test_weights_are_read_only_from_the_files_own_folder(tmp_path):
    path = save_onnx(made("vocoder"), tmp_path / "model.onnx")
    onnx.save(
        onnx.load(path), path, save_as_external_data=True, location="weights.bin", size_threshold=0
    )
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = "../weights.bin"
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(HoplineError, match="keeps in another file"):
        load_model(tmp_path / "inner/model.onnx")


@pytest.fixture
def with_a_head(tmp_path):
    """Only the part from `frames` and `mask` to `y` can stream, or be imported."""
    nodes = """frames = Det(text)\n mask = Sigmoid(frames)\n a = Constant<value_int = 1>()
    total = CumSum(frames, a)\n y = Mul(total, mask)\n y1 = Hardmax(y)"""
    return onnx_from_text(tmp_path / "model.onnx", nodes, {"text": (1, "time", 2, 2)})


def test_a_part_is_cut_out_by_the_names_of_tensors(with_a_head):
    x = torch.randn(1, 99)
    stream = hopline.streamify(with_a_head, x[:, :32], inputs=["frames"], outputs="y")
    assert_close(run_chunked(stream, x), x.cumsum(1) * x.sigmoid())
    part = load_model(with_a_head, ["mask", "frames"], ["y", "total"])
    assert torch.equal(part(frames=x, mask=-x)[0], x.cumsum(1) * -x)


@pytest.mark.parametrize(
    ("inputs", "outputs", "message"),
    [
        (["frame"], ["y"], "no tensor named 'frame'.\nDid you mean 'frames'"),
        (["total"], ["y"], "after 'total' also reads 'mask'"),
        (["frames", "y1"], ["y"], "do not depend on 'y1'"),
        (["frames", "frames"], ["y"], "Name each tensor once"),
        (["frames"], None, "cannot import: Hardmax.\n"),
    ],
)
def test_a_cut_that_does_not_work_says_why(with_a_head, inputs, outputs, message):
    with pytest.raises(HoplineError, match=message):
        load_model(with_a_head, inputs, outputs)


@pytest.mark.parametrize(
    ("example", "message"),
    [
        (torch.randn(64), "has 2 axes, but was given 1"),
        ((torch.randn(1, 64),) * 2, "inputs are 'frames'"),
    ],
)
def test_an_example_that_does_not_fit_the_file(with_a_head, example, message):
    with pytest.raises(HoplineError, match=message):
        hopline.streamify(with_a_head, example, inputs="frames", outputs="y")


@pytest.mark.long
def test_pipers_flow_and_decoder():
    path, frames, mask = piper_voice(), torch.randn(1, 192, 83), torch.ones(1, 1, 83)
    stream = hopline.streamify(path, (frames[..., :32], mask[..., :32]), inputs=PIPER_CUT)
    parts = [stream(*chunks) for chunks in zip(frames.split(7, -1), mask.split(7, -1), strict=True)]
    assert_close(
        torch.cat([*parts, stream.flush()], -1),
        run_onnx_part(path, PIPER_CUT, "output", frames, mask),
    )


@pytest.mark.parametrize("name", MODELS)
def test_an_export_of_a_fixed_length_takes_others(name):
    model = as_module(torch.export.export(made(name), (signal(),)))
    assert_close(model(LONGER), made(name)(LONGER))


@pytest.mark.parametrize(
    "shapes", [None, (({2: torch.export.Dim.DYNAMIC},),)], ids=["fixed", "dynamic"]
)
def test_a_pt2_file(shapes, tmp_path):
    path = save_exported(made("attention"), tmp_path / "model.pt2", dynamic_shapes=shapes)
    assert_close(streamed(str(path)), made("attention")(LONGER))


class Awkward(nn.Module):
    """It has as many channels as the example has steps, a keyword, a flag and a dict of results."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(4, 48, 3, padding=2)

    def forward(self, x, *, gain, doubled=False):
        batch, _, steps = x.shape
        y = self.conv(x)[..., :steps].view(batch, 4, 12, steps).sum(1)
        with torch.no_grad():
            pairs = F.glu(y, 1).view(batch, 6, steps // 2, 2).amax(-1)
        return {"pairs": pairs * gain * (1 + doubled)}


def test_the_module_of_an_export_keeps_its_arguments_and_results():
    model, example = Awkward(), {"x": signal(), "gain": torch.tensor(0.5), "doubled": True}
    module = torch.export.export(model, (), example).module()
    stream = hopline.streamify(module, example, {"x": -1})
    found = torch.cat([stream(x=LONGER)["pairs"], stream.flush()["pairs"]], -1)
    assert_close(found, model(LONGER, gain=0.5, doubled=True)["pairs"])
    with pytest.raises(HoplineError, match="exported with doubled=True"):
        hopline.streamify(module, example | {"doubled": False}, {"x": -1})


def test_a_dynamic_exports_module_is_left_as_it_is_so_that_its_saved_state_loads():
    shapes = (({2: torch.export.Dim.DYNAMIC},),)
    module = torch.export.export(made("vocoder"), (signal(),), dynamic_shapes=shapes).module()
    assert as_module(module) is module
    assert_close(streamed(module), made("vocoder")(LONGER))


def test_channels_that_match_the_exported_length_by_chance_are_left_alone():
    model = Net(lambda conv, x: conv(x)[:, :48], nn.Conv1d(4, 96, 1))
    exported = as_module(torch.export.export(model, (signal(),)))
    for x in (signal(60), LONGER):
        assert_close(exported(x), model(x))


def test_an_export_for_one_channel_takes_a_batch():
    x = torch.randn(3, 4, 120)
    assert_close(
        as_module(torch.export.export(made("dual path"), (signal(),)))(x), made("dual path")(x)
    )


@pytest.mark.parametrize("how", ["traced", "scripted in half precision"])
def test_torchscript(how, tmp_path):
    model = nn.Sequential(
        nn.Conv1d(4, 6, 3, padding=1), nn.BatchNorm1d(6), nn.ReLU(), nn.ConvTranspose1d(6, 2, 4, 2)
    )
    with warnings.catch_warnings(action="ignore"):
        script = (
            torch.jit.trace(model.eval(), signal())
            if how == "traced"
            else torch.jit.script(model.half())
        )
        script.save(tmp_path / "model.ts")
    assert_close(streamed(tmp_path / "model.ts"), model.float().eval()(LONGER))


def test_files_that_hold_no_model(tmp_path):
    torch.save(nn.Linear(2, 2).state_dict(), tmp_path / "weights.pt")
    (tmp_path / "pointer.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")
    (tmp_path / "empty.onnx").touch()
    with warnings.catch_warnings(action="ignore"):
        torch.jit.script(nn.ReLU()).save(tmp_path / "script.onnx")  # it must not run as TorchScript
    for name, message in {
        "weights.pt": "not a whole model",
        "missing.pt2": "cannot read .*No such file",
        "pointer.onnx": "not an ONNX model",
        "empty.onnx": "not an ONNX model",
        "script.onnx": "not an ONNX model",
    }.items():
        with pytest.raises(HoplineError, match=message):
            hopline.streamify(tmp_path / name, signal())
    with pytest.raises(HoplineError, match=r"out of an \.onnx file"):
        hopline.streamify(Net(torch.tanh), signal(), outputs=["y"])


def test_the_check_command_takes_a_file(tmp_path):
    path = save_onnx(made("vocoder"), tmp_path / "model.onnx")
    assert "ok      chunking" in hopline_command("check", path, "--shape", "1,4,T").stdout
