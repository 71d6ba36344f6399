"""Nodes that work on frames."""
