"""The GPU's cache of the host's experts, and the streaming of them for long prompts."""

import math
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

from gpud.checkpoint.manifest import read_manifest
from gpud.device import open_device
from gpud.device.batch import Run
from gpud.device.cuda.device import CudaDevice
from gpud.device.interface import CpuOptions, Phase
from gpud.device.samples import random_mlp
from gpud.experts.budget import Budget
from gpud.experts.cache.cache import PROMPT_SECONDS, ExpertCache
from gpud.experts.channel.client import Channel
from gpud.experts.router import Router
from gpud.experts.store import ExpertStore, Resident
from gpud.experts.tables import AddressTables
from gpud.protocol.expert_set import NONE, ExpertSet
from gpud.protocol.wire import InstanceTarget, ModelTarget
from gpud.worker.expert_caches import ExpertCaches
from tests.support.daemons import CHECKPOINTS, DEVICE, wait_for
from tests.support.decoders import Model
from tests.support.pretend_gpu import PretendGpu
from tests.support.stream import LateStream

QWEN = CHECKPOINTS / "qwen3_moe"
LAYERS, EXPERTS, TOP_K, LONG = 5, 8, 2, 40
ALL = ExpertSet.below(LAYERS * EXPERTS)


class QuickGpu(PretendGpu):
    """Notes its copies and products."""

    def __init__(self):
        super().__init__()
        self.events = []

    def copy_beside(self, sources, targets):
        self.events.append("copy")
        return super().copy_beside(sources, targets)

    def experts(self, *arguments):
        self.events.append("compute")
        return super().experts(*arguments)


class Box:
    """Five layers of experts on a host, beside a GPU with room for `slots` of them."""

    def __init__(self, slots):
        real = read_manifest(QWEN).spec
        self.layout, self.now, self.rng = real.expert_layouts[0], 0.0, np.random.default_rng(0)
        self.spec = SimpleNamespace(
            experts=EXPERTS,
            top_k=TOP_K,
            hidden=real.hidden,
            expert_count=len(ALL),
            moe_layers=range(LAYERS),
            expert_layouts=[self.layout] * LAYERS,
            largest_expert=self.layout.size,
            expert_bytes=lambda number: self.layout.size,
        )
        self.cpu, self.gpu, self.store = open_device("cpu", CpuOptions(2)), QuickGpu(), ExpertStore(self.spec)
        for number in ALL:
            self.load(number)
        self.router, self.tables = Router(1, "", self.store, Channel(), 1), AddressTables(self.spec, self.gpu)
        self.budget = Budget(slots * self.layout.size, lambda: None)

    def load(self, number, device=None):
        self.store.add(device or self.cpu, number, Resident(None, random_mlp(self.rng, self.layout)))

    def with_cache(self):
        self.cache = self.router.caches["cuda:0"] = ExpertCache(
            "m", self.store, self.gpu, self.budget, lambda: self.now
        )
        self.cache.resize(self.budget.total)
        self.cache.turn()
        if self.cache.streams_from < math.inf:
            self.cache.streams_from = LONG
        return self

    @property
    def cached(self):
        return self.store.copies("cuda:0")

    def layer(self, moe_index, tokens=1, among=range(EXPERTS)):
        """The answer must be the host's own, whoever computes it."""
        x = self.rng.standard_normal((tokens, self.spec.hidden), np.float32)
        ids = np.array([self.rng.choice(among, TOP_K, replace=False) for _ in range(tokens)], np.int32)
        weights = self.rng.random(ids.shape, np.float32)
        expected = self.cpu.experts(x, ids, weights, self.store.layer("cpu", moe_index).table)
        found = self.router.begin(self.tables, moe_index, x, ids, weights, None).finish()
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)

    def decode(self, steps, among):
        for _ in range(steps):
            for moe_index in range(LAYERS):
                self.layer(moe_index, among=among)
            self.cache.turn()
            assert self.budget.used <= self.budget.total


def in_every_layer(*indices):
    return ExpertSet.of(layer * EXPERTS + index for layer in range(LAYERS) for index in indices)


def test_the_cache_follows_the_text_and_changes_no_answer_and_no_report():
    box = Box(2 * LAYERS).with_cache()
    for among in ((1, 2), (5, 7)):
        box.decode(30, among)
        assert box.cached == in_every_layer(*among)
    assert box.store.loaded() == {"cpu": ALL} and box.store.digests(0).get("cuda:0") == {}
    box.gpu.events.clear()
    box.decode(3, among)
    assert "copy" not in box.gpu.events


def test_a_layer_that_it_has_whole_gives_way_when_the_batch_shrinks():
    box = Box(2 * LAYERS).with_cache()
    for _ in range(60):
        box.layer(0, LONG - 1)
        box.cache.turn()
    assert box.store.layer("cuda:0", 0).whole
    box.decode(100, (5, 7))
    assert box.cached == in_every_layer(5, 7)


def test_it_shrinks_if_the_gpu_runs_out_of_memory(caplog):
    box = Box(4 * LAYERS)
    memory = [box.gpu.reserve(box.layout.size) for _ in range(12)]
    box.gpu.reserve = lambda size: memory.pop()
    box.with_cache().decode(3, (1, 2))
    assert (len(box.cached), box.budget.used) == (9, 9 * box.layout.size)
    assert "the expert cache on cuda:0 keeps to 9 experts" in caplog.text


def test_it_gives_memory_back_once_no_step_reads_it():
    box = Box(2 * LAYERS).with_cache()
    box.decode(20, (1, 2))
    view = box.store.layer("cuda:0", 0)
    box.cache.resize(0)
    box.cache.turn()
    assert (box.cached, box.budget.used) == (NONE, 2 * box.layout.size)
    del view
    box.cache.turn()
    assert box.budget.used == 0

    box.cache.resize(box.budget.total)
    box.decode(2, (1, 2))
    view = box.store.layer("cuda:0", 0)
    box.cache.close()
    del view
    assert (box.cached, box.budget.used) == (NONE, 0)


def test_no_copy_outlives_its_original_even_one_that_is_on_its_way():
    box = Box(2 * LAYERS).with_cache()
    box.decode(20, (1, 2))
    box.store.keep_only({"cpu": ALL - ExpertSet.of([1])})
    assert 1 not in box.cached
    box.load(1)

    def replacing(sources, targets, copy=box.gpu.copy_beside):
        box.store.keep_only({"cpu": ALL - ExpertSet.of([1])})
        box.load(1)
        return copy(sources, targets)

    box.gpu.copy_beside = replacing
    box.cache.turn()
    assert 1 not in box.cached
    del box.gpu.copy_beside
    box.decode(2, (1, 2))
    assert 1 in box.cached


def test_an_expert_that_is_loaded_on_the_gpu_replaces_its_copy_and_is_never_evicted_by_the_cache():
    box = Box(2 * LAYERS).with_cache()
    box.decode(20, (1, 2))
    box.store.add(box.gpu, 1, box.store.originals([1])[1])
    box.decode(30, (5, 7))
    box.cache.close()
    assert list(box.store.layer("cuda:0", 0).residents) == [1] and box.store.loaded()["cuda:0"] == ExpertSet.of([1])


@pytest.mark.parametrize("halves", [1, 2])
def test_a_long_prompt_s_experts_cross_a_layer_ahead_and_the_cache_comes_back_afterwards(halves):
    box = Box(2 * EXPERTS).with_cache()
    box.decode(20, (1, 2))
    hot, box.router._begin_on_host = in_every_layer(1, 2), None
    for _ in range(2):
        box.store.drop_copies("cuda:0", [0, EXPERTS])  # which the cache took for want of hotter ones
        box.gpu.events.clear()
        for moe_index in range(LAYERS - 1):
            for _ in range(halves):
                box.layer(moe_index, LONG)
                box.cache.turn()
        computing = ["compute"] * halves
        assert box.gpu.events == ["copy", *(["copy", *computing] * (LAYERS - 2)), *computing]
    del box.router._begin_on_host
    box.now += PROMPT_SECONDS
    box.cache.turn()
    assert not hot - box.cached and len(box.cached) == 2 * EXPERTS


@pytest.mark.parametrize("slots", [1, 5, 11])
def test_with_too_few_slots_the_cpu_takes_the_rest_and_a_prompt_may_end_anywhere(slots):
    box = Box(slots).with_cache()
    box.decode(2, (1, 2))
    for moe_index in (0, 1, 0, 3, 4, 2):
        box.layer(moe_index, LONG)
    box.cache.close()
    assert box.budget.used == 0


def test_a_gpu_whose_copies_are_wrong_or_fail_gets_no_cache_and_the_log_says_why(caplog):
    box = Box(2 * LAYERS)
    box.gpu.copy_beside = lambda sources, targets: list
    box.with_cache().decode(3, (1, 2))
    assert (box.cached, box.budget.used) == (NONE, 0)
    assert "m goes on without its expert cache, which failed: an expert that was copied to it has other" in caplog.text

    box = Box(2 * EXPERTS).with_cache()
    box.layer(0, LONG)
    box.gpu.copy_beside = None
    for moe_index in range(1, LAYERS):
        box.layer(moe_index, LONG)
    assert (box.cached, box.budget.used, box.cache.streams_from) == (NONE, 0, math.inf)


def test_the_trial_holds_one_downloaded_expert_at_a_time():
    box, downloads = Box(EXPERTS), []

    def download(array):
        assert not any(earlier() is not None for earlier in downloads)
        downloads.append(weakref.ref(copy := array.copy()))
        return copy

    box.gpu.download = download
    assert box.with_cache().cache.streams_from == LONG and len(downloads) == 2 * EXPERTS


def test_a_worker_shares_what_its_target_leaves_spare_and_takes_it_back():
    first, second = Box(0), Box(0)
    size = first.layout.size
    budget = Budget(30 * size, lambda: None)
    caches, routers = ExpertCaches({"cuda:0": budget}, lambda name: first.gpu), {1: first.router, 2: second.router}

    def model(number, claim):
        sizes = {"context": 1, "kv_pages": 1, "step_tokens": 1, "claim_bytes": claim * size}
        instance = InstanceTarget(id=number, name="i", attempt=0, device="cuda:0", **sizes)
        return ModelTarget(id=number, name="m", fingerprint="", folder="", instances=[instance], experts={"cpu": ALL})

    def settle(models, running, *counts):
        caches.follow(models, routers, running)
        wait_for(lambda: (len(first.cached), len(second.cached), budget.used) == (*counts, sum(counts) * size))

    settle([model(1, 6)], set(), 0, 0)
    assert not first.router.caches
    settle([model(1, 6)], {1}, 24, 0)
    settle([model(1, 6), model(2, 4)], {1}, 20, 0)
    settle([model(1, 6), model(2, 4)], {1, 2}, 10, 10)
    settle([model(1, 6), model(2, 20)], {1, 2}, 0, 0)
    assert not first.router.caches


def with_host_and_cache(device, slots):
    """A real decoder, whose cache turns when it is told to."""
    model = Model(device, QWEN)
    model._load(model.store, open_device("cpu", CpuOptions(2)), model.all)
    budget = Budget(slots * model.spec.expert_bytes(0), lambda: None)
    cache = model.router.caches[device.name] = ExpertCache("m", model.store, device, budget)
    cache.resize(budget.total)
    cache.turn()
    assert cache.streams_from < math.inf
    return model, cache


def tokens_of(*tokens, phase=Phase.DECODE):
    return [Run(list(tokens), 0, np.zeros(1, np.int32), phase, len(tokens))]


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_a_gpu_computes_with_cached_and_streamed_experts_as_with_its_own(device):
    model, cache = with_host_and_cache(device, 2 * EXPERTS)
    whole, prompt = Model(device, QWEN), tokens_of(*range(1, 7), phase=Phase.PREFILL)
    whole.hold(whole.all)
    cache.streams_from = 4
    assert np.array_equal(model.logits(prompt), whole.logits(prompt)) and not model.router.events

    model, cache = with_host_and_cache(device, 2 * TOP_K)
    for _ in range(3):
        model.router.events.clear()
        found = model.logits(tokens_of(3))
        cache.turn()
    assert np.array_equal(found, whole.logits(tokens_of(3))) and not model.router.events


@pytest.mark.slow
@pytest.mark.skipif(DEVICE != "cpu", reason="it needs Triton's interpreter")
def test_no_kernel_reads_a_slot_that_is_being_reused_while_the_cache_turns_over_under_it():
    device = CudaDevice("cuda:0", LateStream())
    (model, cache), other = with_host_and_cache(device, EXPERTS), Model(device, QWEN)
    other.hold(other.all)
    cache.streams_from, rng, held, begin_rest = LONG, np.random.default_rng(0), set(), model.router.begin_rest

    def turning_over(*arguments):
        """In a plain step the layer's kernels are not launched yet, and in a recorded one they have not run."""
        cache._heat = rng.random(len(model.all)) ** 4
        cache.turn()
        held.add(model.store.copies("cuda:0"))
        return begin_rest(*arguments)

    model.router.begin_rest = turning_over
    for runs in (tokens_of(1), tokens_of(2, 3, phase=Phase.PREFILL), tokens_of(4)):
        np.testing.assert_allclose(model.logits(runs), other.plain_logits(runs), atol=0.1)
    assert len(held) >= 4
