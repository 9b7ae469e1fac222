"""One tile of x @ w.T, for each way that w is stored: float32 [BM,BN], with zeros for the rows that are not `live`.

Quantised weights are the left operand, which Hopper's tensor cores take from registers, where they are decoded.
"""

import triton
import triton.language as tl

from gpud.device.cuda import decode, panels
from gpud.formats.mxfp4 import GROUP

_GROUP = tl.constexpr(GROUP)
PRECISION = tl.constexpr("tf32x3")
"""For float32 operands. Plain TF32 cuts them short, which shrinks every product by a thousandth."""
_E2M1, _BF16 = tl.constexpr("e2m1"), tl.constexpr("bf16")

# Four E4M3 codes -> four bf16. sm_80 and sm_86 have no FP8 type, and the others convert it to bf16 only at a low rate.
# Each code is widened with its sign and moved under bf16's fields, where it is 2^120 times too small. The code for NaN
# is found by comparing the same bits as float16; the mask that this gives is itself a NaN, and is added.
_HALF_OF_E4M3 = """
prmt.b32 bits, $2, 0, {selector};
shl.b32 bits, bits, 4;
and.b32 bits, bits, 0x87F087F0;
abs.f16x2 size, bits;
set.eq.u32.f16x2 size, size, top;
fma.rn.bf16x2 {result}, bits, gain, size;
"""
_E4M3_TO_BF16 = tl.constexpr(
    "{\n.reg .b32 bits, size, top, gain, first;\nmov.b32 top, 0x07F007F0;\nmov.b32 gain, 0x7B807B80;"
    + _HALF_OF_E4M3.format(selector="0x9180", result="first")
    + _HALF_OF_E4M3.format(selector="0xB3A2", result="$1")
    + "mov.b32 $0, first;\n}"
)


@triton.jit
def _step(at: tl.tensor, k: tl.tensor, live: tl.tensor, left: tl.tensor, WHOLE: tl.constexpr) -> tl.tensor:
    """The next columns `k` of some rows, of which only `left` remain unless the steps are WHOLE."""
    if WHOLE:
        values = tl.load(at) if live is None else tl.load(at, live, 0)
    else:
        values = tl.load(at, k < left if live is None else live & (k < left), 0)
    return values


@triton.jit
def plain(
    x: tl.tensor,
    x_rows: tl.tensor,
    live: tl.tensor,
    w: tl.tensor,
    w_rows: tl.tensor,
    X_WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    BK: tl.constexpr,
) -> tl.tensor:
    k = tl.arange(0, BK)
    a = x + x_rows.to(tl.int64)[:, None] * X_WIDTH + k[None, :]
    b = w + w_rows.to(tl.int64)[None, :] * DEPTH + k[:, None]
    total = tl.zeros([x_rows.shape[0], w_rows.shape[0]], tl.float32)
    for done in range(0, DEPTH, BK):
        inputs = _step(a, k[None, :], live[:, None], DEPTH - done, DEPTH % BK == 0)
        weights = _step(b, k[:, None], None, DEPTH - done, DEPTH % BK == 0).to(inputs.dtype)
        total = tl.dot(inputs, weights, total, PRECISION)
        a += BK
        b += BK
    return total


@triton.jit
def fp8(
    x: tl.tensor,
    x_rows: tl.tensor,
    live: tl.tensor,
    w: tl.tensor,
    w_rows: tl.tensor,
    scales: tl.tensor,
    bands: tl.tensor,
    STORAGE: tl.constexpr,
    BK: tl.constexpr,
) -> tl.tensor:
    """`bands` are the rows of `scales` for w_rows. A scale that covers a whole step multiplies float32 sums, so that
    no weight is rounded. Shorter ones multiply the weights, which is exact too for powers of two."""
    DEPTH: tl.constexpr = STORAGE.depth
    COLUMNS: tl.constexpr = STORAGE.columns
    TILE_DEPTH: tl.constexpr = STORAGE.tile_depth
    k = tl.arange(0, BK)
    a = x + x_rows.to(tl.int64)[None, :] * DEPTH + k[:, None]
    b = w + w_rows.to(tl.int64)[:, None] * DEPTH + k[None, :]
    scales += bands[:, None] * COLUMNS
    scale = decode.to_float(tl.load(scales), STORAGE)
    total = tl.zeros([w_rows.shape[0], x_rows.shape[0]], tl.float32)
    for done in range(0, DEPTH, BK):
        codes = _step(b, k[None, :], None, DEPTH - done, DEPTH % BK == 0)
        inputs = _step(a, k[:, None], live[None, :], DEPTH - done, DEPTH % BK == 0)
        weights = tl.inline_asm_elementwise(_E4M3_TO_BF16, "=r,=r,r", [codes], tl.bfloat16, is_pure=True, pack=4)
        if COLUMNS == 1:
            total = tl.dot(weights, inputs, total)
        elif TILE_DEPTH < BK:
            tile = tl.arange(0, BK // TILE_DEPTH)[None, :]
            each = _step(scales + done // TILE_DEPTH + tile, tile, None, COLUMNS - done // TILE_DEPTH, DEPTH % BK == 0)
            tiles = tl.reshape(weights, [w_rows.shape[0], BK // TILE_DEPTH, TILE_DEPTH]).to(tl.float32)
            tiles *= decode.to_float(each, STORAGE)[:, :, None]
            total = tl.dot(tl.reshape(tiles.to(tl.bfloat16), weights.shape), inputs, total)
        else:
            # The next step's scale is fetched early, to hide its latency.
            following = tl.load(scales + tl.minimum((done + BK) // TILE_DEPTH, COLUMNS - 1))
            total += tl.dot(weights, inputs) * scale
            scale = decode.to_float(following, STORAGE)
        a += BK
        b += BK
    return tl.trans(total * scale if COLUMNS == 1 else total)


@triton.jit
def mxfp4(
    x: tl.tensor,
    x_rows: tl.tensor,
    live: tl.tensor,
    w: tl.tensor,
    w_rows: tl.tensor,
    scales: tl.tensor,
    DEPTH: tl.constexpr,
    BK: tl.constexpr,
) -> tl.tensor:
    k, pair, group = tl.arange(0, BK)[:, None], tl.arange(0, BK // 2)[None, :], tl.arange(0, BK // _GROUP)[None, :]
    a = x + x_rows.to(tl.int64)[None, :] * DEPTH + k
    b = w + w_rows[:, None] * (DEPTH // 2) + pair
    scales += w_rows[:, None] * (DEPTH // _GROUP) + group
    total = tl.zeros([w_rows.shape[0], x_rows.shape[0]], tl.float32)
    for done in range(0, DEPTH, BK):
        left = DEPTH - done
        codes = _step(b, pair, None, left // 2, DEPTH % BK == 0)
        powers = _step(scales, group, None, left // _GROUP, DEPTH % BK == 0)
        inputs = _step(a, k, live[None, :], left, DEPTH % BK == 0)
        total = tl.dot_scaled(codes, powers, _E2M1, inputs, None, _BF16, total, fast_math=True)
        a += BK
        b += BK // 2
        scales += BK // _GROUP
    return tl.trans(total)


@triton.jit
def rows_from(first: tl.tensor, COUNT: tl.constexpr, STORAGE: tl.constexpr) -> tl.tensor:
    """COUNT rows as `stored` takes them. Those past the matrix's end are replaced by its last."""
    return tl.minimum(first + STORAGE.run * tl.arange(0, COUNT // STORAGE.run), STORAGE.rows - 1)


@triton.jit
def stored(
    x: tl.tensor,
    x_rows: tl.tensor,
    live: tl.tensor,
    address: tl.tensor,
    rows: tl.tensor,
    padded_rows: tl.tensor,
    STORAGE: tl.constexpr,
    BK: tl.constexpr,
) -> tl.tensor:
    """With `rows` of a matrix in any format, in the memory at `address`. They may reach into the next matrix;
    `padded_rows` are the same ones, if the first matrix's last band is counted as whole."""
    DEPTH: tl.constexpr = STORAGE.depth
    memory = tl.multiple_of(address.to(tl.pointer_type(tl.uint8)), 16)
    if STORAGE.coding == "FP8":
        scales = (memory + STORAGE.scales).to(tl.pointer_type(STORAGE.element))
        bands = padded_rows // STORAGE.tile_rows
        total = fp8(x, x_rows, live, memory + STORAGE.values, rows, scales, bands, STORAGE, BK)
    elif STORAGE.coding == "panels":
        x += x_rows.to(tl.int64) * DEPTH
        if x_rows.shape[0] == 1:
            total = panels.one_token(x, memory + STORAGE.values, padded_rows // 8, STORAGE, BK, False)
        elif x_rows.shape[0] <= panels.FEW and 4 * STORAGE.panels.chunk <= BK:
            total = panels.few_tokens(x, live, memory + STORAGE.values, padded_rows // 8, STORAGE, BK)
        else:
            total = panels.many_tokens(x, live, memory + STORAGE.values, padded_rows // 8, STORAGE, BK)
    elif STORAGE.coding == "MXFP4":
        total = mxfp4(x, x_rows, live, memory + STORAGE.values, rows, memory + STORAGE.scales, DEPTH, BK)
    else:
        w = tl.multiple_of(address.to(tl.pointer_type(STORAGE.element)), 16)
        w += STORAGE.values // (STORAGE.element.primitive_bitwidth // 8)
        total = plain(x, x_rows, live, w, rows, DEPTH, DEPTH, BK)
    return total
