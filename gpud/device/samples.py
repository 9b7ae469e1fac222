"""Random weights in any format, to check and time kernels without a checkpoint."""

import numpy as np

from gpud.formats.format import DTYPES, STORED
from gpud.formats.fp8 import Fp8
from gpud.formats.matrix import Matrix, lay_out
from gpud.formats.mlp import MlpLayout
from gpud.formats.mxfp4 import Mxfp4
from gpud.formats.panels import Panels, Unpacked


def random_numbers(rng: np.random.Generator, form: Panels, rows: int, depth: int) -> Unpacked:
    """Any codes and scales, with factors that make the weights about as large as a trained model's."""
    blocks, groups, packed = (rows, depth // form.block), (rows, depth // form.group), form.offsets == "packed minimum"
    scale = 1 if form.groups == 1 else 15 if packed else 127
    level = max(form.levels) * form.gain if form.levels else 2 ** (form.bits - 1)
    size = 1 if form.row_factors else 2 / (scale * level * depth**0.5)
    minima = {"zero point": 2**form.bits, "minimum": 64, "packed minimum": 16}.get(form.offsets)

    def factors(size: float) -> np.ndarray:
        return (size * rng.uniform(0.5, 2, blocks)).astype(np.float32).astype(STORED[form.factor_dtype])

    return Unpacked(
        codes=rng.integers(2**form.bits, size=(rows, depth), dtype=np.uint8),
        factors=factors(size),
        scales=rng.integers(0 if packed else -128, scale + 1, groups, np.int8) if form.groups > 1 else None,
        minima=rng.integers(minima, size=groups, dtype=np.uint8) if minima else None,
        offset_factors=None if form.offsets in ("none", "zero point") else factors(depth**-0.5 / (minima or 1)),
        row_factors=rng.uniform(0.5, 2, rows).astype(np.float32) / (level * depth**0.5) if form.row_factors else None,
    )


def random_memory(rng: np.random.Generator, matrices: tuple[Matrix, ...]) -> np.ndarray:
    """uint8, for matrices in any formats."""
    placed, size = lay_out(matrices)
    memory = np.zeros(size, np.uint8)
    for matrix, *starts in placed:
        for start, array in zip(starts, _random_runs(rng, matrix), strict=False):
            memory[start : start + array.nbytes] = array.reshape(-1).view(np.uint8)
    return memory


def random_mlp(rng: np.random.Generator, layout: MlpLayout) -> np.ndarray:
    """uint8, with its biases."""
    matrices, memory = random_memory(rng, layout.matrices), np.zeros(layout.size, np.uint8)
    memory[: len(matrices)] = matrices
    if layout.bias:
        biases = memory[layout.places.gate_up_bias :].view(DTYPES[layout.bias])
        biases[:] = rng.standard_normal(len(biases))
    return memory


def _random_runs(rng: np.random.Generator, matrix: Matrix) -> list[np.ndarray]:
    form, shape = matrix.format, (matrix.rows, matrix.depth)
    if isinstance(form, Panels):
        return [form.pack(random_numbers(rng, form, *shape))]
    if isinstance(form, Mxfp4):
        return [
            rng.integers(256, size=matrix.sizes[0], dtype=np.uint8),
            rng.integers(117, 121, matrix.sizes[1], np.uint8),
        ]
    values = rng.standard_normal(shape, np.float32)
    if isinstance(form, Fp8):
        scales = (rng.uniform(0.5, 2, form.grid(*shape)) * matrix.depth**-0.5 / 64).astype(np.float32)
        return [(64 * values).astype(STORED["F8_E4M3"]), scales.astype(STORED[form.scale_dtype])]
    return [(values * matrix.depth**-0.5).astype(DTYPES[form.dtype])]
