"""Takes a checkpoint's tensors by name, checks them against config.json, and joins them into weights."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gpud.checkpoint.block import FP8, MX_GROUP, MXFP4, SCALE_ALIGNMENT, SCALE_BLOCK, Block, Scales
from gpud.checkpoint.layout import Weight
from gpud.checkpoint.refusal import Unsupported
from gpud.checkpoint.shards import DTYPES, Span, Tensor
from gpud.errors import BadCheckpoint

_E4M3 = "F8_E4M3"


class Matrix(NamedTuple):
    values: Tensor
    scales: Tensor | None
    scale_rows: int
    """How many rows share a scale."""


class Tensors:
    """Remembers which were never asked for."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.all = tensors
        self.unused = set(tensors)

    def take(self, name: str, *shape: int, dtypes: Collection[str] = DTYPES) -> Tensor:
        tensor = self.all.get(name)
        if tensor is None:
            raise BadCheckpoint(f"tensor {name} is missing")
        if tensor.dtype not in dtypes:
            raise Unsupported(f"tensor {name} has dtype {tensor.dtype}, where gpud reads {', '.join(dtypes)}")
        if tensor.shape != shape:
            raise BadCheckpoint(f"tensor {name} has shape {list(tensor.shape)}, but config.json implies {list(shape)}")
        self.unused.discard(name)
        return tensor

    def weight(self, name: str, *shape: int) -> Weight:
        return self.stacked({name: shape[0]}, *shape[1:])

    def stacked(self, rows: dict[str, int], *rest: int) -> Weight:
        parts = [self.take(name, count, *rest) for name, count in rows.items()]
        return Weight(_spans(parts), _dtype(parts, next(iter(rows))), (sum(rows.values()), *rest))

    def matrix(self, name: str, *shape: int) -> Matrix:
        """Floats, or FP8 with its scales."""
        values = self.take(name, *shape, dtypes=(*DTYPES, _E4M3))
        if values.dtype != _E4M3:
            return Matrix(values, None, 0)
        by_row = self.all.get(f"{name}_scale")
        if by_row and by_row.shape == (*shape[:-1], 1):
            return Matrix(values, self.take(f"{name}_scale", *by_row.shape), 1)
        tiles = (*shape[:-2], *(-(-size // SCALE_BLOCK) for size in shape[-2:]))
        return Matrix(values, self.take(f"{name}_scale" if by_row else f"{name}_scale_inv", *tiles), SCALE_BLOCK)

    def linear(self, key: str, rows: dict[str, int], depth: int) -> dict[str, Weight]:
        """Matrices stacked into one under `key`, and under KEY_scales the scales of each band of its rows."""
        parts, name = [self.matrix(name, count, depth) for name, count in rows.items()], next(iter(rows))
        values = [part.values for part in parts]
        found = {key: Weight(_spans(values), _dtype(values, name), (sum(rows.values()), depth))}
        if grids := _scales(parts, name):
            # Where one matrix ends inside a tile, bands are lower than tiles, and a tile's scales are repeated.
            tile, columns = parts[0].scale_rows, grids[0].shape[1]
            band = math.gcd(tile, *list(rows.values())[:-1])
            spans = _spans(grids)
            if band < tile:
                spans = tuple(
                    _slice(grid, row // tile)
                    for grid, count in zip(grids, rows.values(), strict=True)
                    for row in range(0, count, band)
                )
            found[f"{key}_scales"] = Weight(spans, grids[0].dtype, (-(-sum(rows.values()) // band), columns))
        return found

    def block(self, names: Sequence[str], like: Block) -> tuple[Weight, Block]:
        """From a tensor each for gate, up and down."""
        (gate, up, down), hidden, width = names, like.hidden, like.width
        parts = [self.matrix(gate, width, hidden), self.matrix(up, width, hidden), self.matrix(down, hidden, width)]
        tile = parts[0].scale_rows or 1
        tensors, block = _assemble(parts, gate, like, up_row=-(-width // tile) * tile)
        spans = _spans(tensors)
        return Weight(spans, "U8", (sum(span.size for span in spans),)), block

    def fused(self, names: Sequence[str], like: Block, count: int) -> tuple[list[Weight], Block]:
        """`count` blocks, from one tensor for all their gates and ups and one for their downs."""
        shapes = dict(zip(names, [(2 * like.width, like.hidden), (like.hidden, like.width)], strict=True))
        stored = [self.all[name].shape[1:] if name in self.all else () for name in names]
        turned = stored == [shape[::-1] for shape in shapes.values()]
        if f"{names[0]}_blocks" in self.all:
            tensors, block = self._packed(shapes, count), replace(like, dtype=MXFP4)
        else:
            parts = [self.matrix(name, count, *shape[:: -1 if turned else 1]) for name, shape in shapes.items()]
            tensors, block = _assemble(parts, names[0], like, up_row=like.width)
            if turned and parts[0].scale_rows == 1:
                raise Unsupported(f"tensor {names[0]} is transposed, with a scale for each input")
        matrices = tuple((tensor.shape[1], tensor.shape[2]) for tensor in tensors) if turned else ()
        if like.clamp:
            biases = [self.take(f"{name}_bias", count, rows) for name, (rows, _) in shapes.items()]
            tensors, block = tensors + biases, replace(block, bias=_dtype(biases, f"{names[0]}_bias"))
        shape = (block.size,)
        return [
            Weight(tuple(_slice(tensor, n) for tensor in tensors), "U8", shape, matrices) for n in range(count)
        ], block

    def _packed(self, shapes: dict[str, tuple[int, int]], count: int) -> list[Tensor]:
        if any(depth % MX_GROUP for _, depth in shapes.values()):
            raise BadCheckpoint(f"MXFP4 needs a hidden size and an expert width that {MX_GROUP} divides")
        return [
            self.take(f"{name}_{part}", count, rows, depth // MX_GROUP, *rest, dtypes=("U8",))
            for part, rest in (("blocks", [MX_GROUP // 2]), ("scales", []))
            for name, (rows, depth) in shapes.items()
        ]


def _assemble(parts: list[Matrix], name: str, like: Block, up_row: int) -> tuple[list[Tensor], Block]:
    values = [part.values for part in parts]
    dtype, grids = _dtype(values, name), _scales(parts, name)
    if not grids:
        return values, replace(like, dtype=dtype)
    first, lead = values[0].span, values[0].shape[:-2]
    if gap := -3 * like.hidden * like.width % SCALE_ALIGNMENT:  # any bytes will do
        values.append(Tensor(Span(first.file, first.offset, math.prod(lead) * gap), "U8", (*lead, 1, gap)))
    return values + grids, replace(like, dtype=FP8, scales=Scales(grids[0].dtype, parts[0].scale_rows, up_row))


def _scales(parts: list[Matrix], name: str) -> list[Tensor]:
    if len({(part.scale_rows, part.scales and part.scales.dtype) for part in parts}) > 1:
        raise Unsupported(f"tensor {name} and its companions differ in how they are scaled")
    return [part.scales for part in parts if part.scales]


def _dtype(parts: list[Tensor], name: str) -> str:
    if len(dtypes := {part.dtype for part in parts}) > 1:
        raise Unsupported(f"tensor {name} and its companions differ in dtype: {', '.join(sorted(dtypes))}")
    return parts[0].dtype


def _spans(parts: list[Tensor]) -> tuple[Span, ...]:
    return tuple(part.span for part in parts)


def _slice(tensor: Tensor, n: int) -> Span:
    """tensor[n]"""
    size = tensor.span.size // tensor.shape[0]
    return Span(tensor.span.file, tensor.span.offset + n * size, size)
