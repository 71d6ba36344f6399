"""Other ways to write what streams: strided frames, long transforms, padding built by hand."""

import pytest
import torch
import torch.nn.functional as F
from torch import fft, nn

import hopline

from support.streams import Net, assert_close, run_chunked

TAPS = torch.randn(2, 150, generator=torch.Generator().manual_seed(0))


def assert_exact(model, out_axis=-1, shape=(1, 2), **options):
    """On a signal that is longer than the example, and of another length than any probe."""
    stream, x = (
        hopline.streamify(model, torch.randn(*shape, 64), **options),
        torch.randn(*shape, 333),
    )
    with torch.no_grad():
        wanted = model(x)
    found = run_chunked(stream, x, -1, out_axis)
    assert_close(
        *(torch.view_as_real(y.resolve_conj()) if y.is_complex() else y for y in (found, wanted))
    )
    return stream


def frames_with_batch(x):
    count = (x.shape[-1] - 10) // 4 + 1
    return x.as_strided((1, 2, 10, count), (*x.stride()[:2], 1, 4))


def frames_of_features(x):
    x = x[0].T.contiguous()
    return x.as_strided((len(x) // 3 - 2, 3, 2), (6, 4, 1), 2).permute(1, 2, 0)


@pytest.mark.parametrize(
    "model",
    [
        frames_with_batch,
        frames_of_features,
        lambda x: x[0, 1].as_strided((x.shape[-1] - 7, 8), (1, 1)).T,
        lambda x: x[0, 1].as_strided((3, x.shape[-1] // 2), (0, 2)),
        lambda x: x[..., torch.arange(1, x.shape[-1] - 9, 3)[:, None] + torch.arange(8)].mT,
        lambda x: x[..., torch.arange(0, x.shape[-1] - 7, 4) + torch.arange(8)[:, None]],
    ],
)
def test_frames_that_are_cut_by_strides_or_indices(model):
    assert_exact(model)


def filtered(x, size, taps=TAPS):
    return fft.irfft(fft.rfft(x, size) * fft.rfft(taps, size), size)


def padded_by_hand(x):
    size = 2 ** (x.shape[-1] + 149).bit_length()
    signal = torch.cat([x, x.new_zeros(1, 2, size - x.shape[-1])], -1)
    product = fft.fft(F.pad(TAPS[0], (0, size - 150))) * fft.fft(signal)
    return fft.ifft(product).real[..., : x.shape[-1]]


def cut_to_the_signal(x):
    steps = x.shape[-1]
    response = fft.rfft(TAPS[:, :steps], 2 * steps) / (2 * steps)
    return fft.irfft(fft.rfft(x, 2 * steps) * response, norm="forward")[..., :steps]


def correlated(x):
    signal, size = F.pad(x, (149, 0)), x.shape[-1] + 149
    return fft.irfft(fft.rfft(signal) * fft.rfft(TAPS, size).conj(), size)[..., : x.shape[-1]]


def time_first(x):
    size = x.shape[-1] + 200
    product = fft.rfft(x[0].T, size, 0)[:, :, None] * fft.rfft(TAPS.T, size, 0)[:, None]
    return fft.irfft(product, size, 0)[: x.shape[-1]].movedim(0, -1)


def mixed(product):
    def model(x):
        size, bank = x.shape[-1] + 149, torch.stack([TAPS, TAPS.flip(1), -TAPS.flip(0)])
        return fft.irfft(product(fft.rfft(x, size), fft.rfft(bank, size)), size)[..., : x.shape[-1]]

    return model


FILTERS = {
    "causal": (lambda x: filtered(x, x.shape[-1] + 149)[..., : x.shape[-1]], 0),
    "with its tail": (lambda x: filtered(x, x.shape[-1] + 149), 0),
    "centred": (lambda x: filtered(x, x.shape[-1] + 149)[..., 75 : 75 + x.shape[-1]], 75),
    "padded by hand to a power of two": (padded_by_hand, 0),
    "cut to the signal's length": (cut_to_the_signal, 0),
    "as a correlation": (correlated, 0),
    "a bank, with time first": (time_first, 0),
    "channels summed": (mixed(lambda x, bank: (x[:, None] * bank).sum(2)), 0),
    "channels by einsum": (mixed(lambda x, bank: torch.einsum("oif,bif->bof", bank, x)), 0),
}


@pytest.mark.parametrize("name", FILTERS)
def test_a_filter_by_one_long_transform(name):
    model, delay = FILTERS[name]
    assert assert_exact(model).delay == delay


def test_the_taps_may_be_a_static_input():
    def model(x, taps):
        return filtered(x, x.shape[-1] + 149, taps)[..., : x.shape[-1]]

    x = torch.randn(1, 2, 333)
    stream = hopline.streamify(model, (x[..., :64], TAPS), (-1, None))
    assert_close(stream(x, TAPS.flip(0)), model(x, TAPS.flip(0)))


def test_a_transform_so_short_that_the_filter_wraps_round_is_refused():
    # The remedy is the first of FILTERS.
    with pytest.raises(hopline.NotStreamable, match="signal's length plus the filter's"):
        assert_exact(lambda x: filtered(x, x.shape[-1] + 148)[..., : x.shape[-1]])


def rounded_up_if_needed(x):
    if missing := -x.shape[-1] % 8:
        x = torch.cat([x, x.new_zeros(1, 2, missing)], -1)
    return F.avg_pool1d(x, 8)


def written_into_zeros(x, start=0):
    padded = x.new_zeros(1, 2, start + -(-x.shape[-1] // 8) * 8)
    padded[..., start : start + x.shape[-1]] = x
    return F.avg_pool1d(padded, 8)


def joined(*pieces):
    return torch.cat(pieces, -1)


def rolled(x, shift, cleared):
    y = x.roll(shift, -1)
    y[..., cleared] = 0
    return y


PADDINGS = {
    "rounded up if needed": rounded_up_if_needed,
    "written into zeros": written_into_zeros,
    "written into the middle of zeros": lambda x: written_into_zeros(x, 5),
    "edges repeated": lambda x: joined(x[..., :1].repeat(1, 1, 3), x, x[..., -1:].expand(1, 2, 2)),
    "an edge listed": lambda x: joined(*[x[..., 0].unsqueeze(-1)] * 3, x),
    "an edge interleaved": lambda x: joined(x, x[..., -1:].repeat_interleave(-x.shape[-1] % 4, -1)),
    "a shift": lambda x: x - joined(x[..., :1], x[..., :-1]),
    "reflected": lambda x: joined(x[..., 1:5].flip(-1), x, x[..., -4:-1].flip(-1)),
    "symmetric": lambda x: joined(x.flip(-1)[..., -4:], x, x.flip(-1)[..., :3]),
    "an edge and zeros": lambda x: joined(x[..., :1], x, torch.zeros_like(x[..., :3])),
    "across channels": lambda x: torch.cat([x.flip(1), x, x[:, -1:]], 1),
    "symmetric across channels": lambda x: torch.cat([x.flip(1), x], 1),
    "a mirror of more than is kept": lambda x: torch.cat([x.flip(1), x[:, :1]], 1),
    "an impulse": lambda x: x + joined(TAPS[None, :, :3], torch.zeros(1, 2, x.shape[-1] - 3)),
    "zeros by a product": lambda x: joined(x[..., :3] * 0, x),
    "an edge by a product": lambda x: joined(x[..., :1] * torch.ones(3), x),
    "edges by lists": lambda x: joined(x[..., [0, 0]], x, x[..., [-1]]),
    "edges by clamping": lambda x: x[..., torch.arange(-3, x.shape[-1] - 1).clamp(min=0)],
    "rolled later": lambda x: rolled(x, 2, slice(2)),
    "rolled earlier": lambda x: rolled(x, -2, slice(-2, None)),
    "an empty cache": lambda x: torch.cat([x.new_empty(1, 2, 0), x, torch.tensor([])], -1).tanh(),
}


@pytest.mark.parametrize("name", PADDINGS)
def test_padding_that_is_built_by_hand(name):
    assert_exact(PADDINGS[name])


def test_padding_with_another_signals_edge_is_not_taken_for_its_own():
    with pytest.raises(hopline.NotStreamable):
        assert_exact(lambda x: joined(x[..., -1:], x))


TRANSFORMS = {
    "one axis as a list": lambda x: fft.irfft2(fft.rfft(x, dim=1), dim=1),
    "real, two axes": lambda x: fft.irfft2(fft.rfft2(x, dim=(1, 0)) * 1j, (4, 7), (1, 0), "ortho"),
    "complex, resized": lambda x: fft.ifft2(fft.fftn(x, (5, -1), (0, 1)), None, (0, 1), "forward"),
    "the last axes": lambda x: fft.irfftn(fft.rfftn(x.movedim(-1, 0), (3, 4)), (3, -1)).movedim(
        0, -1
    ),
    "hermitian": lambda x: fft.hfft(fft.ihfft(x, dim=1, norm="ortho") + 1j, 5, 1),
    "hermitian, two axes": lambda x: fft.hfft2(fft.ihfftn(x, dim=(0, 1)) * 1j, dim=(0, 1)),
    "shifted": lambda x: fft.ifftshift(fft.fftshift(fft.fft(x, dim=0), 0), (0, 1)),
    "as exported": lambda x: torch.ops.aten._fft_c2r(
        torch.ops.aten._fft_c2c(torch.ops.aten._fft_r2c(x, [0, 1], 1, True), [0], 2, False),
        [1],
        0,
        6,
    ),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_every_form_of_fft_over_other_axes_than_time(name):
    assert assert_exact(TRANSFORMS[name], shape=(3, 6)).backend == "native"


def mean_so_far(x):
    return x.cumsum(-1) / torch.arange(1, x.shape[-1] + 1)


def subtracted_in_place(x):
    x = x.clone()
    x -= x.mean(2)[:, :, None]
    return x


STATISTICS = {
    "viewed": (lambda x: x - x.amax(-1).view(1, 2, 1), lambda x: x - x.cummax(-1).values),
    "values": (lambda x: x - x.min(-1, True).values, lambda x: x - x.cummin(-1).values),
    "in place": (subtracted_in_place, lambda x: x - mean_so_far(x)),
    "pooled": (lambda x: x - F.adaptive_avg_pool1d(x, 1), lambda x: x - mean_so_far(x)),
    "pooled by row": (
        lambda x: x - F.adaptive_avg_pool2d(x, (None, 1)),
        lambda x: x - mean_so_far(x),
    ),
    "a sum": (lambda x: x - x.sum(-1, True) / x.shape[-1], lambda x: x - mean_so_far(x)),
    "broadcast": (lambda x: (x[0].T - x[0].T.mean(0)).T, lambda x: (x - mean_so_far(x))[0]),
    "flattened": (
        lambda x: x / (x.view(1, -1).square().mean(1) + 1).sqrt().view(-1, 1, 1).expand_as(x),
        lambda x: x / (mean_so_far(x.square().mean(1)) + 1).sqrt(),
    ),
    "through a layer": (
        lambda x: x * F.linear(x.mean(-1), TAPS[:, :2]).sigmoid()[..., None],
        lambda x: x * (TAPS[:, :2] @ mean_so_far(x)).sigmoid(),
    ),
}


@pytest.mark.parametrize("name", STATISTICS)
def test_running_stats_serves_a_statistic_however_it_is_written(name):
    (model, running), x = STATISTICS[name], torch.randn(1, 2, 333)
    with pytest.raises(hopline.NotStreamable, match="running_stats=True"):
        hopline.streamify(model, x[..., :64])
    with pytest.warns(hopline.HoplineWarning, match="signal so far"):
        stream = hopline.streamify(model, x[..., :64], running_stats=True)
    assert_close(run_chunked(stream, x), running(x))


def test_where_the_peak_lies_has_no_running_form():
    with pytest.raises(hopline.NotStreamable, match="needs the whole signal"):
        assert_exact(lambda x: x * x.max(-1, keepdim=True).indices, running_stats=True)


@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
def test_a_window_a_hop_with_padding_inside_it(mode):
    layers = nn.Conv1d(2, 3, 3), nn.Conv1d(3, 2, 5, 2, 2, padding_mode=mode), nn.Linear(30, 4)
    model = Net(lambda shared, padded, head, x: head(padded(shared(x)).flatten(1)), *layers)
    x = torch.randn(1, 2, 101)
    wanted = torch.stack([model(window) for window in x.unfold(-1, 32, 6).unbind(-2)], -1)
    stream = hopline.streamify(model, x[..., :32], hop=6, sliding=True)
    assert_close(run_chunked(stream, x), wanted.detach())


def test_batch_norm_as_an_exported_program_holds_it():
    weights = torch.rand(4, 2) + 0.5
    assert_exact(
        lambda x: torch.ops.aten._native_batch_norm_legit_no_training(x, *weights, 0.1, 1e-3)[0]
    )
