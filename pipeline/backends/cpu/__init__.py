"""The CPU default: the whole step as machine code, built through LLVM."""
