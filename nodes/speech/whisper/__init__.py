"""Runs Whisper through the compiler. Only `compiling` needs torch."""
