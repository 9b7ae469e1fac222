"""The device interface on NumPy arrays, which must be contiguous."""

import math
from collections.abc import Sequence

import numpy as np

from gpud.device.cpu import attention, experts, matmul, rowwise, simd
from gpud.device.cpu.float_tiles import PAIRED
from gpud.device.cpu.launcher import CpuHandover, CpuRecorder, Launcher
from gpud.device.cpu.memory import HostMemory, find_nodes, mapped
from gpud.device.cpu.native import built_once, pack, start_of
from gpud.device.cpu.operand import Operand
from gpud.device.cpu.thread_pool import ThreadPool
from gpud.device.interface import (
    PAGE_TOKENS,
    AttentionParameters,
    Batch,
    CpuOptions,
    ExpertTable,
    LatentParameters,
    Linear,
    Routing,
    padded_head,
)
from gpud.device.recurrence import Recurrence
from gpud.device.sparse import Context, Picks, Rows, Softmax, Sparse
from gpud.device.streams import Streams
from gpud.formats.floats import Floats
from gpud.formats.format import DTYPES, ceil_div
from gpud.formats.matrix import Matrix, Placed, Stack
from gpud.formats.mlp import MlpLayout
from gpud.formats.weight import Weight

_F32, _I32 = np.dtype(np.float32), np.dtype(np.int32)
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_PAIR_FROM_TOKENS = 32
"""Below this, memory is the limit and rounding inputs to bf16 would gain nothing."""
_LONG = 2**40
"""The products of an operation whose length only the kernel can tell."""


class CpuDevice:
    name = "cpu"
    is_gpu = False
    recordings = 64

    def __init__(self, options: CpuOptions) -> None:
        nodes = find_nodes()
        pool, self._memory = ThreadPool(options.threads, nodes), HostMemory(nodes)
        self._pool, self._launcher = pool.address, Launcher(pool)
        self._pairs = options.bf16_prefill and PAIRED
        if self._pairs:  # no warm-up is sure to be long enough to need these kernels
            _float_operand("BF16", 1, 1, bf16_inputs=True)

    def load(self, weight: Weight) -> np.ndarray:
        return weight.read(self._memory.for_dense(weight.size))

    def load_all(self, weights: Sequence[Weight]) -> list[np.ndarray]:
        return [weight.read(self._memory.for_expert(weight.size)) for weight in weights]

    def address(self, array: np.ndarray) -> int:
        return array.ctypes.data

    def upload(self, host: np.ndarray, into: np.ndarray | None = None) -> np.ndarray:
        if into is None:
            return np.array(host, order="C")
        into[: len(host)] = host
        return into

    def download(self, array: np.ndarray) -> np.ndarray:
        return array

    def split(self, array: np.ndarray, parts: Sequence[tuple[tuple[int, ...], np.dtype]]) -> list[np.ndarray]:
        views, offset = [], 0
        for shape, dtype in parts:
            views.append(np.ndarray(shape, dtype, array, offset))
            offset += views[-1].nbytes
        return views

    def cache(self, pages: int, kv_heads: int, head_dim: int, dtype: np.dtype, parts: int = 2) -> np.ndarray:
        """float16 for every 16-bit model, as it has three more bits than bf16. Pages take memory once they are used."""
        shape = (pages, kv_heads, parts, PAGE_TOKENS * padded_head(head_dim) * dtype.itemsize)
        return mapped(math.prod(shape)).reshape(shape)

    def recorder(self) -> CpuRecorder:
        return CpuRecorder(self._launcher)

    def handover(self, tokens: int, hidden: int, top_k: int) -> CpuHandover:
        return CpuHandover()

    def recurrence(self) -> Recurrence:
        from gpud.device.cpu.recurrence import CpuRecurrence  # compiled only for the models that need it

        return CpuRecurrence(self._launcher, mapped)

    def sparse(self) -> Sparse:
        from gpud.device.cpu.sparse import CpuSparse

        return CpuSparse(self._launcher, self._pool, mapped)

    def streams(self) -> Streams:
        from gpud.device.cpu.streams import CpuStreams

        return CpuStreams(self._launcher)

    def embed(self, table: Linear, rows: np.ndarray, scale: float) -> np.ndarray:
        return self._gather(_stack_operands(table.stack, False), table.memory, table.stack.depth, rows, scale)

    def gather(self, x: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return self._gather(_float_operand("F32", 1, x.shape[1]), x, x.shape[1], rows, 1.0)

    def add(self, x: np.ndarray, delta: np.ndarray, scale: float = 1.0) -> np.ndarray:
        tokens, width = x.shape
        call = rowwise.AddCall(x=_at(x), delta=_at(delta), scale=scale, tokens=tokens, width=width)
        self._for_each_token(rowwise.add, call, tokens, width)
        return x

    def soft_cap(self, x: np.ndarray, cap: float) -> np.ndarray:
        call, pieces = rowwise.SoftCapCall(x=_at(x), numbers=x.size, cap=cap), ceil_div(x.size, rowwise.CAPPED_NUMBERS)
        self._launcher.run(rowwise.soft_cap, call, pieces, rowwise.ROW_COST * x.size)
        return x

    def add_norm(
        self, x: np.ndarray, delta: np.ndarray | None, scale: float, gain: np.ndarray, eps: float, dtype: np.dtype
    ) -> np.ndarray:
        tokens, width = x.shape
        out = self._launcher.empty(_F32, tokens, width)
        call = rowwise.AddNormCall(
            x=_at(x), delta=_at(delta), scale=scale, gain=_at(gain), eps=eps, tokens=tokens, width=width, out=_at(out)
        )
        self._for_each_token(rowwise.add_norm, call, tokens, width)
        return out

    def linear(self, x: np.ndarray, linear: Linear) -> np.ndarray:
        (tokens, depth), rows = x.shape, linear.stack.rows
        operands, out = (
            _stack_operands(linear.stack, self._bf16_inputs(tokens)),
            self._launcher.empty(_F32, tokens, rows),
        )
        call = matmul.LinearCall(
            pool=self._pool,
            prepare_piece=matmul.prepare_piece.address,
            linear_piece=matmul.linear_piece.address,
            operands=_at(operands),
            operand_count=len(operands),
            memory=_at(linear.memory),
            bias=_at(linear.bias),
            x=_at(x),
            tokens=tokens,
            out=_at(out),
            rows=rows,
        )
        self._launcher.run(matmul.linear, call, 1, tokens * rows * depth)
        return out

    def linear_each(self, x: np.ndarray, matrices: np.ndarray) -> np.ndarray:
        return self._each_head(x, matrices, matrices.shape[1])

    def attend(self, qkv: np.ndarray, layer: AttentionParameters, cache: np.ndarray, batch: Batch) -> np.ndarray:
        out = self._launcher.empty(_F32, len(qkv), layer.heads * layer.head_dim)
        call = attention.AttentionCall(
            pool=self._pool,
            prepare_piece=attention.prepare_piece.address,
            attention_piece=attention.attention_piece.address,
            qkv=_at(qkv),
            tokens=len(qkv),
            heads=layer.heads,
            kv_heads=layer.kv_heads,
            depth=layer.head_dim,
            q_norm=_at(layer.q_norm),
            q_norm_size=0 if layer.q_norm is None else len(layer.q_norm),
            k_norm=_at(layer.k_norm),
            k_norm_size=0 if layer.k_norm is None else len(layer.k_norm),
            v_norm=_at(layer.v_norm),
            eps=layer.eps,
            clip=layer.clip,
            rotation=_at(batch.rotation),
            rotary=batch.rotation.shape[1],
            slots=_at(batch.slots),
            scale=layer.scale,
            window=layer.window,
            sinks=_at(layer.sinks),
            cache=_at(cache),
            cache_kind=simd.KINDS[_cache_dtype(cache, layer.head_dim)],
            part_bytes=cache.shape[3],
            sequences=_at(batch.sequences),
            sequence_count=len(batch.sequences),
            pages=_at(batch.pages),
            out=_at(out),
        )
        self._launcher.run(attention.attend, call, 1, _LONG)
        return out

    def attend_latent(
        self,
        q: np.ndarray,
        kv: np.ndarray,
        layer: LatentParameters,
        cache: np.ndarray,
        batch: Batch,
        picks: Picks | None = None,
    ) -> np.ndarray:
        from gpud.device.cpu import latent  # compiled only for the models that need it

        tokens, (heads, rank, _) = len(kv), layer.keys.shape
        depth, dtype = padded_head(kv.shape[1]), _cache_dtype(cache, kv.shape[1])
        queries, mixed = self._each_head(q, layer.keys, depth), self._launcher.empty(_F32, tokens, heads * rank)
        call = latent.LatentCall(
            pool=self._pool,
            latent_piece=latent.latent_piece.address,
            q=_at(q),
            q_width=q.shape[1] // heads,
            kv=_at(kv),
            queries=_at(queries),
            tokens=tokens,
            heads=heads,
            rank=rank,
            depth=depth,
            norm=_at(layer.norm),
            eps=layer.eps,
            rotation=_at(batch.rotation),
            rotary=batch.rotation.shape[1],
            interleaved=layer.interleaved,
            slots=_at(batch.slots),
            scale=layer.scale,
            cache=_at(cache),
            cache_kind=simd.KINDS[dtype],
            page_operand=_at(_float_operand(dtype, PAGE_TOKENS, depth)),
            sequences=_at(batch.sequences),
            sequence_count=len(batch.sequences),
            pages=_at(batch.pages),
            out=_at(mixed),
        )
        self._for_each_token(latent.prepare, call, tokens, depth)
        if picks:
            rows = Rows(cache.view(DTYPES[dtype]).reshape(len(cache), PAGE_TOKENS, depth), kv.shape[1], span=1)
            softmax = Softmax(heads, 1, rank, 1 / attention.LOG2_E, DTYPES[dtype])  # the queries are scaled already
            mixed = self.sparse().attend(queries, Context(rows, picks=picks), softmax, batch)
        else:
            self._launcher.run(latent.attend, call, 1, _LONG)
        return self.linear_each(mixed, layer.values)

    def route(
        self,
        logits: np.ndarray,
        routing: Routing,
        score_bias: np.ndarray | None = None,
        tally: np.ndarray | None = None,
        scales: np.ndarray | None = None,
        given: np.ndarray | None = None,
        real_rows: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        tokens, count = logits.shape
        ids, weights = (self._launcher.empty(dtype, tokens, routing.top_k) for dtype in (_I32, _F32))
        call = rowwise.RouteCall(
            logits=_at(logits),
            tokens=tokens,
            experts=count,
            top_k=routing.top_k,
            sigmoid=routing.sigmoid,
            softplus_root=routing.softplus_root,
            normalise=routing.normalise,
            scale=routing.scale,
            groups=routing.groups,
            top_groups=routing.top_groups,
            score_bias=_at(score_bias),
            scales=_at(scales),
            ids=_at(ids),
            weights=_at(weights),
            tally=_at(tally),
            given=_at(given),
            real_rows=_at(real_rows),
        )
        self._for_each_token(rowwise.route, call, tokens, count * routing.top_k)
        return ids, weights

    def experts(
        self, x: np.ndarray, ids: np.ndarray, weights: np.ndarray, table: ExpertTable, plus: np.ndarray | None = None
    ) -> np.ndarray:
        (tokens, hidden), top_k = x.shape, ids.shape[1]
        out = self._launcher.empty(_F32, tokens, hidden)
        call = experts.ExpertsCall(
            pool=self._pool,
            prepare_piece=matmul.prepare_piece.address,
            inner_piece=experts.inner_piece.address,
            outer_piece=experts.outer_piece.address,
            sum_piece=experts.sum_piece.address,
            mlp=_at(_describe(table.layout, self._bf16_inputs(tokens))),
            table=_at(table.addresses),
            experts=len(table.addresses),
            x=_at(x),
            ids=_at(ids),
            weights=_at(weights),
            tokens=tokens,
            top_k=top_k,
            plus=_at(plus),
            out=_at(out),
        )
        self._launcher.run(experts.experts, call, 1, 3 * tokens * top_k * hidden * table.layout.width)
        return out

    def _each_head(self, x: np.ndarray, weights: np.ndarray, width: int) -> np.ndarray:
        """[T, heads * width], of which each head's start is filled."""
        from gpud.device.cpu import latent

        tokens, heads = len(x), len(weights)
        out = self._launcher.empty(_F32, tokens, heads * width)
        operand = _float_operand(_DTYPE_NAMES[weights.dtype], *weights.shape[1:], self._bf16_inputs(tokens))
        call = latent.HeadLinearCall(
            operand=_at(operand),
            memory=weights.ctypes.data,
            heads=heads,
            x=_at(x),
            x_width=x.shape[1] // heads,
            tokens=tokens,
            out=_at(out),
            out_width=width,
        )
        batches = ceil_div(tokens, matmul.token_batch(Operand(*operand[0]).input_bytes))
        self._launcher.run(latent.head_linear, call, heads * batches, tokens * weights.size)
        return out

    def _gather(
        self, operand: np.ndarray, memory: np.ndarray, depth: int, rows: np.ndarray, scale: float
    ) -> np.ndarray:
        out = self._launcher.empty(_F32, len(rows), depth)
        call = matmul.GatherCall(
            operand=_at(operand), memory=_at(memory), rows=_at(rows), tokens=len(rows), scale=scale, out=_at(out)
        )
        self._for_each_token(matmul.gather, call, len(rows), depth)
        return out

    def _for_each_token(self, task: object, call: tuple[float, ...], tokens: int, numbers: int) -> None:
        self._launcher.run(task, call, ceil_div(tokens, rowwise.PIECE_TOKENS), rowwise.ROW_COST * tokens * numbers)

    def _bf16_inputs(self, tokens: int) -> bool:
        return self._pairs and tokens >= _PAIR_FROM_TOKENS


def _at(array: np.ndarray | None) -> int:
    return 0 if array is None else start_of(array)


@built_once
def _stack_operands(stack: Stack, bf16_inputs: bool) -> np.ndarray:
    return matmul.operands(stack.placed, bf16_inputs)


@built_once
def _float_operand(dtype: str, rows: int, depth: int, bf16_inputs: bool = False) -> np.ndarray:
    return matmul.operands((Placed(Matrix(Floats(dtype), rows, depth), 0, 0),), bf16_inputs)


@built_once
def _describe(layout: MlpLayout, bf16_inputs: bool) -> np.ndarray:
    places, clamp = layout.places, layout.clamp
    mlp = experts.ExpertMlp(
        operands=_at(matmul.operands((*places.gate_up, places.down), bf16_inputs)),
        gate_up_count=len(layout.gate_up),
        hidden=layout.hidden,
        width=layout.width,
        interleaved=layout.interleaved,
        bias_kind=simd.KINDS[layout.bias] if layout.bias else experts.NO_BIAS,
        gate_up_bias=places.gate_up_bias,
        down_bias=places.down_bias,
        limit=clamp.limit if clamp else 0.0,
        alpha=clamp.alpha if clamp else 1.0,
        up_offset=clamp.offset if clamp else 0.0,
        activation=experts.ACTIVATIONS[layout.activation],
    )
    return np.frombuffer(bytearray(pack(mlp)), np.uint8)


def _cache_dtype(cache: np.ndarray, head_dim: int) -> str:
    return "F16" if cache.shape[3] == 2 * PAGE_TOKENS * padded_head(head_dim) else "F32"
