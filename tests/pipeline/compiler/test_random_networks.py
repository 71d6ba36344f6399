"""Seeded property tests: random stacks and branches of the operations that have rules.

HOPLINE_NETWORKS=2000 draws that many instead, and HOPLINE_SEED draws others.
"""

import os
import random

import hypothesis
import pytest
import torch
from hypothesis import strategies
from torch import nn

import hopline

from support import layers
from support.streams import assert_close, assert_streams, run_chunked

NETWORKS = int(os.environ.get("HOPLINE_NETWORKS", 60))
LONG, LOUD = 15000, 30


@strategies.composite
def recipes(draw):
    """Each layer's builder and its seed. A failure shrinks to the fewest layers that still fail."""

    def some(builders, least, most):
        each = strategies.tuples(strategies.sampled_from(builders), strategies.integers(0, 9999))
        return draw(strategies.lists(each, min_size=least, max_size=most))

    recipe = some(layers.FIRST_ONLY, 0, 1) + some(layers.SMOOTH, 1, 4)
    if draw(strategies.integers(0, 9)) == 9:
        recipe += some(layers.UNSTREAMABLE, 1, 1)
    return recipe


def network(recipe):
    torch.manual_seed(len(recipe))
    return nn.Sequential(*(build(random.Random(seed)) for build, seed in recipe))


@pytest.mark.long
@pytest.mark.timeout(20 * NETWORKS)
@hypothesis.seed(int(os.environ.get("HOPLINE_SEED", 0)))
@hypothesis.settings(
    max_examples=NETWORKS,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
@hypothesis.given(
    recipes(),
    strategies.sampled_from(["native", "native", "onnx", "torch"]),
    strategies.integers(250, 320),
)
def test_a_random_network_streams_exactly_or_is_refused(recipe, backend, steps):
    model, x = network(recipe), torch.randn(1, layers.CHANNELS, steps)
    builders = {build for build, _ in recipe}
    if builders & set(layers.UNSTREAMABLE):
        with pytest.raises(hopline.NotStreamable):
            hopline.streamify(model, x, backend=backend)
        return
    try:
        stream = assert_streams(model, x, backend)
    except hopline.NotStreamable as error:
        # After upsampling, padding to a multiple makes uneven jumps in length. Those are refused.
        hypothesis.assume(layers.mirrored not in builders or "regular pattern" not in str(error))
        raise
    # Offline attention is quadratic, and the torch backend is slow at a short hop.
    length = 1500 if layers.attention in builders or backend == "torch" else LONG
    long = torch.randn(1, layers.CHANNELS, length + steps) * torch.linspace(1, LOUD, length + steps)
    with torch.no_grad():
        assert_close(run_chunked(stream, long), model(long))


@pytest.mark.long
@pytest.mark.parametrize("seed", range(100, 115))
def test_the_future_never_changes_what_was_released(seed):
    """What a stream has released is the offline output of any signal that starts that way."""
    rng = random.Random(seed)
    always_stream = [build for build in layers.SMOOTH if build is not layers.mirrored]
    model = network([(rng.choice(always_stream), seed + n) for n in range(rng.randint(2, 5))])
    x = torch.randn(1, layers.CHANNELS, rng.randint(150, 220))
    stream = hopline.streamify(model, x)
    known = x.shape[-1] - 20
    released = stream(x[..., :known])
    for future in (x[..., :0], 5 * torch.randn(1, layers.CHANNELS, 33)):
        offline = model(torch.cat([x[..., :known], future], -1)).detach()
        assert_close(released, offline[..., : released.shape[-1]])
