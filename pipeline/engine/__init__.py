"""Runs a plan: the engine, its stages, and the streams and pools on top of it."""
