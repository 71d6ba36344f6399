"""Whisper, through the compiler. Only `network` and `compiling` need torch."""
