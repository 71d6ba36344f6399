"""The Program: one fixed-shape step, as plain data that every backend reads."""
