"""What models return: side outputs, objects, the result of a head, and noise."""

from collections import UserDict, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hopline

from support.streams import Net, assert_close, every_backend, run_chunked

pytestmark = pytest.mark.filterwarnings("ignore::hopline.HoplineWarning")
Pair = namedtuple("Pair", ["loss", "audio"])


@dataclass(frozen=True)
class Result:
    loss: torch.Tensor
    audio: torch.Tensor


@pytest.mark.parametrize("kind", [Pair, Result, SimpleNamespace, UserDict])
def test_an_object_comes_back_without_its_loss(kind):
    x = torch.randn(1, 40)
    with pytest.warns(hopline.HoplineWarning, match="None for outputs"):
        stream = hopline.streamify(lambda x: kind(loss=F.mse_loss(x, -x), audio=x.tanh()), x)
    result = stream(x)
    assert type(result) is kind
    loss, audio = result.values() if kind is UserDict else (result.loss, result.audio)
    assert loss is None
    assert_close(audio, x.tanh())


def test_attentions_weights_are_a_side_output():
    def model(layer, x):
        steps = torch.arange(len(x))
        return layer(x, x, x, attn_mask=(steps - steps[:, None]).abs() > 2)

    model, x = Net(model, nn.MultiheadAttention(4, 2)), torch.randn(40, 4)
    y, weights = hopline.streamify(model, x, 0)(x)
    assert weights is None
    assert_close(y, model(x)[0][:38].detach())


def several(x):
    return {"normalised": x / x.std(), "layers": [x.sin(), Result(x.sum(), x.cos())]}


@pytest.mark.parametrize("output", ["layers.1.audio", "1.-1.1"])
def test_output_picks_one_and_the_others_cannot_block(output):
    x = torch.randn(1, 40)
    assert_close(hopline.streamify(several, x, output=output)(x), x.cos())


def test_output_picks_a_tuple_and_tells_what_there_is():
    x = torch.randn(1, 40)
    cosine, sine = hopline.streamify(several, x, output=["layers.1.audio", "layers.0"])(x)
    assert_close(cosine - sine, x.cos() - x.sin())
    with pytest.raises(hopline.HoplineError, match=r"^the model has no output 'layer'.\nDid you"):
        hopline.streamify(several, x, output="layer")
    with pytest.raises(hopline.HoplineError, match="Choose from: layers, normalised"):
        hopline.streamify(several, x, output=2)


def test_a_language_model_with_its_default_cache_and_mask():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=50, n_embd=8, n_layer=1, n_head=2, n_positions=128)
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.randint(50, (1, 30))
    example = {"input_ids": ids[:, :16], "attention_mask": torch.ones_like(ids[:, :16])}
    stream = hopline.streamify(model, example, max_context=64)
    result, wanted = stream(input_ids=ids, attention_mask=torch.ones_like(ids)), model(ids)
    assert type(result) is type(wanted)
    assert_close(result.logits, wanted.logits.detach())


def last(x):
    return torch.full((len(x),), x.shape[-1] - 1)


HEADS = {
    "an index": lambda y: y[..., -1],
    "a slice": lambda y: y[..., -1:].flatten(1),
    "by the length": lambda y: y[..., y.shape[-1] - 1],
    "by each row's length": lambda y: y.mT[torch.arange(2), last(y)],
    "gathered": lambda y: y.gather(2, last(y).view(2, 1, 1).expand(2, 4, 1))[..., 0],
    "of two rates": lambda y: y[..., -1] + F.avg_pool1d(y, 3, 2, 1)[..., -1],
}


def classifier(head):
    layers = nn.Conv1d(3, 4, 5, 2, padding=3), nn.Linear(4, 5)
    return Net(lambda conv, out, x: out(head(conv(x).cumsum(-1))).softmax(-1), *layers)


@pytest.mark.parametrize("head", HEADS)
def test_a_head_that_reads_the_last_step_gives_its_result_at_the_flush(head):
    model = classifier(HEADS[head])
    stream = hopline.streamify(model, torch.randn(2, 3, 32), hop=8)
    for steps in (1, 7, 40, 41, 47):
        x = torch.randn(2, 3, steps)
        assert_close(run_chunked(stream, x), model(x).detach())


def test_a_head_may_read_a_recurrent_layers_last_state():
    def classify(lstm, x):
        _, (hidden, cell) = lstm(F.avg_pool1d(x, 3, 2, 1).mT)
        return hidden[-1] + cell[0]

    model, x = Net(classify, nn.LSTM(3, 4, 2, batch_first=True)), torch.randn(2, 3, 45)
    assert_close(run_chunked(hopline.streamify(model, x[..., :32], hop=8), x), model(x).detach())


@every_backend
def test_latest_is_the_result_for_the_signal_so_far(backend):
    def model(x):
        return x.cumsum(1)[:, -1:].tanh()

    x = 0.3 * torch.randn(1, 40, 3)
    stream = hopline.streamify(model, x, 1, backend=backend)
    assert stream.latest is None
    for end in range(5, 41, 5):
        assert stream(x[:, end - 5 : end]).shape == (1, 0, 3)
        assert_close(stream.latest, model(x[:, :end]))
    stream.load_state(stream.save_state())
    assert_close(stream.flush(), model(x))


def test_such_a_head_passes_the_users_checks():
    assert (
        "peak"
        in hopline.testing.check(classifier(HEADS["an index"]), torch.randn(2, 3, 32))["offline"]
    )


@pytest.mark.parametrize("head", [lambda y: y, lambda y: y.cumsum(-1)[..., -1]])
def test_a_last_step_that_goes_back_into_the_signal_is_refused(head):
    with pytest.raises(hopline.NotStreamable, match="fixed part"):
        hopline.streamify(lambda x: head(x - x[..., -1:]), torch.randn(1, 32))


DRAWS = {  # each with its mean and deviation
    "randn": (lambda x: torch.randn(x.shape), 0, 1),
    "like": (lambda x: torch.randn_like(x.mT).mT, 0, 1),
    "two are independent": (lambda x: sum(torch.randn_like(x) for _ in range(4)), 0, 2),
    "complex": (lambda x: torch.randn(x.shape, dtype=torch.cfloat).imag, 0, 0.5**0.5),
    "normal": (lambda x: torch.normal(x + 3, 2), 3, 2),
    "a distribution": (lambda x: torch.distributions.Normal(x, 2, False).rsample(), 0, 2),
    "rand": (lambda x: torch.rand_like(x), 0.5, 12**-0.5),
    "in place": (lambda x: torch.empty_like(x).uniform_(-3, 3), 0, 3**0.5),
    "randint": (lambda x: torch.randint(1, 3, x.shape).float(), 1.5, 0.5),
    "bernoulli": (lambda x: torch.bernoulli(x + 0.1), 0.1, 0.3),
    "exponential": (lambda x: torch.empty_like(x).exponential_(2), 0.5, 0.5),
}


@pytest.mark.parametrize("name", DRAWS)
def test_random_numbers_become_noise_that_no_chunking_changes(name):
    (draw, mean, deviation), x = DRAWS[name], torch.zeros(2, 8000)
    with pytest.warns(hopline.HoplineWarning, match="seeded noise"):
        stream = hopline.streamify(lambda x: x + draw(x * 0), x[:, :32], hop=16)
    y = run_chunked(stream, x)
    assert torch.equal(y, run_chunked(stream, x, seed=1))
    assert abs(y.mean() - mean) < 0.04 * deviation and abs(y.std() / deviation - 1) < 0.05
    stream.reset(seed=1)
    both = torch.cat([y, stream(x)])
    assert (torch.corrcoef(both) - torch.eye(4)).abs().max() < 0.05


def test_a_draw_for_the_whole_signal_stays_the_same_along_it():
    y = hopline.streamify(lambda x: x + torch.rand(2, 1), torch.zeros(2, 32))(torch.zeros(2, 99))
    assert (y == y[:, :1]).all() and y[0, 0] != y[1, 0]


def test_a_draw_inside_a_loop_is_told_to_move_out_of_it():
    def inside(x):
        return hopline.scan(lambda h, step: (h + step + torch.randn(2), h), torch.zeros(2), x)

    def before(x):
        return hopline.scan(lambda h, step: (h + step, h), torch.zeros(2), x + torch.randn_like(x))

    x = torch.zeros(2, 2000)
    with pytest.raises(hopline.NotStreamable, match="before the loop"):
        hopline.streamify(inside, x[:, :32])
    assert abs(hopline.streamify(before, x[:, :32])(x).diff().std() - 1) < 0.05
