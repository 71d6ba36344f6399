"""Recurrences that are written as a lower-triangular matrix of decays."""

import pytest
import torch

import hopline

from support.streams import assert_streams


def segment_sums(a, diagonal=-1):
    return a[..., None].expand(*a.shape, a.shape[-1]).tril(diagonal).cumsum(-2)


def by_product(x):
    return (segment_sums(-x.abs()).exp().tril() @ x[..., None])[..., 0]


def by_einsum(x):
    later = torch.ones(x.shape[-1], x.shape[-1], dtype=torch.bool).triu(1)
    decays = segment_sums(-x.abs()).masked_fill(later, -torch.inf).exp()
    return torch.einsum("bjhc,bhij->bchi", torch.stack([x, x.cos()], -1).transpose(1, 2), decays)


def by_differences(x):
    total = (-0.1 * x.abs()).cumsum(-1)
    decays = (total[..., :, None] - total[..., None, :]).tril().exp().tril()
    return (decays * x[..., None, :]).sum(-1)


@pytest.mark.parametrize("model", [by_product, by_einsum, by_differences])
def test_a_matrix_of_decays_streams_as_a_recurrence(model):
    assert assert_streams(model, torch.randn(1, 2, 90)).delay == 0


@pytest.mark.parametrize(
    "model",
    [
        lambda x: segment_sums(-x.abs()).exp() @ x[..., None],
        lambda x: segment_sums(-x.abs()).exp().tril(1) @ x[..., None],
        lambda x: segment_sums(-x.abs(), diagonal=0).exp().tril() @ x[..., None],
        lambda x: segment_sums(-x.abs()).exp().tril().mT @ x[..., None],
    ],
)
def test_any_other_such_matrix_is_refused(model):
    with pytest.raises(hopline.NotStreamable, match="neither attention nor a decay"):
        hopline.streamify(model, torch.randn(1, 2, 20))
