"""Causal video models. They take (batch, time, channels, height, width), as YCbCr in 0..1."""
