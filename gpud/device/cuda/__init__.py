"""NVIDIA GPUs: CuPy for memory, streams, graphs and launches, and Triton for the kernels."""
