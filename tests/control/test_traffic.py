"""Placement by traffic, on the tokens that the real Granite model routed for two kinds of text."""

import json

import numpy as np
import pytest

from gpud.control.rebalancer import Rebalancer
from tests.support.daemons import DATA
from tests.support.simulation import Pool

LOADS = {text: np.array(load) for text, load in json.loads((DATA / "granite/expert_load.json").read_text()).items()}
LAYERS, EXPERTS = LOADS["code"].shape
EPLB_MOVES = 0.83 * 40 * LAYERS


class Scene(Pool):
    def __init__(self, folder, machines, **fields):
        super().__init__(folder)
        for machine in machines:
            self.join(**machine).speed = 1000
        self.deploy("m", LAYERS * EXPERTS, layers=LAYERS, **{"backend": "experts", "top_k": 8} | fields)
        self.run(10)
        self.rebalancer = Rebalancer(self.state, self.traffic)

    def send(self, load):
        self.traffic.count(self.store.models.by_id[1], dict(enumerate(load.ravel().tolist())))

    def rebalance(self, load):
        """Returns how many copies were loaded. No expert is ever without one."""
        before = sum(machine.loads for machine in self.machines.values())
        self.send(load)
        planned = self.rebalancer.rebalance("m", False).moves
        self.settle()
        loads = sum(machine.loads for machine in self.machines.values()) - before
        assert loads == sum(move.experts for move in planned if move.target)
        return loads

    def settle(self):
        def covered():
            assert min(self.copies("m")) >= 1

        for _ in range(400):
            self.run(1, covered)
            if self.state.world().loaded(1) == self.state.world().assignments[1]:
                return
        pytest.fail("the moves do not end")

    def tokens(self, load):
        """[layer, device], from what the machines really hold."""
        held = [experts.mask(load.size) for m in self.machines.values() for _, experts in sorted(m.held.items())]
        held = np.stack(held, -1).reshape(LAYERS, EXPERTS, -1)
        return (load[..., None] * held / held.sum(-1, keepdims=True)).sum(1)

    def balance(self, load):
        tokens = self.tokens(load)
        return (tokens.mean(1) / tokens.max(1)).mean()


@pytest.mark.parametrize("copies", [1, 2])
def test_eight_workers_are_evened_out_and_follow_a_change_of_text_with_few_moves(tmp_path, copies):
    scene = Scene(tmp_path, [{"cpu": 5 * LAYERS * copies}] * 8, expert_copies=copies)
    scene.rebalance(LOADS["code"])
    assert scene.balance(LOADS["code"]) >= 0.95 > scene.balance(LOADS["prose"])
    assert 0 < scene.rebalance(LOADS["prose"]) <= EPLB_MOVES / 2
    assert scene.balance(LOADS["prose"]) >= 0.95

    held = scene.copies("m")
    assert max(held) > copies == min(held)
    scene.restart()
    scene.run(40)
    assert scene.copies("m") == held, "the extra copies are no surplus"
    assert Rebalancer(scene.state, scene.traffic).rebalance("m", False).moves == []


def test_it_rebalances_by_itself_and_then_steady_noisy_load_moves_nothing(tmp_path):
    scene, chance = Scene(tmp_path, [{"cpu": 5 * LAYERS}] * 8), np.random.default_rng(0)

    def assignment_after(text, rounds):
        for _ in range(rounds):
            scene.send(chance.poisson(LOADS[text]))
            scene.rebalancer.watch()
        return scene.state.world().assignments[1]

    assert scene.state.world().assignments[1] == assignment_after("code", 1) != assignment_after("code", 1)
    scene.settle()
    assert scene.state.world().assignments[1] == assignment_after("code", 30)
    assert scene.rebalance(chance.poisson(LOADS["code"])) == 0
    assert scene.state.world().assignments[1] != assignment_after("prose", 2)


def test_experts_quicker_than_a_message_are_spread_only_on_request(tmp_path):
    scene = Scene(tmp_path, [{"cpu": 500, "speed": 10**12}] * 2)
    before = scene.state.world().assignments[1]
    for _ in range(3):
        scene.send(LOADS["code"])
        scene.rebalancer.watch()
    assert scene.state.world().assignments[1] == before
    assert scene.rebalance(LOADS["code"])


def test_a_faster_device_gets_more_of_the_tokens(tmp_path):
    scene = Scene(tmp_path, [{"cpu": 500, "speed": 3 * 10**9}, {"cpu": 500}])
    scene.rebalance(LOADS["code"])
    assert scene.tokens(LOADS["code"])[:, 0].sum() / LOADS["code"].sum() == pytest.approx(0.75, abs=0.04)


def test_a_rebalance_leaves_the_expert_cache_its_room(tmp_path):
    scene = Scene(tmp_path, [{"cpu": 1000, "gpu": LAYERS * EXPERTS / 2 + 4}], backend="builtin")
    assert scene.rebalance(LOADS["code"]) == 0
    scene.run(40)
    assert [device.name for device in scene.state.world().assignments[1]] == ["cpu"]


def test_a_gpu_that_must_hold_half_gets_the_hot_half(tmp_path):
    scene = Scene(tmp_path, [{"cpu": LAYERS * EXPERTS / 2 + 1, "gpu": LAYERS * EXPERTS / 2 + 4}], backend="builtin")
    scene.rebalance(LOADS["code"])
    scene.run(40)
    hottest = np.sort(LOADS["code"])[:, EXPERTS // 2 :].sum()
    assert scene.tokens(LOADS["code"])[:, 1].sum() >= 0.99 * hottest


def test_extra_copies_give_way_to_another_model_s_second_copies(tmp_path):
    scene = Scene(tmp_path, [{"cpu": 5 * LAYERS}] * 8)
    scene.rebalance(LOADS["code"])
    scene.deploy("other", 90, backend="experts", expert_copies=2)
    scene.run(20)
    assert (scene.model("m").state, scene.model("other").state) == ("ready", "ready")
