"""Placement where experts differ in size by layer, or there are none. `check` adds up the bytes by itself."""

import random
from collections import Counter

import numpy as np
import pytest

from gpud.control.placement import balance, traffic
from gpud.control.placement.allocation import Allocation, DeviceRef
from gpud.control.placement.footprint import Footprint, Sizing
from gpud.control.placement.placement import place
from gpud.protocol.expert_set import NONE, ExpertSet
from tests.control.test_placement import MB, carry_out, check, copies, demand, generate, host, improve

SEEDS = range(150)


def footprint_of(sizes, layer_experts):
    return Footprint(tuple(range(len(sizes))), layer_experts, tuple(sizes), 0, 0, 10_000, 256)


def draw(rng):
    sizes = [rng.choice([MB // 3, 700_001, MB, 3 * MB]) for _ in range(rng.randint(2, 6))]
    return footprint_of(sizes, rng.randint(1, 10))


def sizes_of(footprint, experts):
    return [footprint.expert_sizes[number // footprint.layer_experts] for number in experts]


def model(footprint, **fields):
    return demand(1, 0, **fields)._replace(sizing=Sizing(footprint))


def unequal(rng, varied):
    hosts, demands = generate(rng, varied)
    return hosts, [d._replace(sizing=Sizing(draw(rng))) for d in demands]


def test_a_footprint_counts_real_bytes_and_leaves_out_nothing_that_fits():
    for seed in SEEDS:
        rng = random.Random(seed)
        footprint = draw(rng)
        experts = ExpertSet(rng.getrandbits(footprint.experts))
        sizes = sizes_of(footprint, experts)
        assert (footprint.bytes_of(experts), footprint.largest_of(experts)) == (sum(sizes), max(sizes, default=0))
        budget = rng.randint(-MB, sum(sizes) + MB)
        taken, enough = footprint.take(experts, budget), footprint.take_at_least(experts, budget)
        left = max(budget, 0) - sum(sizes_of(footprint, taken))
        assert not (taken | enough) - experts
        assert 0 <= left < min(sizes_of(footprint, experts - taken), default=float("inf")), seed
        assert min(budget, sum(sizes)) <= footprint.bytes_of(enough) < max(budget, 0) + footprint.largest_expert, seed


def test_no_budget_is_exceeded_through_losses_and_a_second_run_changes_nothing():
    outcomes = Counter()
    for seed in SEEDS:
        rng = random.Random(seed)
        hosts, demands = unequal(rng, varied=True)
        for _ in range(3):
            plan, demands = carry_out(hosts, demands)
            check(hosts, demands)
            outcomes.update(d.id in plan.shortfalls for d in demands)
            assert carry_out(hosts, demands)[1] == demands, seed
            hosts = [h._replace(availability=rng.choice(["up", "up", "up", "draining", "lost"])) for h in hosts]
    assert min(outcomes[True], outcomes[False]) > 100


def test_a_model_is_placed_if_it_fits_with_less_than_one_expert_wasted_on_each_device():
    for seed in SEEDS:
        rng = random.Random(seed)
        footprint, weights = draw(rng), [rng.random() + 0.1 for _ in range(rng.randint(1, 5))]
        total = sum(sizes_of(footprint, range(footprint.experts)))
        waste = footprint.largest_expert if len(weights) > 1 else 0
        budgets = [int(total * (weight / sum(weights))) + waste for weight in weights]
        hosts = [host(n)._replace(budgets={"cpu": budget}) for n, budget in enumerate(budgets)]
        _, (placed,) = carry_out(hosts, [model(footprint)])
        check(hosts, [placed])
        assert copies(placed) == [1] * footprint.experts, seed


def test_a_shortfall_names_the_real_bytes():
    (shortfall,) = place([host(1, 15.9)], [model(footprint_of([MB, 3 * MB], 4))]).shortfalls.values()
    assert shortfall.lacks == "memory" and "needs 16.0 MB for experts" in shortfall.message


def test_small_experts_make_way_for_a_large_one_that_fits_nowhere_else():
    hosts = [host(1, 3.5), host(2, 1.5)]
    _, (placed,) = carry_out(hosts, [model(footprint_of([MB, 3 * MB], 1))])
    assert placed.assignment == {DeviceRef(1, "cpu"): ExpertSet.of([1]), DeviceRef(2, "cpu"): ExpertSet.of([0])}


def test_improving_and_rebalancing_keep_budgets_and_copies_and_come_to_an_end():
    moved = Counter()
    for seed in SEEDS:
        rng = random.Random(seed)
        hosts, demands = unequal(rng, varied=False)
        _, demands = carry_out(hosts[::2], demands)
        (before, *others), _ = improve(hosts, carry_out(hosts, demands)[1])
        allocation = Allocation(hosts, [before, *others])

        spread = before._replace(assignment=balance.spread(allocation, before))
        check(hosts, [spread, *others])
        assert copies(spread) == copies(before), seed
        assert balance.spread(Allocation(hosts, [spread, *others]), spread) == spread.assignment, seed
        moved["by bytes"] += spread != before

        tokens = np.array([rng.paretovariate(1) for _ in before.everything])
        if assignment := traffic.plan(allocation, before, tokens):
            evened = before._replace(assignment=assignment)
            check(hosts, [evened, *others])
            assert all(now >= then for now, then in zip(copies(evened), copies(before), strict=True)), seed
            moved["by traffic"] += evened != before
    assert min(moved["by bytes"], moved["by traffic"]) > 15


def test_rebalancing_evens_out_bytes_and_not_counts():
    hosts, footprint = [host(1, 200), host(2, 200)], footprint_of([MB, 3 * MB], 30)
    _, (placed,) = carry_out(hosts, [model(footprint)])
    spread = balance.spread(Allocation(hosts, [placed]), placed)
    assert [(len(experts), footprint.bytes_of(experts)) for experts in spread.values()] == [
        (40, 60 * MB),
        (20, 60 * MB),
    ]


@pytest.mark.parametrize(("budgets", "goes_ahead"), [((3.5, 3.5), False), ((4, 3.5), True), ((3.5, 4), True)])
def test_a_swap_of_a_large_and_a_small_expert_goes_ahead_only_if_a_device_can_hold_both(budgets, goes_ahead):
    a, b, small, large = DeviceRef(0, "cpu"), DeviceRef(1, "cpu"), ExpertSet.of([0]), ExpertSet.of([1])
    loaded, swapped = {a: small, b: large}, {a: large, b: small}
    swapping = model(footprint_of([MB, 3 * MB], 1))._replace(assignment=swapped, loaded=loaded)
    plan = place([host(n, budget) for n, budget in enumerate(budgets)], [swapping])
    assert plan.assignments[1] == (swapped if goes_ahead else loaded)


def test_a_model_with_no_experts_needs_only_its_instances():
    hosts, dense = [host(1, 3), host(2, 3)], model(footprint_of([], 0), replicas=3, copies=2)
    plan, (placed,) = carry_out(hosts, [dense])
    assert (placed.everything, placed.assignment, len(placed.placements)) == (NONE, {}, 2)
    assert "it needs 2.56 MB for an instance;" in plan.shortfalls[1].message
    allocation = Allocation([*hosts, host(3, 0, [3])], [placed])
    assert (balance.spread(allocation, placed), balance.better_assignment(allocation, placed)) == ({}, None)
    assert balance.instance_to_move(allocation, placed) == 1
