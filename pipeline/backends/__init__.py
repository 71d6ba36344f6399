"""Backends: each runs a Program for a number of slots, behind `Executor`."""
