"""`hopline run` on a folder."""
