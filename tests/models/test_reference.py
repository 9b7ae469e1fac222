"""The small checkpoints give transformers' answers, through HTTP."""

import pytest

from tests.support.daemons import DEVICE, expected

LARGE = ["qwen3_moe_fp8", "gpt_oss_mxfp4", "deepseek_v3", "glm4_moe"]
"""Small models in the formats and families of the largest ones."""
SUPPORTED = ["granitemoe", "qwen3_moe", "qwen3_moe_fused", "qwen2_moe", "mixtral", "olmoe", *LARGE]


@pytest.mark.parametrize("checkpoint", SUPPORTED)
def test_checkpoint_matches_its_reference(daemon, checkpoint):
    daemon.deploy(checkpoint)
    assert daemon.record("instances", f"{checkpoint}-0")["device"] == DEVICE
    daemon.check_greedy(checkpoint, expected(checkpoint)["greedy"])
    daemon.check_forward(checkpoint, expected(checkpoint)["forward"])
