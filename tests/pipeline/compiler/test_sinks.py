"""Attention sinks with positions counted inside the cache, against StreamingLLM written plainly."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hopline

from support.streams import assert_close, every_backend, run_chunked

SINKS, CONTEXT, WIDTH = 3, 6, 8
SPEEDS = torch.tensor([1.0, 0.3, 0.1, 0.03])
TABLE = torch.arange(400)[:, None] * SPEEDS


def by_halves(x, angles):
    a, b = x.chunk(2, -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1)


def counted(x):
    return by_halves(x, torch.arange(x.shape[1])[:, None] * SPEEDS)


def as_complex(x):
    angles = torch.outer(torch.arange(2, x.shape[1] + 2).float(), SPEEDS)
    turned = torch.view_as_complex(x.unflatten(-1, (-1, 2)).contiguous()) * torch.polar(
        torch.ones_like(angles), angles
    )
    return torch.view_as_real(turned).flatten(-2)


def in_place(x):
    x = x.clone()
    x[..., :4] = by_halves(x[..., :4], torch.arange(x.shape[1])[:, None] * SPEEDS[:2])
    return x.detach()


ROTATIONS = {
    "counted": counted,
    "complex": as_complex,
    "in place": in_place,
    "from a table": lambda x: by_halves(x, TABLE[: x.shape[1]]),
}


class Rotary(nn.Module):
    def __init__(self, rotate):
        super().__init__()
        self.rotate = rotate
        self.layers = nn.ModuleList(nn.Linear(WIDTH, 3 * WIDTH) for _ in range(2))

    def attend(self, q, k, v):
        return F.scaled_dot_product_attention(self.rotate(q), self.rotate(k), v, is_causal=True)

    def forward(self, x):
        for layer in self.layers:
            x = x + self.attend(*(2 * layer(x)).chunk(3, -1))
        return x


def in_cache(step):
    return [key for key in range(step + 1) if key < SINKS or step - key < CONTEXT]


@torch.no_grad()
def streaming_llm(model, x):
    """Each step attends to what the cache holds, as if that were the whole signal."""
    for layer in model.layers:
        kept = [2 * layer(x)[:, in_cache(step)] for step in range(x.shape[1])]
        x = x + torch.stack([model.attend(*each.chunk(3, -1))[:, -1] for each in kept], 1)
    return x


def streamed(model, example, **options):
    with pytest.warns(hopline.HoplineWarning, match="inside the cache"):
        return hopline.streamify(model, example, 1, max_context=CONTEXT, sinks=SINKS, **options)


@pytest.mark.long
@pytest.mark.parametrize("name", ROTATIONS)
def test_each_way_to_write_rotary_positions_is_renumbered(name):
    model, x = Rotary(ROTATIONS[name]), torch.randn(1, 70, WIDTH)
    assert_close(run_chunked(streamed(model, x[:, :12]), x, 1, 1), streaming_llm(model, x))


@every_backend
def test_several_steps_a_hop(backend):
    model, x = Rotary(counted), torch.randn(1, 50, WIDTH)
    stream = streamed(model, x[:, :12], hop=4, backend=backend)
    assert_close(run_chunked(stream, x, 1, 1), streaming_llm(model, x))


def test_a_year_later_the_sinks_are_as_near():
    model, x = Rotary(counted), torch.randn(1, 60, WIDTH)
    stream = streamed(model, x[:, :12])
    executor = stream.runner.executor
    stream(x[:, :20])
    executor.write_state(0, executor.read_state(0) | {"counter": 50 * 3600 * 24 * 365})
    assert_close(
        stream(x[:, 20:])[:, 2 * CONTEXT :], streaming_llm(model, x)[:, 20 + 2 * CONTEXT :]
    )


def test_llama_as_shipped_runs_past_its_trained_length():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=50, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=4,
        num_key_value_heads=2, max_position_embeddings=16, initializer_range=0.5,
    )  # fmt: skip
    model, tokens = transformers.LlamaForCausalLM(config).eval(), torch.randint(50, (1, 40))
    stream = streamed(model, tokens[:, :12])
    logits = torch.cat([stream(chunk).logits for chunk in tokens.split(7, 1)], 1)
    # With one layer, a key depends on its token alone, so the cache can be run as a signal.
    wanted = [model(tokens[:, in_cache(step)]).logits[:, -1] for step in range(40)]
    assert_close(logits, torch.stack(wanted, 1).detach())
