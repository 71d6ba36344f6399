"""Fits a graph to its inputs: specs for each node, regions to compile, and the latency."""
