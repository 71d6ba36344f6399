"""The remedies for attention work."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hopline

from support.remedies import Followed, advises, assert_followed, steps
from support.streams import Net, assert_close


def distance(x):
    return steps(x)[:, None] - steps(x)


def within(x, size=4):
    return (distance(x) >= 0) & (distance(x) < size)


def attend(x, allowed, fill=-math.inf, bias=0, axis=-1):
    return x @ (x.mT @ x + bias).masked_fill(~allowed, fill).softmax(axis).mT


def filled_last(x, fill):
    scores = (x.mT @ x).masked_fill(~within(x), -math.inf)
    return x @ scores.masked_fill(x[:, :1] > 9, fill).softmax(-1).mT


def strictly_earlier(x):
    return within(x) & (distance(x) > 0)


CASES = [
    Followed(
        "Mask it to a window",
        lambda x: x @ (x.mT @ x).softmax(-1).mT,
        lambda x: attend(x, within(x)),
    ),
    Followed(
        "queries @ keys.mT",
        lambda x: attend(x, within(x), axis=-2),
        lambda x: attend(x, within(x)),
    ),
    Followed(
        "Pass max_context=",
        lambda x: attend(x, distance(x) >= 0),
        options={"max_context": 4},
        equals=lambda x: attend(x, within(x)),
    ),
    Followed(
        "Pass sinks=0",
        lambda x: attend(x, distance(x) >= 0, bias=-0.1 * distance(x)),
        options={"max_context": 4},
        refused_options={"max_context": 4, "sinks": 1},
        equals=lambda x: attend(x, within(x), bias=-0.1 * distance(x)),
    ),
    Followed(
        "Mask with -inf",
        lambda x: attend(x, strictly_earlier(x), -1e9),
        lambda x: F.scaled_dot_product_attention(x.mT, x.mT, x.mT, strictly_earlier(x)).mT,
    ),
    Followed("Fill with -inf", lambda x: filled_last(x, -1e9), lambda x: filled_last(x, -math.inf)),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.words)
def test_a_model_that_follows_the_remedy_streams(case):
    assert_followed(case)


def test_a_generators_attention_is_masked():
    def decoder(is_causal):
        def logits(embed, tokens):
            return F.scaled_dot_product_attention(*[embed(tokens)] * 3, is_causal=is_causal)

        return Net(logits, table)

    table = nn.Embedding(9, 9)
    with advises("Mask it to be causal"):
        hopline.generator(decoder(False), 16, prompt_hop=1)
    (found,) = hopline.generator(decoder(True), 16, prompt_hop=1).feed([1, 5, 2])
    assert_close(found, decoder(True)(torch.tensor([[1, 5, 2]]))[0].detach())
