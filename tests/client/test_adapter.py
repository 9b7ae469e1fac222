"""Through the adapter, a model gives transformers' own logits and holds no expert."""

import copy
import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

import gpud
from gpud.checkpoint.families import FAMILIES
from gpud.checkpoint.manifest import read_manifest
from gpud.errors import BadCheckpoint, GpudError, Invalid
from tests.support.checkpoints import altered
from tests.support.cluster import MODEL, Pool
from tests.support.daemons import CHECKPOINTS, DATA, DEVICE, GRANITE, LOGPROB_TOLERANCE, expected

pytestmark = pytest.mark.slow

TOLERANCE = 1e-4 if DEVICE == "cpu" else 0.02
# A model type takes those of these keys that its config has.
SMALL = {"vocab_size": 263, "hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 16}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 4, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SMALL |= {"num_experts": 8, "num_local_experts": 8, "n_routed_experts": 8, "moe_num_experts": 8, "n_shared_experts": 1}
SMALL |= {"num_experts_per_tok": 3, "moe_k": 3, "moe_topk": 3, "n_group": 2, "topk_group": 1, "initializer_range": 0.1}
SMALL |= {"moe_intermediate_size": 24, "shared_expert_intermediate_size": 40, "shared_intermediate_size": 40}
SMALL |= {"first_k_dense_replace": 1, "kv_lora_rank": 16, "q_lora_rank": 24, "v_head_dim": 16}
SMALL |= {"qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "index_head_dim": 32, "index_n_heads": 2}
SMALL |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
SMALL |= {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
QWEN4 = HYBRID | {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16, "hc_lowrank": 8}
QWEN4 |= {"indexer_budget": 32, "indexer_compress_ratio": 4}
GEMMA = {"enable_moe_block": True, "top_k_experts": 3, "hidden_size_per_layer_input": 0, "global_head_dim": 32}
OWN = {
    "gemma4": GEMMA,
    "gemma4_text": GEMMA,
    "deepseek_v4": {"num_key_value_heads": 1, "o_lora_rank": 8, "mlp_layer_types": ["moe", "moe"]},
    "glm4v_moe": {"rope_parameters": MROPE | {"partial_rotary_factor": 1.0}},
    "granitemoehybrid": HYBRID,
    "nemotron_h": {"mamba_num_heads": 8, "mamba_head_dim": 8, "moe_shared_expert_intermediate_size": 40},
    "phimoe": {"num_experts_per_tok": 2},
    "qwen3_5_moe": HYBRID,
    "qwen3_5_moe_text": HYBRID,
    "qwen3_next": HYBRID,
    "qwen3_vl_moe": {"rope_parameters": MROPE},
    **dict.fromkeys(("qwen4_exp", "qwen4_exp_text", "qwen4_moe", "qwen4_moe_text"), QWEN4),
}


def random_model(kind):
    import torch
    import transformers

    default = transformers.AutoConfig.for_model(kind)
    text = {key: value for key, value in SMALL.items() if key in default.get_text_config().to_dict()}
    text |= OWN.get(kind, {})
    torch.manual_seed(0)
    if hasattr(default, "vision_config"):
        config = type(default)(text_config=text, vision_config=VISION)
        return transformers.AutoModelForImageTextToText.from_config(config).eval()
    return transformers.AutoModelForCausalLM.from_config(type(default)(**text)).eval()


def count(model):
    return sum(tensor.numel() for tensor in [*model.parameters(), *model.buffers()])


@pytest.fixture
def load(daemon, monkeypatch):
    """Deploys a checkpoint under its folder's name, and loads it through the adapter."""
    monkeypatch.setenv("GPUD_URL", daemon.url)

    def load(folder, **options):
        name = daemon.deploy(folder, backend="experts", name="m")["name"]
        return gpud.load_model(name, **options)

    yield load
    daemon.request("DELETE", "/api/v1/models/m")


WITH_EXPERTS = {kind for kind, family in FAMILIES.items() if "num_experts" not in family.fixed}


@pytest.mark.parametrize("kind", sorted(WITH_EXPERTS - {"kimi_k2"}))  # which has its own test
def test_a_model_type_gives_the_logits_of_transformers_with_no_expert_in_the_client(load, tmp_path, kind):
    import torch

    plain = random_model(kind)
    plain.save_pretrained(tmp_path, save_original_format=kind != "kimi_k25")  # whose layers that would misname
    model, report = load(tmp_path, output_loading_info=True)
    assert type(model) is type(plain) and not any(report.values())

    experts = [module for name, module in plain.named_modules() if name.endswith(".experts")]
    assert experts and count(model) == count(plain) - sum(map(count, experts))
    tokens = torch.randint(3, 200, (2, 19))
    with torch.no_grad():
        wanted, logits = plain(tokens).logits, model(tokens).logits
        assert (logits - wanted).norm() <= TOLERANCE * wanted.norm()
        for module in experts:
            module.down_proj.zero_()
        assert (plain(tokens).logits - wanted).norm() > 0.02 * wanted.norm(), "the experts must matter"


def check_greedy(model, case, **options):
    import torch

    options |= {"max_new_tokens": len(case["token_ids"]), "do_sample": False, "eos_token_id": None}
    output = model.generate(torch.tensor([case["prompt"]]), return_dict_in_generate=True, output_logits=True, **options)
    assert output.sequences[0, len(case["prompt"]) :].tolist() == case["token_ids"]
    logprobs = [logits[0].log_softmax(-1).max().item() for logits in output.logits]
    assert np.abs(np.subtract(logprobs, case["logprobs"])).max() <= LOGPROB_TOLERANCE


@pytest.mark.parametrize("name", sorted(path.parent.name for path in CHECKPOINTS.glob("*/expected.json")))
def test_a_reference_checkpoint_generates_its_tokens(load, name):
    model, report = load(name, dtype="float32", output_loading_info=True)
    assert not [key for key in [*model.state_dict(), *report["unexpected_keys"]] if ".experts." in key]
    check_greedy(model, expected(name)["greedy"])


def test_the_pool_keeps_its_experts_where_transformers_would_compute_in_fp8(load, monkeypatch):
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)  # as on an H100
    model = load("qwen3_moe_fp8")
    modules = (model.model.layers[0].self_attn.q_proj, model.model.layers[0].mlp.experts, model.lm_head)
    assert [type(module).__name__ for module in modules] == ["FP8Linear", "PoolExperts", "Linear"]


def test_kimi_k2_runs_as_the_architecture_that_it_names(load, tmp_path):
    model = load(altered(tmp_path / "kimi", "deepseek_v3", model_type="kimi_k2"), dtype="float32")
    check_greedy(model, expected("deepseek_v3")["greedy"])


def test_it_is_a_normal_model_but_for_gradients(load):
    import torch
    from transformers import AutoModelForCausalLM

    model = load("mixtral", dtype="bfloat16", attn_implementation="eager", sliding_window=3)
    plain = AutoModelForCausalLM.from_pretrained(CHECKPOINTS / "mixtral", dtype="float32", sliding_window=3)
    tokens = torch.tensor([expected("mixtral")["greedy"]["prompt"]])
    output = model(tokens, labels=tokens, output_router_logits=True)
    assert output.logits.dtype == torch.bfloat16 and len(output.router_logits) == 2
    with pytest.raises(GpudError, match="no gradient"):
        output.loss.backward()

    twin = copy.deepcopy(model).float()
    del model
    assert torch.allclose(twin(tokens).logits, plain(tokens).logits, atol=0.02)


def test_only_a_true_copy_of_the_pools_checkpoint_is_taken(load, tmp_path):
    load("qwen2_moe")
    model = gpud.load_model("m", shutil.copytree(CHECKPOINTS / "qwen2_moe", tmp_path / "copy"), dtype="float32")
    check_greedy(model, expected("qwen2_moe")["greedy"])

    tuned = altered(tmp_path / "tuned", "qwen2_moe", {"config.json": (tmp_path / "copy/config.json").read_bytes()})
    manifest, original = read_manifest(tuned), (tuned / "model.safetensors").read_bytes()
    for span in (expert.spans[0] for expert in manifest.layout.experts):  # until one escapes the fingerprint
        (tuned / span.file).write_bytes(
            original[: span.offset] + bytes(span.size) + original[span.offset + span.size :]
        )
        if read_manifest(tuned).fingerprint == manifest.fingerprint:
            break
    else:
        pytest.fail("the fingerprint samples every expert")
    for other in (tuned, CHECKPOINTS / "olmoe", altered(tmp_path / "edited", "qwen2_moe", norm_topk_prob=True)):
        with pytest.raises(BadCheckpoint, match="is not the checkpoint that the pool serves as m"):
            gpud.load_model("m", other)
    with pytest.raises(Invalid, match="`hidden_act` cannot be set"):
        gpud.load_model("m", hidden_act="gelu")


def test_a_missing_dense_tensor_is_not_made_up(load, tmp_path):
    random_model("phimoe").save_pretrained(tmp_path)
    tensors = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    del tensors["model.norm.weight"]
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(BadCheckpoint, match=r"model\.norm\.weight is missing"):
        load(tmp_path)


def test_granite_generates_while_a_worker_is_killed(daemons):
    pool = Pool(daemons)
    pool.join(**{name: {"devices": "cpu=1300MB", "local_weights": True} for name in "abc"})
    pool.deploy(source=GRANITE, backend="experts", max_context=None)
    victim, steps = pool.workers[pool.holders()[0]], []

    def kill_at_the_fifth_token(_, scores):
        steps.append(scores)
        if len(steps) == 5:
            victim.kill()  # which has the only copies of its experts
        return scores

    with gpud.ExpertClient(MODEL, pool.controller.url, heal_seconds=300) as client:
        model = gpud.load_model(client, dtype="float32")
        assert count(model) < 130e6  # of 1,335 million
        case = json.loads((DATA / "granite" / "greedy.json").read_text())["cases"][0]
        check_greedy(model, case, logits_processor=[kill_at_the_fifth_token])
    assert victim.process.poll() is not None and victim.name not in pool.holders()
