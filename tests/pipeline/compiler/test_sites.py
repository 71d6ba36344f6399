"""Traces are lined up, and loops are found, by the place in the code that made each call."""

import torch

from hopline.compiler.rules import RULES
from hopline.compiler.tracing.probes import Probes
from hopline.compiler.tracing.traced_model import TracedModel


def test_a_call_keeps_its_site_once_python_has_sped_up_the_code():
    def model(x):
        total = 0
        for index, channel in enumerate(x):
            total = total + index * channel
        return total

    probes = Probes(TracedModel(model, torch.randn(4, 16), -1), RULES, {})
    sites = {tuple(call.site.key for call in probes.trace(16).calls) for _ in range(12)}
    assert len(sites) == 1
