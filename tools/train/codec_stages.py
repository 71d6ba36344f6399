"""Trains the codec's encoder, codebooks and decoder. Its vocoder stays as it is."""

from __future__ import annotations

import numpy as np
import torch
import torch.distributed as distributed
from torch import Tensor

from hopline.models.flow.tasks import EXPONENT
from hopline.models.spectral import MEL_FLOOR
from hopline.models.speech.codec import Codec, ResidualQuantiser
from hopline.models.speech.configs import HOP
from hopline.tokens import UNUSED
from hopline.tools.train.data import Data
from hopline.tools.train.hearing import AudibleError
from hopline.tools.train.recipes import Recipe
from hopline.tools.train.trainer import Stage
from hopline.tools.train.voices import Voices

_MEMORY = 0.97  # of a codebook's running means
_LEAST_STAGES = 6


@torch.no_grad()
def _move_codes(quantiser: ResidualQuantiser, latent: Tensor, tokens: Tensor) -> None:
    """Each code moves towards what it was picked for. One that is seldom picked starts afresh."""
    left, picks, books = latent.flatten(0, 1), tokens.flatten(0, 1), quantiser.books
    for book, chosen in zip(books, picks.T, strict=True):
        counts = torch.bincount(chosen, minlength=len(book))[:, None]
        left = left - book[chosen]
        pull = torch.zeros_like(book).index_add_(0, chosen, left) / counts.clamp(min=1)
        idle = (counts == 0) & (torch.rand_like(book[:, :1]) < (0.003 if book.any() else 1))
        fresh = (left + book[chosen])[torch.randint(len(left), (len(book),), device=left.device)]
        book.copy_(torch.where(idle, 0.6 * fresh, book + pull * (1 - _MEMORY ** (counts / 3))))
    if distributed.is_initialized():
        distributed.broadcast(books, 0)


def _sent(rng: np.random.Generator, shape: torch.Size) -> Tensor:
    """How many stages of each frame arrive: stage dropout, and now and then a lost packet."""
    clips, frames, stages = shape
    counts = np.where(
        rng.random(clips) < 0.55, _LEAST_STAGES, rng.integers(_LEAST_STAGES, stages + 1, clips)
    )
    sent = np.repeat(counts[:, None], frames, 1)
    for clip in np.flatnonzero(rng.random(clips) < 0.2):
        start = rng.integers(4, frames)
        sent[clip, start : start + rng.integers(1, 5)] = 0
    return torch.from_numpy(sent)[..., None]


def codec_stages(model: Codec, data: Data, recipe: Recipe) -> list[Stage]:
    voices = Voices(data.recordings("speech"), recipe.frames * HOP)
    device = model.quantiser.books.device
    hearing = AudibleError().to(device)

    def powers(log_mel: Tensor) -> Tensor:
        magnitudes = (log_mel.exp() - MEL_FLOOR).clamp(min=0) @ model.vocoder.unmix
        return torch.nn.functional.pad(magnitudes.square() + 1e-12, (0, 1))

    def loss(rng: np.random.Generator) -> Tensor:
        audio = torch.from_numpy(voices.batch(rng, recipe.batch)[0]).to(device)
        gains = 10 ** (0.25 * torch.randn(len(audio), 1, device=device)).clamp(-0.8, 0.45)
        wanted = model.mel(audio * gains)[:, :-1]
        latent = model.latent(wanted)
        with torch.no_grad():
            tokens = model.quantiser(latent)
            sent = _sent(rng, tokens.shape).to(device)
            stages = torch.arange(tokens.shape[-1], device=device)
            arrived = torch.where(stages < sent, tokens, UNUSED)
            coded = model.quantiser.vectors(arrived).sum(-2)
        if torch.is_grad_enabled():  # validation must leave the codes as they are
            _move_codes(model.quantiser, latent, tokens)
        # The error's size keeps a gradient, so the encoder learns what is cheap to code.
        error = coded - latent
        size = error.norm(dim=-1, keepdim=True)
        through = latent + error.detach() * (size / (size.detach() + 1e-9))
        made = model.bands(torch.where(sent > 0, through, 0), sent.float()).clamp(max=1)
        level = wanted.exp().square().mean((1, 2), keepdim=True).log() / 2
        loud_made, loud_wanted = (((x - level) * EXPONENT).exp() for x in (made, wanted))
        errors = (loud_made - loud_wanted).square() + 0.003 * (made - wanted).square()
        # Each clip counts by its ratio of error, so the high rates keep improving too.
        spectral = (errors.mean((1, 2)) + 3e-4).log().mean()
        audible = hearing.adapted(powers(made), powers(wanted))
        total: Tensor = 0.5 * spectral + audible + 1e-3 * latent.square().mean()
        return total

    return [recipe.stage("predictor", model.coder, loss)]
