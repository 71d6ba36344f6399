"""Offline PyTorch models. None of them holds cache code: the compiler derives it."""
