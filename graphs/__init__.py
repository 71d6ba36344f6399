"""The shipped graphs, runnable by name."""
