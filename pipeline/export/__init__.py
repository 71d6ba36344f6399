"""Writes a graph for use outside Hopline: as C, as an audio plug-in, or one region as ONNX."""
