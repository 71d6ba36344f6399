"""Hopline runs offline PyTorch models live: same output, known latency, faster.

Names load on first use, because importing torch takes seconds and a cached graph needs none of it.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
