"""Hopline runs offline PyTorch models live: same output, known latency, faster.

Names load on first use, because importing torch takes seconds and a cached graph needs none of it.
"""

import lazy_loader

from hopline import files  # noqa: F401 (it notes the time now, before a user's nodes are defined)

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
