"""Nodes that turn speech into tokens and events."""
