"""The kernels of sparse attention and of several residual streams, at the sizes of the models that need them."""

import numpy as np

from gpud.device.cuda.launch import Buffer
from gpud.device.interface import Batch, LatentParameters, Phase, Routing
from gpud.device.sparse import Context, HeadNorm, Heads, History, Picks, Pooling, Rotation, Softmax
from gpud.device.streams import Mixing
from gpud.formats.format import DTYPES

BF16, _, F32 = DTYPES.values()
KERNELS = {"pool", "remember", "store", "score", "pick", "attend_picked"}
KERNELS |= {"write_streams", "silu", "read_gated", "read_mixed", "match"}


def floats(*shape):
    return Buffer(0, shape, F32, None)


def ints(*shape):
    return Buffer(0, shape, np.dtype(np.int32), None)


def batch_of(tokens):
    arrays = dict.fromkeys(("tokens", "slots", "logit_rows", "sequences", "pages", "states"), ints(1, 4))
    phase = Phase.DECODE if tokens == 1 else Phase.PREFILL
    return Batch(**arrays, rotation=floats(tokens, 64), longest_run=tokens, phase=phase)


def attention(device, tokens):
    """GLM-5's, Qwen4's and DeepSeek-V4's."""
    sparse, batch = device.sparse(), batch_of(tokens)
    keys, values = Buffer(0, (64, 512, 192), BF16, None), Buffer(0, (64, 256, 512), BF16, None)
    layer, cache = LatentParameters(keys, values, floats(512), 1e-6, 0.1, True), Buffer(0, (1,), BF16, None)
    device.attend_latent(floats(tokens, 64 * 256), floats(tokens, 576), layer, cache, batch, Picks(ints(1, 2048), 1))
    rows = sparse.rows(1, 512, 1, BF16)
    context = Context(rows, rows, Picks(ints(1, 512), 4))
    sparse.attend(floats(tokens, 16 * 256), context, Softmax(16, 2, 256, 0.1, BF16), batch)
    context = Context(rows._replace(span=4), None, context.picks, (floats(tokens, 512), History(floats(1, 128, 512))))
    sparse.attend(floats(tokens, 64 * 512), context, Softmax(64, 1, 512, 0.1, BF16, floats(64)), batch)


def indexers(device):
    sparse, batch, x = device.sparse(), batch_of(1), floats(1, 1280)
    sparse.prepare(x, Heads(1, 128), HeadNorm(1e-6, floats(128), floats(128)), Rotation(floats(32), 1, 0, False), batch)
    sparse.prepare(x, Heads(64, 512), HeadNorm(1e-6), Rotation(floats(32), 1, 448, True), batch)
    sparse.prepare(x, Heads(4, 2560), HeadNorm(1e-6, floats(4 * 2560)), None, batch)
    sparse.pool(x, History(floats(1, 4, 256), 1024), Pooling(4, 256), batch)
    sparse.pool(x, History(floats(1, 128, 1024)), Pooling(128, 512, floats(1)), batch)
    sparse.remember(x, History(floats(1, 128, 1024)), batch)
    sparse.store(x, 0, keys := sparse.rows(1, 256, 4, BF16), batch)
    sparse.select(floats(1, 4 * 256), None, keys, 512, batch)
    sparse.select(floats(1, 64 * 128), floats(1, 576), sparse.rows(1, 128, 4, BF16), 512, batch)


def streams(device):
    own, wide, narrow = device.streams(), floats(1, 4 * 4096), floats(1, 4096)
    for weights in (None, floats(1, 4), floats(1, 20)):
        own.write(wide, narrow, weights)
    own.silu(floats(1, 324), 320, BF16)
    own.read_gated(wide, wide, floats(1, 324), 4, BF16)
    own.read_mixed(wide, floats(1, 24), Mixing(4, floats(24), floats(24), 20, 1e-6, 1e-6))
    own.match(wide, wide, narrow, 4)


def sparse(device):
    attention(device, 1)
    attention(device, 9)
    indexers(device)
    streams(device)
    routing = Routing(6, normalise=True, scale=1.5, softplus_root=True)
    device.route(floats(1, 256), routing, floats(256))
    device.route(floats(1, 256), routing, given=floats(1, 6))
