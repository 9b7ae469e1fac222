"""Qwen4's gated attention to the blocks of tokens that an indexer picks, and to the unfinished one."""

from collections.abc import Callable

import numpy as np

from gpud.device.interface import Array, Batch
from gpud.device.recurrence import Gate
from gpud.device.sparse import Context, HeadNorm, Heads, History, Picks, Pooling, Softmax
from gpud.layers.indexer import Indexer, row_bytes
from gpud.layers.layer import Forward, Layer, Parts, Projection, State, Step, Tensors, Vector
from gpud.layers.recurrent import upload_columns


class BlockAttention(Layer, frozen=True, kw_only=True):
    """Each head's query is followed by its gate. The indexer's key for a block is the mean of its tokens' keys."""

    heads: int
    kv_heads: int
    head_dim: int
    bias: bool
    norm_eps: float
    norm_offset: float
    indexer: Indexer
    """Its rotation is the attention's too."""
    joined_index: bool = True
    """Whether one matrix gives the indexer's queries and key. GGUF has two."""

    def tensors(self) -> Tensors:
        queries, keys, indexer = self.heads * self.head_dim, self.kv_heads * self.head_dim, self.indexer
        modules = {"self_attn.q_proj": 2 * queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
        rows = {"q": indexer.heads * indexer.depth, "k": indexer.depth}
        rows = {"qk": sum(rows.values())} if self.joined_index else rows
        return {
            "qkv": Projection(modules, self.hidden, self.bias),
            "output": Projection({"self_attn.o_proj": self.hidden}, queries, self.bias),
            "q_norm": Vector({"self_attn.q_norm.weight": self.head_dim}, self.norm_offset),
            "k_norm": Vector({"self_attn.k_norm.weight": self.head_dim}, self.norm_offset),
            "index": Projection({f"self_attn.indexer.index_{part}_proj": n for part, n in rows.items()}, self.hidden),
            "index_q_norm": Vector({"self_attn.indexer.q_layernorm.weight": indexer.depth}, self.norm_offset),
            "index_k_norm": Vector({"self_attn.indexer.k_layernorm.weight": indexer.depth}, self.norm_offset),
        }

    def state(self, dtype: np.dtype) -> State:
        keys, indexer = row_bytes(self.kv_heads * self.head_dim, 1, dtype), self.indexer
        return State(token_bytes=2 * keys + indexer.token_bytes(dtype), sequence_bytes=4 * indexer.span * indexer.depth)

    def scratch_floats(self) -> int:
        return (5 * self.heads + 3 * self.kv_heads) * self.head_dim + self.indexer.scratch_floats()

    def scratch_token_bytes(self) -> int:
        return self.indexer.score_bytes()

    def build(self, parts: Parts) -> Forward:
        device, sparse, recurrence = parts.device, parts.device.sparse(), parts.device.recurrence()
        qkv, output, select = parts.linear("qkv"), parts.linear("output"), self._build_selection(parts)
        q_norm, k_norm = (HeadNorm(self.norm_eps, parts.vector(key)) for key in ("q_norm", "k_norm"))
        size, dtype, rotation = self.head_dim, parts.dtype, self.indexer.rotary.upload(device)
        keys, values = (sparse.rows(parts.kv_pages, self.kv_heads * size, 1, dtype) for _ in range(2))
        query_heads, key_heads = Heads(self.heads, size, gap=size), Heads(self.kv_heads, size, 2 * self.heads * size)
        gates = upload_columns(device, [((2 * head + 1) * size, size) for head in range(self.heads)])
        softmax, gate = Softmax(self.heads, self.kv_heads, size, size**-0.5, dtype), Gate(gates, size, sigmoid=True)

        def forward(x: Array, step: Step) -> Array:
            batch, projected = step.batch, device.linear(x, qkv)
            sparse.store(sparse.prepare(projected, key_heads, k_norm, rotation, batch), 0, keys, batch)
            sparse.store(projected, key_heads.first + keys.depth, values, batch)
            queries = sparse.prepare(projected, query_heads, q_norm, rotation, batch)
            mixed = sparse.attend(queries, Context(keys, values, select(x, batch)), softmax, batch)
            return device.linear(recurrence.gate(mixed, projected, gate, dtype), output)

        return forward

    def _build_selection(self, parts: Parts) -> Callable[[Array, Batch], Picks]:
        device, sparse, indexer, project = parts.device, parts.device.sparse(), self.indexer, parts.linear("index")
        q_norm, k_norm = (HeadNorm(self.norm_eps, parts.vector(key)) for key in ("index_q_norm", "index_k_norm"))
        rotation, span, depth = indexer.rotary.upload(device), indexer.span, indexer.depth
        keys, to_block_start = sparse.rows(parts.kv_pages, depth, span, parts.dtype), rotation._replace(back=span - 1)
        history = History(device.recurrence().states(parts.state_slots, span, depth), first=indexer.heads * depth)

        def select(x: Array, batch: Batch) -> Picks:
            projected = device.linear(x, project)
            means = sparse.pool(projected, history, Pooling(span, depth), batch)
            sparse.remember(projected, history, batch)
            sparse.store(sparse.prepare(means, Heads(1, depth), k_norm, to_block_start, batch), 0, keys, batch)
            queries = sparse.prepare(projected, Heads(indexer.heads, depth), q_norm, rotation, batch)
            return sparse.select(queries, None, keys, indexer.picked, batch)

        return select
