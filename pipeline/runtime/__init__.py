"""Steps one Program for any number of slots. Nothing here knows of graphs."""
