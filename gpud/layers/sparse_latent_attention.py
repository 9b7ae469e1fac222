"""DeepSeek-V3.2's sparse attention: latent attention to the tokens that an indexer picks."""

import numpy as np

from gpud.device.interface import Array
from gpud.device.sparse import HeadNorm, Heads, Picks
from gpud.layers.indexer import Indexer
from gpud.layers.latent_attention import NORM_EPS, LatentAttention, Select
from gpud.layers.layer import Parts, Projection, State, Step, Tensors, Vector

_MODULE = "self_attn.indexer"


class SparseLatentAttention(LatentAttention, frozen=True, kw_only=True):
    indexer: Indexer | None
    """None where it attends to the same tokens as the layer before it, as most of GLM-5.2's layers do."""

    def tensors(self) -> Tensors:
        if not (indexer := self.indexer):
            return super().tensors()
        assert self.query_rank
        key_and_weights = {f"{_MODULE}.wk": indexer.depth, f"{_MODULE}.weights_proj": indexer.heads}
        return super().tensors() | {
            "index_q": Projection({f"{_MODULE}.wq_b": indexer.heads * indexer.depth}, self.query_rank),
            "index_k": Projection(key_and_weights, self.hidden),
            "index_norm": Vector({f"{_MODULE}.k_norm.weight": indexer.depth}),
            "index_norm_offset": Vector({f"{_MODULE}.k_norm.bias": indexer.depth}),
        }

    def state(self, dtype: np.dtype) -> State:
        keys = self.indexer.token_bytes(dtype) if self.indexer else 0
        return State(token_bytes=super().state(dtype).token_bytes + keys)

    def scratch_floats(self) -> int:
        return super().scratch_floats() + (self.indexer.scratch_floats() if self.indexer else 0)

    def scratch_token_bytes(self) -> int:
        return self.indexer.score_bytes() if self.indexer else 0

    def _build_selection(self, parts: Parts) -> Select:
        if not (indexer := self.indexer):
            return lambda x, query_source, step: step.handed_on["picks"]
        device, sparse = parts.device, parts.device.sparse()
        index_q, index_k, rotation = parts.linear("index_q"), parts.linear("index_k"), indexer.rotary.upload(device)
        norm = HeadNorm(NORM_EPS, parts.vector("index_norm"), parts.vector("index_norm_offset"))
        keys = sparse.rows(parts.kv_pages, indexer.depth, indexer.span, parts.dtype)
        query_heads, key_head = Heads(indexer.heads, indexer.depth), Heads(1, indexer.depth)

        def select(x: Array, query_source: Array, step: Step) -> Picks:
            batch, key_and_weights = step.batch, device.linear(x, index_k)
            sparse.store(sparse.prepare(key_and_weights, key_head, norm, rotation, batch), 0, keys, batch)
            queries = sparse.prepare(device.linear(query_source, index_q), query_heads, None, rotation, batch)
            step.handed_on["picks"] = picks = sparse.select(queries, key_and_weights, keys, indexer.picked, batch)
            return picks

        return select
