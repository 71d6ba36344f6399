"""Published models, small and with random weights."""

import pytest
from torch import nn

transformers = pytest.importorskip("transformers")


def enlivened(model):
    """Fresh models can be nearly silent, or all bias, and would then prove nothing."""
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 and parameter[0].numel() > 1:
            nn.init.normal_(parameter, std=parameter[0].numel() ** -0.5)
        else:
            nn.init.normal_(parameter, 0 if "bias" in name else 1, 0.05)
    for name, buffer in model.named_buffers():
        if name.endswith(("embed", "embed_sum")):
            buffer.normal_()
    return model.eval()


def encodec(**changes):
    config = transformers.EncodecConfig(
        num_filters=4, hidden_size=16, codebook_dim=16, codebook_size=32, **changes
    )
    return enlivened(transformers.EncodecModel(config))


def mimi(sliding_window=250):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "head_dim": 8, "upsample_groups": 32}
    config = transformers.MimiConfig(
        num_filters=2, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=4,
        codebook_size=32, codebook_dim=16, vector_quantization_hidden_dimension=16, num_quantizers=4, sliding_window=sliding_window, **sizes,
    )  # fmt: skip
    return enlivened(transformers.MimiModel(config))
