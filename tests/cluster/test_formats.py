"""Quantised models and the newer families, with their experts spread over workers that have no copy of the files."""

import json
import re

import pytest

from gpud.checkpoint.manifest import read_manifest
from gpud.checkpoint.shards import read_tensors
from gpud.control.placement.footprint import Sizing, measure
from tests.support.checkpoints import altered
from tests.support.cluster import CONTEXT, Pool
from tests.support.daemons import CHECKPOINTS, expected


@pytest.mark.parametrize(
    "name",
    ["gpt_oss_mxfp4", *(pytest.param(n, marks=pytest.mark.slow) for n in ("qwen3_moe_fp8", "deepseek_v3", "glm4_moe"))],
)
def test_a_checkpoint_spread_over_workers_matches_its_reference(daemons, name):
    footprint, pool = measure(read_manifest(CHECKPOINTS / name)), Pool(daemons)
    half = (footprint.experts // 2 + 1) * footprint.largest_expert
    instance = Sizing(footprint, CONTEXT).instance_memory("cpu", CONTEXT).claim_bytes
    pool.join(
        **{worker: {"devices": f"cpu={size}"} for worker, size in {"head": instance, "a": half, "b": half}.items()}
    )
    pool.deploy(source=name, name=name)

    experts = pool.controller.call("GET", f"/api/v1/models/{name}/experts")["experts"]
    assert {copy["worker"] for expert in experts for copy in expert["copies"]} == {"a", "b"}
    pool.controller.check_greedy(name, expected(name)["greedy"])
    pool.controller.check_forward(name, expected(name)["forward"])
    assert pool.controller.cli("verify", name).returncode == 0
    tensors = read_tensors(CHECKPOINTS / name)  # of which layer 2 predicts further tokens, and is never loaded
    stored = sum(tensor.span.size for key, tensor in tensors.items() if re.search(r"[01]\.mlp\.experts\.", key))
    assert sum(pool.controller.record("workers", worker)["devices"][0]["used_bytes"] for worker in "ab") == stored


def test_deploy_and_inspect_name_the_backend_that_could_serve_a_model(daemons, tmp_path):
    daemon, folder = daemons.start(), altered(tmp_path / "phi", model_type="phimoe")
    for source, backend in ((folder, "`experts` backend"), (CHECKPOINTS / "bitsandbytes", "`vllm`")):
        reply = daemon.post("/api/v1/models", {"source": str(source)})
        assert 400 <= reply.status_code < 500 and backend in reply.json()["error"]["message"]
    facts = json.loads(daemon.cli("inspect", str(folder), "--json").stdout)
    assert facts["backends"] == ["experts"] and "'phimoe'" in facts["note"]
    daemon.check_forward(daemon.deploy(folder, backend="experts")["name"], expected("mixtral")["forward"])
