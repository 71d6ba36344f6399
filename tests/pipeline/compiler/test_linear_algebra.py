"""Small matrices in each frame, as beamformers and linear prediction need."""

import numpy as np
import pytest
import torch
from torch import linalg

import hopline

from support.arrays import Mvdr, Wpe
from support.streams import assert_close, assert_streams, native_and_long_on_others, run_chunked

EYE = torch.eye(3)
# Its first pivot is zero, so it cannot be solved without exchanging rows.
SHUFFLE = 3 * EYE.roll(1, 0)


def general(x):
    return SHUFFLE + x * (1 - EYE)


def positive(x):
    return x @ x.mH + EYE


def loaded_in_place(x):
    x = x.clone()
    x.diagonal(dim1=-2, dim2=-1).add_(1)
    return x


def solving(x):
    a, whitening = general(x), SHUFFLE.to(x.dtype) + 1
    return [
        linalg.solve(a, x[..., :2]),
        linalg.solve(a, x[..., 0]),
        linalg.solve(a, x[..., :2, :], left=False),
        linalg.solve_ex(a, EYE.to(x.dtype)[None])[0],
        linalg.solve(whitening, x[..., 0].T).T,
        linalg.inv(a),
        a.inverse()[1:],
        linalg.det(a) / 27,
        *linalg.slogdet(a),
    ]


def factoring(x):
    lower, upper = linalg.cholesky(positive(x)), linalg.cholesky_ex(positive(x), upper=True)[0]
    return [
        lower,
        upper,
        torch.cholesky_solve(x, lower),
        torch.cholesky_inverse(upper, upper=True),
        linalg.solve_triangular(x + 2 * EYE, x, upper=False),
        linalg.solve_triangular(x, x, upper=True, left=False, unitriangular=True),
    ]


def diagonals(x):
    return [
        torch.einsum("tii->t", x),
        x.diagonal(1, 2, 1),
        torch.diag_embed(x[..., 0]),
        x.tril() - x.triu(1),
        loaded_in_place(x),
    ]


def matrices(dtype, steps=40):
    generator = torch.Generator().manual_seed(0)
    return 0.3 * torch.randn(steps, 3, 3, dtype=dtype, generator=generator)


@native_and_long_on_others
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_each_frame_s_matrices_give_what_torch_gives(dtype, backend):
    def model(x):
        results = [*solving(x), *factoring(x), *diagonals(x)]
        return torch.cat([y[: len(x) - 1].reshape(len(x) - 1, -1).to(dtype) for y in results], 1)

    x = matrices(dtype)
    stream = hopline.streamify(model, x, 0, hop=4, backend=backend)
    assert stream.backend == backend
    assert_close(run_chunked(stream, x, 0, 0), model(x), 1e-5)


def test_a_quiet_complex_matrix_does_not_underflow():
    def model(x):
        return linalg.solve(1e-25 * general(x), 1e-25 * x)

    assert_streams(model, matrices(torch.complex64), axis=0)


def test_float64_keeps_its_digits():
    def model(x):
        return linalg.solve(x, x[..., :1] + 1)

    x = matrices(torch.complex128)
    assert_close(run_chunked(hopline.streamify(model, x, 0), x, 0, 0), model(x), 1e-12)


def test_a_matrix_that_fails_says_where():
    def model(x):
        singular = x * torch.tensor([1.0, 0, 1])
        statuses = linalg.inv_ex(singular).info, linalg.cholesky_ex(x + 0.4 * EYE).info
        return torch.stack([*statuses, linalg.det(singular)], 1)

    x = matrices(torch.float32)
    assert set(model(x)[:, 1].tolist()) == {0, 1, 2, 3}
    assert_streams(model, x, axis=0)


def test_a_matrix_of_the_whole_signal_is_refused():
    with pytest.raises(hopline.NotStreamable, match="whole signal"):
        hopline.streamify(lambda x: linalg.solve(x @ x.T + EYE, x), torch.randn(3, 64))


@native_and_long_on_others
@pytest.mark.parametrize("model", [Mvdr, Wpe])
def test_array_processing_streams(model, backend):
    generator = torch.Generator().manual_seed(0)
    spectra = torch.randn(1, 4, 5, 60, dtype=torch.complex64, generator=generator)
    assert_streams(model(), spectra, backend)


def test_the_beamformer_passes_its_target_and_cancels_a_noise_from_the_side():
    rng = np.random.default_rng(0)
    target, other = (torch.tensor(rng.standard_normal((1, 1, 1, 400), "f")) for _ in range(2))
    heard = target + 3 * other * torch.exp(0.5j * torch.arange(4))[:, None, None]
    left = run_chunked(hopline.streamify(Mvdr(), heard), heard) - target
    assert left[..., 200:].abs().square().mean() < 0.05 * (3 * other).square().mean()
