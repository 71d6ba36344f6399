"""Hides the room behind a person. Pictures here are (frames, channels, height, width)."""
