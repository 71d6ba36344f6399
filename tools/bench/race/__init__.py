"""The `hop` suite: six models, and every other way to stream them."""
