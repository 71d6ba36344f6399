"""The nodes that a graph can name."""
