"""DeepSeek-V4's attention: to a short window of tokens, and to one compressed row for each block of all of them.

Every head reads the same rows, as its keys and as its values. The window is a part of each sequence's state, so only
the compressed rows take pages.
"""

from collections.abc import Callable

import numpy as np
from msgspec import Struct

from gpud.device.interface import Array, Batch
from gpud.device.sparse import Context, HeadNorm, Heads, History, Picks, Pooling, Rows, Softmax
from gpud.layers.indexer import Indexer, Rotary, row_bytes
from gpud.layers.layer import Forward, Layer, Parts, Projection, State, Step, Tensors, Vector

_COMPRESSOR, _INDEXER = "self_attn.compressor", "self_attn.compressor.indexer"


class _Compressor(Struct, frozen=True):
    """Pools each block's tokens into one row of a cache. Its fields are those of `Pooling`."""

    key: str
    module: str
    span: int
    depth: int
    overlap: bool

    @property
    def blocks(self) -> int:
        """How many blocks' tokens go into a row."""
        return 2 if self.overlap else 1

    def tensors(self, hidden: int, more_modules: dict[str, int]) -> Tensors:
        width = self.blocks * self.depth
        modules = {f"{self.module}.kv_proj": width, f"{self.module}.gate_proj": width} | more_modules
        return {
            self.key: Projection(modules, hidden),
            f"{self.key}_positions": Vector({f"{self.module}.position_bias": (self.span, width)}),
            f"{self.key}_norm": Vector({f"{self.module}.kv_norm.weight": self.depth}),
        }

    def history_shape(self) -> tuple[int, int]:
        return self.blocks * self.span, 2 * self.blocks * self.depth

    def build(self, parts: Parts, rotary: Rotary, eps: float) -> Callable[[Array, Batch], tuple[Rows, Array]]:
        """The function also returns its projection of the layer's input."""
        device, sparse, project = parts.device, parts.device.sparse(), parts.linear(self.key)
        pooling = Pooling(self.span, self.depth, parts.vector(f"{self.key}_positions"), self.overlap)
        history = History(device.recurrence().states(parts.state_slots, *self.history_shape()))
        rows = sparse.rows(parts.kv_pages, self.depth, self.span, parts.dtype)
        norm = HeadNorm(eps, parts.vector(f"{self.key}_norm"))
        to_block_start = rotary.upload(device, self.depth - rotary.size)._replace(back=self.span - 1)

        def compress(x: Array, batch: Batch) -> tuple[Rows, Array]:
            projected = device.linear(x, project)
            pooled = sparse.pool(projected, history, pooling, batch)
            sparse.remember(projected, history, batch)
            sparse.store(sparse.prepare(pooled, Heads(1, self.depth), norm, to_block_start, batch), 0, rows, batch)
            return rows, projected

        return compress


class CompressedAttention(Layer, frozen=True, kw_only=True):
    heads: int
    depth: int
    query_rank: int
    groups: int
    group_rank: int
    """The heads' results are projected in groups, each to so many numbers, before the last projection."""
    window: int
    span: int
    """The tokens of a block. 0 for a layer that has only its window."""
    indexer: Indexer | None
    """None if every block is seen. With one, blocks overlap."""
    rotary: Rotary
    """For the end of each head. Values are rotated as keys are, so a result is rotated back."""
    norm_eps: float

    def _compressors(self) -> list[_Compressor]:
        own = [_Compressor("compressor", _COMPRESSOR, self.span, self.depth, bool(self.indexer))] if self.span else []
        return own + ([_Compressor("index", _INDEXER, self.span, self.indexer.depth, True)] if self.indexer else [])

    def tensors(self) -> Tensors:
        width, grouped = self.heads * self.depth, self.groups * self.group_rank
        tensors: Tensors = {
            "down": Projection({"self_attn.q_a_proj": self.query_rank, "self_attn.kv_proj": self.depth}, self.hidden),
            "q_norm": Vector({"self_attn.q_a_norm.weight": self.query_rank}),
            "kv_norm": Vector({"self_attn.kv_norm.weight": self.depth}),
            "q": Projection({"self_attn.q_b_proj": width}, self.query_rank),
            "sinks": Vector({"self_attn.sinks": self.heads}),
            "groups": Projection({"self_attn.o_a_proj": grouped}, width // self.groups, decoded=True),
            "output": Projection({"self_attn.o_b_proj": self.hidden}, grouped),
        }
        if self.span:
            tensors |= self._compressors()[0].tensors(self.hidden, {})
        if indexer := self.indexer:
            tensors |= self._compressors()[1].tensors(self.hidden, {f"{_INDEXER}.scorer.weights_proj": indexer.heads})
            tensors["index_q"] = Projection({f"{_INDEXER}.q_b_proj": indexer.heads * indexer.depth}, self.query_rank)
        return tensors

    def state(self, dtype: np.dtype) -> State:
        compressors = self._compressors()
        histories = [(self.window, self.depth), *(one.history_shape() for one in compressors)]
        return State(
            token_bytes=sum(row_bytes(one.depth, one.span, dtype) for one in compressors),
            sequence_bytes=sum(4 * length * columns for length, columns in histories),
        )

    def scratch_floats(self) -> int:
        own = (3 * self.heads + 8) * self.depth + 2 * self.query_rank + self.groups * self.group_rank
        return own + (self.indexer.scratch_floats() if self.indexer else 0)

    def scratch_token_bytes(self) -> int:
        return self.indexer.score_bytes() if self.indexer else 0

    def build(self, parts: Parts) -> Forward:
        device, sparse, depth, rank = parts.device, parts.device.sparse(), self.depth, self.query_rank
        down, q, output = parts.linear("down"), parts.linear("q"), parts.linear("output")
        groups = device.upload(parts.decoded("groups").reshape(self.groups, self.group_rank, -1))
        q_norm, kv_norm = (HeadNorm(self.norm_eps, parts.vector(key)) for key in ("q_norm", "kv_norm"))
        rotation = self.rotary.upload(device, depth - self.rotary.size)
        back = rotation._replace(frequencies=device.upload(-np.array(self.rotary.frequencies, np.float32)))
        window = History(device.recurrence().states(parts.state_slots, self.window, depth))
        heads, blocks = Heads(self.heads, depth), self._build_blocks(parts)
        softmax = Softmax(self.heads, 1, depth, depth**-0.5, parts.dtype, parts.vector("sinks"))

        def forward(x: Array, step: Step) -> Array:
            batch, projected = step.batch, device.linear(x, down)
            query_source = sparse.prepare(projected, Heads(1, rank), q_norm, None, batch)
            kv = sparse.prepare(projected, Heads(1, depth, first=rank), kv_norm, rotation, batch)
            queries = sparse.prepare(device.linear(query_source, q), heads, HeadNorm(self.norm_eps), rotation, batch)
            rows, picks = blocks(x, query_source, batch)
            mixed = sparse.attend(queries, Context(rows, picks=picks, recent=(kv, window)), softmax, batch)
            sparse.remember(kv, window, batch)
            return device.linear(device.linear_each(sparse.prepare(mixed, heads, None, back, batch), groups), output)

        return forward

    def _build_blocks(self, parts: Parts) -> Callable[[Array, Array, Batch], tuple[Rows | None, Picks | None]]:
        """From the layer's input, and what its queries are made of, to the compressed rows that each one sees."""
        device, sparse, indexer = parts.device, parts.device.sparse(), self.indexer
        compressors = [one.build(parts, self.rotary, self.norm_eps) for one in self._compressors()]
        if not indexer:
            return lambda x, query_source, batch: (compressors[0](x, batch)[0] if compressors else None, None)
        index_q, rotation = parts.linear("index_q"), self.rotary.upload(device, indexer.depth - self.rotary.size)
        heads = Heads(indexer.heads, indexer.depth)

        def blocks(x: Array, query_source: Array, batch: Batch) -> tuple[Rows, Picks]:
            (rows, _), (keys, weights) = (compress(x, batch) for compress in compressors)
            queries = sparse.prepare(device.linear(query_source, index_q), heads, None, rotation, batch)
            return rows, sparse.select(queries, weights, keys, indexer.picked, batch)

        return blocks
