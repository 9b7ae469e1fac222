"""gpud pools the GPU and host memory of bare-metal machines to serve Mixture-of-Experts models."""

__version__ = "0.1.0"
