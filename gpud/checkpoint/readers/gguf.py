"""GGUF's quantised types, and the matrices that llama.cpp's converter has rearranged."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpud.checkpoint.gguf.names import PairedRows
from gpud.checkpoint.gguf.types import PANELS, TYPES
from gpud.checkpoint.shards import Tensor
from gpud.checkpoint.tensors import TensorTable, Wanted
from gpud.errors import BadCheckpoint
from gpud.formats.floats import Floats
from gpud.formats.format import DTYPES
from gpud.formats.matrix import Matrix
from gpud.formats.panels import ROWS
from gpud.formats.weight import Source, Span, StoredMatrix

READABLE = (*DTYPES, *PANELS)


class ToPanels(NamedTuple):
    """From rows of blocks, a band at a time."""

    kind: str
    depth: int
    paired_head_rows: int = 0

    def write(self, spans: Sequence[Span], target: np.ndarray) -> None:
        from gpud.checkpoint import packer
        from gpud.checkpoint.gguf.blocks import unpack

        (span,), form, row_bytes = spans, PANELS[self.kind], TYPES[self.kind].bytes_of(self.depth)
        step = math.lcm(ROWS, self.paired_head_rows or 1)
        for band, part in packer.bands(form, span.size // row_bytes, self.depth, target, step):
            rows = _read_rows(span, band, row_bytes)
            packer.pack(form, unpack(self.kind, _unpaired(rows, self.paired_head_rows)), part)


class Unpair(NamedTuple):
    """From floats with `PairedRows`."""

    rows: int
    head_rows: int

    def write(self, spans: Sequence[Span], target: np.ndarray) -> None:
        (span,) = spans
        heads = target.reshape(self.rows // self.head_rows, self.head_rows, -1)
        for head, piece in zip(heads, span.pieces(heads[0].size), strict=True):
            head[:] = _unpaired(_read_rows(piece, range(self.head_rows), head.shape[1]), self.head_rows)


class JoinLatent(NamedTuple):
    """kv_b_proj as floats, from the keys' part [heads, rank, plain] and the values' part [heads, value, rank]."""

    keys: Tensor
    values: Tensor
    dtype: str

    def write(self, spans: Sequence[Span], target: np.ndarray) -> None:
        heads, rank, plain = self.keys.shape
        keys, values = (span.pieces(span.size // heads) for span in spans)
        for head in target.view(DTYPES[self.dtype]).reshape(heads, -1, rank):
            head[:plain] = _read_floats(next(keys), self.keys).T
            head[plain:] = _read_floats(next(values), self.values)


def read(table: TensorTable, wanted: Wanted) -> list[StoredMatrix] | None:
    if wanted.name.endswith("kv_b_proj.weight") and wanted.name.replace("kv_b", "k_b") in table:
        return [_latent(table, wanted)]
    if wanted.name not in table:
        return None
    kind = table.dtype_of(wanted.name)
    if kind not in PANELS and not isinstance(table.peek(wanted.name), PairedRows):
        return None
    tensor = table.take(wanted.name, *wanted.stored_shape(wanted.rows, wanted.depth), dtypes=READABLE)
    if kind not in PANELS:
        return [StoredMatrix(Matrix(Floats(tensor.dtype), wanted.rows, wanted.depth), in_order(tensor))]
    if wanted.transposed:
        raise BadCheckpoint(f"tensor {wanted.name} has its rows and columns the wrong way round")
    matrix = Matrix(PANELS[tensor.dtype], wanted.rows, wanted.depth)
    repack = ToPanels(tensor.dtype, wanted.depth, tensor.head_rows if isinstance(tensor, PairedRows) else 0)
    return [StoredMatrix(matrix, Source((span,), repack)) for span in wanted.spans(tensor)]


def in_order(tensor: Tensor) -> Source:
    """A tensor of floats, with its rows as transformers has them."""
    return Source((tensor.span,), Unpair(tensor.shape[0], tensor.head_rows) if isinstance(tensor, PairedRows) else None)


def _latent(table: TensorTable, wanted: Wanted) -> StoredMatrix:
    key_name, value_name = wanted.name.replace("kv_b", "k_b"), wanted.name.replace("kv_b", "v_b")
    shape = table.shape_of(key_name)
    heads, plain = shape[0], shape[-1]
    keys = table.take(key_name, heads, wanted.depth, plain, dtypes=READABLE)
    values = table.take(value_name, heads, wanted.rows // heads - plain, wanted.depth, dtypes=READABLE)
    if wanted.rows % heads:
        raise BadCheckpoint(f"tensor {key_name} has {heads} heads, which config.json contradicts")
    dtype = keys.dtype if keys.dtype == values.dtype and keys.dtype in DTYPES else "BF16"
    source = Source((keys.span, values.span), JoinLatent(keys, values, dtype))
    return StoredMatrix(Matrix(Floats(dtype), wanted.rows, wanted.depth), source)


def _read_rows(span: Span, rows: range, row_bytes: int) -> np.ndarray:
    data = np.empty((len(rows), row_bytes), np.uint8)
    Span(span.file, span.offset + rows.start * row_bytes, data.size).read_into(data.reshape(-1).data)
    return data


def _read_floats(span: Span, tensor: Tensor) -> np.ndarray:
    """One of the tensor's matrices."""
    _, rows, depth = tensor.shape
    data = _read_rows(span, range(rows), TYPES[tensor.dtype].bytes_of(depth))
    if tensor.dtype in DTYPES:
        return data.view(DTYPES[tensor.dtype])
    from gpud.checkpoint.gguf.blocks import unpack

    return PANELS[tensor.dtype].decode(unpack(tensor.dtype, data))


def _unpaired(rows: np.ndarray, head_rows: int) -> np.ndarray:
    if not head_rows:
        return rows
    return rows.reshape(-1, head_rows // 2, 2, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)
