"""Models for a microphone array. They take spectra of (batch, microphones, bins, frames)."""

import torch
import torch.nn.functional as F
from torch import nn

import hopline


def running_mean(x, forgetting=0.99):
    """Along axis 2."""

    def step(mean, frame):
        mean = forgetting * mean + (1 - forgetting) * frame
        return mean, mean

    return hopline.scan(step, torch.zeros(x.shape[:2] + x.shape[3:], dtype=x.dtype), x, 2)


class Mvdr(nn.Module):
    """Passes what reaches all microphones at once, and as little else as it can."""

    def forward(self, spectra):
        x = spectra.permute(0, 2, 3, 1)[..., None]
        covariance = running_mean(x @ x.mH)
        power = torch.einsum("...ii->...", covariance).real[..., None, None]
        loaded = covariance + (0.01 * power + 1e-9) * torch.eye(x.shape[-2])
        weights = torch.linalg.solve(loaded, torch.ones_like(x))
        return ((weights.mH @ x) / weights.sum(-2, keepdim=True).conj())[:, None, ..., 0, 0]


class Wpe(nn.Module):
    """Subtracts what earlier frames predict. It solves inside its recurrence."""

    def forward(self, spectra):
        past = torch.cat([F.pad(spectra, (lag, 0))[..., :-lag] for lag in (2, 3)], 1)
        now, past = (x.permute(0, 2, 3, 1)[..., None] for x in (spectra, past))
        batch, taps = now.shape[:2], past.shape[-2]

        def step(sums, frames):
            now, past = frames
            weighted = past / (now.abs().square().mean(-2, keepdim=True) + 1e-3)
            covariance = 0.95 * sums[0] + weighted @ past.mH
            correlation = 0.95 * sums[1] + weighted @ now.mH
            factor = torch.linalg.cholesky(covariance + torch.eye(taps))
            return (covariance, correlation), now - torch.cholesky_solve(
                correlation, factor
            ).mH @ past

        sums = tuple(now.new_zeros(*batch, taps, size) for size in (taps, now.shape[-2]))
        return hopline.scan(step, sums, (now, past), 2)[..., 0].permute(0, 3, 1, 2)
