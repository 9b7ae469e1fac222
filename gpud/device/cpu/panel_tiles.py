"""The innermost loops for `Panels`: integer dot products with inputs that are rounded to int8, a block at a time.

Every vector here has a lane for each of a panel's rows. LLVM cuts it into registers where those are narrower.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from gpud.device.cpu import byte_dots
from gpud.device.cpu.byte_dots import WORDS
from gpud.device.cpu.simd import AVX512, BYTES, F32, FLOAT, FP8_GAIN, I8, I16, I32, I64, KINDS, Emitter, filled
from gpud.formats.format import ceil_div
from gpud.formats.panels import ROWS, VECTOR_BYTES, Panels

TILE_TOKENS, TILE_PANELS = (6, 2) if AVX512 else (3, 1)

_FLOATS = ir.VectorType(FLOAT, ROWS)
_SMALLEST_PEAK = 0x0D000000  # the bits of 4e-31, whose inverse is still finite


class InputLayout(NamedTuple):
    """A block of one token's inputs, in bytes. It starts with its chunks.

    A chunk has its int8 values, and then perhaps an int32 for each group that starts in it. The group's sum starts from
    that, to make up for the `bias` of the weights' bytes.
    """

    chunk_bytes: int
    sums: int
    """Minus the sum of each group's values, for the weights' offsets: int16, or one float32 for a whole block."""
    gain: int
    """float32: what a value of 1 stands for."""
    size: int


class PanelTile(NamedTuple):
    """The addresses for one call of the innermost loop."""

    inputs: list[Any]
    panels: list[Any]
    blocks: Any
    ahead: Any
    pace: Any
    """Prefetching starts `ahead` bytes into each panel, and moves on by `pace` bytes with each chunk."""


class PanelCode:
    """Emits the loops for one format."""

    def __init__(self, form: Panels) -> None:
        self.form = form
        # A weight reaches the dot product as a byte, which is its level plus `bias`.
        lowest, highest = (
            (min(form.levels), max(form.levels)) if form.levels else (-form.zero, 2**form.bits - 1 - form.zero)
        )
        self.signed = highest - lowest > byte_dots.LARGEST_UNSIGNED
        self.bias = -lowest - (128 if self.signed else 0)
        self.largest = 128 if self.signed else highest - lowest
        chunk_bytes = form.chunk + (4 * ceil_div(form.chunk, form.group) if self.bias else 0)
        sums = form.block // form.chunk * chunk_bytes
        gain = sums + (0 if form.offsets == "none" else max(2 * form.groups, 4))
        self.inputs = InputLayout(chunk_bytes, sums, gain, gain + 4)

    def round_inputs(self, e: Emitter, source: Any, target: Any) -> None:
        """From one block of floats to one of inputs."""
        b, form = e.b, self.form
        vectors = [e.load(e.at(source, n, 4), F32, ROWS) for n in range(0, form.block, ROWS)]
        # Sizes are compared as integers, so that a NaN is the largest and spoils the gain.
        peaks = filled(WORDS, _SMALLEST_PEAK)
        for vector in vectors:
            size = b.and_(b.bitcast(vector, WORDS), filled(WORDS, 0x7FFFFFFF))
            peaks = e.invoke("llvm.smax.v16i32", WORDS, peaks, size)
        peak = b.bitcast(e.invoke("llvm.vector.reduce.smax.v16i32", I32, peaks), FLOAT)
        e.store(b.fmul(peak, FLOAT(form.gain / 127)), e.at(target, self.inputs.gain))

        inverse, rounded = e.splat(b.fdiv(FLOAT(127), peak), ROWS), []
        for n, vector in enumerate(vectors):
            rounded.append(b.fptosi(e.invoke("llvm.rint.v16f32", _FLOATS, b.fmul(vector, inverse)), WORDS))
            chunk, column = divmod(n * ROWS, form.chunk)
            e.store(
                b.trunc(rounded[-1], ir.VectorType(I8, ROWS)), e.at(target, chunk * self.inputs.chunk_bytes + column)
            )
        for group in range(form.groups):
            lanes = WORDS(None)
            for values in rounded[group * form.group // ROWS :][: form.group // ROWS]:
                lanes = b.add(lanes, values)
            total = e.invoke("llvm.vector.reduce.add.v16i32", I32, lanes)
            if self.bias:
                chunk, column = divmod(group * form.group, form.chunk)
                place = chunk * self.inputs.chunk_bytes + form.chunk + 4 * (column // form.group)
                e.store(b.mul(total, I32(-self.bias)), e.at(target, place))
            if form.offsets != "none":
                stored = b.sitofp(b.neg(total), FLOAT) if form.groups == 1 else b.trunc(b.neg(total), I16)
                e.store(stored, e.at(target, self.inputs.sums + 2 * group))

    def multiply(self, e: Emitter, tile: PanelTile) -> list[list[Any]]:
        """The products, by token and by panel."""
        b, form = e.b, self.form
        totals = [[cgutils.alloca_once_value(b, _FLOATS(None)) for _ in tile.panels] for _ in tile.inputs]
        ahead = cgutils.alloca_once_value(b, tile.ahead)
        with e.loop(tile.blocks) as number:
            offset = e.at(I64(form.head_bytes), number, form.layout.size)
            inputs = [e.at(row, number, self.inputs.size) for row in tile.inputs]
            sums = self._block_sums(e, tile, offset, inputs, ahead)
            for p, panel in enumerate(tile.panels):
                block = e.at(panel, offset)
                factors = self._floats(e, e.at(block, form.layout.factors))
                values = [b.fmul(b.sitofp(b.load(own[p]), _FLOATS), factors) for own in sums]
                if form.offsets != "none":
                    offsets = self._offset_terms(e, block, inputs)
                    values = [e.fma(value, *term) for value, term in zip(values, offsets, strict=True)]
                for own, value, x in zip(totals, values, inputs, strict=True):
                    e.accumulate(own[p], e.fma, value, _spread(e, e.at(x, self.inputs.gain), FLOAT))
        return [
            [self._with_row_factors(e, panel, b.load(total)) for panel, total in zip(tile.panels, own, strict=True)]
            for own in totals
        ]

    def read_row(self, e: Emitter, panel: Any, row: Any, blocks: Any, out: Any) -> None:
        """Writes the weights of one of a panel's rows as floats."""
        b, form, four = e.b, self.form, ir.VectorType(FLOAT, 4)
        widen = b.sext if self.signed else b.zext
        gain = self._with_row_factors(e, panel, filled(_FLOATS, form.gain))
        with e.loop(blocks) as number, e.loop(I64(form.block // form.chunk)) as chunk:
            block = e.at(e.at(panel, form.head_bytes), number, form.layout.size)
            for quad in range(form.chunk // 4):
                column = e.at(I64(4 * quad), chunk, form.chunk)
                group = b.udiv(column, I64(form.group))
                factors = self._floats(e, e.at(block, form.layout.factors))
                if form.groups > 1:
                    factors = b.fmul(factors, b.sitofp(self._scales(e, block, group), _FLOATS))
                offsets = _FLOATS(None) if form.offsets == "none" else self._offsets(e, block, group)
                factor, offset, scale = (e.splat(b.extract_element(v, row), 4) for v in (factors, offsets, gain))
                codes = b.extract_element(self._quad(e, e.at(block, chunk, form.chunk_bytes), quad), row)
                levels = widen(b.bitcast(codes, ir.VectorType(I8, 4)), ir.VectorType(I32, 4))
                levels = b.sitofp(b.sub(levels, filled(levels.type, self.bias)), four)
                weights = b.fmul(b.fsub(b.fmul(levels, factor), offset), scale)
                e.store(weights, e.at(out, e.at(column, number, form.block), 4))

    def _block_sums(self, e: Emitter, tile: PanelTile, offset: Any, inputs: list[Any], ahead: Any) -> list[list[Any]]:
        """Variables, by token and by panel, with the integer sums of scale * level * input over one block."""
        b, form = e.b, self.form
        blocks, chunks = [e.at(panel, offset) for panel in tile.panels], form.block // form.chunk
        starts = [self._correction(e, x, 0) if form.groups == 1 else WORDS(None) for x in inputs]
        sums = [[cgutils.alloca_once_value(b, start) for _ in blocks] for start in starts]
        with e.loop(I64(chunks)) as chunk:
            codes = [e.at(block, chunk, form.chunk_bytes) for block in blocks]
            values = [e.at(x, chunk, self.inputs.chunk_bytes) for x in inputs]
            for line in range(ceil_div(form.layout.size, 64 * chunks)):
                for panel in tile.panels:
                    e.prefetch(e.at(e.at(panel, b.load(ahead)), line, 64))
            e.accumulate(ahead, b.add, tile.pace)
            if form.groups == 1:
                dots = [[b.load(total) for total in own] for own in sums]
                self._add_dots(e, dots, codes, values, range(form.chunk // 4))
                for own, results in zip(sums, dots, strict=True):
                    for total, result in zip(own, results, strict=True):
                        b.store(result, total)
            else:
                for n, first in enumerate(range(0, form.chunk // 4, form.group // 4)):
                    group = e.at(I64(n), chunk, form.chunk // form.group)
                    dots = [[self._correction(e, x, n)] * len(blocks) for x in values]
                    self._add_dots(e, dots, codes, values, range(first, first + form.group // 4))
                    for p, block in enumerate(blocks):
                        scales = self._scales(e, block, group)
                        for own, results in zip(sums, dots, strict=True):
                            b.store(e.settled(b.add(b.load(own[p]), b.mul(results[p], scales))), own[p])
        return sums

    def _offset_terms(self, e: Emitter, block: Any, inputs: list[Any]) -> list[tuple[Any, Any]]:
        """For each token, two vectors whose product is what the weights' offsets add over one block."""
        b, form = e.b, self.form
        if form.groups == 1:
            offsets = self._offsets(e, block, I64(0))
            return [(offsets, _spread(e, e.at(x, self.inputs.sums), FLOAT)) for x in inputs]
        totals = [WORDS(None)] * len(inputs)
        for group in range(0, form.groups, 2):
            low, high = (self._minima(e, block, I64(group + n)) for n in range(2))
            minima = b.or_(low, b.shl(high, filled(WORDS, 16)))
            for t, x in enumerate(inputs):
                sums = _spread(e, e.at(x, self.inputs.sums + 2 * group), I32)
                totals[t] = b.add(totals[t], byte_dots.pair_products(e, minima, sums))
        factors = self._floats(e, e.at(block, form.layout.offset_factors))
        return [(factors, b.sitofp(total, _FLOATS)) for total in totals]

    def _add_dots(self, e: Emitter, dots: list[list[Any]], codes: list[Any], values: list[Any], quads: range) -> None:
        """Adds to dots[token][panel] the products over some quads of a chunk."""
        running = [[byte_dots.Dot(e, start, self.signed, self.largest) for start in own] for own in dots]
        for quad in quads:
            weights = [self._quad(e, address, quad) for address in codes]
            for own, address in zip(running, values, strict=True):
                four = e.scalar(e.at(address, quad, 4), I32)
                for dot, w in zip(own, weights, strict=True):
                    dot.add(w, four)
        dots[:] = [[dot.total() for dot in own] for own in running]

    def _quad(self, e: Emitter, chunk: Any, quad: int) -> Any:
        """Four columns of a chunk, as the bytes that the dot product takes."""
        b, form = e.b, self.form
        codes, first_vector, lowest_bit = WORDS(None), 0, 0
        for width in form.planes:
            vector, shift = divmod(quad * width, 8)
            plane = b.bitcast(e.load(e.at(chunk, first_vector + vector, VECTOR_BYTES), BYTES, VECTOR_BYTES), WORDS)
            move = b.lshr if shift > lowest_bit else b.shl
            plane = move(plane, filled(WORDS, abs(shift - lowest_bit)))
            codes = b.or_(codes, b.and_(plane, filled(WORDS, 0x01010101 * (2**width - 1 << lowest_bit))))
            first_vector, lowest_bit = first_vector + form.chunk * width // 32, lowest_bit + width
        if form.levels:
            return byte_dots.look_up(e, [level + self.bias for level in form.levels], codes)
        return b.xor(codes, filled(WORDS, 0x80808080)) if self.signed else codes

    def _correction(self, e: Emitter, chunk: Any, group: int) -> Any:
        return _spread(e, e.at(chunk, self.form.chunk + 4 * group), I32) if self.bias else WORDS(None)

    def _scales(self, e: Emitter, block: Any, group: Any) -> Any:
        scales = e.b.sext(e.load(e.at(e.at(block, self.form.layout.scales), group, ROWS), BYTES, ROWS), WORDS)
        return e.b.and_(scales, filled(WORDS, 15)) if self.form.offsets == "packed minimum" else scales

    def _offsets(self, e: Emitter, block: Any, group: Any) -> Any:
        b, layout, kind = e.b, self.form.layout, self.form.offsets
        factors = self._floats(e, e.at(block, layout.factors if kind == "zero point" else layout.offset_factors))
        return factors if kind == "float" else b.fmul(factors, b.sitofp(self._minima(e, block, group), _FLOATS))

    def _minima(self, e: Emitter, block: Any, group: Any) -> Any:
        packed, layout = self.form.offsets == "packed minimum", self.form.layout
        start = e.at(block, layout.scales if packed else layout.minima)
        minima = e.b.zext(e.load(e.at(start, group, ROWS), BYTES, ROWS), WORDS)
        return e.b.lshr(minima, filled(WORDS, 4)) if packed else minima

    def _floats(self, e: Emitter, address: Any) -> Any:
        kind = KINDS[self.form.factor_dtype]
        stored = e.load(address, kind, ROWS)
        if self.form.factor_dtype == "F8_E4M3":
            return e.b.fmul(e.e4m3(stored, ROWS)[0], filled(_FLOATS, FP8_GAIN))
        return e.widen(stored, kind)

    def _with_row_factors(self, e: Emitter, panel: Any, values: Any) -> Any:
        return e.b.fmul(values, e.load(panel, F32, ROWS)) if self.form.row_factors else values


def _spread(e: Emitter, address: Any, kind: Any) -> Any:
    return e.splat(e.scalar(address, kind), ROWS)
