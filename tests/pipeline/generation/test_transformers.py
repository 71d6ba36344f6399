"""`hopline.generator` and its sampling, against transformers' own."""

import numpy as np
import pytest
import torch

import hopline
from hopline.runtime.sampling import Sampler

from support.language import VOCABULARY, seeded, some_tokens
from support.streams import assert_close

transformers = pytest.importorskip("transformers")

SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.3,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
CONFIGS = {
    "llama": {"intermediate_size": 48, "num_key_value_heads": 2},
    "gpt2": {"n_positions": 40},
}


def theirs(model, prompt, count):
    given = torch.tensor([prompt])
    made = model.generate(given, max_new_tokens=count, do_sample=False, pad_token_id=0)
    return made[0, len(prompt) :].tolist()


@pytest.mark.parametrize("family", CONFIGS)
def test_prompts_in_turn_each_give_transformers_own_tokens(family):
    config = transformers.AutoConfig.for_model(family, **SIZES, **CONFIGS[family])
    model = seeded(transformers.AutoModelForCausalLM.from_config, config)
    generate = hopline.generator(model, max_context=40, prompt_hop=8)
    for prompt in (some_tokens(21), some_tokens(3, seed=1), some_tokens(21)[:13], some_tokens(21)):
        assert list(generate(prompt, max_new=20)) == theirs(model, prompt, 20)

    model.generation_config.eos_token_id = [2, theirs(model, [5], 20)[3]]
    stopping = hopline.generator(model, max_context=40, prompt_hop=1)
    assert list(stopping([5], max_new=20)) == theirs(model, [5], 20)
    assert stopping.length <= 5


@torch.no_grad()
def test_whisper_takes_its_features_as_context():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    config = transformers.WhisperConfig(
        **{f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()},
        **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 2),
        vocab_size=VOCABULARY,
        decoder_start_token_id=1,
        d_model=16,
        num_mel_bins=4,
        max_source_positions=10,
        max_target_positions=48,
        init_std=0.3,
    )
    model = seeded(transformers.WhisperForConditionalGeneration, config)
    generate = hopline.generator(model, context={"input_features": torch.zeros(1, 4, 20)})
    for features in torch.randn(2, 1, 4, 20):
        seen, context = [], {"input_features": features}
        tokens = [1, *generate([1], 48, stop=(), context=context, edit=seen.append)]
        assert_close(seen, model(features, decoder_input_ids=torch.tensor([tokens[:-1]])).logits[0])


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(0.6, None, None), (None, 4, None), (1.7, 9, 0.7)]
)
def test_samples_have_the_distribution_of_transformers(temperature, top_k, top_p):
    logits = scores = 1.5 * torch.randn(1, 12)
    for warper, setting in [
        (transformers.TemperatureLogitsWarper, temperature),
        (transformers.TopKLogitsWarper, top_k),
        (transformers.TopPLogitsWarper, top_p),
    ]:
        scores = warper(setting)(None, scores) if setting else scores
    wanted = scores.softmax(-1)[0].numpy()
    picks = Sampler(temperature, top_k, top_p, seed=0).pick(logits.expand(4000, -1).numpy())
    found = np.bincount(picks, minlength=12) / len(picks)
    assert abs(found - wanted).max() < 0.025
    assert not found[wanted == 0].any()
