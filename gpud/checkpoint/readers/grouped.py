"""What AWQ, GPTQ and compressed-tensors share: a weight is (code - zero) * scale, with both for a group of columns."""

import functools
import math
from collections.abc import Callable

import numpy as np

from gpud.checkpoint.quantisation import SMALLEST_GROUP, IntegerScheme
from gpud.checkpoint.refusal import Unsupported
from gpud.checkpoint.tensors import TensorTable
from gpud.formats.panels import Panels, Unpacked

LARGEST_BLOCK = 256


def declared_scheme(table: TensorTable, name: str, *tests: Callable[[IntegerScheme], bool]) -> IntegerScheme:
    """The config's scheme that passes the most tests. If it fails one, taking the tensors by it will say how."""
    if not table.quantisation.integers:
        raise Unsupported(f"tensor {name} holds integers, but config.json has no quantization_config that says how")
    return max(table.quantisation.integers, key=lambda scheme: [test(scheme) for test in tests])


def block_size(name: str, scheme: IntegerScheme, depth: int) -> int:
    """A group that is longer than a block, or that a row's end cuts short, becomes several blocks."""
    block = math.gcd(scheme.group, depth, LARGEST_BLOCK)
    if block < SMALLEST_GROUP:
        raise Unsupported(f"tensor {name} has {depth} inputs, but integer weights need a multiple of {SMALLEST_GROUP}")
    return block


@functools.cache
def integer_format(title: str, bits: int, block: int, scale_dtype: str, zero: int, zero_points: bool) -> Panels:
    return Panels(
        title=f"{title}INT{bits}",
        bits=bits,
        block=block,
        group=block,
        zero=zero,
        factor_dtype=scale_dtype,
        offsets="zero point" if zero_points else "none",
    )


def by_block(form: Panels, group: int, codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray | None) -> Unpacked:
    """From scales and zeros [rows, groups]."""
    if group != form.block:
        groups = np.arange(0, codes.shape[1], form.block) // group
        scales, zeros = scales[:, groups], None if zeros is None else zeros[:, groups]
    return Unpacked(codes, scales, minima=zeros)
