"""What a kind of layer declares, and what it is given. T tokens, H hidden size."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from msgspec import Struct

from gpud.device.batch import Run
from gpud.device.interface import PAGE_TOKENS, Array, Batch, Device, ExpertTable, Linear
from gpud.formats.mlp import Activation, Clamp

FEWEST_SLOTS, MOST_SLOTS = 8, 128
WINDOW_SHARE, FEWEST_WINDOW_PAGES, STEP_PAGES = 8, 128, 64


class Vector(NamedTuple):
    """Small tensors, by name and length or shape. They are flattened and joined, and become float32."""

    tensors: Mapping[str, int | tuple[int, ...]]
    offset: float = 0.0
    """Added to each number: 1 for a norm that multiplies by 1 + weight."""

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: (shape,) if isinstance(shape, int) else shape for name, shape in self.tensors.items()}


class Projection(NamedTuple):
    """Matrices that multiply the same input, by their module's name and their rows. They keep their formats."""

    modules: dict[str, int]
    depth: int
    bias: bool = False
    decoded: bool = False
    """Whether the layer wants plain floats, to rearrange them."""


class FeedForward(NamedTuple):
    """A module with a network's matrices, such as gate_proj, up_proj and down_proj."""

    module: str
    hidden: int
    width: int
    activation: Activation = "silu"
    clamp: Clamp | None = None


class Integers(NamedTuple):
    name: str
    shape: tuple[int, ...]


class Table(NamedTuple):
    """An embedding that stays on disk, in one tensor or in shards."""

    module: str
    depth: int


Tensors = dict[str, Vector | Projection | FeedForward | Integers | Table]
"""By the key under which the layer asks `Parts` for each. Names are transformers', after `model.layers.N.`."""


class State(NamedTuple):
    """The bytes that a layer keeps between steps."""

    token_bytes: int = 0
    """For each token, in the pages of the KV cache."""
    sequence_bytes: int = 0
    """For each sequence, however long it is: a slot of recurrent state. `Batch.states` says which."""

    def slots(self, kv_pages: int) -> int:
        """An instance's recurrent states get as much memory as its KV cache, within bounds on their number."""
        if not self.sequence_bytes:
            return 0
        return min(max(kv_pages * PAGE_TOKENS * self.token_bytes // self.sequence_bytes, FEWEST_SLOTS), MOST_SLOTS)


class RowReader(Protocol):
    rows: int

    def read(self, rows: np.ndarray) -> np.ndarray:
        """float32 [len(rows), depth], on the host."""


def window_reach(window: int) -> int:
    """How many pages before its own the first token of a page sees."""
    return -(-(window - 1) // PAGE_TOKENS)


class Sliding(NamedTuple):
    """A model's layers that see only a window. They have pages of their own, of which a sequence holds few."""

    window: int = 0
    token_bytes: int = 0
    """Their part of `State.token_bytes`."""

    def pages(self, kv_pages: int) -> int:
        """A share of the other layers' pages, since those may be many sequences', and room for the longest step."""
        held = max(kv_pages // WINDOW_SHARE, FEWEST_WINDOW_PAGES, 2 * (window_reach(self.window) + 2))
        return min(held + STEP_PAGES, kv_pages) if self.window else kv_pages

    def cache_bytes(self, kv_pages: int, token_bytes: int) -> int:
        """Of all layers, in which a token takes `token_bytes`."""
        return PAGE_TOKENS * (kv_pages * (token_bytes - self.token_bytes) + self.pages(kv_pages) * self.token_bytes)


class Parts(Protocol):
    """What a layer is built from. Each weight is loaded when it is asked for."""

    device: Device
    dtype: np.dtype
    """Of the model's activations, where a device rounds them."""
    kv_pages: int
    window_pages: int
    step_tokens: int
    state_slots: int
    before_each_step: list[Callable[[Sequence[Run]], None]]
    """For what the host must do for a layer, since a recorded step runs no Python."""

    def vector(self, key: str) -> Array: ...

    def linear(self, key: str) -> Linear: ...

    def decoded(self, key: str) -> np.ndarray:
        """On the host."""

    def integers(self, key: str) -> np.ndarray:
        """On the host."""

    def table(self, key: str) -> RowReader: ...

    def mlp(self, key: str) -> tuple[ExpertTable, Array]:
        """A table of one, and the memory that it points to."""


class Pending(NamedTuple):
    """A result that other workers may still be computing. One of the two must be called."""

    finish: Callable[[], Array]
    abandon: Callable[[], None] = lambda: None


def then(result: Array | Pending, use: Callable[[Array], Array]) -> Array | Pending:
    """use(result), put off if the result is."""
    if isinstance(result, Pending):
        return Pending(lambda: use(result.finish()), result.abandon)
    return use(result)


Experts = Callable[[int, Array, Array, Array, Array | None], Array | Pending]
"""(MoE index, x, ids, weights, plus): `Device.experts`, wherever the experts are."""


class Step(NamedTuple):
    """What differs from one pass through the layers to the next."""

    batch: Batch
    window_batch: Batch
    """The same for layers with a sliding window, which may have pages and a RoPE of their own."""
    experts: Experts
    tallies: list[Array]
    """int64 [E] for each MoE layer: the tokens routed to each expert."""
    handed_on: dict[str, Any]
    """What a layer leaves for later ones."""
    real_rows: Array | None = None
    """int32 [1], if the batch may end in padding."""
    first_row: int = 0
    """Where the batch starts among the tokens that `Parts.before_each_step` was given."""


Forward = Callable[[Array, Step], Array | Pending]
"""From the normalised residual stream [T,H] to what is added to it."""


class Layer(Struct, frozen=True, tag=True, kw_only=True):
    """Half of a decoder layer: a mixer of tokens such as attention, or a feed-forward part. Its fields are sizes."""

    hidden: int

    @property
    def reads_token_ids(self) -> bool:
        """Whether it needs a row for each token of the batch, although it mixes none."""
        return False

    def tensors(self) -> Tensors:
        raise NotImplementedError

    def state(self, dtype: np.dtype) -> State:
        return State()

    def scratch_floats(self) -> int:
        """How many numbers a token takes while it passes through, beside the residual stream."""
        raise NotImplementedError

    def scratch_token_bytes(self) -> int:
        """What it takes meanwhile for each token of the KV cache."""
        return 0

    def build(self, parts: Parts) -> Forward:
        """Loads its weights, and makes room for its state."""
        raise NotImplementedError
