"""A model that gives NaN on request."""

import torch

import hopline


class Touchy(torch.nn.Module):
    """NaN for a sample over `limit`, in a memory that never forgets it, and behind look-ahead."""

    def __init__(self, limit):
        super().__init__()
        self.limit = limit

    def forward(self, x):
        start, spoilt = x.new_zeros(x.shape[:2]), x * (self.limit - x).sqrt()
        y = hopline.scan(lambda state, now: (0.5 * state + now,) * 2, start, spoilt)
        return torch.nn.functional.avg_pool1d(y, 5, 1, 2)
