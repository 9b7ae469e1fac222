"""The CPU's kernels for `Panels`. They are compiled for each format when a model first needs it."""

from typing import Any, NamedTuple

import msgspec
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpud.device.cpu.native import built_once, read, specialised
from gpud.device.cpu.operand import Operand, Product
from gpud.device.cpu.panel_tiles import TILE_PANELS, TILE_TOKENS, PanelCode, PanelTile
from gpud.device.cpu.simd import I64, wide
from gpud.formats.matrix import Placed
from gpud.formats.panels import ROWS, Panels

AHEAD_BYTES = 2048
"""How far ahead weights are prefetched while memory is the limit."""


class _Routines(NamedTuple):
    prepare: Any
    multiply: Any
    read_row: Any


def operand(placed: Placed, bf16_inputs: bool) -> Operand:
    matrix, form = placed.matrix, placed.matrix.format
    assert isinstance(form, Panels)
    routines = _routines(form)
    return Operand(
        prepare=routines.prepare.address,
        multiply=routines.multiply.address,
        read_row=routines.read_row.address,
        input_bytes=matrix.depth // form.block * PanelCode(form).inputs.size,
        input_step=form.block,
        rows=matrix.rows,
        depth=matrix.depth,
        row_bytes=form.panel_bytes(matrix.depth) // ROWS,
        values=placed.values,
        scales=placed.scales,
    )


def _code(name: Any) -> PanelCode:
    """Intrinsics get their format as a constant string, since Numba caches no routine that encloses an intrinsic."""
    return PanelCode(msgspec.json.decode(name.literal_value, type=Panels))


@intrinsic(prefer_literal=True)
def _round_inputs(_: Any, name: Any, source: Any, target: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        _code(name).round_inputs(wide(context, builder), *args[1:])
        return context.get_dummy_value()

    return types.void(name, types.int64, types.int64), emit


@intrinsic(prefer_literal=True)
def _read_row(_: Any, name: Any, panel: Any, row: Any, blocks: Any, out: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        _code(name).read_row(wide(context, builder), *args[1:])
        return context.get_dummy_value()

    return types.void(name, *[types.int64] * 4), emit


@intrinsic(prefer_literal=True)
def _multiply_tile(
    _: Any,
    name: Any,
    height: Any,
    x: Any,
    panels: Any,
    blocks: Any,
    outs: Any,
    rows: Any,
    stride: Any,
    ahead: Any,
    pace: Any,
) -> Any:
    """For `height` tokens and each of two `panels`, writes the products with its first `rows` to its `outs`."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        height, x, panels, blocks, outs, rows, stride, ahead, pace = args[1:]
        e, code = wide(context, builder), _code(name)
        panels, outs, rows = (cgutils.unpack_tuple(builder, pair)[:TILE_PANELS] for pair in (panels, outs, rows))
        for _, tokens in e.cases(I64(0), height, [0], TILE_TOKENS):
            inputs = [e.scalar(e.at(x, t, 8), I64) for t in range(tokens)]
            for t, results in enumerate(code.multiply(e, PanelTile(inputs, panels, blocks, ahead, pace))):
                for result, out, count in zip(results, outs, rows, strict=True):
                    e.store_first(result, count, e.at(out, t, stride))
        return context.get_dummy_value()

    word, pair = types.int64, types.UniTuple(types.int64, 2)
    return types.void(name, word, word, pair, word, pair, pair, word, word, word), emit


@built_once
def _routines(form: Panels) -> _Routines:
    name, block, chunk = msgspec.json.encode(form).decode(), form.block, form.chunk
    input_bytes = PanelCode(form).inputs.size

    def prepare(source: int, count: int, row: int, start: int) -> None:
        for n in range(count // block):
            _round_inputs(name, source + 4 * block * n, row + (start // block + n) * input_bytes)

    def read_row(operand: int, memory: int, row: int, out: int) -> None:
        matrix = read(operand, Operand, 0)
        panel = memory + matrix.values + row // ROWS * ROWS * matrix.row_bytes
        _read_row(name, panel, row % ROWS, matrix.depth // block, out)

    def multiply(arguments: int) -> None:
        product = read(arguments, Product, 0)
        matrix = read(product.operand, Operand, 0)
        w, panel_bytes = product.memory + matrix.values + product.first * matrix.row_bytes, ROWS * matrix.row_bytes
        tokens, stride, blocks = product.tokens, product.out_stride, matrix.depth // block
        panels, tiles = -(-product.rows // ROWS), -(-tokens // TILE_TOKENS)
        # A tile's panels lie far apart, since two long streams draw more from memory than one.
        gap, pace = -(-panels // TILE_PANELS), panel_bytes // (tiles * (matrix.depth // chunk))
        for first in range(gap):
            second = first + gap
            starts = (w + first * panel_bytes, w + min(second, panels - 1) * panel_bytes)
            rows = (product.rows - first * ROWS, product.rows - second * ROWS)
            for tile in range(tiles):
                t = tile * tokens // tiles
                height, out = (tile + 1) * tokens // tiles - t, product.out + t * stride
                outs = (out + 4 * ROWS * first, out + 4 * ROWS * second)
                # Several tiles share out the prefetching of the next panels.
                ahead = AHEAD_BYTES if tiles == 1 else panel_bytes + tile * panel_bytes // tiles
                _multiply_tile(name, height, product.inputs + 8 * t, starts, blocks, outs, rows, stride, ahead, pace)

    return _Routines(specialised(prepare, form), specialised(multiply, form), specialised(read_row, form))
