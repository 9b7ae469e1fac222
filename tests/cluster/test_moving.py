"""Quantised experts move from worker to worker, and their scales with them."""

import pytest

from gpud.checkpoint.manifest import read_manifest
from gpud.control.placement.footprint import measure
from tests.support.cluster import MODEL, Pool, Traffic
from tests.support.daemons import CHECKPOINTS, expected


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_moe_fp8", "gpt_oss_mxfp4"])
def test_every_sum_is_right_while_quantised_copies_load_and_move(daemons, name):
    footprint, pool = measure(read_manifest(CHECKPOINTS / name)), Pool(daemons)
    controller, room = pool.controller, (footprint.experts // 2 + 1) * footprint.largest_expert
    pool.join(**{worker: {"devices": f"cpu={room}"} for worker in "abc"})
    pool.deploy(source=name, backend="experts")
    with Traffic(lambda: controller.check_forward(MODEL, expected(name)["forward"])) as traffic:
        for worker in "abc":  # so every expert moves, into the place of another
            controller.call("POST", f"/api/v1/workers/{worker}/drain")
            controller.wait_state("workers", worker, "maintenance")
            assert worker not in pool.holders()
            traffic.flows()
            controller.call("PATCH", f"/api/v1/workers/{worker}", {"maintenance": False})
    assert controller.cli("verify", MODEL).returncode == 0
