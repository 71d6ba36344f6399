"""Graphs: the YAML format, the node contract and the planner."""
