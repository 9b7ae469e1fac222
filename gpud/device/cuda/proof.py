"""A GPU proves itself. Kernels are compiled for whatever card is there, and most cards were never tried, so each format
and kind of layer is first run on a small random case and compared with plain NumPy."""

import dataclasses
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from gpud.device.batch import Packer, Run
from gpud.device.cuda import reference
from gpud.device.cuda.device import CudaDevice
from gpud.device.cuda.launch import Buffer, Driver
from gpud.device.cuda.recurrence_proof import ProvenRecurrence
from gpud.device.cuda.sparse import CudaSparse
from gpud.device.cuda.stream_proof import ProvenStreams
from gpud.device.interface import Array, AttentionParameters, Batch, ExpertTable, LatentParameters, Linear, Phase
from gpud.device.samples import random_memory, random_mlp
from gpud.device.sparse import Context, Picks, Softmax
from gpud.errors import GpudError
from gpud.formats.matrix import AnyFormat, Matrix, Stack
from gpud.formats.mlp import MlpLayout

TOLERANCE = 0.03
"""Of a token's result. Rounding to bf16 stays under a third of it, and one wrong term in a few hundred exceeds it."""
TOKENS = (1, 5, 140)
"""One token, a batch and a prompt each have kernels of their own."""
_ROWS, _DEPTH, _WIDTH = 40, 512, 256
_PROMPT, _WINDOW = 40, 24


class _Trial(NamedTuple):
    what: str
    found: Buffer
    expected: np.ndarray


_Trials = Iterator[_Trial]


class _AttentionKind(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    rotary: int
    normed: tuple[int, int] | None
    """The lengths of the queries' and the keys' gains."""
    clip: float
    windowed: bool
    sinks: bool
    v_norm: bool
    dtype: np.dtype


class _LatentKind(NamedTuple):
    keys: tuple[int, ...]
    values: tuple[int, ...]
    """Their shapes."""
    rotary: int
    interleaved: bool
    dtype: np.dtype


class ProvenDevice(CudaDevice):
    """A `CudaDevice` that runs nothing before it has passed its trials. A model's warm-up meets them all."""

    def __init__(self, name: str, driver: Driver) -> None:
        super().__init__(name, driver)
        self._unproven, self._chip = CudaDevice(name, driver), driver.chip
        self._passed: set[Hashable] = set()
        self._prover = ThreadPoolExecutor(1, "prove")  # the caller's thread may be recording a graph

    def embed(self, table: Linear, rows: Buffer, scale: float) -> Buffer:
        self._require(_embedding_trials, table.stack.matrices[0].format)
        return super().embed(table, rows, scale)

    def linear(self, x: Buffer, linear: Linear) -> Buffer:
        for matrix in linear.stack.matrices:
            self._require(_product_trials, matrix.format)
        return super().linear(x, linear)

    def experts(
        self, x: Buffer, ids: Buffer, weights: Buffer, table: ExpertTable, plus: Buffer | None = None
    ) -> Buffer:
        self._require(_expert_trials, table.layout)
        return super().experts(x, ids, weights, table, plus)

    def attend(self, qkv: Buffer, layer: AttentionParameters, cache: Buffer, batch: Batch) -> Buffer:
        sizes = (layer.heads, layer.kv_heads, layer.head_dim, batch.rotation.shape[1])
        normed = (layer.q_norm.shape[0], layer.k_norm.shape[0]) if layer.q_norm and layer.k_norm else None
        extras = (layer.window > 0, layer.sinks is not None, layer.v_norm is not None)
        kind = _AttentionKind(*sizes, normed, layer.clip, *extras, cache.dtype)
        self._require(_attention_trials, kind)
        return super().attend(qkv, layer, cache, batch)

    def attend_latent(
        self, q: Buffer, kv: Buffer, layer: LatentParameters, cache: Buffer, batch: Batch, picks: Picks | None = None
    ) -> Buffer:
        kind = _LatentKind(
            layer.keys.shape, layer.values.shape, batch.rotation.shape[1], layer.interleaved, cache.dtype
        )
        self._require(_latent_trials, kind)
        return super().attend_latent(q, kv, layer, cache, batch, picks)

    def recurrence(self) -> ProvenRecurrence:
        return ProvenRecurrence(self._driver, self._require)

    def streams(self) -> ProvenStreams:
        return ProvenStreams(self._driver, self._require)

    def sparse(self) -> CudaSparse:
        self._require(_sparse_trials, np.dtype(np.float16))
        return super().sparse()

    def _require(self, trials: Callable[..., _Trials], kind: Hashable) -> None:
        if (trials, kind) not in self._passed:
            self._prover.submit(self._prove, trials, kind).result()

    def _prove(self, trials: Callable[..., _Trials], kind: Hashable) -> None:
        if (trials, kind) in self._passed:  # for another thread, meanwhile
            return
        for what, found, expected in trials(self._unproven, np.random.default_rng(0), kind):
            misses = np.linalg.norm(self.download(found).astype(np.float64) - expected, axis=1)
            worst = (misses / np.linalg.norm(expected, axis=1)).max()
            if not worst <= TOLERANCE:
                size = f"is {worst:.0%} off" if np.isfinite(worst) else "is not a finite number"
                raise GpudError(
                    f"{self.name} (sm_{self._chip.capability}) computes {what} wrongly: in a trial of "
                    f"{len(expected)} token(s), a result {size}. Run this model on other devices, and report the "
                    "card with the versions of its driver and of Triton"
                )
        self._passed.add((trials, kind))


def _random_linear(device: CudaDevice, rng: np.random.Generator, form: AnyFormat) -> tuple[Linear, np.ndarray]:
    stack = Stack((Matrix(form, _ROWS, _DEPTH),))
    memory = random_memory(rng, stack.matrices)
    return Linear(stack, device.upload(memory)), stack.dequantise(memory)


def _embedding_trials(device: CudaDevice, rng: np.random.Generator, form: AnyFormat) -> _Trials:
    (table, weights), rows = _random_linear(device, rng, form), np.array([_ROWS - 1, 0, 11], np.int32)
    yield _Trial(f"{form.name} embeddings", device.embed(table, device.upload(rows), 1.0), weights[rows])


def _product_trials(device: CudaDevice, rng: np.random.Generator, form: AnyFormat) -> _Trials:
    linear, weights = _random_linear(device, rng, form)
    for tokens in TOKENS:
        x = rng.standard_normal((tokens, _DEPTH), np.float32)
        yield _Trial(f"{form.name} products", device.linear(device.upload(x), linear), x @ weights.T)


def _expert_trials(device: CudaDevice, rng: np.random.Generator, real: MlpLayout) -> _Trials:
    """Every token goes to both of two experts, which are like the real ones but for their size."""
    first = tuple(Matrix(matrix.format, matrix.rows // real.width * _WIDTH, _WIDTH) for matrix in real.gate_up)
    layout = replace(real, gate_up=first, down=Matrix(real.down.format, _WIDTH, _WIDTH))
    memories = [random_mlp(rng, layout) for _ in range(2)]
    held = [device.upload(memory) for memory in memories]
    table = ExpertTable(device.upload(np.array([device.address(array) for array in held])), layout)
    names = " and ".join(dict.fromkeys(matrix.format.name for matrix in layout.matrices))
    for tokens in TOKENS:
        x, weights = rng.standard_normal((tokens, _WIDTH), np.float32), rng.random((tokens, 2), np.float32)
        ids = np.tile(np.arange(2, dtype=np.int32), (tokens, 1))
        expected = np.sum([weights[:, [n]] * reference.mlp(x, layout, memories[n]) for n in range(2)], axis=0)
        found = device.experts(device.upload(x), device.upload(ids), device.upload(weights), table)
        yield _Trial(f"{names} experts", found, expected)


def _attention_trials(device: CudaDevice, rng: np.random.Generator, kind: _AttentionKind) -> _Trials:
    """At the real sizes, so these are the very kernels that will serve."""
    arrays: dict[str, Array] = {"sinks": 2 + rng.standard_normal(kind.heads, np.float32)} if kind.sinks else {}
    for name, length in zip(("q_norm", "k_norm"), kind.normed or (), strict=False):
        arrays[name] = _gain(rng, length)
    if kind.v_norm:
        arrays["v_norm"] = _gain(rng, kind.head_dim)
    sizes, window = (kind.heads, kind.kv_heads, kind.head_dim), _WINDOW if kind.windowed else 0
    plain = AttentionParameters(*sizes, kind.head_dim**-0.5, window, kind.clip, None, None, 1e-6)
    qkv = rng.standard_normal((_PROMPT + 1, (kind.heads + 2 * kind.kv_heads) * kind.head_dim), np.float32)
    expected = reference.attention(qkv, dataclasses.replace(plain, **arrays), _frequencies(kind.rotary))
    arrays = {name: device.upload(array) for name, array in arrays.items()}
    layer = dataclasses.replace(plain, **arrays)
    cache = device.cache(2, kind.kv_heads, kind.head_dim, kind.dtype)
    for rows, batch in _steps(device, kind.rotary):
        yield _Trial("attention", device.attend(device.upload(qkv[rows]), layer, cache, batch), expected[rows])


def _latent_trials(device: CudaDevice, rng: np.random.Generator, kind: _LatentKind) -> _Trials:
    heads, rank, plain = kind.keys
    keys, values = (
        (rng.standard_normal(shape, np.float32) * rank**-0.5).astype(kind.dtype) for shape in (kind.keys, kind.values)
    )
    gain, settings = _gain(rng, rank), (1e-6, (plain + kind.rotary) ** -0.5, kind.interleaved)
    q = rng.standard_normal((_PROMPT + 1, heads * (plain + kind.rotary)), np.float32)
    kv = rng.standard_normal((_PROMPT + 1, rank + kind.rotary), np.float32)
    on_host = LatentParameters(keys, values, gain, *settings)
    expected = reference.latent_attention(q, kv, on_host, _frequencies(kind.rotary))
    layer = LatentParameters(device.upload(keys), device.upload(values), device.upload(gain), *settings)
    cache = device.cache(2, 1, rank + kind.rotary, kind.dtype, parts=1)
    for rows, batch in _steps(device, kind.rotary):
        found = device.attend_latent(device.upload(q[rows]), device.upload(kv[rows]), layer, cache, batch)
        yield _Trial("latent attention", found, expected[rows])


def _sparse_trials(device: CudaDevice, rng: np.random.Generator, dtype: np.dtype) -> _Trials:
    """An indexer picks among the very rows that are attended to. They hold whole numbers, so its scores are exact."""
    sparse, heads, depth, picked = device.sparse(), 4, 64, 9
    keys, queries = (
        rng.integers(-2, 3, (_PROMPT + 1, *shape)).astype(np.float32) for shape in ((depth,), (heads, depth))
    )
    expected = []
    for t, own in enumerate(queries):
        products = own @ keys[: t + 1].T
        best = np.argsort(-products.clip(0).sum(0), kind="stable")[:picked]
        weights = np.exp(products[:, best] / depth)
        expected.append((weights @ keys[best] / weights.sum(1, keepdims=True)).ravel())
    cache, softmax = sparse.rows(2, depth, 1, dtype), Softmax(heads, 1, depth, 1 / depth, dtype)
    for rows, batch in _steps(device, 2):
        sparse.store(device.upload(keys[rows]), 0, cache, batch)
        new = device.upload(queries[rows].reshape(-1, heads * depth))
        context = Context(cache, picks=sparse.select(new, None, cache, picked, batch))
        yield _Trial("sparse attention", sparse.attend(new, context, softmax, batch), np.array(expected[rows]))


def _steps(device: CudaDevice, rotary: int) -> Iterator[tuple[slice, Batch]]:
    """A prompt on two pages, and one token after it."""
    packer, pages = Packer(_frequencies(rotary).tolist(), 1.0), np.array([1, 0], np.int32)
    for run in (Run([0] * _PROMPT, 0, pages, Phase.PREFILL), Run([0], _PROMPT, pages, Phase.DECODE)):
        batch = packer.unpack(device, device.upload(packer.pack([run])), [run])
        yield slice(run.start, run.start + len(run.tokens)), batch


def _frequencies(rotary: int) -> np.ndarray:
    return np.geomspace(1, 0.01, rotary // 2)


def _gain(rng: np.random.Generator, length: int) -> np.ndarray:
    return rng.uniform(0.5, 1.5, length).astype(np.float32)
