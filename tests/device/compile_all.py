"""usage: python -m tests.device.compile_all CAPABILITY. Compiles each kernel and tile at real models' sizes."""

import json
import math
import sys
from unittest import mock

import numpy as np

from gpud.device.cuda import tiles
from gpud.device.cuda.device import CudaDevice
from gpud.device.cuda.launch import Buffer, Chip
from gpud.device.cuda.tiles import Tile
from gpud.device.interface import AttentionParameters, Batch, ExpertTable, LatentParameters, Linear, Phase, Routing
from gpud.device.recurrence import Columns, Convolution, Gate, Scan
from gpud.formats.floats import Floats
from gpud.formats.format import DTYPES, STORED
from gpud.formats.fp8 import WHOLE, Fp8
from gpud.formats.matrix import Matrix, Stack
from gpud.formats.mlp import Clamp, MlpLayout
from gpud.formats.mxfp4 import Mxfp4
from tests.device.compile_sparse import sparse
from tests.support.interpreter import Compiler
from tests.support.matrices import PANELS, mlp_layout

SHARED_BYTES = {80: 166912, 86: 101376, 89: 101376, 90: 232448, 100: 232448, 120: 101376}
BF16, F16, F32 = DTYPES.values()
I32 = np.dtype(np.int32)


def fake(dtype, *shape):
    return Buffer(0, shape, dtype, None)


def linear(form, rows, depth, bias=None):
    return Linear(Stack((Matrix(form, rows, depth),)), fake(STORED["U8"], 1), bias)


def gpt_oss(hidden, width, bias):
    first, down = Matrix(Mxfp4(), 2 * width, hidden), Matrix(Mxfp4(), hidden, width)
    return MlpLayout((first,), down, interleaved=True, bias=bias, clamp=Clamp(7.0, 1.702))


def batch(tokens, rotary):
    ints = fake(I32, 1, 4)
    return Batch(
        ints, fake(F32, tokens, rotary), ints, ints, ints, ints, tokens, Phase.DECODE if tokens == 1 else Phase.PREFILL
    )


def attend(device, dtype, tokens, depth):
    gain = {128: fake(F32, depth), 20: fake(F32, 32 * depth)}.get(depth)
    layer = AttentionParameters(
        32, 4, depth, 0.1, 0, math.inf, gain, gain, 1e-6, fake(F32, 32) if depth == 64 else None
    )
    rotary = 64 if dtype == F16 else depth
    device.attend(fake(F32, tokens, 40 * depth), layer, fake(dtype, 1), batch(tokens, rotary))


def attend_latent(device, dtype, tokens):
    """DeepSeek-V3's sizes. In float32, which nobody publishes, its rank is too large for sm_86 and sm_89."""
    rank = 256 if dtype == F32 else 512
    layer = LatentParameters(fake(dtype, 128, rank, 128), fake(dtype, 128, 128, rank), fake(F32, rank), 1e-6, 0.1, True)
    q, kv = fake(F32, tokens, 128 * 192), fake(F32, tokens, rank + 64)
    device.attend_latent(q, kv, layer, fake(dtype, 1), batch(tokens, 64))


def feed_forward(device, layout, tokens):
    table = ExpertTable(fake(np.dtype(np.int64), 128), layout)
    device.experts(fake(F32, tokens, layout.hidden), fake(I32, tokens, 8), fake(F32, tokens, 8), table)


def multiply(device, dtype, tokens):
    for rows in (128, 5120, 20000):
        device.linear(fake(F32, tokens, 2048), linear(Floats(dtype), rows, 2048))
    feed_forward(device, mlp_layout(2048, 768, Floats(dtype)), tokens)


def plain(device):
    x = device.embed(linear(Floats("BF16"), 10, 2048), fake(I32, 2), 1.0)
    device.route(fake(F32, 2, 128), Routing(8, normalise=True), None, fake(np.dtype(np.int64), 128))
    device.route(fake(F32, 2, 1), Routing(1, sigmoid=True))
    device.add(x, x)
    device.block_maxima(fake(F32, 2, 151936), 256)
    device.add_norm(x, x, 1.0, fake(F32, 2048), 1e-6, BF16)
    for tokens in (1, 2, 100, 300, 1000):
        multiply(device, "BF16", tokens)
    one = ExpertTable(
        fake(np.dtype(np.int64), 1), mlp_layout(77, 80, Floats("BF16"))
    )  # an MLP, with sizes that no tile divides
    for tokens in (1, 3):
        device.experts(fake(BF16, tokens, 77), fake(I32, tokens, 1), fake(F32, tokens, 1), one, fake(F32, tokens, 77))
    device.linear(fake(BF16, 1, 77), linear(Floats("BF16"), 1, 77, fake(F32, 1)))
    multiply(device, "F32", 1000)  # which has the largest tiles
    for dtype, depth in ((BF16, 128), (BF16, 20), (F16, 256), (F32, 256)):
        attend(device, dtype, 1, depth)
        attend(device, dtype, 9, depth)


def large(device):
    """What DeepSeek-V3, Kimi-K2, GLM-4.5-Air and gpt-oss add, at their sizes."""
    for tokens in (1, 2, 300, 1000):
        feed_forward(device, mlp_layout(7168, 2048, Fp8("F32")), tokens)
        feed_forward(device, gpt_oss(2880, 2880, "BF16"), tokens)
    feed_forward(device, mlp_layout(4096, 1408, Fp8("BF16", 1, WHOLE)), 2)
    feed_forward(device, mlp_layout(2048, 768, Fp8("F32"), Floats("F16"), Floats("BF16")), 2)
    feed_forward(device, mlp_layout(77, 19, Fp8("F32")), 1)
    feed_forward(device, gpt_oss(32, 64, "F32"), 1)
    for tokens, rows in ((1, 576), (1, 24576), (100, 576), (1000, 576)):
        device.linear(fake(BF16, tokens, 7168), linear(Fp8("F32"), rows, 7168))
    for experts, groups, top_groups in ((256, 8, 4), (384, 1, 1)):
        device.route(fake(F32, 2, experts), Routing(8, True, True, 2.5, groups, top_groups), fake(F32, experts))
    for tokens in (1, 9):
        attend(device, BF16, tokens, 64)
        attend_latent(device, BF16, tokens)
    attend_latent(device, F32, 9)


def quantised(device):
    """Every feature of panels for one token and for a few, and one format in every tile."""
    for form in PANELS.values():
        for tokens in (1, 2):
            device.linear(fake(BF16, tokens, 2048 + form.block), linear(form, 5120, 2048 + form.block))
    four, six, rows = PANELS["4 bits, minima"], PANELS["6 bits"], PANELS["4 bits, rows"]
    for tokens in (1, 2, 300, 1000):
        feed_forward(device, mlp_layout(2048, 768, four, down=six), tokens)
    for tokens in (1, 1000):
        feed_forward(device, mlp_layout(2048, 768, rows, Floats("BF16"), Fp8("F8_E8M0", 1, 32)), tokens)
    for form in (six, rows):
        device.embed(linear(form, 151936, 2048), fake(I32, 2), 1.0)
    for form in (four, Fp8("F32", WHOLE, WHOLE), Fp8("F32", 32, 32)):
        device.linear(fake(BF16, 1000, 2048), linear(form, 5120, 2048))


def recurrent(device):
    """Gated DeltaNet at Qwen3.5-35B-A3B's sizes, and Mamba-2 and ungated experts at those of Nemotron 3 Nano."""
    recurrence, taps = device.recurrence(), fake(F32, 4, 1)
    for tokens in (1, 9):
        step = batch(tokens, 64)._replace(states=fake(I32, 1, 4))
        for width, channels, heads, key_heads, value in ((12352, 8192, 32, 16, 128), (10304, 6144, 64, 8, 64)):
            is_delta, projected, columns = value == 128, fake(F32, tokens, width), Columns(fake(I32, 4), 1024)
            inputs = Columns(fake(I32, channels // 1024), 1024)
            x = recurrence.convolve(
                projected, Convolution(inputs, taps, None if is_delta else taps, fake(F32, 8, 3)), step
            )
            scan = Scan(fake(I32, heads, 5), taps, key_heads, 128, value, is_delta, fake(F32, 8, heads, 128, value))
            gate = Gate(columns, 128 if is_delta else 512, gain=taps, norm_first=is_delta)
            if tokens == 1:  # these two are the same for any number
                recurrence.gate(recurrence.scan(x, projected, scan, step), projected, gate, BF16)
        ungated = MlpLayout(
            (Matrix(Floats("BF16"), 1856, 2688),), Matrix(Floats("BF16"), 2688, 1856), activation="relu2"
        )
        feed_forward(device, ungated, tokens)
    recurrence.pick(projected, Columns(fake(I32, 20), 256))
    recurrence.gate(fake(BF16, 1, 4096), projected, Gate(Columns(fake(I32, 16), 256), 256, sigmoid=True), BF16)


def gemma(device):
    """Gemma 4 26B's global layers, router and logits."""
    gain = fake(F32, 512)
    layer = AttentionParameters(16, 2, 512, 1.0, 0, math.inf, gain, gain, 1e-6, v_norm=gain)
    for dtype, tokens in ((BF16, 1), (BF16, 9), (F32, 9)):
        device.attend(fake(F32, tokens, 20 * 512), layer, fake(dtype, 1), batch(tokens, 512))
    device.route(fake(F32, 2, 128), Routing(8, normalise=True), scales=fake(F32, 128))
    device.soft_cap(fake(F32, 2, 262144), 30.0)


def segments(device):
    """What a padded step in segments adds."""
    ids, table = fake(I32, 6, 8), ExpertTable(fake(np.dtype(np.int64), 128), None)
    device.route(fake(F32, 6, 128), Routing(8), tally=table.addresses, real_rows=fake(I32, 1))
    handover = device.handover(6, 2880, 8)
    handover.send(fake(BF16, 6, 2880), ids, fake(F32, 6, 8), table)
    handover.receive(fake(F32, 6, 2880), ids, table)


def offered(device):
    """The kinds of tile that only the search tries."""
    for form, tile in ((Floats("BF16"), Tile(128, 256, 64, 8, 3, persistent=1)), (Fp8("F32"), Tile(8, 32, 128, 2, 4))):
        with mock.patch.object(tiles, "expert_tiles", return_value=(tile, tile)):
            feed_forward(device, mlp_layout(2048, 768, form), 8)


def main(capability):
    driver = Compiler(Chip(capability, SHARED_BYTES[capability], 100, capability >= 90))
    for part in (plain, large, quantised, recurrent, sparse, gemma, segments, offered):
        part(CudaDevice("cuda:0", driver))
    print(json.dumps([(binary.metadata.name, binary.metadata.shared) for binary in driver.binaries]))


if __name__ == "__main__":
    main(int(sys.argv[1]))
