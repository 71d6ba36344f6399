"""Language models, with their default configuration. The output is the logits of each token."""

import torch

from gallery.cases import Case, entry

TOKENS = 100
# As Mamba's authors start it. With transformers' own random weights, changing the embeddings' last
# bit moves the offline output by 3e-4 of its peak, so no two implementations would agree.
MAMBA = {
    "hidden_size": 768,
    "num_hidden_layers": 24,
    "initializer_range": 0.02,
    "rescale_prenorm_residual": True,
}


def _teacher_forced(model, **options):
    tokens = torch.randint(model.config.vocab_size, (1, TOKENS))
    return Case(model, (tokens,), 32, None, output_axis=1, options={"output": "logits", **options})


def _published(name):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return _teacher_forced(model, max_context=256)


@entry("GPT-2, with `max_context=256`", "`openai-community/gpt2`", "published")
def gpt2():
    return _published("openai-community/gpt2")


@entry(
    "SmolLM2, a Llama, with `max_context=256`", "`HuggingFaceTB/SmolLM2-135M-Instruct`", "published"
)
def smollm2():
    return _published("HuggingFaceTB/SmolLM2-135M-Instruct")


@entry("Mamba, 130M", "`transformers`")
def mamba():
    from transformers import MambaConfig, MambaForCausalLM

    return _teacher_forced(MambaForCausalLM(MambaConfig(**MAMBA)))


@entry("Mamba2, 130M, with `chunk_size=16`", "`transformers`")
def mamba2():
    from transformers import Mamba2Config, Mamba2ForCausalLM

    sizes = MAMBA | {
        "num_heads": 24,
        "n_groups": 1,
        "chunk_size": 16,
    }
    return _teacher_forced(
        Mamba2ForCausalLM(Mamba2Config(vocab_size=50288, tie_word_embeddings=True, **sizes))
    )
