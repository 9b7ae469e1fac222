"""A model with no experts, through every interface."""

import json
import os
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

from gpud.checkpoint.manifest import read_manifest
from gpud.checkpoint.shards import SINGLE
from gpud.errors import BadCheckpoint
from tests.support.checkpoints import altered
from tests.support.cluster import metric
from tests.support.daemons import gpud, wait_for
from tests.support.oracle import deployed, load

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def dense_llama(folder, **config):
    """The small Mixtral, with each layer's first expert as its MLP."""
    tensors = load_file(altered(folder, model_type="llama", **config) / SINGLE)
    kept = {name: tensor for name, tensor in tensors.items() if "block_sparse_moe" not in name}
    for n in range(2):
        for old, new in (("w1", "gate"), ("w3", "up"), ("w2", "down")):
            expert = tensors[f"model.layers.{n}.block_sparse_moe.experts.0.{old}.weight"]
            kept[f"model.layers.{n}.mlp.{new}_proj.weight"] = expert
    save_file(kept, folder / SINGLE)
    return folder


def test_what_concerns_experts_is_refused_and_all_else_works(daemon, tmp_path):
    folder = dense_llama(tmp_path / "llama")
    facts = json.loads(gpud("inspect", folder, "--json").stdout)
    assert (facts["experts"], facts["backends"], bool(facts["dtype"])) == (0, ["builtin"], True)
    (portion,) = daemon.call("POST", "/api/v1/models", {"source": str(folder), "dry_run": True})["devices"]
    assert (portion["experts"], portion["instances"]) == (0, 1)

    with deployed(daemon, folder) as name:
        daemon.call("POST", "/v1/completions", {"prompt": [1, 2, 3], "max_tokens": 2, "ignore_eos": True})
        wait_for(lambda: metric(daemon, "gpud_prompt_tokens_total") == 3)
        assert name in daemon.cli("status").stdout
        path = f"/api/v1/models/{name}"
        assert daemon.call("GET", f"{path}/experts")["experts"] == []
        assert daemon.get("/api/v1/overview").ok and daemon.get(f"{path}/map").ok
        call = {"hidden_states": [[0.0]], "topk_ids": [[0]], "topk_weights": [[1.0]]}
        for refusal in (
            daemon.post(f"{path}/layers/0/forward", call),
            daemon.post(f"{path}/rebalance", {}),
            daemon.get(f"{path}/origin"),
            daemon.post("/api/v1/models", {"source": str(folder), "name": "pool", "backend": "experts"}),
        ):
            assert 400 <= refusal.status_code < 500 and "dense model, with no experts" in refusal.text

        assert "files match" in daemon.cli("verify", name).stdout
        before = (folder / SINGLE).stat()
        with (folder / SINGLE).open("r+b") as file:
            file.seek(-4, os.SEEK_END)
            file.write(b"\1\2\3\4")
        os.utime(folder / SINGLE, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert "recorded hash" in daemon.call("POST", f"{path}/layers/0/verify")["faults"][0]


@pytest.mark.parametrize("config", [{"mlp_bias": True}, {"rope_scaling": {"rope_type": "longrope"}}])
def test_a_refusal_does_not_send_it_to_the_experts_backend(tmp_path, config):
    with pytest.raises(BadCheckpoint, match=r"(mlp_bias|longrope)[^;]*; deploy it with an outside engine"):
        read_manifest(dense_llama(tmp_path / "llama", **config))


@pytest.mark.slow
def test_smollm2_gives_the_greedy_answers_of_transformers(daemon):
    import torch
    from huggingface_hub import snapshot_download
    from transformers import AutoTokenizer

    with deployed(daemon, SMOL) as name:
        folder = Path(snapshot_download(SMOL, allow_patterns=["*.json", SINGLE]))
        model, tokenizer = load(folder), AutoTokenizer.from_pretrained(folder)
        for question in ("What is the capital of France?", "Write a Python function that adds two numbers."):
            messages = [{"role": "user", "content": question}]
            prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
            options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
            made = model.generate(**prompt, max_new_tokens=24, **options)
            tokens = made.sequences[0, prompt["input_ids"].shape[1] :]
            logprobs = torch.cat(made.logits).log_softmax(-1).max(-1).values.tolist()
            case = {"prompt": prompt["input_ids"][0].tolist(), "token_ids": tokens.tolist(), "logprobs": logprobs}
            daemon.check_greedy(name, case)
            body = {"model": name, "messages": messages, "temperature": 0, "max_tokens": 24}
            (choice,) = daemon.call("POST", "/v1/chat/completions", body)["choices"]
            assert choice["message"]["content"] == tokenizer.decode(tokens, skip_special_tokens=True)
