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
GROUPED = {"intermediate_size": 48, "num_key_value_heads": 2}
CONFIGS = {
    "llama": GROUPED,
    "gpt2": {"n_positions": 40, "pad_token_id": 0},  # it looks for padding among its tokens
    "gemma2": GROUPED | {"head_dim": 8, "sliding_window": 8},
    "lfm2": GROUPED | {"layer_types": ["conv", "full_attention"]},
    "bloom": {},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.3},
    "mamba": {"state_size": 4},
}
FAMILIES = [
    pytest.param(x, marks=[] if x in ("llama", "gpt2") else pytest.mark.long) for x in CONFIGS
]


def theirs(model, prompt, count):
    made = model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)
    return made[0, len(prompt) :].tolist()


@pytest.mark.parametrize("family", FAMILIES)
def test_prompts_in_turn_each_give_transformers_own_tokens(family):
    config = transformers.AutoConfig.for_model(family, **SIZES, **CONFIGS[family])
    model = seeded(transformers.AutoModelForCausalLM.from_config, config)
    model.generation_config.eos_token_id = None
    model.generation_config.eos_token_id = [theirs(model, [5], 4)[-1]]
    generate = hopline.generator(model, max_context=40, prompt_hop=8)
    assert list(generate([5], max_new=20)) == theirs(model, [5], 20)
    assert generate.length <= 5
    model.generation_config.eos_token_id = None
    for prompt in (some_tokens(21), some_tokens(3, seed=1), some_tokens(21)[:13], some_tokens(21)):
        assert list(generate(prompt, max_new=20, stop=())) == theirs(model, prompt, 20)


@torch.no_grad()
def test_t5_takes_a_padded_text_as_context():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=VOCABULARY, **sizes)
    model, tokens = seeded(transformers.T5ForConditionalGeneration, config), some_tokens(20)

    def context(length):
        mask = (torch.arange(9) < length).long()[None]
        return {"input_ids": torch.tensor([some_tokens(9, length)]), "attention_mask": mask}

    generate = hopline.generator(model, 24, context=context(9), prompt_hop=8)
    assert not torch.compiler.is_compiling()
    generate.set_context(**context(4))
    wanted = model(decoder_input_ids=torch.tensor([tokens]), **context(4)).logits[0]
    assert_close(generate.feed(tokens)[0], wanted)


@pytest.mark.long
def test_musicgen_gives_transformers_own_frames():
    sizes = SIZES | {"bos_token_id": VOCABULARY, "pad_token_id": VOCABULARY, "eos_token_id": None}
    config = transformers.MusicgenDecoderConfig(
        **sizes, ffn_dim=32, num_codebooks=3, initializer_factor=0.3
    )
    model, start = seeded(transformers.MusicgenForCausalLM, config), [VOCABULARY] * 3
    wanted = model.generate(
        torch.tensor([start]).T,
        attention_mask=torch.ones(1, 1, dtype=torch.int64),  # or it takes the start for padding
        max_new_tokens=20,
        do_sample=False,
        decoder_start_token_id=VOCABULARY,
        num_return_sequences=1,
    )[0].T
    generate = hopline.generator(model, 24, delays=[0, 1, 2], pad=VOCABULARY, token_shape=(3, -1))
    # At its end, transformers pads the early codebooks, which the late ones then read.
    assert [list(frame) for frame in generate([start], 16)] == wanted[:16].tolist()


@pytest.mark.long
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
