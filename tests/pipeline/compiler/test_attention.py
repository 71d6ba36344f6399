import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hopline
from hopline.models.transformer import CausalTransformer

from support.streams import Net, assert_close, assert_streams, every_backend, run_chunked


def distance(steps):
    return torch.arange(steps)[:, None] - torch.arange(steps)


def window(steps, back, ahead=0):
    return (distance(steps) < back) & (distance(steps) >= -ahead)


def chunks(steps, size, kept):
    chunk = torch.arange(steps) // size
    return (chunk[:, None] >= chunk) & (chunk[:, None] - chunk <= kept)


def fused(mask):
    def attend(project, x):
        q, k, v = project(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, mask(x.shape[1]))
        return y.transpose(1, 2).flatten(2)

    return Net(attend, nn.Linear(8, 24))


def written_out(project, x):
    q, k, v = project(x).chunk(3, -1)
    scores = q @ k.transpose(1, 2) / math.sqrt(8) - 0.3 * distance(x.shape[1]).abs()
    return scores.masked_fill(~window(x.shape[1], 6, 1), -1e9).softmax(-1) @ v


def by_einsum(project, bias, x):
    q, k, v = project(x).unflatten(-1, (3, 2, 4)).unbind(2)
    steps = x.shape[1]
    scores = torch.einsum("bihd,bjhd->bhij", q, k)
    scores = scores + bias(distance(steps).clamp(0, 3)).permute(2, 0, 1)
    scores += (~window(steps, 7)).type_as(x) * -1e9
    return torch.einsum("bhij,bjhd->bihd", scores.softmax(-1), v).flatten(2)


def grouped_queries(project, x):
    q, k, v = project(x).unflatten(-1, (8, 3)).transpose(1, 2).split([4, 2, 2], 1)
    y = F.scaled_dot_product_attention(q, k, v, window(x.shape[1], 5), enable_gqa=True)
    return y.transpose(1, 2).flatten(2)


def with_relative_term(term):
    def attend(project, table, x):
        q, k, v = project(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        scores = (q @ k.mT + term(q, table, x.shape[1])) / 2
        y = scores.masked_fill(~chunks(x.shape[1], 2, 3), -math.inf).softmax(-1) @ v
        return y.transpose(1, 2).flatten(2)

    return Net(attend, nn.Linear(8, 24), nn.Embedding(9, 4))


def shaw(q, table, steps):
    return torch.einsum("bhld,lrd->bhlr", q, table(distance(steps).clamp(-4, 4) + 4))


def gathered(q, table, steps):
    index = distance(steps).clamp(-4, 4) + 4
    return (q @ table.weight.T).gather(-1, index.expand(*q.shape[:2], -1, -1))


def transformer_xl(q, table, steps):
    waves = torch.sin(torch.arange(steps - 1, -steps, -1)[:, None] * torch.linspace(0.1, 1, 9))
    by_distance = q @ (waves @ table.weight).T
    padded = torch.cat([by_distance.new_zeros(*q.shape[:3], 1), by_distance], -1)
    shifted = padded.view(*q.shape[:2], 2 * steps, steps)[:, :, 1:].view_as(by_distance)
    return shifted[..., :steps]


def encoder():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    stack = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    return Net(lambda stack, x: stack(x, ~window(x.shape[1], 5, 1)), stack)


CASES = {
    "window": lambda: fused(lambda steps: window(steps, 4)),
    "window past the first probes": lambda: fused(lambda steps: window(steps, 230)),
    "look-ahead": lambda: fused(lambda steps: window(steps, 5, 2)),
    "chunks": lambda: fused(lambda steps: chunks(steps, 4, 2)),
    "own sinks": lambda: fused(lambda n: window(n, 5) | (window(n, n) & (torch.arange(n) < 3))),
    "written out": lambda: Net(written_out, nn.Linear(8, 24)),
    "einsum with a learned bias": lambda: Net(by_einsum, nn.Linear(8, 24), nn.Embedding(4, 2)),
    "grouped queries": lambda: Net(grouped_queries, nn.Linear(8, 24)),
    "multi-head": lambda: Net(
        lambda m, x: m(x, x, x, attn_mask=~window(x.shape[1], 6))[0],
        nn.MultiheadAttention(8, 2, batch_first=True),
    ),
    "relative, as Shaw": lambda: with_relative_term(shaw),
    "relative, gathered": lambda: with_relative_term(gathered),
    "relative, as Transformer-XL": lambda: with_relative_term(transformer_xl),
    "encoder": encoder,
    "within each frame": lambda: Net(
        lambda m, x: m(*[x.reshape(-1, 2, 4)] * 3, need_weights=False)[0].reshape(x.shape),
        nn.MultiheadAttention(4, 2, batch_first=True),
    ),
}


@every_backend
@pytest.mark.parametrize("name", CASES)
def test_attention_streams_exactly(name, backend):
    model = CASES[name]()
    stream = assert_streams(model, torch.randn(1, 12, 8), backend, axis=1)
    long = torch.randn(1, 301, 8)
    assert_close(run_chunked(stream, long, 1, 1), model(long).detach())


@pytest.mark.long
@pytest.mark.parametrize("name", CASES)
def test_attention_takes_several_frames_a_hop(name):
    assert_streams(CASES[name](), torch.randn(1, 50, 8), axis=1, hop=12)


def test_look_ahead_becomes_delay_and_chunks_become_the_hop():
    x = torch.randn(1, 12, 8)
    assert hopline.streamify(CASES["look-ahead"](), x, 1).delay == 2
    chunked = hopline.streamify(CASES["chunks"](), x, 1)
    assert (chunked.hop, chunked.delay) == (4, 0)


def test_unbounded_causal_attention_asks_for_a_context():
    with pytest.raises(hopline.NotStreamable, match="max_context"):
        hopline.streamify(fused(lambda n: window(n, n)), torch.randn(1, 12, 8), 1)


@every_backend
@pytest.mark.parametrize("sinks", [0, 3])
def test_max_context_keeps_a_window_and_the_sinks(sinks, backend):
    model, x = fused(lambda n: window(n, n)), torch.randn(1, 90, 8)
    with pytest.warns(hopline.HoplineWarning, match="only the last 10 steps"):
        stream = hopline.streamify(model, x, 1, backend=backend, max_context=10, sinks=sinks)
    limited = fused(lambda n: window(n, 10) | (window(n, n) & (torch.arange(n) < sinks)))
    limited.load_state_dict(model.state_dict())
    assert_close(run_chunked(stream, x, 1, 1), limited(x).detach())


@pytest.mark.parametrize("mask", [lambda n: window(n, 4, 2), lambda n: window(n, 4, 2).log()])
def test_a_mask_and_is_causal_both_apply(mask):
    def model(x):
        return F.scaled_dot_product_attention(x, x, x, mask(x.shape[2]), is_causal=True)

    x = torch.randn(1, 2, 30, 4)
    if torch.__version__ < "2.14":
        assert assert_streams(model, x, axis=2).delay == 0
    else:  # which refuses such a call offline too
        with pytest.raises(hopline.NotStreamable, match="attn_mask should not be set"):
            hopline.streamify(model, x, 2)


def test_full_attention_is_refused():
    with pytest.raises(hopline.NotStreamable, match="attend to the end"):
        hopline.streamify(fused(lambda _: None), torch.randn(1, 12, 8), 1)


def test_a_table_of_positions_streams_until_it_ends():
    model = Net(lambda table, x: x + table.weight[: x.shape[1]], nn.Embedding(300, 8))
    stream = assert_streams(model, torch.randn(1, 40, 8), axis=1)
    with pytest.raises(hopline.RunError, match="table of 300 positions"):
        stream(torch.randn(1, 301, 8))


def earlier_only(steps):
    """The first query has no key at all."""
    return window(steps, 5) & (distance(steps) > 0)


@every_backend
@pytest.mark.parametrize(
    "mask",
    [earlier_only, lambda n: window(n, 5) & (torch.arange(n) % 3 > 0)[:, None]],
    ids=["the first", "every third"],
)
def test_a_query_with_no_key_gives_zeros_as_in_torch(mask, backend):
    stream = assert_streams(fused(mask), torch.randn(1, 30, 8), backend, axis=1)
    assert not stream.bad_samples


def silent_keys_masked(fill, x):
    scores = (x @ x.mT).masked_fill(~window(x.shape[1], 4), fill)
    weights = scores.masked_fill((x[..., 0] > 3)[:, None], fill).softmax(-1)
    return (weights @ x).nan_to_num(0.25)


@every_backend
def test_keys_that_the_signal_masks_may_leave_a_query_none(backend):
    x = torch.randn(1, 60, 8)
    stream = hopline.streamify(lambda x: silent_keys_masked(-math.inf, x), x, 1, backend=backend)
    x[:, 20:40, 0] = 4
    assert_close(run_chunked(stream, x, 1, 1), silent_keys_masked(-math.inf, x))


@pytest.mark.parametrize(
    "model",
    [
        lambda x: (
            (x @ x.mT - 1e9 * ~window(x.shape[1], 4) - 1e9 * (x[:, None, :, 0] > 3)).softmax(-1) @ x
        ),
        lambda x: (x @ x.mT - 1e9 * ~earlier_only(x.shape[1])).softmax(-1) @ x,
    ],
)
def test_a_finite_mask_over_all_of_a_querys_keys_is_refused(model):
    with pytest.raises(hopline.NotStreamable, match="all its keys masked with a finite number"):
        hopline.streamify(model, torch.randn(1, 12, 8), 1)


def test_a_finite_fill_over_an_infinite_mask_is_refused():
    def model(x):
        scores = (x @ x.mT).masked_fill(~window(x.shape[1], 4), -math.inf)
        return scores.masked_fill((x[..., 0] == 0)[:, None], -1e9).softmax(-1) @ x

    with pytest.raises(hopline.NotStreamable, match="fills masked scores with a finite number"):
        hopline.streamify(model, torch.randn(1, 12, 8), 1)


def test_a_finite_mask_streams_if_the_weights_are_masked_again():
    def model(x):
        shut = ~earlier_only(x.shape[1])
        scores = (x @ x.mT).masked_fill(shut, -1e9) + x[:, None, :, 0].clamp(-1e4, 1e4)
        return scores.softmax(-1).masked_fill(shut, 0) @ x

    assert_streams(model, torch.randn(1, 30, 8), axis=1)


def test_a_mask_that_changes_past_the_first_probes_is_not_frozen():
    model = fused(lambda n: window(n, 4) | (distance(n) == 300))
    x = torch.randn(1, 700, 8)
    assert_close(run_chunked(hopline.streamify(model, x[:, :12], 1), x, 1, 1), model(x).detach())
    late = fused(lambda n: window(n, 9) & (window(n, 2) | (torch.arange(n) < 500)))
    with pytest.raises(hopline.NotStreamable, match="does not repeat"):
        hopline.streamify(late, x[:, :12], 1)


def test_a_branch_on_a_length_too_great_for_any_mask_is_found():
    model = Net(lambda attend, x: attend(x) * min(1, 90000 / x.shape[1]), CASES["written out"]())
    with pytest.raises(hopline.NotStreamable, match="depends on the input's length"):
        hopline.streamify(model, torch.randn(1, 12, 8), 1)


@pytest.mark.parametrize("probe_steps", [None, 400])
def test_max_context_cuts_a_longer_window_however_far_the_probes_reach(probe_steps):
    model, x = fused(lambda n: window(n, 100)), torch.randn(1, 150, 8)
    with pytest.warns(hopline.HoplineWarning, match="only the last 10 steps"):
        stream = hopline.streamify(model, x[:, :12], 1, max_context=10, probe_steps=probe_steps)
    limited = fused(lambda n: window(n, 10))
    limited.load_state_dict(model.state_dict())
    assert_close(run_chunked(stream, x, 1, 1), limited(x).detach())


def test_rotary_positions_are_as_accurate_after_a_year():
    model, x = CausalTransformer(16, 2, 1, window=4), torch.randn(1, 40, 16)
    stream = hopline.streamify(model, x, 1)
    executor = stream.runner.executor
    stream(x[:, :10])
    executor.write_state(0, executor.read_state(0) | {"counter": 50 * 3600 * 24 * 365})
    assert_close(stream(x[:, 10:])[:, 4:], model(x)[:, 14:].detach())
