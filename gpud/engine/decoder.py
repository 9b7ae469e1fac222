"""The transformer, written once against the device interface."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gpud.device.batch import Packer, Run
from gpud.device.interface import PAGE_TOKENS, Array, Attention, Bank, Batch, Device
from gpud.experts.router import Router

Experts = Callable[[Device, int, Array, Array, Array, Array | None], Array]


class Limits(NamedTuple):
    context: int
    kv_pages: int
    step_tokens: int
    sequences: int
    idle_pages: float = math.inf


class _Layer(NamedTuple):
    weights: Mapping[str, Array]
    attention: Attention
    cache: Array
    mlp: Bank | None
    """A dense layer's feed-forward block, or an MoE layer's shared expert."""
    row: int | None
    """Its place among the MoE layers."""


class Decoder:
    def __init__(self, device: Device, weights: Mapping[str, Array], router: Router, limits: Limits) -> None:
        self.limits = limits
        self._device, self._weights, self._router = device, weights, router
        self._spec = spec = router.store.spec
        self._model = spec.check_decoder()
        self._dtype = router.store.dtype
        self._layers = [self._layer(n) for n in range(spec.layers)]
        self._packer = Packer(self._model.rope)
        # An MLP is a bank of one, which every token picks with weight 1.
        self._zeros = device.upload(np.zeros((limits.step_tokens, 1), np.int32))
        self._ones = device.upload(np.ones((limits.step_tokens, 1), np.float32))
        pages = limits.sequences * -(-limits.context // PAGE_TOKENS)
        self._input = device.upload(np.zeros(self._packer.size(limits.sequences, limits.sequences, pages), np.int32))
        self._tally = device.upload(np.zeros(spec.expert_count, np.int64))
        self._tallies = device.split(self._tally, [((spec.experts,), np.dtype(np.int64))] * len(spec.moe_layers))
        self._recordings: dict[int, Callable[[], np.ndarray]] = {}
        self._recorded_version = 0

    def step(self, runs: Sequence[Run]) -> np.ndarray:
        """Extend each sequence by its run. Returns float32 [sequences, vocab]: the logits after each last token."""
        if self._device.replays and all(len(run.tokens) == 1 for run in runs):
            shelf = self._router.store.shelves().get(self._device.name)
            if shelf and all(shelf.whole):
                return self._replay(runs, shelf.version, shelf.banks)
            del shelf
        return self._run(runs, self._router.run)

    def tally(self) -> np.ndarray:
        """int64 [expert number]: the tokens routed so far."""
        return self._device.download(self._tally).copy()

    def warm_up(self) -> None:
        """Compile every kernel, with no experts. Only the cache's first page is touched."""
        spec, limits = self._spec, self.limits
        banks = [Bank(self._device.upload(np.zeros(spec.experts, np.int64)), spec.expert.width, self._dtype)]
        page = np.zeros(1, np.int32)
        shapes = [(1, 1), (2, 1), (1, 2)]
        if self._device.replays:
            shapes += [(count, 1) for count in (17, limits.sequences)]
            shapes += [(count, PAGE_TOKENS) for count in (1, 2, 4, 8, 16, 32, 64)]
        for count, length in shapes:
            if count * length <= limits.step_tokens:
                self._run([Run([0] * length, 0, page)] * count, _from_banks(banks * len(spec.moe_layers)))
        self._device.upload(np.zeros(spec.expert_count, np.int64), into=self._tally)

    def _run(self, runs: Sequence[Run], experts: Experts) -> np.ndarray:
        batch = self._packer.unpack(self._device, self._device.upload(self._packer.pack(runs)), runs)
        return self._device.download(self._forward(batch, experts))

    def _replay(self, runs: Sequence[Run], version: int, banks: list[Bank]) -> np.ndarray:
        """Decode from a recording. There is one for each batch size, good while the experts stay where they are."""
        if version != self._recorded_version:
            self._recordings, self._recorded_version = {}, version
        self._device.upload(self._packer.pack(runs), into=self._input)
        if len(runs) not in self._recordings:
            batch = self._packer.unpack(self._device, self._input, runs)
            self._recordings[len(runs)] = self._device.record(lambda: self._forward(batch, _from_banks(banks)))
        return self._recordings[len(runs)]()

    def _forward(self, batch: Batch, experts: Experts) -> Array:
        device, dtype = self._device, self._dtype
        scale, eps = self._model.residual_scale, self._model.norm_eps
        stream, delta = device.gather(self._weights["embedding"], batch.tokens, self._model.embedding_scale), None
        for layer in self._layers:
            weights = layer.weights
            x = device.add_norm(stream, delta, scale, weights["attention_norm"], eps, dtype)
            x = device.attend(
                device.linear(x, weights["qkv"], weights.get("qkv_bias")), layer.attention, layer.cache, batch
            )
            if layer is self._layers[-1] and batch.longest_run > 1:  # from here on, only the last tokens matter
                stream, x = (device.gather(array, batch.last_rows, 1.0) for array in (stream, x))
            delta = device.linear(x, weights["output"], weights.get("output_bias"))
            delta = self._feed_forward(
                layer, device.add_norm(stream, delta, scale, weights["mlp_norm"], eps, dtype), experts
            )
        x = device.add_norm(stream, delta, scale, self._weights["norm"], eps, dtype)
        return device.linear(x, self._weights.get("head", self._weights["embedding"]))

    def _feed_forward(self, layer: _Layer, x: Array, experts: Experts) -> Array:
        device, spec, dense = self._device, self._spec, None
        if layer.mlp:
            gate = layer.weights.get("mlp_gate")
            ids, weights = (
                (self._zeros, self._ones) if gate is None else device.route(device.linear(x, gate), 1, "sigmoid")
            )
            dense = device.experts(x, ids, weights, layer.mlp)
        if layer.row is None:
            return dense
        logits = device.linear(x, layer.weights["router"])
        ids, weights = device.route(
            logits, spec.top_k, "normalised" if self._model.routing.normalise else "softmax", self._tallies[layer.row]
        )
        return experts(device, layer.row, x, ids, weights, dense)

    def _layer(self, n: int) -> _Layer:
        device, spec, prefix = self._device, self._spec, f"{n}."
        weights = {name.removeprefix(prefix): array for name, array in self._weights.items() if name.startswith(prefix)}
        attention = Attention(
            self._model.heads,
            self._model.kv_heads,
            self._model.head_dim,
            self._model.attention_scale,
            self._model.windows[n],
            self._model.clip_qkv or math.inf,
            weights.get("q_norm"),
            weights.get("k_norm"),
            self._model.norm_eps,
        )
        mlp = None
        if (block := weights.get("mlp")) is not None:
            mlp = Bank(
                device.upload(np.array([device.address(block)])),
                block.nbytes // (3 * spec.hidden * self._dtype.itemsize),
                self._dtype,
            )
        cache = device.cache(self.limits.kv_pages, self._model.kv_heads, self._model.head_dim, self._dtype)
        return _Layer(weights, attention, cache, mlp, spec.moe_layers.index(n) if n in spec.moe_layers else None)


def _from_banks(banks: list[Bank]) -> Experts:
    return lambda device, row, x, ids, weights, plus: device.experts(x, ids, weights, banks[row], plus)
