"""From a Program to loop nests: plain data that an emitter for any target can turn into code."""
