"""The command line, training, evaluation and benchmarks."""
