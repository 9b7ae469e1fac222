import json

import pytest

from tests.support.cluster import MODEL, Pool
from tests.support.daemons import DATA, GRANITE


@pytest.mark.slow
def test_granite_over_three_workers_of_which_none_could_hold_it(daemons):
    pool = Pool(daemons)
    pool.join(**{name: {"devices": "cpu=1100MB", "weight_cache": "200MB"} for name in "abc"})
    pool.deploy(source=GRANITE, max_context=None)
    assert pool.holders() == ["a", "b", "c"]
    for case in json.loads((DATA / "granite" / "greedy.json").read_text())["cases"]:
        assert pool.controller.check_greedy(MODEL, case)["text"] == case["completion"]
    assert pool.controller.cli("verify", MODEL).stdout == "All 768 resident copies match the checkpoint.\n"
