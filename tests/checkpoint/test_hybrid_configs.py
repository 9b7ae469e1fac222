"""What is refused in the families with a recurrent state, and how their memory is planned."""

import json
from types import SimpleNamespace

import pytest

from gpud.checkpoint.manifest import read_manifest
from gpud.checkpoint.spec import parse_spec
from gpud.control.placement.footprint import Sizing, measure
from gpud.device.interface import PAGE_TOKENS
from gpud.errors import BadCheckpoint
from gpud.layers.layer import FEWEST_SLOTS, MOST_SLOTS
from gpud.worker.limits import instance_limits
from tests.support.hybrid_fixtures import FOLDER
from tests.support.hybrids import SMALL


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("qwen3-next", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3-next", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen3-next", {"layer_types": ["sliding_attention"] * 3}, "sliding_attention"),
        ("qwen3-next", {"layer_types": ["full_attention"]}, "layer_types has 1 entries for 3"),
        ("qwen3-next", {"full_attention_interval": 9}, "no layer of attention"),
        ("qwen3-next", {"linear_num_key_heads": 4}, "linear_num_key_heads does not divide"),
        ("qwen3-next", {"linear_conv_kernel_dim": 99}, "linear_conv_kernel_dim"),
        ("qwen3.5-text-yarn", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("granite", {"time_step_limit": [0.001, 0.1]}, "time_step_limit"),
        ("granite", {"position_embedding_type": "alibi"}, "position_embedding_type"),
        ("granite", {"mamba_n_groups": 3}, "groups of Mamba"),
        ("granite", {"hidden_act": "relu2"}, "hidden_act"),
        ("nemotron", {"mlp_hidden_act": "silu"}, "hidden_act 'silu'"),
        ("nemotron", {"mamba_hidden_act": "gelu"}, "mamba_hidden_act"),
        ("nemotron", {"hybrid_override_pattern": "MEG*"}, "'G'"),
        ("nemotron", {"mlp_bias": True}, "mlp_bias"),
        ("nemotron", {"sliding_window": 8}, "sliding_window"),
    ],
)
def test_a_variant_that_is_not_implemented_is_refused_by_name(name, change, cause):
    with pytest.raises(BadCheckpoint, match=cause):
        parse_spec(json.dumps(SMALL[name] | change)).check_decoder()


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
@pytest.mark.parametrize(("pages", "slots"), [(1, FEWEST_SLOTS), (100_000, MOST_SLOTS)])
def test_states_are_part_of_an_instances_claim_and_bound_its_batch(device, pages, slots):
    manifest = read_manifest(FOLDER, "qwen3-next.gguf")
    footprint = measure(manifest)
    memory = Sizing(footprint, kv_cache_bytes=pages * PAGE_TOKENS * footprint.kv_token_bytes).instance_memory(device, 0)
    limits = instance_limits(SimpleNamespace(**memory._asdict(), device=device), manifest, max_batch=256)
    for_padding = 0 if device == "cpu" else 1
    assert limits.state_slots + for_padding == slots and 0 < limits.sequences <= slots * 3 // 4
    cache = (pages + for_padding) * PAGE_TOKENS * footprint.kv_token_bytes + slots * footprint.state_bytes
    assert footprint.state_bytes > 0
    assert memory.claim_bytes == footprint.fixed_bytes + memory.step_tokens * footprint.step_token_bytes + cache
