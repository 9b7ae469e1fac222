"""What the decoder and the expert pool ask of a device. T tokens, H hidden size, E experts, K experts per token."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

import numpy as np

from gpud.checkpoint.architecture import Routing
from gpud.checkpoint.block import Block, activation_dtype
from gpud.checkpoint.layout import Weight
from gpud.checkpoint.spec import ModelSpec

Array = Any
"""The device's own array type. Callers use only its `shape`, `dtype` and `nbytes`."""

PAGE_TOKENS = 32
LOGIT_ROWS = 64
"""An instance's memory has room for so many rows of logits, beside a step's activations."""


class CpuOptions(NamedTuple):
    threads: int
    bf16_prefill: bool = False
    """Round a prompt's activations to bf16 where the processor multiplies those twice as fast."""


class ExpertTable(NamedTuple):
    """Feed-forward blocks of one shape. Kernels reach them through a table, so that they can lie anywhere."""

    table: Array
    """int64 [E]: the address of each block, or 0 for one that is not on this device."""
    block: Block


class Phase(Enum):
    PREFILL = auto()
    """Tokens that were known beforehand: a chunk of a prompt, or of a preempted sequence. It may be a single one."""
    DECODE = auto()
    """The one token that the last step gave, whose logits give the next."""


class Batch(NamedTuple):
    """The new tokens of S sequences, one sequence after another. All int32 but `rotation`."""

    tokens: Array
    """[T]"""
    rotation: Array
    """float32 [T, R]: each token's cosines, then its sines, for the R numbers of a head that are rotated."""
    slots: Array
    """[T]: where each token's key and value go, as page * PAGE_TOKENS + offset."""
    logit_rows: Array
    """[L]: the rows whose logits are wanted, in order. There may be none."""
    sequences: Array
    """[S, 4]: first row, new tokens, length with them, and where the sequence's pages start in `pages`."""
    pages: Array
    longest_run: int
    """The most new tokens of any sequence."""
    phase: Phase
    """DECODE if every sequence decodes."""


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int
    """0 for none."""
    clip: float
    q_norm: Array | None
    k_norm: Array | None
    """float32 RMS-norm gains, for one head or for all of them."""
    eps: float
    sinks: Array | None = None
    """float32 [heads]: one more logit for each head's softmax, whose share goes to no token."""


@dataclass(frozen=True)
class LatentAttention:
    keys: Array
    """[heads, rank, plain]: takes the unrotated start of each head's query into the latent space."""
    values: Array
    """[heads, value, rank]: takes each head's result out of it."""
    norm: Array
    """float32 [rank]"""
    eps: float
    scale: float
    interleaved: bool


def padded_head(head_dim: int) -> int:
    return -(-head_dim // 32) * 32


def kv_token_bytes(spec: ModelSpec) -> int:
    """What one token takes in the caches of all layers, on any device."""
    model = spec.check_decoder()
    numbers = 2 * model.kv_heads * padded_head(model.head_dim)
    if model.latent:
        numbers = padded_head(model.latent.rank + model.latent.rotary)
    return spec.layers * numbers * activation_dtype(spec.expert.dtype).itemsize


class Device(Protocol):
    """Calls may come from any thread. They may return before the work is done; only `download` waits.

    Activations are float32, except that a device may round the input of a product to the dtype of its weights.
    """

    name: str
    replays: bool
    """Whether `record` makes work cheaper to repeat. Such a device is a `Gpu`."""

    def load(self, weight: Weight) -> Array:
        """Read a weight from its files. The memory becomes free when the last reference to the array goes."""

    def load_all(self, weights: Sequence[Weight]) -> list[Array]:
        """All or none of them. A GPU takes the interpreter lock no more often than for one."""

    def address(self, array: Array) -> int: ...

    def upload(self, host: np.ndarray, into: Array | None = None) -> Array: ...

    def download(self, array: Array) -> np.ndarray: ...

    def split(self, array: Array, parts: Sequence[tuple[tuple[int, ...], np.dtype]]) -> list[Array]:
        """Consecutive views of an array's bytes, by shape and dtype."""

    def cache(self, pages: int, kv_heads: int, head_dim: int, dtype: np.dtype, parts: int = 2) -> Array:
        """One layer's KV cache, for a model of `dtype`. The layout inside a page is the device's own.

        A head has two `parts`, its keys and its values; latent attention's one head has one, which is both.
        """

    def record(self, work: Callable[[], Array]) -> Callable[[], Array]:
        """A function that does `work` again, on what its input arrays then hold."""

    def gather(self, table: Array, rows: Array, scale: float) -> Array:
        """scale * table[rows], as float32."""

    def add_norm(self, x: Array, delta: Array | None, scale: float, gain: Array, eps: float, dtype: np.dtype) -> Array:
        """x [T,H] += scale * delta, in place. Returns rms_norm(x) * gain, to be multiplied by weights of `dtype`."""

    def linear(self, x: Array, weight: Array, bias: Array | None = None, scales: Array | None = None) -> Array:
        """x [T,N] times weight [M,N] transposed, plus float32 bias [M]: float32 [T,M].

        An FP8 weight comes with float32 scales, one for each `scale_tile`.
        """

    def attend(self, qkv: Array, layer: Attention, cache: Array, batch: Batch) -> Array:
        """Normalise, clip and rotate qkv, store keys and values, and attend causally: [T, heads * head_dim]."""

    def attend_latent(self, q: Array, kv: Array, layer: LatentAttention, cache: Array, batch: Batch) -> Array:
        """The same from q [T, heads * (plain + R)] and kv [T, rank + R]: [T, heads * value]."""

    def route(
        self, logits: Array, routing: Routing, preference: Array | None = None, tally: Array | None = None
    ) -> tuple[Array, Array]:
        """The best of logits [T,E]: int32 ids [T,K] and float32 weights [T,K]. int64 tally [E] counts the picks.

        float32 preference [E] is added to sigmoid scores for choosing experts, but not for weighing them.
        """

    def experts(self, x: Array, ids: Array, weights: Array, bank: ExpertTable, plus: Array | None = None) -> Array:
        """float32 [T,H]: `plus` and the weighted sum over those of ids[:T] that the bank holds. An id may be -1."""


class Gpu(Device, Protocol):
    def download_all(self, *arrays: Array) -> list[np.ndarray]:
        """With one wait."""

    def add(self, x: Array, delta: Array) -> Array:
        """float32 x [T,H] += delta, in place."""

    def block_maxima(self, x: Array, size: int) -> Array:
        """float32 [T, blocks]: the largest of each `size` numbers in a row of x, or NaN if one is among them."""
