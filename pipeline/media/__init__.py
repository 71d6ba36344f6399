"""Files, pipes and devices that a graph's inputs and outputs bind to."""
