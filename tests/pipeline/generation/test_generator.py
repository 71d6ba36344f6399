"""`hopline.generator` on plain modules, against the offline model."""

import itertools
import pickle
import random
import subprocess
import sys
import threading
import tracemalloc

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hopline
from hopline.compiler.analysis import Analysis
from hopline.runtime import transcript
from hopline.threads import checked_threads

from support.language import (
    VOCABULARY,
    WIDTH,
    Recurrent,
    Transformer,
    Translator,
    greedy,
    logits_of,
    rotated,
    seeded,
    some_tokens,
)
from support.streams import Net, assert_close, every_backend

CONTEXT, HOP = 48, 8


@pytest.fixture(scope="module")
def model():
    return seeded(Transformer, layers=2)


@pytest.fixture(scope="module")
def compiled(model):
    return hopline.generator(model, CONTEXT, prompt_hop=HOP)


@pytest.fixture
def generate(compiled):
    return compiled.copy()


@pytest.fixture(scope="module")
def recurrent():
    model = seeded(Recurrent)
    return model, hopline.generator(model, 16, prompt_hop=HOP)


def steps_taken(generate, monkeypatch):
    """A list that grows by the executor's place at each step: 0 a token, 1 a prompt, 2 static."""
    taken = []
    for place, executor in enumerate(generate.decoder.executors):
        step = executor.step
        monkeypatch.setattr(executor, "step", lambda p=place, s=step: (taken.append(p), s()))
    return taken


@every_backend
def test_greedy_tokens_and_their_logits_are_the_offline_ones(model, backend):
    generate, prompt, seen = (
        hopline.generator(model, CONTEXT, backend, prompt_hop=HOP),
        [5] * 11,
        [],
    )
    tokens = list(generate(prompt, 20, edit=seen.append))
    assert generate.backend == backend
    assert tokens == greedy(model, prompt, 20)
    assert {type(token) for token in tokens} == {int}
    assert_close(seen, logits_of(model, prompt + tokens)[10:-1])


@pytest.mark.parametrize("kind", ["attention", "recurrent"])
def test_any_order_of_calls_gives_the_offline_logits(kind, model, generate, recurrent):
    if kind == "recurrent":
        model, generate = recurrent[0], recurrent[1].copy()
    rng, sequence = random.Random(0), []
    for turn in range(150):
        kept = rng.choice([len(sequence), rng.randint(0, len(sequence))])
        kept = min(kept, CONTEXT - 4)
        new = some_tokens(rng.randint(0 if kept else 1, min(20, CONTEXT - 3 - kept)), turn)
        sequence, seen = sequence[:kept] + new, []
        way = rng.choice(["prompt", "append", "feed"] if new else ["prompt", "append"])
        if way != "prompt":
            generate.rewind(kept)
        if way == "feed":
            assert_close(generate.feed(new)[0], logits_of(model, sequence)[kept:])
        else:
            given = sequence if way == "prompt" else new
            options = {"temperature": 2, "seed": turn, "append": way == "append"}
            sequence = sequence + list(generate(given, 3, edit=seen.append, **options))
            assert_close(seen, logits_of(model, sequence)[-4:-1])
        assert generate.length == len(sequence)


def test_a_prompt_goes_at_the_long_hop_and_a_shared_start_is_not_read_again(generate, monkeypatch):
    taken, prompt = steps_taken(generate, monkeypatch), some_tokens(29)
    tokens = list(generate(prompt, 3))
    assert taken == [1, 1, 1, 1, 0, 0]
    taken.clear()
    list(generate([*prompt, *tokens], 1))
    list(generate([*prompt[:20], 1], 1))
    assert taken == [0, 0]


def test_it_is_exact_to_the_end_of_its_context_and_then_raises(model, generate):
    prompt, tokens = some_tokens(CONTEXT - 3), []
    with pytest.raises(hopline.RunError, match="49 tokens, but max_context is 48"):
        tokens.extend(generate(prompt, 10))
    assert tokens == greedy(model, prompt, 4)
    assert_close(generate.outputs[0], logits_of(model, prompt + tokens[:3])[-1])
    with pytest.raises(hopline.RunError, match="max_context"):
        generate(some_tokens(CONTEXT + 1), 1)
    assert list(generate(prompt[:30], 5)) == greedy(model, prompt[:30], 5)


def test_a_model_that_forgets_by_itself_has_no_limit(recurrent):
    model, generate = recurrent
    prompt = [VOCABULARY, *some_tokens(30)]
    assert list(generate(prompt, 30)) == greedy(model, prompt, 30)


def test_with_sinks_it_goes_on_in_fixed_memory(monkeypatch):
    monkeypatch.setattr(transcript, "MOST_KEPT", 64)
    model, sinks, context = seeded(Transformer), 2, 10
    with pytest.warns(hopline.HoplineWarning, match="last 10 steps and the first 2"):
        generate = hopline.generator(model, context, sinks=sinks, prompt_hop=4)
    prompt = some_tokens(21)
    tokens = generate(prompt, temperature=1, seed=0)
    sequence = prompt + list(itertools.islice(tokens, 500))
    # With one layer, the cache holds just what the model makes of these tokens alone.
    wanted = logits_of(model, sequence[:sinks] + sequence[-context - 1 : -1])[-1]
    assert_close(generate.outputs[0], wanted)
    tracemalloc.start()
    assert sum(1 for _ in itertools.islice(tokens, 600)) == 600
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 8 * 600
    with pytest.raises(hopline.HoplineError, match="keeps only its first 64"):
        generate.rewind(100)
    assert list(generate(prompt[:5], 5)) == greedy(model, prompt[:5], 5)


def test_stop_tokens_end_it_and_are_given(model, generate):
    wanted = greedy(model, [7], 12)
    end = wanted.index(wanted[4]) + 1
    assert list(generate([7], 12, stop=wanted[4])) == wanted[:end]
    assert list(generate([], 12 - end, append=True)) == wanted[end:]
    assert list(generate([7], stop={wanted[4], 999})) == wanted[:end]
    assert list(generate([7], 0)) == []


def test_a_seed_repeats_the_samples(generate):
    first, again, other = (list(generate([7], 20, top_p=0.9, seed=seed)) for seed in (1, 1, 2))
    assert first == again != other


def test_a_hook_edits_the_logits_in_place_or_returns_others(model, generate):
    def only_even(logits):
        logits[1::2] = -np.inf

    logits = logits_of(model, [7])[-1]
    assert list(generate([7], 1, edit=only_even)) == [2 * logits[::2].argmax()]
    assert_close(generate.outputs[0], logits)
    assert list(generate([7], 1, edit=np.negative)) == [logits.argmin()]
    with pytest.raises(hopline.RunError, match="NaN"):
        list(generate([7], 1, edit=lambda x: x * np.nan))
    with pytest.raises(hopline.HoplineError, match="returned shape"):
        list(generate([7], 1, edit=np.argmax))


def test_another_thread_cancels_between_tokens_and_it_can_go_on(model, generate):
    tokens = []
    for token in generate([7], 20):
        tokens.append(token)
        if len(tokens) == 3:
            thread = threading.Thread(target=generate.cancel)
            thread.start()
            thread.join()
    assert len(tokens) == 3
    assert tokens + list(generate([], 5, append=True)) == greedy(model, [7], 8)


@pytest.mark.parametrize("how", ["cancel", "ctrl-c"])
def test_a_prompt_can_be_stopped_halfway(how, model, generate, monkeypatch):
    prompt, executor = some_tokens(35), generate.decoder.executors[1]

    def step(real=executor.step):
        real()
        monkeypatch.undo()
        if how == "ctrl-c":
            raise KeyboardInterrupt
        generate.cancel()

    generate.feed(prompt[:HOP])
    monkeypatch.setattr(executor, "step", step)
    if how == "cancel":
        assert list(generate(prompt, 5)) == []
        assert generate.decoder.position == 2 * HOP
    else:
        with pytest.raises(KeyboardInterrupt):
            list(generate(prompt, 5))
    assert list(generate([], 5, append=True)) == greedy(model, prompt, 5)


def test_two_generations_at_once_need_a_copy(model, generate):
    first, second = generate([7], 5), generate.copy()([9, 4], 5)
    wanted = zip(greedy(model, [7], 5), greedy(model, [9, 4], 5), strict=True)
    assert list(zip(first, second, strict=True)) == list(wanted)
    first, _ = generate([7], 5), generate([9, 4], 5)
    with pytest.raises(hopline.HoplineError, match="a later call"):
        next(first)


def test_a_prompt_may_be_an_array_or_a_batch_of_one(model, generate):
    for prompt in ((3, 4), np.array([3, 4], np.uint8), torch.tensor([[3, 4]]), range(3, 5)):
        assert list(generate(prompt, 3)) == greedy(model, [3, 4], 3)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "prompt is empty"),
        ([], {"append": True}, "prompt is empty"),
        ("some text", {}, "whole numbers"),
        ([1.5], {}, "whole numbers"),
        ([VOCABULARY], {}, "no token 50"),
        ([-1], {}, "no token -1"),
        ([[1, 2], [3, 4]], {}, "one sequence"),
        ([[1, 2], [3]], {}, "one sequence"),
        ([1], {"max_new": -1}, "max_new"),
        ([1], {"temperature": float("nan")}, "temperature"),
        ([1], {"top_k": 0}, "top_k"),
        ([1], {"top_p": 0}, "top_p"),
        ([1], {"seed": -1}, "seed"),
        ([1], {"stop": "."}, "whole numbers"),
        ([1], {"context": {"source": 1}}, "no 'source'"),
    ],
)
def test_a_bad_call_is_refused_at_once(generate, prompt, options, message):
    with pytest.raises(hopline.HoplineError, match=message):
        generate(prompt, **options)


def _both_ways(embed, tokens):
    x = embed(tokens)
    return F.scaled_dot_product_attention(rotated(x), rotated(x), x)


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (_both_ways, {}, "attend to the end"),
        (lambda embed, x: embed(F.pad(x, (-1, 1))), {}, "depends on later tokens"),
        (lambda embed, x: embed(x)[:, -1], {}, "Return every step"),
        (lambda embed, x: embed(x) * (1 + (x.shape[1] < 5)), {}, "changes once more follow"),
        (lambda embed, x: embed(x).argmax(-1), {}, "not a row of logits"),
        (lambda embed, x, extra: embed(x), {}, "context="),
        (lambda embed, x: embed(x), {"output": "scores"}, "no output 'scores'"),
        (lambda embed, x: embed(x), {"context": {"flag": True}}, "is no tensor"),
        (lambda embed, x: embed(x), {"max_context": 0}, "max_context"),
        (lambda embed, x: embed(x), {"delays": [0, 1]}, "pad="),
        (lambda embed, x: embed(x), {"token_shape": (1, 4)}, "axis of time"),
    ],
)
def test_a_model_that_cannot_generate_is_refused(function, options, message):
    with pytest.raises(hopline.HoplineError, match=message):
        hopline.generator(Net(function, nn.Embedding(VOCABULARY, WIDTH)), **options)


def _source(seed, real=7):
    torch.manual_seed(seed)
    return {"source": torch.randn(1, 7, 40), "is_real": torch.arange(7) < real}


@pytest.fixture(scope="module")
def translator():
    model = seeded(Translator)
    return model, hopline.generator(model, context=_source(0), output=[0, 1], prompt_hop=HOP)


def test_static_context_is_computed_once_and_changes_from_call_to_call(translator, monkeypatch):
    model, generate = translator
    taken, prompt, results = steps_taken(generate, monkeypatch), some_tokens(9), []
    for context in (_source(1), _source(1), _source(2, real=4)):
        results.append(list(generate(prompt, 10, context=context)))
        assert results[-1] == greedy(model, prompt, 10, **context)
    assert results[0] != results[2]
    assert taken.count(2) == 2
    programs = generate.decoder.programs
    assert programs.static.multiply_adds == 7 * 40 * 2 * WIDTH > programs.step.program.multiply_adds


def test_further_outputs_come_for_each_token_up_to_the_last_position(translator):
    model, generate = translator[0], translator[1].copy()
    context, tokens = _source(3, real=5), some_tokens(Translator.POSITIONS)
    generate.set_context(source=context["source"].numpy())
    generate.set_context(is_real=context["is_real"])
    logits, weights = generate.feed(tokens)
    wanted = [y.detach() for y in model(torch.tensor([tokens]), **context)]
    assert_close(logits, wanted[0][0])
    assert_close(weights, wanted[1].movedim(1, 0))
    assert_close(generate.outputs[1], wanted[1][:, -1])
    with pytest.raises(hopline.RunError, match="positions end at 24"):
        generate.feed([1])
    with pytest.raises(hopline.HoplineError, match=r"\(1, 9, 40\), but was compiled for"):
        generate.set_context(source=torch.zeros(1, 9, 40))


def test_a_second_start_analyses_nothing_and_new_weights_are_noticed(compiled, monkeypatch):
    model = seeded(Transformer, layers=2)
    with monkeypatch.context() as patch:
        patch.setattr(Analysis, "lower", None)
        again = hopline.generator(model, CONTEXT, prompt_hop=HOP)
    before = greedy(model, [7], 5)
    model.head.weight.data.neg_()
    assert list(again([7], 5)) == before
    changed = hopline.generator(model, CONTEXT, prompt_hop=HOP)
    assert list(changed([7], 5)) == greedy(model, [7], 5) != before


def test_what_was_compiled_runs_without_torch(model, compiled):
    code = """if True:
        import pickle, sys
        from hopline.runtime.decoder import Decoder
        from hopline.runtime.generator import Generator
        generate = Generator(Decoder.start(pickle.load(sys.stdin.buffer), "native"))
        print(list(generate([7], 5)), "torch" in sys.modules)"""
    given = pickle.dumps(compiled.decoder.programs)
    done = subprocess.run(
        [sys.executable, "-c", code], input=given, capture_output=True, check=True
    )
    assert done.stdout.decode().strip() == f"{greedy(model, [7], 5)} False"


def test_threads_change_no_bit():
    model = seeded(lambda: nn.Sequential(nn.Embedding(2048, 512), nn.Linear(512, 2048)))
    one, two = (hopline.generator(model, prompt_hop=4, threads=n).copy() for n in (1, 2))
    assert {x.threads for x in two.decoder.executors} == {checked_threads(2)}
    assert np.array_equal(one.feed(range(5))[0], two.feed(range(5))[0])


def test_int8_says_how_far_it_is_off():
    model = seeded(lambda: nn.Sequential(nn.Embedding(100, 64), nn.Linear(64, 100)))
    with pytest.warns(hopline.HoplineWarning, match=r"changes its logits by up to 0\.0"):
        generate = hopline.generator(model, backend="native+int8", prompt_hop=1)
    assert_close(generate.feed([3, 4])[0], logits_of(model, [3, 4]), 0.03)


class Codebooks(nn.Module):
    """From (1, 3, time) to (1, 3, time, vocabulary). Its last id is padding."""

    def __init__(self):
        super().__init__()
        self.embed, self.body = nn.Embedding(3 * (VOCABULARY + 1), WIDTH), Transformer().layers
        self.heads = nn.Linear(WIDTH, 3 * VOCABULARY)

    def forward(self, tokens):
        x = self.embed(tokens + torch.arange(3)[:, None] * (VOCABULARY + 1)).sum(1)
        return self.heads(self.body(x)).unflatten(-1, (3, VOCABULARY)).transpose(1, 2)


@pytest.mark.parametrize("delays", [(0, 0, 0), (0, 1, 3)], ids=str)
def test_codebooks_with_delays_give_whole_frames(delays):
    model, prompt, count = seeded(Codebooks), [(1, 2, 3), (4, 5, 6)], 9
    rows = [[VOCABULARY] * delay + [x[book] for x in prompt] for book, delay in enumerate(delays)]
    for step in range(len(prompt), len(prompt) + count + max(delays)):
        picks = model(torch.tensor([[row[:step] for row in rows]]))[0, :, -1].argmax(-1)
        for row, pick in zip(rows, picks.tolist(), strict=True):
            row += [pick] * (len(row) == step)
    undelayed = (row[delay + len(prompt) :] for row, delay in zip(rows, delays, strict=True))
    wanted = list(zip(*undelayed, strict=False))[:count]

    generate = hopline.generator(model, 24, delays=delays, pad=VOCABULARY, prompt_hop=4)
    assert list(generate(prompt, 4)) + list(generate([], 5, append=True)) == wanted
    assert list(generate(prompt + wanted[:5], 4)) == wanted[5:]
    end = [frame[0] for frame in wanted].index(wanted[3][0]) + 1
    assert list(generate(prompt, stop=wanted[3][0])) == wanted[:end]
    with pytest.raises(hopline.HoplineError, match="3 ids for each step"):
        generate([1, 2, 3])
    if any(delays):
        with pytest.raises(hopline.HoplineError, match="whole sequence"):
            generate(prompt, append=True)
