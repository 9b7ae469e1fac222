"""What the decoder and the expert pool ask of a device. T tokens, H hidden size, E experts, K experts per token."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from msgspec import Struct

from gpud.formats.matrix import Stack
from gpud.formats.mlp import MlpLayout
from gpud.formats.weight import Weight

if TYPE_CHECKING:
    from gpud.device.recording import Handover, Recorder
    from gpud.device.recurrence import Recurrence
    from gpud.device.sparse import Picks, Sparse
    from gpud.device.streams import Streams

Array = Any
"""The device's own array type. Callers use only its `shape`, `dtype` and `nbytes`."""

PAGE_TOKENS = 32
LOGIT_ROWS = 64
"""An instance's memory has room for so many rows of logits, beside a step's activations."""


class CpuOptions(NamedTuple):
    threads: int
    bf16_prefill: bool = False
    """Round a prompt's activations to bf16 where the processor multiplies those twice as fast."""


class Linear(NamedTuple):
    """Matrices on a device, in any formats."""

    stack: Stack
    memory: Array
    """uint8"""
    bias: Array | None = None
    """float32 [rows]"""


class ExpertTable(NamedTuple):
    """Feed-forward networks of one layout. Kernels reach them through a table, so that they can lie anywhere."""

    addresses: Array
    """int64 [E], with 0 for an expert that is not on this device."""
    layout: MlpLayout


class Routing(Struct, frozen=True):
    """How a token's experts and their weights follow from the router's logits."""

    top_k: int
    sigmoid: bool = False
    """Whether an expert's score is the sigmoid of its logit, and not its share of their softmax."""
    normalise: bool = False
    """Whether the chosen scores are made to sum to 1, before `scale`."""
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    """Experts come only from this many groups: those whose two best experts are best."""
    softplus_root: bool = False
    """Whether a score is the square root of the logit's softplus instead. Such scores are always normalised."""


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
    states: Array = None
    """[S, 4]: each sequence's `StateSlots`. Only layers with a recurrent state read it."""


@dataclass(frozen=True)
class AttentionParameters:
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
    v_norm: Array | None = None
    """float32 [head_dim]"""


@dataclass(frozen=True)
class LatentParameters:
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


class Device(Protocol):
    """Calls may come from any thread. They may return before the work is done; only `download` waits.

    Activations are float32, except that a device may round the input of a product to suit the weights' format.
    """

    name: str
    is_gpu: bool
    """Whether it is a `Gpu`."""
    recordings: int
    """How many recordings are worth keeping for an instance."""

    def load(self, weight: Weight) -> Array:
        """Read a weight from its files, as uint8. The memory becomes free when the last reference to it goes."""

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

    def recorder(self) -> "Recorder":
        """A new one, with memory of its own."""

    def handover(self, tokens: int, hidden: int, top_k: int) -> "Handover":
        """A new one, for so many tokens at most."""

    def recurrence(self) -> "Recurrence":
        """Its operations for layers with a recurrent state."""

    def sparse(self) -> "Sparse":
        """Its operations for sparse attention."""

    def streams(self) -> "Streams":
        """Its operations for a model with several residual streams."""

    def embed(self, table: Linear, rows: Array, scale: float) -> Array:
        """scale * table[rows], as float32. The table is one matrix."""

    def gather(self, x: Array, rows: Array) -> Array:
        """x[rows], as float32."""

    def add(self, x: Array, delta: Array, scale: float = 1.0) -> Array:
        """float32 x [T,H] += scale * delta, in place."""

    def soft_cap(self, x: Array, cap: float) -> Array:
        """float32 x [T,N] = cap * tanh(x / cap), in place."""

    def add_norm(self, x: Array, delta: Array | None, scale: float, gain: Array, eps: float, dtype: np.dtype) -> Array:
        """x [T,H] += scale * delta, in place. Returns rms_norm(x) * gain, to be multiplied by weights of `dtype`."""

    def linear(self, x: Array, linear: Linear) -> Array:
        """x [T, depth] times the matrices transposed, plus the bias: float32 [T, rows]."""

    def linear_each(self, x: Array, matrices: Array) -> Array:
        """Each of the groups in x [T, groups * depth] times its own of [groups, rows, depth]: [T, groups * rows]."""

    def attend(self, qkv: Array, layer: AttentionParameters, cache: Array, batch: Batch) -> Array:
        """Normalise, clip and rotate qkv, store keys and values, and attend causally: [T, heads * head_dim]."""

    def attend_latent(
        self, q: Array, kv: Array, layer: LatentParameters, cache: Array, batch: Batch, picks: "Picks | None" = None
    ) -> Array:
        """The same from q [T, heads * (plain + R)] and kv [T, rank + R]: [T, heads * value]."""

    def route(
        self,
        logits: Array,
        routing: Routing,
        score_bias: Array | None = None,
        tally: Array | None = None,
        scales: Array | None = None,
        given: Array | None = None,
        real_rows: Array | None = None,
    ) -> tuple[Array, Array]:
        """The best of logits [T,E]: int32 ids [T,K] and float32 weights [T,K]. int64 tally [E] counts the picks.

        float32 score_bias [E] is added to scores other than a softmax for choosing experts, but not for weighing them.
        float32 given [T,K] are distinct ids to take instead of the best.
        float32 scales [E] multiply the weights at the end.
        int32 real_rows [1] says how many rows are tokens. The others are padding: their ids are -1, and not counted.
        """

    def experts(self, x: Array, ids: Array, weights: Array, table: ExpertTable, plus: Array | None = None) -> Array:
        """float32 [T,H]: `plus` and the weighted sum over those of ids[:T] that the table has. An id may be -1."""


class Gpu(Device, Protocol):
    def download_all(self, *arrays: Array) -> list[np.ndarray]:
        """With one wait."""

    def reserve(self, size: int) -> Array:
        """uint8 [size], with any contents."""

    def pin(self, host: np.ndarray) -> None:
        """Lets the GPU read a host's array by itself, for as long as that lasts. If refused, copies are only slower."""

    def copy_beside(self, sources: Sequence[np.ndarray], targets: Sequence[Array]) -> Callable[[], None]:
        """Copies each source to its target's start, after the work that the GPU has been given and beside later work.

        Returns a function that waits for them. Until then, keep the sources and leave the targets alone.
        """

    def mark(self) -> Callable[[], None]:
        """A function that waits for the work that the GPU has been given so far, and for none that comes later."""

    def block_maxima(self, x: Array, size: int) -> Array:
        """float32 [T, blocks]: the largest of each `size` numbers in a row of x, or NaN if one is among them."""
