"""Runs a graph between its targets: files as fast as it can, devices and networks live."""
