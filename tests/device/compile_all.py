"""usage: python -m tests.device.compile_all CAPABILITY. Compiles each kernel and tile at real models' sizes."""

import json
import math
import sys

import numpy as np

from gpud.checkpoint.architecture import Routing
from gpud.checkpoint.block import FP8, MXFP4, Block, Clamp, Scales
from gpud.checkpoint.shards import DTYPES, STORED
from gpud.device.cuda.device import CudaDevice
from gpud.device.cuda.launch import Buffer, Chip
from gpud.device.interface import Attention, Batch, ExpertTable, LatentAttention, Phase
from tests.support.interpreter import Compiler

SHARED_BYTES = {80: 166912, 86: 101376, 89: 101376, 90: 232448, 100: 232448, 120: 101376}
BF16, F16, F32 = DTYPES.values()
I32 = np.dtype(np.int32)


def fake(dtype, *shape):
    return Buffer(0, shape, dtype, None)


def batch(tokens, rotary):
    ints = fake(I32, 1, 4)
    return Batch(
        ints, fake(F32, tokens, rotary), ints, ints, ints, ints, tokens, Phase.DECODE if tokens == 1 else Phase.PREFILL
    )


def attend(device, dtype, tokens, depth):
    gain = {128: fake(F32, depth), 20: fake(F32, 32 * depth)}.get(depth)
    layer = Attention(32, 4, depth, 0.1, 0, math.inf, gain, gain, 1e-6, fake(F32, 32) if depth == 64 else None)
    rotary = 64 if dtype == F16 else depth
    device.attend(fake(F32, tokens, 40 * depth), layer, fake(dtype, 1), batch(tokens, rotary))


def attend_latent(device, dtype, tokens):
    """DeepSeek-V3's sizes. In float32, which nobody publishes, its rank is too large for sm_86 and sm_89."""
    rank = 256 if dtype == F32 else 512
    layer = LatentAttention(fake(dtype, 128, rank, 128), fake(dtype, 128, 128, rank), fake(F32, rank), 1e-6, 0.1, True)
    q, kv = fake(F32, tokens, 128 * 192), fake(F32, tokens, rank + 64)
    device.attend_latent(q, kv, layer, fake(dtype, 1), batch(tokens, 64))


def feed_forward(device, block, tokens):
    bank = ExpertTable(fake(np.dtype(np.int64), 128), block)
    device.experts(fake(F32, tokens, block.hidden), fake(I32, tokens, 8), fake(F32, tokens, 8), bank)


def multiply(device, dtype, tokens):
    for rows in (128, 5120, 20000):
        device.linear(fake(F32, tokens, 2048), fake(DTYPES[dtype], rows, 2048))
    feed_forward(device, Block(2048, 768, dtype), tokens)


def plain(device):
    x = device.gather(fake(BF16, 10, 2048), fake(I32, 2), 1.0)
    device.route(fake(F32, 2, 128), Routing(8, normalise=True), None, fake(np.dtype(np.int64), 128))
    device.route(fake(F32, 2, 1), Routing(1, sigmoid=True))
    device.add(x, x)
    device.block_maxima(fake(F32, 2, 151936), 256)
    device.add_norm(x, x, 1.0, fake(F32, 2048), 1e-6, BF16)
    for tokens in (1, 2, 100, 300, 1000):
        multiply(device, "BF16", tokens)
    one = ExpertTable(fake(np.dtype(np.int64), 1), Block(77, 80))  # an MLP, with sizes that no tile divides
    for tokens in (1, 3):
        device.experts(fake(BF16, tokens, 77), fake(I32, tokens, 1), fake(F32, tokens, 1), one, fake(F32, tokens, 77))
    device.linear(fake(BF16, 1, 77), fake(BF16, 1, 77), fake(F32, 1))
    multiply(device, "F32", 1000)  # which has the largest tiles
    for dtype, depth in ((BF16, 128), (BF16, 20), (F16, 256), (F32, 256)):
        attend(device, dtype, 1, depth)
        attend(device, dtype, 9, depth)


def large(device):
    """What DeepSeek-V3, Kimi-K2, GLM-4.5-Air and gpt-oss add, at their sizes."""
    for tokens in (1, 2, 300, 1000):
        feed_forward(device, Block(7168, 2048, FP8, Scales("F32", 128, 2048)), tokens)
        feed_forward(device, Block(2880, 2880, MXFP4, bias="BF16", clamp=Clamp(7.0, 1.702)), tokens)
    feed_forward(device, Block(4096, 1408, FP8, Scales("BF16", 1, 1408)), 2)
    feed_forward(device, Block(77, 19, FP8, Scales("F32", 128, 128)), 1)
    feed_forward(device, Block(32, 64, MXFP4, bias="F32", clamp=Clamp(7.0, 1.702)), 1)
    for tokens, rows in ((1, 576), (1, 24576), (100, 576), (1000, 576)):
        device.linear(
            fake(BF16, tokens, 7168), fake(STORED["F8_E4M3"], rows, 7168), None, fake(F32, -(-rows // 128), 56)
        )
    for experts, groups, top_groups in ((256, 8, 4), (384, 1, 1)):
        device.route(fake(F32, 2, experts), Routing(8, True, True, 2.5, groups, top_groups), fake(F32, experts))
    for tokens in (1, 9):
        attend(device, BF16, tokens, 64)
        attend_latent(device, BF16, tokens)
    attend_latent(device, F32, 9)


def main(capability):
    driver = Compiler(Chip(capability, SHARED_BYTES[capability], 100, capability >= 90))
    for part in (plain, large):
        part(CudaDevice("cuda:0", driver))
    print(json.dumps([(binary.metadata.name, binary.metadata.shared) for binary in driver.binaries]))


if __name__ == "__main__":
    main(int(sys.argv[1]))
