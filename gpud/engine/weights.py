"""Loads the weights that are not experts."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager

import numpy as np

from gpud.checkpoint.layout import Weight
from gpud.checkpoint.manifest import Manifest, is_float32
from gpud.checkpoint.shards import DTYPES
from gpud.device.interface import Array, Device

Locate = Callable[[str], AbstractContextManager[Weight]]
"""A weight's name -> the weight, in files on this machine that stay there while the context is open."""


def load_dense(manifest: Manifest, device: Device, locate: Locate) -> dict[str, Array]:
    """Matrices keep their dtype. Vectors become float32, and the last norm's takes in the scale of the logits."""

    def load(name: str) -> Array:
        with locate(name) as weight:
            if not is_float32(name, weight):
                return device.load(weight)
            vector = np.frombuffer(b"".join(span.read() for span in weight.spans), DTYPES[weight.dtype])
        return device.upload(
            np.multiply(vector, manifest.check_decoder().logit_scale if name == "norm" else 1, dtype=np.float32)
        )

    with ThreadPoolExecutor(8, "load-dense") as pool:
        return dict(zip(manifest.layout.dense, pool.map(load, manifest.layout.dense), strict=True))
