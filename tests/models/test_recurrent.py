"""Models with a recurrent state give the answers that transformers computes from the same files."""

import json
import math
import shutil

import pytest

from gpud.checkpoint.finder import find_layout
from gpud.checkpoint.manifest import Manifest, read_manifest
from gpud.checkpoint.shards import SINGLE, Tensor
from gpud.checkpoint.spec import parse_spec
from gpud.device.interface import PAGE_TOKENS
from gpud.engine.states import REWRITTEN_TOKENS
from gpud.formats.weight import Span
from tests.models.test_oracle import CODINGS
from tests.support.daemons import Daemons
from tests.support.hybrids import PUBLISHED, SMALL, save_hybrid
from tests.support.oracle import Oracle, Rig, deployed, load, random_prompt
from tests.support.quantised import to_fp8, write_tensors

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with Daemons(tmp_path_factory.mktemp("rig")) as made:
        yield Rig(made)


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3-next", "granite", "nemotron-latent"])
def test_the_answer_is_the_same_however_it_is_served(rig, tmp_path, name):
    save_hybrid(tmp_path, SMALL[name], "bfloat16")
    Oracle(load(tmp_path, SMALL[name])).check_every_way(rig, tmp_path, 530)


@pytest.mark.parametrize("name", SMALL)
def test_agrees_from_the_config_that_transformers_writes(rig, tmp_path, name):
    save_hybrid(tmp_path, SMALL[name], save_original_format=name not in ("qwen3.5", "granite", "nemotron"))
    Oracle(load(tmp_path)).check_alone(rig.controller, tmp_path, 70)


def test_a_turn_that_rewrites_the_last_answer_goes_on_from_a_saved_state(rig, tmp_path):
    save_hybrid(tmp_path, SMALL["qwen3.5"])
    oracle, chat, opening = Oracle(load(tmp_path)), random_prompt(190), [7] * 5
    with deployed(rig.controller, tmp_path) as name:
        oracle.check(rig.controller, name, chat + opening)
        for turn in (1, 2):
            before, chat = len(chat), chat + random_prompt(60, turn)
            cached = oracle.check(rig.controller, name, chat + opening)["usage"]["prompt_tokens_details"]
            assert before - REWRITTEN_TOKENS - PAGE_TOKENS < cached["cached_tokens"] <= before


@pytest.mark.parametrize("name", ["qwen3.5-text-yarn", "qwen3-next", "nemotron"])
def test_fp8_weights_give_what_their_values_give(rig, tmp_path, name):
    from safetensors.numpy import load_file

    config, stored = SMALL[name] | {"hidden_size": 138, "moe_intermediate_size": 133}, {}
    save_hybrid(tmp_path, config)
    values = load_file(tmp_path / SINGLE)
    for key, tensor in values.items():
        if "_proj" in key and tensor.ndim > 1 and not key.endswith(("_a.weight", "_b.weight", "_ba.weight")):
            stored[key], stored[f"{key}_scale_inv"], values[key] = to_fp8(tensor)
        else:
            stored[key] = tensor
    write_tensors(tmp_path / SINGLE, values)
    (folder := tmp_path / "quantised").mkdir()
    write_tensors(folder / SINGLE, stored)
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": CODINGS["tiles"]}))
    shutil.copy(tmp_path / "tokenizer.json", folder)
    assert read_manifest(folder).dtype == "FP8"
    Oracle(load(tmp_path, config)).check_alone(rig.controller, folder, 70)


def cut(config):
    """One layer of each kind, few experts and a small vocabulary. All widths stay."""
    if "text_config" in config:
        return config | {"text_config": cut(config["text_config"])}
    fewer = {"num_hidden_layers": 2, "full_attention_interval": 2, "layer_types": ["mamba", "attention"]}
    fewer |= {"hybrid_override_pattern": "M*E", "vocab_size": 263, "max_position_embeddings": 1024}
    fewer |= {"num_experts": 12, "num_local_experts": 12, "n_routed_experts": 7}
    fewer["tie_word_embeddings"] = False  # or a random model would be sure to repeat its last token
    return config | {key: value for key, value in fewer.items() if key in config}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_cut_to_a_few_layers(daemons, tmp_path, name):
    (folder := tmp_path / "model").mkdir()
    save_hybrid(folder, config := cut(PUBLISHED[name]), "bfloat16")
    Oracle(load(folder, config)).check_alone(daemons.start(), folder, 70)
    shutil.rmtree(folder)


@pytest.mark.parametrize(
    ("name", "billions", "state_mib"),
    [
        ("Qwen3.5-35B-A3B", 34.7, 63),  # the rest of the 35 are for images and for predicting further tokens
        ("Qwen3-Next-80B-A3B", 79.7, 75),
        ("Nemotron-3-Nano-30B-A3B", 31.6, 48),
        ("Granite-4.0-H-Tiny", 6.9, 55),
    ],
)
def test_a_published_config_has_its_number_of_parameters(tmp_path, name, billions, state_mib):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    (tmp_path / "config.json").write_text(text := json.dumps(PUBLISHED[name]))
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path).get_text_config())
    shapes = {key: tuple(t.shape) for key, t in model.state_dict().items()}
    if PUBLISHED[name].get("tie_word_embeddings"):
        del shapes["lm_head.weight"]
    tensors = {key: Tensor(Span("shard", 0, 2 * math.prod(shape)), "BF16", shape) for key, shape in shapes.items()}
    spec, layout = find_layout(parse_spec(text), tensors)
    parameters = Manifest(spec, layout, {}, "", {}).parameters
    assert parameters == sum(map(math.prod, shapes.values())) and round(parameters / 1e9, 1) == billions
    assert round(spec.check_decoder().state(spec.activation_dtype).sequence_bytes / 2**20) == state_mib
