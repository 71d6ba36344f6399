"""A loss on what a speech recogniser makes of the sound, which keeps words that spectra miss."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hopline.models import hub
from hopline.models.spectral import power

_MODEL = "openai/whisper-tiny"
_WINDOW, _HOP = 400, 160
_LEVEL, _HISS = 0.05, 3e-4


class RecogniserLoss(nn.Module):
    """The distance between two sounds after Whisper's encoder, which stays as it is."""

    mel: Tensor
    taper: Tensor

    def __init__(self) -> None:
        super().__init__()
        whisper = hub.load(hub.fetch(_MODEL), "WhisperForConditionalGeneration")
        self._encoder = whisper.model.encoder.eval().requires_grad_(False)
        filters = hub.transformers().WhisperFeatureExtractor().mel_filters
        self.register_buffer("mel", torch.tensor(filters).float().T)
        self.register_buffer("taper", torch.hann_window(_WINDOW))

    def forward(self, audio: Tensor, clean: Tensor) -> Tensor:
        scale = _LEVEL * (clean.square().mean(1, keepdim=True) + 1e-12).rsqrt()
        # The same faint hiss goes under both, so that differences in near silence do not count.
        hiss = _HISS * torch.randn_like(clean)
        with torch.no_grad():
            wanted = self._encoded(clean * scale + hiss)
        return (self._encoded(audio * scale + hiss) - wanted).abs().mean()

    def _encoded(self, audio: Tensor) -> Tensor:
        """The encoder's own `forward` takes only 30 s, which is ten times the work."""
        encoder = self._encoder
        spectrum = torch.stft(audio, _WINDOW, _HOP, window=self.taper, return_complex=True)
        bands = ((self.mel @ power(spectrum) + 1e-7).log10() + 4) / 4
        hidden = F.gelu(encoder.conv2(F.gelu(encoder.conv1(bands)))).mT
        hidden = hidden + encoder.embed_positions.weight[: hidden.shape[1]]
        for layer in encoder.layers:
            hidden = layer(hidden, None)
        return encoder.layer_norm(hidden)  # type: ignore[no-any-return]
