"""GGUF models give transformers' answers, through HTTP."""

import json

import pytest

from tests.checkpoint.test_gguf import FAMILIES
from tests.support.daemons import expected
from tests.support.gguf_files import Converted, check_twin, twins
from tests.support.oracle import deployed

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 512}


@pytest.mark.parametrize("family", FAMILIES)
def test_floats_match_the_originals_reference(daemon, tmp_path, family):
    with deployed(daemon, Converted(family).write(tmp_path / f"{family}.gguf")) as name:
        daemon.check_greedy(name, expected(family)["greedy"])
        daemon.check_forward(name, expected(family)["forward"])


def test_inspect_and_a_refusal_that_leaves_nothing(daemon, tmp_path):
    path = Converted("olmoe").write(tmp_path / "cut-BF16.gguf")
    facts = json.loads(daemon.cli("inspect", f"{tmp_path}:bf16", "--json").stdout)
    assert (facts["family"], facts["layout"], facts["experts"]) == ("olmoe", "GGUF", 16)
    path.write_bytes(path.read_bytes()[:-100])
    reply = daemon.post("/api/v1/models", {"source": str(path)})
    assert reply.status_code == 400 and "cut-BF16.gguf is truncated" in reply.text
    assert daemon.get("/api/v1/models/cut-BF16").status_code == 404


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "kinds", "changes"),
    [
        ("granitemoe", "Q4_K Q6_K Q8_0", {"attention_bias": True}),
        ("mixtral", "Q2_K Q3_K Q4_0", {}),
        ("olmoe", "IQ4_XS IQ4_NL", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}}),
        ("qwen2_moe", "Q5_K Q5_1 Q4_K", {}),
        ("qwen3_moe", "IQ3_S IQ3_XXS Q5_0", {"rope_parameters": YARN}),
        ("deepseek_v3", "Q8_0", {"rope_parameters": YARN | {"mscale": 1, "mscale_all_dim": 1}, "qk_nope_head_dim": 32}),
        ("glm4_moe", "Q4_1 Q6_K", {"attention_bias": True, "use_qk_norm": True}),
        ("gpt_oss_mxfp4", "MXFP4 Q8_0", {}),
        ("mixtral", "Q4_K Q6_K", {"model_type": "llama"}),
        ("qwen2_moe", "Q4_K Q6_K", {"model_type": "qwen2"}),
        ("qwen3_moe", "Q4_K Q6_K", {"model_type": "qwen3"}),
    ],
)
def test_mixed_types_match_their_dequantised_twin(daemon, tmp_path, family, kinds, changes):
    model, oracle = twins(tmp_path, family, kinds.split(), **changes)
    assert {kind for _, kind in model.tensors.values()} >= set(kinds.split())
    with deployed(daemon, model.write(tmp_path / f"{tmp_path.name}.gguf")) as name:
        check_twin(daemon, name, oracle)
    # The same weights as floats are held to the usual tolerance, so the wider one hides no misreading.
    oracle.check_alone(daemon, Converted(tmp_path / "twin").write(tmp_path / f"{tmp_path.name}-floats.gguf"), 40)
