"""The transformer, written once against the device interface."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np

from gpud.checkpoint.architecture import LATENT_EPS, Routing
from gpud.checkpoint.block import activation_dtype
from gpud.device.batch import Packer, Run, step_phase
from gpud.device.interface import PAGE_TOKENS, Array, Attention, Batch, Device, ExpertTable, Gpu, LatentAttention, Phase
from gpud.engine.sampling.sampler import BLOCK, Logits
from gpud.experts.router import Router

Experts = Callable[[Device, int, Array, Array, Array, Array | None], Array]
Linear = tuple[Array, Array | None, Array | None]
"""A weight, its bias and its scales."""
_LINEARS = ("qkv", "q_down", "q", "kv_down", "output", "router", "mlp_gate")
_GATE = Routing(1, sigmoid=True)


class Limits(NamedTuple):
    context: int
    kv_pages: int
    step_tokens: int
    sequences: int
    idle_pages: float = math.inf
    shared_prompt_tokens: int = 1024
    """The most tokens of prompts in a step while several callers use the instance."""


class _Layer(NamedTuple):
    weights: Mapping[str, Array]
    linears: Mapping[str, Linear]
    attention: Attention | LatentAttention
    cache: Array
    row: int | None
    """Its place among the MoE layers."""


class Decoder:
    def __init__(self, device: Device, weights: Mapping[str, Array], router: Router, limits: Limits) -> None:
        self.limits = limits
        self._device, self._weights, self._router = device, weights, router
        self._gpu = cast(Gpu, device) if device.replays else None
        self._spec = spec = router.store.spec
        self._model = spec.check_decoder()
        self._dtype = activation_dtype(spec.expert.dtype)
        self._head = _linear(weights, "head" if "head" in weights else "embedding")
        self._layers = [self._layer(n) for n in range(spec.layers)]
        self._packer = Packer(self._model.rope)
        # An MLP is a bank of one, which every token picks with weight 1.
        self._zeros = device.upload(np.zeros((limits.step_tokens, 1), np.int32))
        self._ones = device.upload(np.ones((limits.step_tokens, 1), np.float32))
        pages = limits.sequences * -(-limits.context // PAGE_TOKENS)
        words = self._packer.size(limits.sequences, limits.sequences, limits.sequences, pages)
        self._input = device.upload(np.zeros(words, np.int32))
        self._tally = device.upload(np.zeros(spec.expert_count, np.int64))
        self._tallies = device.split(self._tally, [((spec.experts,), np.dtype(np.int64))] * len(spec.moe_layers))
        self._recordings: dict[int, Callable[[], Array]] = {}
        self._recorded_version = 0

    def step(self, runs: Sequence[Run], meanwhile: Callable[[], object] = bool) -> list[Logits]:
        """Extend each sequence by its run. Returns the rows of logits that the runs ask for, in their order.

        `meanwhile` is called once: when a GPU has been given the whole step, or else before the step.
        """
        if self._gpu and step_phase(runs) is Phase.DECODE:
            shelf = self._router.store.shelves().get(self._device.name)
            if shelf and all(shelf.whole):
                return self._fetch(self._replay(runs, shelf.version, shelf.banks), meanwhile)
            del shelf
        meanwhile()
        batch = self._upload(runs)
        logits = self._forward(batch, self._routed)
        if not batch.logit_rows.shape[0]:
            self._device.download(batch.tokens)  # which waits, so that steps do not queue up on a GPU
            return []
        return self._fetch(logits)

    def tally(self) -> np.ndarray:
        """int64 [expert number]: the tokens routed so far."""
        return self._device.download(self._tally).copy()

    def warm_up(self) -> None:
        """Compile every kernel, with no experts. Only the cache's first page is touched."""
        spec, limits = self._spec, self.limits
        banks = [ExpertTable(self._device.upload(np.zeros(spec.experts, np.int64)), spec.expert)]
        page = np.zeros(1, np.int32)
        shapes = [(Phase.DECODE, 1, 1), (Phase.DECODE, 2, 1), (Phase.PREFILL, 1, 2)]
        if gpu := self._gpu:
            gpu.add(*(gpu.upload(np.zeros((1, spec.hidden), np.float32)) for _ in range(2)))
            shapes += [(Phase.DECODE, count, 1) for count in (17, 33, limits.sequences)]
            shapes += [(Phase.PREFILL, count, PAGE_TOKENS) for count in (1, 2, 4, 8, 16, 32, 64)]
        for phase, count, length in shapes:
            if count * length <= limits.step_tokens:
                runs = [Run([0] * length, 0, page, phase)] * count
                self._fetch(self._forward(self._upload(runs), _from_banks(banks * len(spec.moe_layers))))
        self._device.upload(np.zeros(spec.expert_count, np.int64), into=self._tally)

    def _upload(self, runs: Sequence[Run]) -> Batch:
        return self._packer.unpack(self._device, self._device.upload(self._packer.pack(runs)), runs)

    def _fetch(self, logits: Array, meanwhile: Callable[[], object] = bool) -> list[Logits]:
        """A GPU surveys the logits too, which spares the sampler a pass over each row."""
        if self._gpu is None:
            return [Logits(row) for row in self._device.download(logits)]
        maxima = self._gpu.block_maxima(logits, BLOCK)
        meanwhile()
        return list(map(Logits, *self._gpu.download_all(logits, maxima)))

    def _routed(self, device: Device, row: int, x: Array, ids: Array, weights: Array, plus: Array | None) -> Array:
        """A GPU that holds a part of the layer computes that in place, while the router sees to the rest."""
        gpu, shelf = self._gpu, self._router.store.shelves().get(device.name)
        if gpu is None or shelf is None or shelf.whole[row]:
            del shelf  # it would keep evicted experts in memory during a wait
            return self._router.run(device, row, x, ids, weights, plus)
        host_x, host_ids, host_weights = gpu.download_all(x, ids, weights)
        here = shelf.held[row][host_ids]
        total = gpu.experts(x, ids, weights, shelf.banks[row], plus) if here.any() else plus
        del shelf
        if here.all():
            return total
        rest = self._router.forward(row, host_x.astype(np.float32), np.where(here, -1, host_ids), host_weights)
        return gpu.upload(rest) if total is None else gpu.add(total, gpu.upload(rest))

    def _replay(self, runs: Sequence[Run], version: int, banks: list[ExpertTable]) -> Array:
        """Decode from a recording. There is one for each batch size, good while the experts stay where they are."""
        if version != self._recorded_version:
            self._recordings, self._recorded_version = {}, version
        self._device.upload(self._packer.pack(runs), into=self._input)
        if len(runs) not in self._recordings:
            batch = self._packer.unpack(self._device, self._input, runs)
            self._recordings[len(runs)] = self._device.record(lambda: self._forward(batch, _from_banks(banks)))
        return self._recordings[len(runs)]()

    def _forward(self, batch: Batch, experts: Experts) -> Array | None:
        """float32 [L, vocabulary], or None if the batch asks for no logits."""
        wanted = batch.logit_rows.shape[0]
        device, model, dtype = self._device, self._model, self._dtype
        scale, eps = model.residual_scale, model.norm_eps
        stream, delta = device.gather(self._weights["embedding"], batch.tokens, model.embedding_scale), None
        for layer in self._layers:
            weights = layer.weights
            x = self._attend(layer, device.add_norm(stream, delta, scale, weights["attention_norm"], eps, dtype), batch)
            if layer is self._layers[-1] and wanted < batch.tokens.shape[0]:
                # Every token is in the cache now, so the rest is needed only for logits.
                if not wanted:
                    return None
                stream, x = (device.gather(array, batch.logit_rows, 1.0) for array in (stream, x))
            delta = device.linear(x, *layer.linears["output"])
            delta = self._feed_forward(
                layer, device.add_norm(stream, delta, scale, weights["mlp_norm"], eps, dtype), experts
            )
        return device.linear(device.add_norm(stream, delta, scale, self._weights["norm"], eps, dtype), *self._head)

    def _attend(self, layer: _Layer, x: Array, batch: Batch) -> Array:
        device, linears = self._device, layer.linears
        if isinstance(layer.attention, Attention):
            return device.attend(device.linear(x, *linears["qkv"]), layer.attention, layer.cache, batch)
        kv = device.linear(x, *linears["kv_down"])
        if "q_down" in linears:
            x = device.linear(x, *linears["q_down"])
            x = device.add_norm(x, None, 1.0, layer.weights["q_norm"], LATENT_EPS, self._dtype)
        return device.attend_latent(device.linear(x, *linears["q"]), kv, layer.attention, layer.cache, batch)

    def _feed_forward(self, layer: _Layer, x: Array, experts: Experts) -> Array:
        device, dense = self._device, None
        if mlp := layer.weights.get("mlp_bank"):  # a dense layer's block, or an MoE layer's shared expert
            gate = layer.linears.get("mlp_gate")
            ids, weights = device.route(device.linear(x, *gate), _GATE) if gate else (self._zeros, self._ones)
            dense = device.experts(x, ids, weights, mlp)
        if layer.row is None:
            return dense
        logits, preference = device.linear(x, *layer.linears["router"]), layer.weights.get("preference")
        ids, weights = device.route(logits, self._model.routing, preference, self._tallies[layer.row])
        return experts(device, layer.row, x, ids, weights, dense)

    def _layer(self, n: int) -> _Layer:
        model, pages, prefix = self._model, self.limits.kv_pages, f"{n}."
        weights = {name.removeprefix(prefix): array for name, array in self._weights.items() if name.startswith(prefix)}
        attention: Attention | LatentAttention
        if latent := model.latent:
            products = weights["kv_up_keys"], weights["kv_up_values"]
            attention = LatentAttention(
                *products, weights["kv_norm"], LATENT_EPS, model.attention_scale, latent.interleaved
            )
            cache = self._device.cache(pages, 1, latent.rank + latent.rotary, self._dtype, parts=1)
        else:
            attention = Attention(
                model.heads,
                model.kv_heads,
                model.head_dim,
                model.attention_scale,
                model.windows[n],
                model.clip_qkv or math.inf,
                weights.get("q_norm"),
                weights.get("k_norm"),
                model.norm_eps,
                weights.get("sinks"),
            )
            cache = self._device.cache(pages, model.kv_heads, model.head_dim, self._dtype)
        linears = {name: _linear(weights, name) for name in _LINEARS if name in weights}
        return _Layer(weights, linears, attention, cache, model.moe_layers.index(n) if n in model.moe_layers else None)


def _linear(weights: Mapping[str, Array], name: str) -> Linear:
    return weights[name], weights.get(f"{name}_bias"), weights.get(f"{name}_scales")


def _from_banks(banks: list[ExpertTable]) -> Experts:
    return lambda device, row, x, ids, weights, plus: device.experts(x, ids, weights, banks[row], plus)
