"""Loads the weights that are not experts."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager

import numpy as np

from gpud.checkpoint.architecture import Latent
from gpud.checkpoint.block import Block, activation_dtype, scale_tile
from gpud.checkpoint.layout import Weight
from gpud.checkpoint.manifest import Manifest, is_float32
from gpud.checkpoint.shards import STORED
from gpud.device.interface import Array, Device, ExpertTable

Locate = Callable[[str], AbstractContextManager[Weight]]
"""A weight's name -> the weight, in files on this machine that stay there while the context is open."""


def load_dense(manifest: Manifest, device: Device, locate: Locate) -> dict[str, Array | ExpertTable]:
    """Matrices keep their dtype. Vectors become float32, and the last norm's takes in the scale of the logits."""
    model, layout = manifest.check_decoder(), manifest.layout

    def read(name: str) -> np.ndarray:
        with locate(name) as weight:
            return weight.read().view(STORED[weight.dtype]).reshape(weight.shape)

    def load(name: str) -> dict[str, Array | ExpertTable]:
        if model.latent and name.endswith("kv_up"):
            matrix = _decoded(read(name), read(f"{name}_scales")) if f"{name}_scales" in layout.dense else read(name)
            keys, values = map(device.upload, _split_heads(matrix, model.latent))
            return {f"{name}_keys": keys, f"{name}_values": values}
        if is_float32(name, layout.dense[name]):
            scale = model.logit_scale if name == "norm" else 1
            return {name: device.upload(np.multiply(read(name), scale, dtype=np.float32))}
        with locate(name) as weight:
            array = device.load(weight)
        block = layout.blocks.get(name)
        return {name: array} | ({f"{name}_bank": _bank_of_one(device, array, block)} if block else {})

    with ThreadPoolExecutor(8, "load-dense") as pool:
        return {name: array for loaded in pool.map(load, layout.dense) for name, array in loaded.items()}


def _bank_of_one(device: Device, array: Array, block: Block) -> ExpertTable:
    return ExpertTable(device.upload(np.array([device.address(array)])), block)


def _decoded(values: np.ndarray, scales: np.ndarray) -> np.ndarray:
    rows, columns = (
        np.arange(size) // tile for size, tile in zip(values.shape, scale_tile(values, scales), strict=True)
    )
    decoded: np.ndarray = np.multiply(values, scales[rows][:, columns], dtype=np.float32)
    return decoded.astype(activation_dtype(values.dtype))


def _split_heads(matrix: np.ndarray, latent: Latent) -> tuple[np.ndarray, np.ndarray]:
    """[heads, rank, plain] takes queries into the latent space, and [heads, value, rank] takes results out of it."""
    heads = matrix.reshape(-1, latent.plain + latent.value, latent.rank)
    return heads[:, : latent.plain].swapaxes(1, 2), heads[:, latent.plain :]
