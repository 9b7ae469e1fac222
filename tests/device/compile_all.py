"""usage: python -m tests.device.compile_all CAPABILITY. Compiles each kernel and tile for Qwen3-30B's sizes."""

import json
import math
import sys

import numpy as np

from gpud.checkpoint.shards import DTYPES
from gpud.device.cuda.device import CudaDevice
from gpud.device.cuda.launch import Buffer, Chip
from gpud.device.interface import Attention, Bank, Batch
from tests.support.interpreter import Compiler

SHARED_BYTES = {80: 166912, 86: 101376, 89: 101376, 90: 232448}
BF16, F16, F32 = DTYPES.values()
I32 = np.dtype(np.int32)


def fake(dtype, *shape):
    return Buffer(0, shape, dtype, None)


def attend(device, dtype, tokens, depth):
    gain = {128: fake(F32, depth), 20: fake(F32, 32 * depth)}.get(depth)
    layer = Attention(32, 4, depth, 0.1, 0, math.inf, gain, gain, 1e-6)
    ints = fake(I32, 1, 4)
    batch = Batch(ints, fake(F32, tokens, depth), ints, ints, ints, ints, tokens)
    device.attend(fake(F32, tokens, 40 * depth), layer, fake(dtype, 1), batch)


def multiply(device, dtype, tokens):
    x = fake(F32, tokens, 2048)
    for rows in (128, 5120, 20000):
        device.linear(x, fake(dtype, rows, 2048))
    bank = Bank(fake(np.dtype(np.int64), 128), 768, dtype)
    device.experts(x, fake(I32, tokens, 8), fake(F32, tokens, 8), bank)


def main(capability):
    driver = Compiler(Chip(capability, SHARED_BYTES[capability], 100))
    device = CudaDevice("cuda:0", driver)
    x = device.gather(fake(BF16, 10, 2048), fake(I32, 2), 1.0)
    device.route(fake(F32, 2, 128), 8, "normalised", fake(np.dtype(np.int64), 128))
    device.route(fake(F32, 2, 1), 1, "sigmoid")
    device.add_norm(x, x, 1.0, fake(F32, 2048), 1e-6, BF16)
    for tokens in (1, 2, 100, 300, 1000):
        multiply(device, BF16, tokens)
    one = Bank(fake(np.dtype(np.int64), 1), 80, BF16)  # an MLP, with sizes that no tile divides
    for tokens in (1, 3):
        device.experts(fake(BF16, tokens, 77), fake(I32, tokens, 1), fake(F32, tokens, 1), one, fake(F32, tokens, 77))
    device.linear(fake(BF16, 1, 77), fake(BF16, 1, 77), fake(F32, 1))
    multiply(device, F32, 1000)  # which has the largest tiles
    for dtype, depth in ((BF16, 128), (BF16, 20), (F16, 256), (F32, 256)):
        attend(device, dtype, 1, depth)
        attend(device, dtype, 9, depth)
    print(json.dumps([(binary.metadata.name, binary.metadata.shared) for binary in driver.binaries]))


if __name__ == "__main__":
    main(int(sys.argv[1]))
