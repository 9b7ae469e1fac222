"""Placement for the shortest step, with simulated workers whose speeds and links are given."""

import pytest

from gpud.control.fleet.survey import NEIGHBOURS, PATIENCE
from gpud.control.models.preview import split_of
from gpud.control.placement import footprint
from gpud.control.rebalancer import Rebalancer
from gpud.protocol.speeds import Cores, LinkSpeed
from tests.support.machine import Machine
from tests.support.simulation import Pool, model_row
from tests.support.storm import play

LAYERS, EXPERTS = 8, 32
ALL = LAYERS * EXPERTS
FAST, SLOW = LinkSpeed(5e-5, 5e9), LinkSpeed(0.05, 1e6)


class Scene(Pool):
    """An expert takes a millisecond."""

    def __init__(self, *budgets, link=FAST):
        super().__init__()
        self.link = link
        for budget in budgets:
            self.add(budget)

    def add(self, budget):
        machine = self.join(budget)
        machine.speed, machine.link = 1000, self.link
        return machine

    def serve(self, name="m", experts=ALL, **fields):
        self.deploy(name, experts, **{"layers": LAYERS, "top_k": 8} | fields)
        self.run(8)
        assert self.model(name).state == "ready"

    def held(self, name="m"):
        """For each machine, its experts in each layer."""
        model = self.store.models.named(name)
        masks = (machine.has(model.id).mask(model.pinned.footprint.experts) for machine in self.machines.values())
        return [mask.reshape(LAYERS, -1).sum(1).tolist() for mask in masks]

    def watch(self, seconds):
        self.run(seconds, Rebalancer(self.state, self.traffic).watch)

    @property
    def loads(self):
        return sum(machine.loads for machine in self.machines.values())

    @property
    def pace(self):
        return self.machines["w1"].target.models[0].pace


def test_a_model_that_fits_one_worker_stays_whole_there_and_an_idle_one_gets_copies():
    scene = Scene(300, 290)
    scene.serve()
    assert scene.held() == [[EXPERTS] * LAYERS] * 2
    assert list(scene.pace.delays) == list(scene.pace.prompt_weights) == [2]
    scene.restart()
    scene.watch(60)
    assert scene.loads == 2 * ALL and list(scene.pace.delays) == [2]


def test_a_model_too_large_for_one_is_spread_in_every_layer_and_loaded_once():
    scene = Scene(110, 100, 100)
    scene.serve()
    assert all(min(counts) >= 8 for counts in scene.held())
    assert scene.loads == sum(scene.copies("m"))


@pytest.mark.parametrize("budgets", [(300, 290), (150, 140, 130)])
@pytest.mark.parametrize("obstacle", ["a slow link", "no link", "the same cores", "a tiny model"])
def test_where_the_hop_loses_layers_stay_whole_on_as_few_workers_as_will_do(monkeypatch, budgets, obstacle):
    if obstacle == "the same cores":
        monkeypatch.setattr(Machine, "cores", Cores("one machine", frozenset([0, 1])))
    scene = Scene(*budgets, link={"a slow link": SLOW, "no link": None}.get(obstacle, FAST))
    scene.serve(top_k=2 if obstacle == "a tiny model" else 8)
    scene.watch(40)
    assert scene.copies("m") == [1] * ALL and not any(scene.held()[-1])
    assert sum(0 < count < EXPERTS for count in scene.held()[0]) <= 1
    is_surveyed = scene.machines["w1"].target.surveyed is not None
    assert is_surveyed == (obstacle in ("a slow link", "no link"))


def test_copies_for_speed_cost_a_later_model_neither_its_place_nor_its_context():
    def later_model(link):
        scene = Scene(300, 290, link=link)
        scene.serve()
        scene.serve("other", 200, top_k=1)
        assert scene.held()[0] == [EXPERTS] * LAYERS
        return scene.held("other"), [instance.placement for instance in scene.store.instances]

    assert later_model(FAST) == later_model(None)


def test_second_copies_stay_on_distinct_workers_and_any_one_may_die():
    scene = Scene(150, 150, 150, 150, 150)
    scene.serve(expert_copies=2)
    assert min(scene.copies("m")) >= 2 and all(min(counts) for counts in scene.held()[1:])


def test_the_loss_of_a_helper_loads_nothing_and_leaves_the_model_ready():
    scene = Scene(300, 290)
    scene.serve()
    scene.machines["w2"].power(False)
    states = set()
    scene.run(30, lambda: states.add(scene.model("m").state))
    assert states == {"ready"} and scene.loads == 2 * ALL and scene.pace is None


def test_a_worker_that_joins_later_helps_once_it_has_settled():
    scene = Scene(300)
    scene.serve()
    scene.add(290)
    scene.watch(scene.settings.settle_seconds / 2)
    assert scene.loads == ALL
    scene.watch(scene.settings.settle_seconds)
    assert scene.copies("m") == [2] * ALL


def test_a_worker_with_an_instance_of_its_own_is_not_asked_to_help():
    scene = Scene(300, 290)
    scene.serve(replicas=2, expert_copies=2)
    assert not scene.pace.delays and not scene.pace.prompt_weights


def test_a_worker_that_never_measures_holds_a_new_model_up_only_briefly():
    scene = Scene(300, 290)
    scene.machines["w2"].measures = False
    scene.deploy("m", ALL, layers=LAYERS, top_k=8)
    scene.run(PATIENCE - 1)
    assert scene.model("m").state == "pending"
    scene.run(4)
    assert scene.model("m").state == "ready"


def test_each_worker_measures_a_few_links_however_large_the_pool():
    scene = Scene(*[300] * 12)
    scene.serve()
    surveyed = [peer.id for machine in scene.machines.values() for peer in machine.target.surveyed]
    assert sorted(surveyed) == sorted(list(range(1, 13)) * NEIGHBOURS)


def test_the_dry_run_shows_the_placement_that_follows_and_what_a_second_worker_adds():
    def dry_run(scene):
        scene.state.survey.begin(scene.now)
        scene.run(2)
        return split_of(scene.state, model_row("m", ALL, layers=LAYERS, top_k=8))

    alone, pair = dry_run(Scene(300)), dry_run(scene := Scene(300, 200))
    scene.serve()
    assert [portion.experts for portion in pair.devices] == list(map(sum, scene.held()))
    assert (alone.expected[0].bound, alone.expected[0].bound_at) == ("memory", "w1/cpu")
    for one, two in zip(alone.expected, pair.expected, strict=True):
        assert two.measured and 1.3 < two.tokens_per_second / one.tokens_per_second <= 2


@pytest.mark.parametrize(
    "seeds", [range(6), pytest.param(range(6, 120), marks=pytest.mark.slow)], ids=["quick", "slow"]
)
def test_the_simulations_rules_hold_while_models_are_spread(monkeypatch, seeds):
    monkeypatch.setattr(footprint, "SIZEABLE_BYTES", 1)
    monkeypatch.setattr(Machine, "link", FAST)
    for seed in seeds:
        play(seed)
