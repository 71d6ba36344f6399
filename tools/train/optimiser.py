"""Muon for weight matrices and AdamW for the rest."""

from __future__ import annotations

import torch
from torch import Tensor, nn


def _orthogonalise(matrix: Tensor) -> Tensor:
    """Push all singular values towards one, by Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalise(matrix.T).T
    x: Tensor = matrix / (matrix.norm() + 1e-9)
    for _ in range(5):  # with the coefficients that Muon's authors published
        gram = x @ x.T
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
    return x


class Optimiser:
    """torch's own Muon takes no convolution weights, and works in bfloat16: slow on a CPU."""

    def __init__(self, module: nn.Module, weight_decay: float = 0.03) -> None:
        named = dict(module.named_parameters())
        self._matrices = {
            name: weight
            for name, weight in named.items()
            if weight.ndim > 1 and "weight" in name and "head" not in name
        }
        self._momentum = {name: torch.zeros_like(w) for name, w in self._matrices.items()}
        others = [weight for name, weight in named.items() if name not in self._matrices]
        self._adam = torch.optim.AdamW([{"params": others}], betas=(0.9, 0.98), weight_decay=0)
        self._module, self._weight_decay = module, weight_decay

    @torch.no_grad()
    def step(self, rate: float) -> None:
        nn.utils.clip_grad_norm_(self._module.parameters(), 1.0)
        for name, weight in self._matrices.items():
            if weight.grad is None:
                continue
            momentum = self._momentum[name].lerp_(weight.grad, 0.05)
            update = _orthogonalise(weight.grad.lerp(momentum, 0.95).flatten(1))
            size = 0.2 * max(update.shape) ** 0.5  # as large as an AdamW update
            weight.mul_(1 - rate * self._weight_decay)
            weight.sub_(update.reshape(weight.shape), alpha=rate * size)
        self._adam.param_groups[0]["lr"] = rate
        self._adam.step()
        self._module.zero_grad()

    def state_dict(self) -> dict[str, dict[str, Tensor]]:
        return {"momentum": self._momentum, "adam": self._adam.state_dict()}

    def load_state_dict(self, state: dict[str, dict[str, Tensor]]) -> None:
        for name, momentum in self._momentum.items():
            momentum.copy_(state["momentum"][name])
        self._adam.load_state_dict(state["adam"])
