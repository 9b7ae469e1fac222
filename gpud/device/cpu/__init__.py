"""The host's cores, driven by Numba kernels that read weights in their stored dtype."""
