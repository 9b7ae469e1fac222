"""A split GGUF model from the hub, on workers that have no copy of its files."""

import pytest

from gpud.checkpoint.manifest import read_manifest
from gpud.control.placement.footprint import Sizing, measure
from tests.support.cluster import CONTEXT, MODEL, QUICK, Pool, Traffic
from tests.support.gguf_files import check_twin, twins
from tests.support.hub import Hub


@pytest.mark.slow
def test_answers_stay_right_while_experts_move_and_after_a_worker_dies(daemons, tmp_path):
    model, oracle = twins(tmp_path, "granitemoe", ["Q4_K", "Q6_K", "Q8_0"])
    (repository := tmp_path / "repository").mkdir()
    model.write(repository / "tiny-Q4_K_M.gguf", tensors_per_part=12)
    parts = {path.name for path in repository.iterdir()}
    (repository / "tiny-Q8_0.gguf").write_bytes(b"another build")
    footprint = measure(read_manifest(repository, "Q4_K_M"))
    half = (footprint.experts // 2 + 1) * footprint.largest_expert
    instance = Sizing(footprint, CONTEXT).instance_memory("cpu", CONTEXT).claim_bytes

    with Hub() as hub:
        hub.publish("org/tiny", "a" * 40, repository)
        cache = {"HF_HOME": str(tmp_path / "hf"), "HF_HUB_CACHE": str(tmp_path / "hf" / "hub")}
        network = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_TOKEN": "", "no_proxy": "127.0.0.1"}
        pool = Pool(daemons, env=cache | network, **QUICK)
        pool.join(
            **{name: {"devices": f"cpu={size}"} for name, size in {"head": instance, "a": half, "b": half}.items()}
        )
        controller = pool.controller
        assert "choose one GGUF model" in controller.cli("deploy", "org/tiny").stderr
        pool.deploy(source="org/tiny:q4_k_m")
        assert set(hub.downloads) == parts and len(parts) == 2

    pool.join(c={"devices": f"cpu={half}"})
    with Traffic(lambda: check_twin(controller, MODEL, oracle)) as traffic:
        controller.call("POST", "/api/v1/workers/a/drain")
        controller.wait_state("workers", "a", "maintenance")
        traffic.flows()
    assert pool.holders() == ["b", "c"]
    controller.call("PATCH", "/api/v1/workers/a", {"maintenance": False})
    pool.workers["b"].kill()
    pool.wait_copies(1, without="b")
    pool.wait_model("ready")
    check_twin(controller, MODEL, oracle)
    assert controller.cli("verify", MODEL).stdout == "All 8 resident copies match the checkpoint.\n"
