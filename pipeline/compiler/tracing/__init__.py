"""Records what a model does, at several input lengths."""
