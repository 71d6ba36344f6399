"""Models as people have them, and what `streamify` says of those that cannot stream."""

import copy
import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hopline

from support.streams import (
    Net,
    assert_close,
    assert_streams,
    every_backend,
    native_and_long_on_others,
    run_chunked,
)


class Conditioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.ConvTranspose1d(4, 4, 8, 4, padding=2, groups=2)
        self.voice, self.drop = nn.Embedding(5, 4), nn.Dropout(0.5)
        self.norm, self.down = nn.BatchNorm1d(4), nn.Conv1d(4, 2, 4, 2, 1)

    def forward(self, audio, frames, speaker, scale=1.0):
        x = self.drop(self.norm(self.up(frames) + audio)) * self.voice(speaker)[..., None] * scale
        return {"audio": x, "more": (self.down(x), None)}


def given(frames):
    return torch.randn(1, 1, 4 * frames), torch.randn(1, 4, frames), torch.tensor([3])


@every_backend
def test_several_inputs_and_outputs_at_different_rates_and_a_static_one(backend):
    model, (audio, frames, _) = Conditioned().eval(), given(30)
    stream = hopline.streamify(model, given(9), (-1, -1, None), backend=backend)
    other = torch.tensor([1])
    parts = [
        stream(audio[..., :50], frames[..., :3], other),
        stream(audio[..., 50:], frames[..., 3:]),
    ]
    parts.append(stream.flush())
    wanted = model(audio, frames, other)
    assert_close(torch.cat([part["audio"] for part in parts], -1), wanted["audio"].detach())
    assert_close(torch.cat([part["more"][0] for part in parts], -1), wanted["more"][0].detach())
    assert stream.delay == {"audio": 2, "more": (2, None)}


def test_a_model_in_training_mode_and_half_precision_is_left_as_it_was():
    model, (audio, frames, speaker) = Conditioned().half().train(), given(30)
    before = copy.deepcopy(model.state_dict())
    example = {"audio": audio.half(), "frames": frames.half(), "speaker": speaker, "scale": 2.0}
    stream = hopline.streamify(model, example, {"audio": -1, "frames": -1})
    y = torch.cat(
        [
            stream(audio=example["audio"], frames=example["frames"])["audio"],
            stream.flush()["audio"],
        ],
        -1,
    )
    assert model.training and all(
        torch.equal(x, before[name]) for name, x in model.state_dict().items()
    )
    assert y.dtype == torch.float16
    assert_close(
        y.float(), model.float().eval()(audio, frames, speaker, 2.0)["audio"].detach(), 2e-3
    )


def test_a_model_that_moves_its_input_to_another_device_and_dtype():
    model, x = (
        Net(lambda c, x: c(x.half().to("cuda:1")).cuda(), nn.Conv1d(2, 2, 3)),
        torch.randn(1, 2, 30),
    )
    wanted = model.layers[0](x.half().float()).detach()
    assert_close(run_chunked(hopline.streamify(model, x), x), wanted)


@pytest.mark.gpu
def test_a_model_on_the_gpu():
    model, x = nn.Conv1d(2, 2, 3).cuda(), torch.randn(1, 2, 30).cuda()
    y = run_chunked(hopline.streamify(model, x), x)
    assert y.is_cuda
    assert_close(y.cpu(), model.cpu()(x.cpu()).detach())


def test_methods_partials_old_weight_norm_and_arrays():
    with pytest.warns(FutureWarning):
        model = Net(
            lambda c, d, x, gain=1: d(c(x)) * gain,
            nn.utils.weight_norm(nn.Conv1d(2, 2, 3)),
            nn.Dropout(),
        )
    x = np.random.default_rng(0).standard_normal((1, 2, 30), "f")
    for subject in (model.forward, functools.partial(model)):
        stream = hopline.streamify(subject, x)
        y = np.concatenate([stream(x[..., :1]), stream(x[..., 1:]), stream.flush()], -1)
        assert_close(y, model.layers[0](torch.from_numpy(x)).detach())


def test_a_model_that_takes_only_multiples_of_its_stride():
    def unet(down, up, x):
        return x + up(down(x))

    model = Net(unet, nn.Conv1d(2, 2, 6, 3, 2), nn.ConvTranspose1d(2, 2, 3, 3))
    assert_streams(model, torch.randn(1, 2, 60))


@pytest.mark.parametrize("block", [1, 128, 441, 1024])
def test_any_block_size_gives_the_offline_output(block):
    model, x = nn.Conv1d(1, 1, 200, 4, 100), torch.randn(1, 1, 2500)
    stream = hopline.streamify(model, x)
    assert_close(
        torch.cat([*map(stream, x.split(block, -1)), stream.flush()], -1), model(x).detach()
    )


def test_every_blocker_is_listed_with_its_line_and_a_remedy():
    def hopeless(rnn, x):
        x = x / x.std()
        x = rnn(x.mT)[0].mT
        if x.mean() > 100:
            x = -x
        return x.flip(-1) + torch.randn_like(x) + x / x.shape[-1] ** 0.5

    with pytest.raises(hopline.NotStreamable) as caught:
        hopline.streamify(
            Net(hopeless, nn.GRU(2, 1, bidirectional=True, batch_first=True)), torch.randn(1, 2, 50)
        )
    first = hopeless.__code__.co_firstlineno
    found = {
        (b.operation, int(b.source.split(":")[1].split()[0]) - first) for b in caught.value.blockers
    }
    assert found == {
        ("std", 1),
        ("gru", 2),
        ("mean", 3),
        ("is_nonzero", 3),
        ("flip", 5),
        ("div", 5),
    }
    assert all(__file__ in blocker.source and blocker.remedy for blocker in caught.value.blockers)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.GroupNorm(1, 2), "running_stats=True"),
        (nn.InstanceNorm1d(2), "running_stats=True"),
        (lambda x: torch.stack(x.unbind(-1)[::-1], -1), "backwards"),
        (lambda x: torch.fft.irfft(torch.fft.rfft(x)), "transforms the whole signal"),
        (lambda x: x[..., -2:], "sliding=True"),
        (lambda x: x * torch.linspace(0, 1, x.shape[-1]), "depend on the input's length"),
        (lambda x: x + torch.from_numpy(x.numpy()[..., ::-1].copy()), "left torch"),
        (lambda x: x.roll(1, -1), "wraps the end"),
        (lambda x: x.sort(-1).values, "does not treat each frame apart"),
        (lambda x: F.interpolate(x, scale_factor=1.5), "fixed whole number"),
        (lambda x: x * (2 if x.shape[-1] > 200 else 1), "depends on the input's length"),
    ],
)
def test_what_cannot_stream_is_refused(model, message):
    with pytest.raises(hopline.NotStreamable, match=message):
        hopline.streamify(model, torch.randn(1, 2, 50))


@native_and_long_on_others
def test_running_statistics_are_opt_in_and_their_error_is_measured(backend):
    model, x = Net(lambda norm, x: norm(x / x.std()), nn.GroupNorm(1, 4)), torch.randn(1, 4, 3000)
    with pytest.warns(
        hopline.HoplineWarning, match=r"signal so far.*differs .* by \S+ of its peak"
    ):
        stream = hopline.streamify(model, x[..., :50], backend=backend, running_stats=True)
    y = run_chunked(stream, x)
    assert y.isfinite().all()
    assert_close(y[..., -100:], model(x)[..., -100:].detach(), 0.01)


def test_a_recurrent_layers_last_state_comes_out_as_none():
    model, x = nn.LSTM(2, 3), torch.randn(20, 1, 2)
    with pytest.warns(hopline.HoplineWarning, match="last state"):
        y, state = hopline.streamify(model, x, 0)(x)
    assert state == (None, None)
    assert_close(y, model(x)[0].detach())


def classifier(head, padding=0):
    body = [
        nn.Conv1d(3, 16, 5, padding=padding),
        nn.ReLU(),
        nn.MaxPool1d(2),
        nn.Conv1d(16, 16, 9, 2),
        nn.ReLU(),
    ]
    return nn.Sequential(*body, *head).eval()


HEADS = {
    "flatten": lambda: [nn.Flatten(), nn.LazyLinear(4)],
    "pool": lambda: [nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(16, 4), nn.Softmax(-1)],
    "last step of an rnn": lambda: [
        Net(lambda r, x: r(x.mT)[0][:, -1], nn.GRU(16, 4, batch_first=True))
    ],
}


@every_backend
@pytest.mark.parametrize("head", HEADS)
def test_a_window_classifier_gives_a_result_each_hop(head, backend):
    model, x = classifier(HEADS[head]()), torch.randn(1, 3, 203)
    wanted = torch.stack([model(window) for window in x.unfold(-1, 101, 8).unbind(-2)], -1)
    stream = hopline.streamify(model, x[..., :101], hop=8, backend=backend, sliding=True)
    assert_close(run_chunked(stream, x), wanted.detach())


def test_overlapping_windows_share_their_work_unless_a_layer_pads():
    stream = hopline.streamify(classifier(HEADS["pool"]()), torch.zeros(1, 3, 101), sliding=True)
    whole_window = 97 * 16 * 15 + 20 * 16 * 144
    assert stream.runner.streaming.program.multiply_adds < whole_window / 15
    padded = hopline.streamify(classifier(HEADS["pool"](), 2), torch.zeros(1, 3, 101), sliding=True)
    assert padded.runner.streaming.program.multiply_adds >= whole_window


def test_bad_use_is_told_its_fix():
    model, x = nn.Conv1d(2, 2, 4, 4), torch.zeros(1, 2, 32)
    with pytest.raises(hopline.HoplineError, match="Pass hop=8"):
        hopline.streamify(model, x, hop=6)
    with pytest.raises(hopline.HoplineError, match="Check the example's shape"):
        hopline.streamify(model, torch.zeros(1, 3, 32))
    stream = hopline.streamify(model, x)
    with pytest.raises(hopline.HoplineError, match=r"Pass \(1, 2, n\)"):
        stream(x.mT)
    with pytest.raises(hopline.HoplineError, match="32768"):
        stream(x.short())


@every_backend
def test_state_is_saved_and_restored_bit_for_bit(backend):
    model = Net(
        lambda c, r, x: r(c(x).mT)[0].mT,
        nn.Conv1d(2, 2, 3, 2, dilation=9),
        nn.GRU(2, 2, batch_first=True),
    )
    x = torch.randn(1, 2, 90)
    first, second = (hopline.streamify(model, x, backend=backend) for _ in range(2))
    first(x[..., :47])
    second.load_state(first.save_state())
    assert torch.equal(*(torch.cat([s(x[..., 47:]), s.flush()], -1) for s in (first, second)))


def test_a_seed_gives_other_noise_and_the_same_seed_the_same():
    stream, x = hopline.streamify(hopline.noise, torch.zeros(4, 9)), torch.zeros(4, 5000)
    stream.reset(seed=7)
    y = stream(x)
    assert_close(y, hopline.noise(x, seed=7))
    assert abs(y.mean()) < 0.03 and abs(y.std() - 1) < 0.03
    others = torch.cat([y[:, 1:], y[:, :-1], hopline.noise(x)[:, 1:]])
    assert (torch.corrcoef(others) - torch.eye(12)).abs().max() < 0.06


@pytest.mark.parametrize(("window", "hop"), [(512, 256), (400, 160)])
@pytest.mark.parametrize("to_length", [False, True])
def test_torchs_own_stft_at_real_sizes_with_its_default_padding(window, hop, to_length):
    def model(x):
        taper = torch.hann_window(window)
        z = torch.stft(x, window, hop, window=taper, return_complex=True)
        return torch.istft(
            z * z.abs().tanh(), window, hop, window=taper, length=x.shape[-1] if to_length else None
        )

    x = torch.randn(1, 16003)
    assert_close(run_chunked(hopline.streamify(model, x), x), model(x))


def test_a_compiled_module():
    model, x = nn.Conv1d(2, 2, 3), torch.randn(1, 2, 30)
    assert_close(run_chunked(hopline.streamify(torch.compile(model), x), x), model(x).detach())


def test_a_cell_inside_a_scan():
    def run(cell, x):
        return hopline.scan(
            lambda state, frame: (new := cell(frame, state), new), x.new_zeros(2, 5), x, 1
        )

    assert_streams(Net(run, nn.GRUCell(3, 5)), torch.randn(2, 20, 3), axis=1, hop=4)


def test_a_python_value_that_differs_from_the_examples_is_refused():
    x = torch.randn(1, 30)
    by_name = hopline.streamify(lambda x, gain: x * gain, {"x": x, "gain": 2.0})
    by_place = hopline.streamify(lambda x, gain: x * gain, (x, 2.0))
    for same in (by_name(x=x), by_name(x=x, gain=2), by_place(x), by_place(x, 2.0)):
        assert torch.equal(same, 2 * x)
    for call in (lambda: by_name(x=x, gain=3), lambda: by_place(x, 3), lambda: by_place(x, gain=3)):
        with pytest.raises(hopline.HoplineError, match=r"passes \[3\].*compiled for \[2.0\]"):
            call()


def test_an_empty_cache_joined_to_the_signal():
    assert_streams(lambda x: torch.cat([torch.tensor([]), x.mT], -2).mT, torch.randn(1, 2, 30))


@pytest.mark.filterwarnings("ignore")
def test_a_quantised_model_is_told_what_to_pass_instead():
    model = nn.Sequential(torch.ao.nn.quantized.dynamic.Linear(2, 2))
    with pytest.raises(hopline.HoplineError, match=r"native\+int8"):
        hopline.streamify(model, torch.randn(30, 2), 0)
