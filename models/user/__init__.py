"""A user's own PyTorch module: its weights, and the layout of its tensors."""
