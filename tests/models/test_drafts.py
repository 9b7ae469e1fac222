"""Real decoders give the same tokens and logprobs with drafts as without, to the last bit."""

import pytest

from gpud.checkpoint.manifest import read_manifest
from gpud.control.placement.footprint import measure
from gpud.engine.sampling.sampler import Sampling
from tests.models.test_gemma import CONFIGS as GEMMA
from tests.models.test_gemma import gentle_attention
from tests.support.cluster import metric
from tests.support.daemons import CHECKPOINTS, Daemons, wait_for
from tests.support.drafts import check_drafts_change_nothing
from tests.support.hybrids import SMALL, save_hybrid
from tests.support.oracle import Rig, deployed, save_random
from tests.support.sparse import CASES, save_sparse

SEEDED = Sampling(temperature=0.9, top_p=0.9, presence_penalty=0.3, repetition_penalty=1.1, logprobs=3)


@pytest.mark.parametrize("sampling", [Sampling(temperature=0, logprobs=3), SEEDED], ids=["greedy", "seeded"])
@pytest.mark.parametrize("name", ["deepseek_v3", "qwen2_moe", "qwen3_moe_awq", "gpt_oss_mxfp4"])
def test_stored_checkpoints(name, sampling):
    check_drafts_change_nothing(CHECKPOINTS / name, sampling)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3.5", "nemotron"])
def test_with_a_recurrent_state(tmp_path, name):
    save_hybrid(tmp_path, SMALL[name], "bfloat16")
    check_drafts_change_nothing(tmp_path, SEEDED)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_with_sparse_and_compressed_attention(tmp_path, name):
    save_sparse(tmp_path, CASES[name].config, CASES[name].dtype)
    check_drafts_change_nothing(tmp_path, SEEDED)


@pytest.mark.slow
def test_with_pages_for_sliding_windows(tmp_path):
    save_random(tmp_path, GEMMA["moe"], "bfloat16", gentle_attention)
    assert check_drafts_change_nothing(tmp_path, SEEDED, cache_pages=400).window_pages


@pytest.mark.slow
def test_through_http_with_remote_experts_and_a_change_of_the_field(tmp_path):
    source = CHECKPOINTS / "mixtral"
    common = {"prompt": [7, 8] * 20, "max_tokens": 120, "logprobs": 2, "logit_bias": {"97": 100}, "ignore_eos": True}
    bodies = [
        common | {"temperature": 0},
        common | {"seed": 5, "n": 2, "logit_bias": {"97": 100, "98": 96}},
        common | {"temperature": 0, "stop": "a" * 70},
        common | {"seed": 5, "ignore_eos": False, "structured_outputs": {"regex": "(a{40}b){2}"}},
    ]

    def answers():
        """With how many drafts each checked."""
        for body in bodies:
            before = metric(daemon, "gpud_draft_tokens_total")
            choices = daemon.call("POST", "/v1/completions", body | {"model": name})["choices"]
            yield choices, metric(daemon, "gpud_draft_tokens_total") - before

    with Daemons(tmp_path) as daemons:
        rig = Rig(daemons)
        daemon, fields = rig.controller, rig.crowding_out_experts(measure(read_manifest(source)), 256)
        with deployed(daemon, source, speculation="off", **fields) as name:
            assert "spare" in rig.holders(name)
            path, instances = f"/api/v1/models/{name}", daemon.call("GET", "/api/v1/instances")["items"]
            plain, counts = zip(*answers(), strict=True)
            assert not any(counts)
            assert daemon.request("PATCH", path, {"speculation": "on"}).status_code == 400
            assert daemon.call("PATCH", path, {"speculation": "auto"})["speculation"] == "auto"

            def all_have_drafts():
                got, counts = zip(*answers(), strict=True)
                assert got == plain
                return all(counts)

            wait_for(all_have_drafts)
            assert [one["id"] for one in daemon.call("GET", "/api/v1/instances")["items"]] == [instances[0]["id"]]
            load = {"input_tokens": 8, "output_tokens": 200, "total_requests": 4, "request_rate": 100}
            before = metric(daemon, "gpud_draft_tokens_total")
            daemon.call("POST", "/api/v1/benchmarks", {"name": "b", "model": name} | load)
            result = daemon.wait_state("benchmarks", "b", "completed")
            assert result["draft_tokens"] == metric(daemon, "gpud_draft_tokens_total") - before
            assert (result["draft_acceptance"] is None) == (result["draft_tokens"] == 0)
