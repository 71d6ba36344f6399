"""Graphs as they are declared: specs, the node contract, definitions and YAML."""
