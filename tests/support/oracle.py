"""Random models that transformers builds, and checks that gpud answers as transformers does from the same files."""

import contextlib
import functools
import json
import shutil

import numpy as np

from gpud.checkpoint.manifest import read_manifest
from gpud.control.placement.footprint import Sizing, measure
from gpud.device.interface import PAGE_TOKENS
from tests.support.daemons import CHECKPOINTS, DEVICE, LOGPROB_TOLERANCE

NEW_TOKENS, NEAR_TIE = 12, 0.05
_SHARP = ("lm_head.weight", "gate.weight", "router.weight", "router.proj.weight")


def _model_class(config):
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    return AutoModelForImageTextToText if getattr(config, "vision_config", None) else AutoModelForCausalLM


def save_random(folder, config, dtype="float32", adjust=lambda model: None, **saving):
    """Every weight matters to its answers, as transformers' own initial ones do not. `adjust` may change some."""
    import torch
    from transformers import AutoConfig

    (folder / "config.json").write_text(json.dumps(config))
    parsed = AutoConfig.from_pretrained(folder)
    model = _model_class(parsed).from_config(parsed)
    torch.manual_seed(0)
    for name, weight in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            weight.normal_(std=0.2)
        elif name.endswith("layer_scalar"):
            weight.uniform_(0.6, 1.4)
    for name, weight in sorted(model.named_parameters()):
        if "norm" in name or name.endswith("scale"):
            weight.data.uniform_(0.6, 1.4)
        elif name.endswith("sinks"):
            weight.data.normal_(2.0)
        else:
            gain = 2.5 if name.endswith(_SHARP) else 1.0
            weight.data.normal_(std=0.3 if name.endswith("bias") else gain * weight.shape[-1] ** -0.5)
    with torch.no_grad():
        adjust(model)
    model.to(getattr(torch, dtype)).save_pretrained(folder, **saving)
    shutil.copy(CHECKPOINTS / "mixtral" / "tokenizer.json", folder)


def load(folder, config=None):
    """In float32. `config` replaces the one that transformers wrote."""
    from transformers import AutoConfig

    if config:
        (folder / "config.json").write_text(json.dumps(config))
    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return _model_class(AutoConfig.from_pretrained(folder)).from_pretrained(folder, dtype="float32", **plain)


def logprobs_of(model, tokens):
    """Of the tokens that would follow each of the last NEW_TOKENS."""
    import torch

    with torch.no_grad():
        return model(torch.tensor([tokens]), use_cache=False).logits[0, -NEW_TOKENS:].log_softmax(-1).numpy()


def random_prompt(length, seed=0):
    return np.random.default_rng(seed).integers(256, size=length).tolist()


@contextlib.contextmanager
def deployed(daemon, source, **fields):
    name = daemon.deploy(source, **fields)["name"]
    try:
        yield name
    finally:
        daemon.call("DELETE", f"/api/v1/models/{name}")


class Oracle:
    """Judges gpud's answers by a transformers model."""

    def __init__(self, model):
        self.logprobs = functools.cache(lambda *tokens: logprobs_of(model, list(tokens)))

    def check(self, daemon, name, *prompts):
        """In one request. Each token must be transformers' choice after those before it, or all but tie with that."""
        body = {"model": name, "prompt": prompts, "max_tokens": NEW_TOKENS, "temperature": 0}
        reply = daemon.call(
            "POST", "/v1/completions", body | {"ignore_eos": True, "logprobs": 0, "return_token_ids": True}
        )
        for prompt, choice in zip(prompts, reply["choices"], strict=True):
            reference = self.logprobs(*prompt, *choice["token_ids"][:-1])
            chosen = reference[range(NEW_TOKENS), choice["token_ids"]]
            worst = np.abs(chosen - choice["logprobs"]["token_logprobs"]).max()
            print(f"worst logprob error: {worst:.5f}")
            assert worst <= LOGPROB_TOLERANCE
            assert (reference.max(1) - chosen).max() < NEAR_TIE
        return reply

    def check_alone(self, daemon, source, length):
        """Returns the prompt and the answer."""
        with deployed(daemon, source) as name:
            prompt = random_prompt(length)
            return prompt + self.check(daemon, name, prompt)["choices"][0]["token_ids"]

    def check_every_way(self, rig, source, length):
        """Alone, from a reused prefix, in a batch, with remote experts and after preemption. `length` is rounded up."""
        last = PAGE_TOKENS - NEW_TOKENS // 2  # so that each answer crosses into a new page
        length += (last - length) % PAGE_TOKENS
        long, short, daemon = random_prompt(length), random_prompt(last, 1), rig.controller
        footprint = measure(read_manifest(source))
        with deployed(daemon, source, **rig.crowding_out_experts(footprint, length + 3 * PAGE_TOKENS)) as name:
            assert not footprint.experts or "spare" in rig.holders(name)
            turn = long + self.check(daemon, name, long)["choices"][0]["token_ids"] + short
            assert self.check(daemon, name, turn)["usage"]["prompt_tokens_details"]["cached_tokens"] >= length - last
            self.check(daemon, name, random_prompt(length, 2), short, long, short[:3])
        # The cache holds both prompts, and not both answers.
        with deployed(daemon, source, max_context=length - last + 2 * PAGE_TOKENS) as name:
            self.check(daemon, name, short, long)


class Rig:
    """A controller whose own worker takes every instance, and a smaller worker beside it."""

    BYTES = 96 * 2**20

    def __init__(self, daemons):
        self.controller = daemons.start("main", devices=f"{DEVICE}={self.BYTES}")
        daemons.start("spare", "--join", self.controller.url, devices=f"cpu={self.BYTES // 2}")
        self.controller.wait_state("workers", "spare", "ready")

    def crowding_out_experts(self, footprint, context):
        """Fields of a model whose instance fills the larger worker."""
        page = PAGE_TOKENS * footprint.kv_token_bytes
        size = self.BYTES // page * page
        while (excess := Sizing(footprint, context, size).instance_memory(DEVICE, 0).claim_bytes - self.BYTES) > 0:
            size -= -(-excess // page) * page
        return {"max_context": context, "kv_cache_bytes": size}

    def holders(self, name):
        experts = self.controller.call("GET", f"/api/v1/models/{name}/experts")["experts"]
        return {copy["worker"] for expert in experts for copy in expert["copies"]}
