"""A model on a worker, when its reads hang or fail."""

import itertools
import threading
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from gpud.checkpoint.inventory import read_inventory
from gpud.config import Settings
from gpud.experts.budget import Budget
from gpud.experts.channel.client import Channel
from gpud.experts.loader import Loader
from gpud.protocol.expert_set import ExpertSet
from gpud.protocol.wire import ModelTarget
from gpud.worker.model import HeldModel, WorkerContext
from gpud.worker.weights.read_watch import ReadWatch
from tests.support.daemons import CHECKPOINTS, wait_for


@pytest.mark.parametrize("in_loader", [False, True])
def test_its_loads_fail_only_if_the_hung_reads_hold_all_of_the_loaders_threads(in_loader):
    inventory, budgets = read_inventory(CHECKPOINTS / "mixtral"), {"cpu": Budget(10**9, lambda: None)}
    link, reads = SimpleNamespace(inventory=lambda _: inventory), ReadWatch(itertools.count().__next__)
    idle_loader = Loader(budgets, 1, lambda: None)
    context = WorkerContext(
        Settings(max_loads=1), None, link, None, None, budgets, idle_loader, reads, Channel(), lambda: None
    )
    experts = {"cpu": ExpertSet.of([0, 1])}
    target = ModelTarget(id=1, name="m", fingerprint=inventory.fingerprint, folder="", experts=experts)
    sound, stuck = HeldModel(target, context, None), HeldModel(replace(target, id=2), context, None)
    wait_for(lambda: sound.follow(target, {}, ()) or sound.router)

    def read():
        if in_loader:
            stuck._load_experts(disk, SimpleNamespace(name="cpu"), [0])
        else:
            with stuck._locate(disk, "cpu", "embedding"):
                released.wait()

    released = threading.Event()
    disk = SimpleNamespace(load_experts=lambda *_: released.wait(), locate=lambda _: nullcontext([None]))
    (thread := threading.Thread(target=read)).start()
    try:
        wait_for(lambda: [reads.look() for _ in range(70)] and reads.hung)
        (holding,) = sound.holdings()
        assert (holding.loading, len(holding.failed)) == ((0, 2) if in_loader else (2, 0))
    finally:
        released.set()
        thread.join()


@pytest.mark.parametrize("is_removed", [False, True])
def test_a_folder_that_goes_while_a_model_is_opened_is_an_error_unless_the_model_was_removed(is_removed, caplog):
    asked, may_fail, tried = threading.Event(), threading.Event(), threading.Event()

    def inventory(_):
        asked.set()
        may_fail.wait()
        raise FileNotFoundError("checkpoints/1")

    link = SimpleNamespace(inventory=inventory)
    context = WorkerContext(Settings(), None, link, None, None, {}, None, None, None, tried.set)
    model = HeldModel(ModelTarget(id=1, name="opened", fingerprint="", folder="", experts={}), context, None)
    assert asked.wait(60)
    if is_removed:
        model.close("it was removed")
    may_fail.set()
    assert tried.wait(60)
    model.close("the test is over")
    assert ("opened: FileNotFoundError" in caplog.text) == (not is_removed)
