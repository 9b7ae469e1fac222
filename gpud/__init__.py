"""gpud pools the GPU and host memory of bare-metal machines to serve Mixture-of-Experts models."""

import importlib
from typing import Any

__version__ = "0.1.0"

# Imported on first use: the client brings NumPy and ZeroMQ, and the adapter PyTorch.
_EXPORTS = {"ExpertClient": "gpud.client.experts", "load_model": "gpud.client.adapter"}


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'gpud' has no attribute {name!r}")
    return getattr(importlib.import_module(_EXPORTS[name]), name)
