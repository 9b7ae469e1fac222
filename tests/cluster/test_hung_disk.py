"""A worker whose reads of weights never return."""

import os
from pathlib import Path

import pytest

from tests.support.cluster import EXPERTS, GREEDY, MODEL, WHOLE, Pool

pytestmark = pytest.mark.slow


def test_the_model_says_why_it_does_not_load_and_goes_to_a_worker_that_joins(daemons):
    pool = Pool(daemons, heal_seconds=3)
    (hung,) = pool.join(hung={"instances": 2, "experts": 2 * EXPERTS, "max_loads": 2})
    os.mkfifo(Path(hung.env["FAULTS"]) / "disk-hangs")
    pool.deploy("error")
    for collection, name in (("models", MODEL), ("instances", f"{MODEL}-0")):
        assert (
            "a read of weights has stood still"
            in pool.controller.wait_state(collection, name, "error")["state_message"]
        )
    pool.join(sound=WHOLE)
    pool.wait_model("ready")
    assert (pool.holders(), list(pool.instances().values())) == (["sound"], ["sound"])
    pool.controller.check_greedy(MODEL, GREEDY)
