"""Placement and balancing, on clusters drawn from fixed seeds and on a few made by hand."""

import random
from collections import Counter

import pytest

from gpud.control.placement import balance
from gpud.control.placement.allocation import Allocation, Demand, DeviceRef, Host
from gpud.control.placement.footprint import Footprint, Sizing
from gpud.control.placement.placement import place
from gpud.protocol.expert_set import NONE, ExpertSet

MB = 10**6
SEEDS = range(400)


def sizing(experts, expert_bytes=MB, context=256):
    """With a context of 256, an instance takes 2.56 MB."""
    return Sizing(Footprint((0,), experts, (expert_bytes,), 0, 0, 10_000, context))


def host(number, cpu=0, gpus=(), availability="up", cluster="default", **labels):
    budgets = {f"cuda:{n}": int(size * MB) for n, size in enumerate(gpus)} | ({"cpu": int(cpu * MB)} if cpu else {})
    return Host(number, f"w{number}", cluster, labels, availability, budgets)


def demand(number, experts, copies=1, replicas=0, selector=None, cluster="default", **sizes):
    unplaced = [100 * number + n for n in range(replicas)]
    return Demand(number, f"m{number}", cluster, selector or {}, sizing(experts, **sizes), copies, unplaced=unplaced)


def carry_out(hosts, demands):
    """The plan, and the demands once it is all loaded."""
    plan = place(hosts, demands)
    return plan, [
        d._replace(
            assignment=plan.assignments[d.id],
            loaded=plan.assignments[d.id],
            placements=[*d.placements, *(plan.placements[n] for n in d.unplaced if n in plan.placements)],
            unplaced=[n for n in d.unplaced if n not in plan.placements],
        )
        for d in demands
    ]


def generate(rng, varied=True):
    hosts = [
        host(
            number,
            rng.uniform(1, 60),
            [rng.uniform(1, 30) for _ in range(rng.choice([0, 0, 1, 2]))],
            rng.choice(["up"] * 5 + ["cordoned", "draining", "lost"]) if varied else "up",
            rng.choice(["default"] * 4 + ["other"]) if varied else "default",
            rack=rng.choice("ab"),
        )
        for number in range(1, rng.randint(2, 8))
    ]
    demands = [
        demand(
            number,
            rng.randint(1, 70),
            rng.randint(1, 3),
            rng.randint(0, 3),
            rng.choice([{}, {}, {"rack": "a"}]) if varied else {},
            rng.choice(["default"] * 4 + ["other"]) if varied else "default",
            expert_bytes=rng.choice([MB // 3, MB, 2 * MB]),
            context=rng.choice([256, 2048]),
        )
        for number in range(1, rng.randint(2, 4))
    ]
    return hosts, demands


def check(hosts, demands):
    """No budget is exceeded, and no worker has an expert twice."""
    used, budgets = Counter(), {DeviceRef(h.id, name): size for h in hosts for name, size in h.budgets.items()}
    for d in demands:
        for placement in d.placements:
            used[placement.device] += placement.memory.claim_bytes
        for device, experts in d.assignment.items():
            used[device] += sum(d.footprint.expert_sizes[n // d.footprint.layer_experts] for n in experts)
        assert set(
            Counter((device.worker, n) for device, experts in d.assignment.items() for n in experts).values()
        ) <= {1}
    assert {device: size for device, size in used.items() if size > budgets[device]} == {}


def copies(d, without=None):
    counts = Counter(n for device, experts in d.assignment.items() if device.worker != without for n in experts)
    return [counts[n] for n in d.everything]


def counts(assignment):
    return {f"w{device.worker}/{device.name}": len(experts) for device, experts in assignment.items()}


def loads(before, after):
    return sum(len(experts - before.assignment.get(device, NONE)) for device, experts in after.assignment.items())


def test_budgets_selectors_clusters_and_maintenance_hold_and_a_second_run_changes_nothing():
    outcomes = Counter()
    for seed in SEEDS:
        hosts, demands = generate(random.Random(seed))
        plan, placed = carry_out(hosts, demands)
        check(hosts, placed)
        for d in placed:
            welcome = {h.id for h in hosts if h.availability == "up" and h.cluster == d.cluster}
            welcome &= {h.id for h in hosts if not d.selector or h.labels["rack"] == "a"}
            assert {
                device.worker for device in [*d.assignment, *(placement.device for placement in d.placements)]
            } <= welcome, seed
            assert max(copies(d)) <= d.copies and (min(copies(d)) > 0 or not d.assignment), seed
            assert (d.id in plan.shortfalls) == bool(d.unplaced or not d.assignment), seed
            outcomes[d.id in plan.shortfalls] += 1
        assert carry_out(hosts, placed)[1] == placed, seed
    assert min(outcomes[True], outcomes[False]) > 100


def test_what_fits_in_total_is_placed_on_unequal_budgets_with_copies_on_distinct_workers():
    for seed in SEEDS:
        rng = random.Random(seed)
        wanted = rng.randint(1, 3)
        hosts = [
            host(n, rng.uniform(1, 30), [rng.uniform(1, 20) for _ in range(rng.randint(0, 2))])
            for n in range(rng.choice([3, 5, 7]))
        ]
        rooms = [sum(size // MB for size in h.budgets.values()) for h in hosts]
        most = max(n for n in range(1, sum(rooms) + 1) if sum(min(room, n) for room in rooms) >= n * wanted)
        _, (placed,) = carry_out(hosts, [demand(1, most, wanted)])
        check(hosts, [placed])
        assert copies(placed) == [wanted] * most, seed
        assert place(hosts, [demand(1, sum(rooms) + 1)]).assignments == {1: {}}


def test_an_instance_and_its_experts_are_placed_whenever_they_fit():
    for seed in SEEDS:
        rng = random.Random(seed)
        hosts = [host(n, rng.uniform(3, 30)) for n in range(rng.choice([1, 3, 5, 7]))]
        sizes = [h.budgets["cpu"] for h in hosts]
        most = sum(size // MB for size in sizes) - min(size // MB - (size - 2_560_000) // MB for size in sizes)
        plan, placed = carry_out(hosts, [demand(1, most or 1, replicas=1, context=2048)])
        check(hosts, placed)
        assert bool(plan.shortfalls) == (not most), seed


def test_a_join_moves_nothing_and_a_loss_moves_only_what_was_lost():
    for seed in SEEDS:
        rng = random.Random(seed)
        hosts, demands = generate(rng, varied=False)
        hosts.append(host(50, 900))
        _, placed = carry_out(hosts, demands)
        hosts.append(host(51, 900))
        _, joined = carry_out(hosts, placed)
        victim = rng.choice(hosts[:-1]).id
        after_loss = [h._replace(availability="lost") if h.id == victim else h for h in hosts] + [host(52, 900)]
        _, healed = carry_out([*after_loss, host(53, 900)], joined)
        for before, middle, after in zip(placed, joined, healed, strict=True):
            assert loads(before, middle) == sum(copies(middle)) - sum(copies(before)), seed
            assert copies(after, without=victim) == [after.copies] * len(after.everything), seed
            assert loads(middle, after) == sum(copies(after, victim)) - sum(copies(middle, victim)), seed
        # On its return the surplus goes, at the cost of no load.
        _, returned = carry_out([*hosts, host(52, 900), host(53, 900)], healed)
        for before, after in zip(healed, returned, strict=True):
            assert (loads(before, after), set(copies(after))) == (0, {after.copies}), seed


def test_a_worker_that_has_not_reported_does_not_make_loaded_copies_surplus():
    assignment = {DeviceRef(n, "cpu"): ExpertSet.below(8) for n in (1, 2, 3)}
    model = demand(1, 8, copies=2)._replace(
        assignment=assignment, loaded={s: assignment[s] for s in list(assignment)[:2]}
    )
    assert place([host(1, 10), host(2, 10), host(3, 10, availability="cordoned")], [model]).assignments == {
        1: assignment
    }


def test_instances_and_first_copies_displace_spare_copies_and_no_more_of_them_than_needed():
    hosts = [host(1, 20), host(2, 20)]
    _, (old,) = carry_out(hosts, [demand(1, 20, copies=2)])
    plan, (old, new) = carry_out(hosts, [old, demand(2, 10, replicas=1)])
    assert (plan.shortfalls, len(new.placements), copies(new)) == ({}, 1, [1] * 10)
    assert Counter(copies(old)) == {1: 13, 2: 7}
    plan, after = carry_out(hosts, [old, new, demand(3, 8)])
    assert after[:2] == [old, new]
    assert plan.shortfalls[3].message.startswith(
        "m3 does not fit in memory: it needs 8.00 MB for experts; cluster default has 7.44 MB free"
    )


@pytest.mark.parametrize(("replicas", "moved"), [(0, 10), (1, 13)])
def test_a_model_that_can_use_only_a_full_worker_pushes_first_copies_elsewhere(replicas, moved):
    _, (old,) = carry_out([full := host(1, 20, rack="a")], [demand(1, 20)])
    new = demand(2, 10, replicas=replicas, selector={"rack": "a"})
    plan, placed = carry_out(hosts := [full, host(2, moved)], [old, new])
    check(hosts, placed)
    assert (plan.shortfalls, counts(placed[0].assignment)) == ({}, {"w1/cpu": 20 - moved, "w2/cpu": moved})
    assert place([full, host(2, moved - 1)], [old, new])[:2] == ({1: old.assignment, 2: {}}, {})


@pytest.mark.parametrize(
    ("hosts", "placement", "split"),
    [
        ([host(1, 500), host(2, 9, [30, 50])], "w2/cuda:1", {"w2/cuda:1": 40}),
        ([host(1, 500, [42.6])], "w1/cuda:0", {"w1/cuda:0": 40}),
        ([host(1, 0, [25]), host(2, 500, [24, 30])], "w2/cuda:1", {"w2/cuda:1": 26, "w2/cuda:0": 14}),
        ([host(1, 0, [25]), host(2, 500, [20, 11])], "w2/cuda:0", {"w2/cuda:1": 10, "w2/cpu": 30}),
        ([host(1, 500, [34])], "w1/cuda:0", {"w1/cuda:0": 30, "w1/cpu": 10}),
        ([host(1, 500, [20])], "w1/cuda:0", {"w1/cpu": 40}),  # its memory is left to the expert cache
        ([host(1, 31, [20])], "w1/cuda:0", {"w1/cpu": 30, "w1/cuda:0": 10}),
        ([host(n, size) for n, size in enumerate([9, 30, 9, 20, 9])], "w1/cpu", {"w1/cpu": 26, "w3/cpu": 14}),
    ],
)
def test_one_device_else_one_box_else_few_workers(hosts, placement, split):
    _, (placed,) = carry_out(hosts, [demand(1, 40, replicas=1)])
    assert (list(counts({placed.placements[0].device: NONE})), counts(placed.assignment)) == ([placement], split)


def test_replicas_keep_apart():
    _, (placed,) = carry_out([host(1, 99, [99]), host(2, 9), host(3, 9)], [demand(1, 4, replicas=3)])
    assert [placement.device for placement in placed.placements] == [(1, "cuda:0"), (2, "cpu"), (3, "cpu")]


@pytest.mark.parametrize(("budget", "context"), [(1000, 8192), (100, 4096), (61.5, 2048), (42.6, 256), (42.5, None)])
def test_the_automatic_context_shrinks_to_what_fits(budget, context):
    plan = place([host(1, budget)], [demand(1, 40, replicas=1, context=8192)])
    assert [placement.memory.context for placement in plan.placements.values()] == [context] * bool(context)
    assert counts(plan.assignments[1]) == ({"w1/cpu": 40} if context else {})


def test_a_context_that_was_asked_for_does_not_shrink():
    model = demand(1, 40, replicas=1, context=8192)
    plan = place([host(1, 100)], [model._replace(sizing=model.sizing._replace(max_context=8192))])
    assert plan.placements == {} and "lower max_context" in plan.shortfalls[1].message


def improve(hosts, demands):
    """Apply the automatic moves until there is none. Returns the demands, and the number of moves."""
    for moves in range(20):
        allocation = Allocation(hosts, demands)
        for n, d in enumerate(demands):
            if d.unplaced or not d.assignment:
                continue
            if (old := balance.instance_to_move(allocation, d)) is not None:
                staying = [*d.placements[:old], *d.placements[old + 1 :]]
                demands[n] = d._replace(placements=staying, outgoing=[d.placements[old]], unplaced=[100 * d.id])
                break
            if assignment := balance.better_assignment(allocation, d):
                demands[n] = d._replace(assignment=assignment)
                break
        else:
            return demands, moves
        demands = [d._replace(outgoing=()) for d in carry_out(hosts, demands)[1]]
        demands = carry_out(hosts, demands)[1]
        check(hosts, demands)
    pytest.fail("the automatic moves do not end")


def test_rebalancing_keeps_full_budgets_and_copies_is_idempotent_and_is_not_moved_back():
    moved = Counter()
    for seed in (*SEEDS, 1597):
        rng = random.Random(seed)
        hosts, demands = generate(rng, varied=False)
        _, demands = carry_out(hosts[::2], demands)
        demands, moves = improve(hosts, carry_out(hosts, demands)[1])
        before = demands[0]
        demands[0] = before._replace(
            assignment=(assignment := balance.spread(Allocation(hosts, demands), before)), loaded=assignment
        )
        check(hosts, demands)
        assert copies(demands[0]) == copies(before), seed
        assert sum(len(move.experts) for move in balance.transfers(before.assignment, assignment)) == loads(
            before, demands[0]
        ), seed
        allocation = Allocation(hosts, demands)
        assert balance.spread(allocation, demands[0]) == assignment, seed
        if assignment != before.assignment and not before.unplaced:
            assert balance.better_assignment(allocation, demands[0]) is None, seed
        moved.update(automatic=bool(moves), rebalanced=assignment != before.assignment)
    assert min(moved.values()) > 40


def test_rebalancing_shares_out_by_room():
    hosts = [host(1, 61), host(2, 41), host(3, 21)]
    _, (model,) = carry_out(hosts, [demand(1, 60)])
    assert counts(model.assignment) == {"w1/cpu": 60}
    assert counts(balance.spread(Allocation(hosts, [model]), model)) == {"w1/cpu": 30, "w2/cpu": 20, "w3/cpu": 10}


def test_an_instance_moves_to_a_gpu_that_its_own_experts_have_filled():
    _, (model,) = carry_out([host(1, 30, [0.5]), host(2, 40)], [demand(1, 50, replicas=1)])
    full = {DeviceRef(1, "cuda:0"): ExpertSet.below(20), DeviceRef(2, "cpu"): model.everything - ExpertSet.below(20)}
    (model,), _ = improve([host(1, 30, [20]), host(2, 40)], [model._replace(assignment=full, loaded=full)])
    assert [placement.device for placement in model.placements] == [(1, "cuda:0")]
    assert counts(model.assignment)["w1/cuda:0"] == 17


def test_many_replicas_are_placed_apart_with_a_few_rankings(monkeypatch):
    rankings, rank = [], Allocation.open_devices
    monkeypatch.setattr(Allocation, "open_devices", lambda *facts: rankings.append(1) or rank(*facts))
    hosts = [host(number, 50, [80] * 8) for number in range(1, 101)]
    plan, placed = carry_out(hosts, [demand(1, 1500, copies=2, replicas=250)])
    check(hosts, placed)
    assert Counter(Counter(placement.device.worker for placement in plan.placements.values()).values()) == {
        2: 50,
        3: 50,
    }
    assert len(rankings) < 50


@pytest.mark.parametrize("room", [0, 1])
@pytest.mark.parametrize("ring", [2, 3])
def test_a_trade_among_full_devices_is_called_off_unless_one_has_room_to_begin(ring, room):
    hosts, devices = [host(n, 2 + room * (n == 0)) for n in range(ring)], [DeviceRef(n, "cpu") for n in range(ring)]
    loaded = {device: ExpertSet.of([n, ring + n]) for n, device in enumerate(devices)}
    traded = {device: ExpertSet.of([(n + 1) % ring, ring + n]) for n, device in enumerate(devices)}
    plan = place(hosts, [demand(1, 2 * ring)._replace(assignment=traded, loaded=loaded)])
    assert plan.assignments[1] == (traded if room else loaded)


def test_a_trade_between_two_models_on_full_devices_is_called_off():
    a, b, one = DeviceRef(0, "cpu"), DeviceRef(1, "cpu"), ExpertSet.of([0])
    demands = [
        demand(n, 1)._replace(assignment={to: one}, loaded={at: one}) for n, (at, to) in enumerate(((a, b), (b, a)))
    ]
    assert place([host(0, 1), host(1, 1)], demands).assignments == {0: {a: one}, 1: {b: one}}


def test_a_new_model_does_not_push_out_last_copies_that_have_nowhere_to_go():
    held = {DeviceRef(0, "cpu"): ExpertSet.below(4)}
    unwelcome = demand(1, 4, selector={"rack": "b"})._replace(assignment=held, loaded=held)
    plan = place(
        [host(0, 6, rack="a"), host(1, 2, rack="b", availability="cordoned"), host(2, 2)],
        [unwelcome, demand(2, 1, replicas=1)],
    )
    assert (plan.assignments[1], plan.placements) == (held, {})
