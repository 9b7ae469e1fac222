"""A worker that a model does not need for its size takes a share of its work."""

import sys
from pathlib import Path

import pytest

from tests.support.cluster import ALL, CONTEXT, EXPERTS, GREEDY, MODEL, WHOLE, Pool, metric
from tests.support.daemons import CHECKPOINTS, wait_for

SLOW_CORES = (sys.executable, str(Path(__file__).parents[1] / "support/slow_cores.py"))


@pytest.mark.slow
def test_an_idle_worker_computes_beside_the_instance_and_its_death_costs_no_answer(daemons):
    pool = Pool(daemons, launcher=SLOW_CORES)
    home, helper = pool.join(home=WHOLE, helper=ALL)
    wish = {"source": str(CHECKPOINTS / MODEL), "max_context": CONTEXT, "dry_run": True}

    def split_with_the_helper():
        """Until it and its link are measured, a dry run leaves the helper out."""
        split = pool.controller.call("POST", "/api/v1/models", wish)
        return len(split["devices"]) == 2 and split

    split = wait_for(split_with_the_helper)
    assert [portion["experts"] for portion in split["devices"]] == [EXPERTS] * 2 and split["expected"][0]["measured"]

    pool.deploy()
    pool.wait_copies(2)

    def answers_rightly():
        home.check_greedy(MODEL, GREEDY)
        return metric(home, "gpud_expert_call_seconds_count")

    wait_for(answers_rightly)
    helper.kill()
    answers_rightly()
    assert pool.controller.record("models", MODEL)["state"] == "ready"
