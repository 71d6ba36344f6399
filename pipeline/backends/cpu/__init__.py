"""The `native` backend: emits loop nests as LLVM assembly, and runs a hop as one call into it."""
