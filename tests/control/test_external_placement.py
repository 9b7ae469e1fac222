"""Placing outside engines. Sizes are in MB, and a token's KV cache takes 1 kB."""

import random
from collections import Counter

import pytest

from gpud.control.placement.allocation import Demand, ExternalNeeds
from gpud.control.placement.footprint import Footprint, Sizing
from gpud.control.placement.placement import place
from gpud.protocol.expert_set import ExpertSet
from gpud.protocol.wire import BackendSpec
from tests.control.test_placement import MB, carry_out, demand, generate, host


def engine(weights, workers=(1,), gpus=(0, 1, 2, 4), replicas=1, kv_heads=8, context=4096, max_context=None):
    sizing = Sizing(Footprint((), 0, (), weights * MB, 0, 1000, context), max_context)
    specs = dict.fromkeys(workers, BackendSpec(gpus=gpus, overhead_bytes=MB))
    unplaced = list(range(9000, 9000 + replicas))
    return Demand(90, "e", "default", {}, sizing, 1, unplaced=unplaced, engine=ExternalNeeds("vllm", specs, kv_heads))


def devices(plan):
    return [
        (placement.device.worker, *(device.name for device in placement.devices))
        for placement in plan.placements.values()
    ]


@pytest.mark.parametrize(
    ("weights", "chosen"),
    [
        (10, ["cuda:3"]),
        (50, ["cuda:1", "cuda:3"]),
        (70, ["cuda:0", "cuda:1", "cuda:2", "cuda:3"]),
        (200, ["cpu"]),
    ],
)
def test_an_engine_takes_the_fewest_gpus_that_hold_it(weights, chosen):
    plan = place([host(1, 500, [20, 30, 20, 31]), host(2, 500, [900])], [engine(weights)])
    assert devices(plan) == [(1, *chosen)]
    assert plan.placements[9000].memory.claim_bytes == (weights * MB + 4096_000) // len(chosen) + MB


def test_a_cache_with_one_head_is_repeated_on_each_gpu():
    plan = place([host(1, 0, [40, 40])], [engine(50, kv_heads=1)])
    assert plan.placements[9000].memory.claim_bytes == 25 * MB + 4096_000 + MB


def test_replicas_keep_apart_and_leave_room_for_each_other():
    wish = engine(40, (1, 2), (1,), replicas=4, context=10**6)
    plan = place([host(1, 0, [100]), host(2, 0, [100])], [wish])
    assert Counter(devices(plan)) == {(1, "cuda:0"): 2, (2, "cuda:0"): 2}
    assert all(placement.memory.context >= 4096 for placement in plan.placements.values())


def test_a_shortfall_names_the_bytes_or_the_backend():
    hosts = [host(1, 500, [20, 20]), host(2, 500, [900])]
    shortfall = place(hosts, [engine(50, gpus=(1, 2))]).shortfalls[90].message
    assert "needs 26.1 MB on each of 2 GPUs, where worker w1 has 20.0 MB free" in shortfall
    assert "offers the vllm backend" in place(hosts, [engine(1, gpus=(4,))]).shortfalls[90].message
    assert "offers the vllm backend" in place(hosts, [engine(1, workers=())]).shortfalls[90].message


def test_experts_make_way_on_every_gpu_of_a_seat():
    hosts = [host(1, 0, [30, 30]), host(2, 50)]
    _, (pool,) = carry_out(hosts, [demand(1, 40)])
    plan = place(hosts, [pool, engine(50)])
    assert devices(plan) == [(1, "cuda:0", "cuda:1")] and not plan.shortfalls
    assert len(ExpertSet.union(plan.assignments[1].values())) == 40


def test_engines_and_experts_never_exceed_a_budget():
    placed = 0
    for seed in range(150):
        hosts, demands = generate(rng := random.Random(seed))
        offering = [h.id for h in hosts if rng.random() < 0.7]
        _, demands = carry_out(hosts, demands)
        wish = engine(rng.randint(1, 40), offering, rng.choice([(0, 1, 2), (2,)]), rng.randint(1, 3))
        plan, after = carry_out(hosts, [*demands, wish])
        used = Counter()
        for d in after:
            used.update({device: d.footprint.bytes_of(experts) for device, experts in d.assignment.items()})
            for placement in d.placements:
                used.update(dict.fromkeys(placement.devices, placement.memory.claim_bytes))
        by_id = {h.id: h for h in hosts}
        assert all(size <= by_id[device.worker].budgets[device.name] for device, size in used.items()), seed
        homes = [by_id[placement.device.worker] for placement in after[-1].placements]
        assert all(h.id in offering and h.availability == "up" and h.cluster == "default" for h in homes), seed
        assert len(homes) == len(wish.unplaced) or 90 in plan.shortfalls
        placed += len(homes)
    assert placed > 50
