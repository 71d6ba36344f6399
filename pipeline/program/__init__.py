"""The Program: one hop's work at fixed shapes, as plain data that every backend reads."""
