"""The CPU's kernels for `Panels`. They are compiled for each format when a model first needs it."""

from typing import Any, NamedTuple

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpud.device.cpu.native import built_once, read, specialised
from gpud.device.cpu.operand import Operand, Product
from gpud.device.cpu.panel_tiles import TILE_PANELS, TILE_TOKENS, PanelCode, Tile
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


@built_once
def _routines(form: Panels) -> _Routines:
    code = PanelCode(form)
    return _Routines(_preparer(code), _multiplier(code), _row_reader(code))


def _preparer(code: PanelCode) -> Any:
    block, input_bytes = code.form.block, code.inputs.size

    @intrinsic
    def round_inputs(_: Any, source: Any, target: Any) -> Any:
        def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
            code.round_inputs(wide(context, builder), *args)
            return context.get_dummy_value()

        return types.void(types.int64, types.int64), emit

    def prepare(source: int, count: int, row: int, start: int) -> None:
        for n in range(count // block):
            round_inputs(source + 4 * block * n, row + (start // block + n) * input_bytes)

    return specialised(prepare, code.form)


def _row_reader(code: PanelCode) -> Any:
    block = code.form.block

    @intrinsic
    def decode(_: Any, panel: Any, row: Any, blocks: Any, out: Any) -> Any:
        def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
            code.read_row(wide(context, builder), *args)
            return context.get_dummy_value()

        return types.void(*[types.int64] * 4), emit

    def read_row(operand: int, memory: int, row: int, out: int) -> None:
        matrix = read(operand, Operand, 0)
        decode(memory + matrix.values + row // ROWS * ROWS * matrix.row_bytes, row % ROWS, matrix.depth // block, out)

    return specialised(read_row, code.form)


def _multiplier(code: PanelCode) -> Any:
    block, chunk = code.form.block, code.form.chunk

    @intrinsic
    def multiply_tile(
        _: Any, height: Any, x: Any, panels: Any, blocks: Any, outs: Any, rows: Any, stride: Any, ahead: Any, pace: Any
    ) -> Any:
        """For `height` tokens and each of two `panels`, writes the products with its first `rows` to its `outs`."""

        def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
            height, x, panels, blocks, outs, rows, stride, ahead, pace = args
            e = wide(context, builder)
            panels, outs, rows = (cgutils.unpack_tuple(builder, pair)[:TILE_PANELS] for pair in (panels, outs, rows))
            for _, tokens in e.cases(I64(0), height, [0], TILE_TOKENS):
                inputs = [e.scalar(e.at(x, t, 8), I64) for t in range(tokens)]
                for t, results in enumerate(code.multiply(e, Tile(inputs, panels, blocks, ahead, pace))):
                    for result, out, count in zip(results, outs, rows, strict=True):
                        e.store_first(result, count, e.at(out, t, stride))
            return context.get_dummy_value()

        word, pair = types.int64, types.UniTuple(types.int64, 2)
        return types.void(word, word, pair, word, pair, pair, word, word, word), emit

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
                multiply_tile(height, product.inputs + 8 * t, starts, blocks, outs, rows, stride, ahead, pace)

    return specialised(multiply, code.form)
