"""Reads `Panels` into registers. One thread takes all the columns of a row's chunk, so it works out their scale once.

A tensor here has an element for each (row, chunk), and a tuple of tensors runs along the chunk. A weight is
scale * (byte - CODING.zero) - offset, and a quad is a word with the bytes of four columns.
"""

import triton
import triton.language as tl

from gpud.formats import panels

_ROWS, _VECTOR_BYTES = tl.constexpr(panels.ROWS), tl.constexpr(panels.VECTOR_BYTES)


@triton.jit
def _instruction(NAME: tl.constexpr, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(NAME + " $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.uint32, True, 1)


@triton.jit
def _pick_bytes(low: tl.tensor, high: tl.tensor, selector: tl.tensor) -> tl.tensor:
    """Each of the selector's four lowest nibbles picks one of the two words' eight bytes."""
    return _instruction("prmt.b32", low, high, selector)


@triton.jit
def _multiply_add_pairs(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    return _instruction("fma.rn.bf16x2", a, b, c)


@triton.jit
def _as_pair(value: tl.tensor) -> tl.tensor:
    """A word with the float32 twice, as bf16."""
    return tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $1, $1;", "=r,r", [value], tl.uint32, True, 1)


@triton.jit
def to_float(stored: tl.tensor, STORAGE: tl.constexpr) -> tl.tensor:
    """A scale of any dtype. Those of one byte come as uint8, since not every chip knows them."""
    if STORAGE.scale_dtype == "F8_E8M0":
        value = tl.maximum(stored.to(tl.uint32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    elif STORAGE.scale_dtype == "F8_E4M3":
        bits = (stored.to(tl.int8, bitcast=True).to(tl.uint32) << 20) & 0x87F00000
        value = bits.to(tl.float32, bitcast=True) * 2.0**120
    else:
        value = stored.to(tl.float32)
    return value


@triton.jit
def _panel(memory: tl.tensor, eights: tl.tensor, STORAGE: tl.constexpr) -> tl.tensor:
    return memory + (eights // 2).to(tl.int64) * STORAGE.panels.panel_bytes


@triton.jit
def row_factors(memory: tl.tensor, eights: tl.tensor, rows: tl.tensor, STORAGE: tl.constexpr) -> tl.tensor:
    return tl.load(_panel(memory, eights, STORAGE).to(tl.pointer_type(tl.float32)) + (eights % 2 * 8 + rows))


@triton.jit
def _load_array(
    place: tl.tuple,
    START: tl.constexpr,
    COLUMNS: tl.constexpr,
    BYTES: tl.constexpr,
    TYPE: tl.constexpr,
    CODING: tl.constexpr,
) -> tl.tensor:
    """From an array at START in each block, which has BYTES for every so many COLUMNS.

    Steps are powers of two, so the way to a step and the way within it add up, and only the first changes in a loop.
    """
    panel, rows, done, columns, inside = place
    SIZE: tl.constexpr = TYPE.primitive_bitwidth // 8
    PER_BLOCK: tl.constexpr = CODING.block_bytes // SIZE
    within = columns // CODING.block * PER_BLOCK + columns % CODING.block // COLUMNS * (BYTES // SIZE)
    step = done // CODING.block * PER_BLOCK + done % CODING.block // COLUMNS * (BYTES // SIZE)
    return tl.load(panel.to(tl.pointer_type(TYPE)) + (within + rows) + step.to(tl.int64) + START // SIZE, inside, 0)


@triton.jit
def load_chunks(
    memory: tl.tensor,
    eights: tl.tensor,
    rows: tl.tensor,
    done: tl.tensor,
    columns: tl.tensor,
    STORAGE: tl.constexpr,
    BK: tl.constexpr,
) -> tl.tuple:
    """The chunks of rows 8 * eights + rows that start at done + columns, in a step of BK: their words of codes, and
    each of their groups' scale and offset. Those past the depth have weights of 0."""
    CODING: tl.constexpr = STORAGE.panels
    inside = columns < STORAGE.depth - done if STORAGE.depth % BK else tl.full(columns.shape, True, tl.int1)
    panel = _panel(memory, eights, STORAGE) + CODING.head_bytes
    place = (panel, eights % 2 * 8 + rows, tl.cast(done, tl.uint32), columns, inside)
    words: tl.tuple = ()
    for n in tl.static_range(CODING.chunk_bytes // _VECTOR_BYTES):
        words += (_load_array(place, n * _VECTOR_BYTES, CODING.chunk, CODING.chunk_bytes, tl.uint32, CODING),)
    factor = _load_factors(place, CODING.factors, STORAGE)
    if CODING.offsets == "none":
        offset_factor = tl.zeros(factor.shape, tl.float32)
    elif CODING.offsets == "zero point":
        offset_factor = factor
    else:
        offset_factor = _load_factors(place, CODING.offset_factors, STORAGE)
    scales: tl.tuple = ()
    offsets: tl.tuple = ()
    for n in tl.static_range((CODING.chunk - 1) // CODING.group + 1):
        scale, offset = factor, offset_factor
        if CODING.offsets == "packed minimum":
            both = _load_array(place, CODING.scales + n * _ROWS, CODING.group, _ROWS, tl.uint8, CODING)
            scale, offset = scale * (both & 15), offset * (both >> 4)
        elif CODING.group < CODING.block:
            scale *= _load_array(place, CODING.scales + n * _ROWS, CODING.group, _ROWS, tl.int8, CODING)
        if CODING.minima < CODING.factors:
            offset *= _load_array(place, CODING.minima + n * _ROWS, CODING.group, _ROWS, tl.uint8, CODING)
        scales += (scale,)
        offsets += (offset,)
    return words, scales, offsets


@triton.jit
def _load_factors(place: tl.tuple, START: tl.constexpr, STORAGE: tl.constexpr) -> tl.tensor:
    CODING: tl.constexpr = STORAGE.panels
    return to_float(_load_array(place, START, CODING.block, 0, STORAGE.element, CODING), STORAGE) * CODING.gain


@triton.jit
def _from_plane(
    words: tl.tuple, QUAD: tl.constexpr, FIRST: tl.constexpr, BITS: tl.constexpr, LOWEST: tl.constexpr
) -> tl.tensor:
    """A quad's BITS from the plane that starts at word FIRST, moved to bit LOWEST of each byte."""
    word = words[FIRST + QUAD * BITS // 8]
    SHIFT: tl.constexpr = QUAD * BITS % 8 - LOWEST
    moved = word >> SHIFT if SHIFT >= 0 else word << -SHIFT
    return moved & (((1 << BITS) - 1 << LOWEST) * 0x01010101)


@triton.jit
def _look_up(codes: tl.tensor, upper: tl.tensor, CODING: tl.constexpr) -> tl.tensor:
    """The bytes for four nibbles: both halves of the table answer, and `upper` picks between them."""
    low = _pick_bytes(CODING.table[0], CODING.table[1], codes)
    return _pick_bytes(low, _pick_bytes(CODING.table[2], CODING.table[3], codes), upper)


@triton.jit
def quads(words: tl.tuple, CODING: tl.constexpr) -> tl.tuple:
    found: tl.tuple = ()
    if CODING.has_table:
        for n in tl.static_range(len(words)):
            codes, upper = words[n] & 0x77777777, (words[n] >> 1) & 0x44444444 | 0x32103210
            first, second = _look_up(codes, upper, CODING), _look_up(codes >> 16, upper >> 16, CODING)
            found += (_pick_bytes(first, second, 0x6420), _pick_bytes(first, second, 0x7531))
    else:
        LOW: tl.constexpr = CODING.low_bits
        for n in tl.static_range(CODING.chunk // 4):
            quad = _from_plane(words, n, 0, LOW, 0)
            if CODING.high_bits > 0:
                quad |= _from_plane(words, n, CODING.chunk * LOW // 32, CODING.high_bits, LOW)
            found += (quad,)
    return found


@triton.jit
def raised_level(quad: tl.tensor, BYTE: tl.constexpr, CODING: tl.constexpr) -> tl.tensor:
    """float32: one of its bytes plus CODING.raised_by. The byte is put into a float's fraction, and not converted."""
    if CODING.wide:
        value = _pick_bytes(0x47000000, quad, 0x3040 + (BYTE << 4)).to(tl.float32, bitcast=True) - 32768.0
    else:
        value = _pick_bytes(0x43000000, quad, 0x3400 + (BYTE << 8)).to(tl.float32, bitcast=True)
    return value


@triton.jit
def _centred_pair(quad: tl.tensor, HALF: tl.constexpr, CODING: tl.constexpr) -> tl.tensor:
    """Two of its bytes less CODING.centre, exactly, as bf16. Under 0x43, seven bits stand for 128 more than them."""
    pair = _pick_bytes(0x43, quad, 0x0504 + HALF * 0x0202)
    if CODING.wide:  # the eighth bit decides between taking away 256 and 128
        centred = _multiply_add_pairs(pair & 0xFF7FFF7F, 0x3F803F80, pair & 0x00800080 ^ 0xC380C380)
    else:
        centred = _multiply_add_pairs(pair, 0x3F803F80, (0xC300 + CODING.centre) * 0x10001)
    return centred


@triton.jit
def joined(parts: tl.tuple) -> tl.tensor:
    """One tensor, with more axes of 2 at its end that together count through the parts."""
    for _axis in tl.static_range(5):
        if len(parts) > 1:
            fewer: tl.tuple = ()
            for n in tl.static_range(len(parts) // 2):
                fewer += (tl.join(parts[n], parts[n + len(parts) // 2]),)
            parts = fewer
    return parts[0]


@triton.jit
def bfloat16_weights(words: tl.tuple, scales: tl.tuple, offsets: tl.tuple, CODING: tl.constexpr) -> tl.tensor:
    """`joined` along the chunk. Levels are centred first, so that a rounded scale and offset do not cancel."""
    each = quads(words, CODING)
    PAIRS: tl.constexpr = 2 * len(each) // len(scales)
    pairs: tl.tuple = ()
    for group in tl.static_range(len(scales)):
        scale = _as_pair(scales[group])
        if CODING.offsets == "none" and CODING.centre == CODING.zero:
            middle = 0x80008000
        else:
            middle = _as_pair(scales[group] * (CODING.centre - CODING.zero) - offsets[group])
        for n in tl.static_range(group * PAIRS, (group + 1) * PAIRS):
            pairs += (_multiply_add_pairs(_centred_pair(each[n // 2], n % 2, CODING), scale, middle),)
    both = joined(pairs)
    return tl.join(both.to(tl.uint16), (both >> 16).to(tl.uint16)).to(tl.bfloat16, bitcast=True)
