"""Writes a graph, or a picture of its plan, for use outside Hopline."""
