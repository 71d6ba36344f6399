"""A TorchScript module, run so that it makes the same calls every time."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from hopline.compiler.tracing.portable import portable


class ScriptedModel(nn.Module):
    def __init__(self, script: nn.Module) -> None:
        super().__init__()
        # A copy of a script ignores the float32 weights that the tracer offers it.
        for tensor in (*script.parameters(), *script.buffers()):
            tensor.data = portable(tensor)
        self.script = script
        self.eval()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # TorchScript would otherwise rewrite the graph after a few calls, for the shapes it saw.
        with torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
            return self.script(*args, **kwargs)
