"""Derives the streaming form of an offline PyTorch model."""
