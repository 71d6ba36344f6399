"""The GPU backends: generated kernels on CUDA and OpenCL, and torch under a CUDA graph."""
