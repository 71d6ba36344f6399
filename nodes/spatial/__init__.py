"""Poses, and sound that comes from a place."""
