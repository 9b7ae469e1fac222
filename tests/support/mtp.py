"""Random models with a multi-token head, stored as their families publish it, and what that head should compute."""

import json
from typing import NamedTuple

import numpy as np
from safetensors.numpy import load_file, save_file

from gpud.checkpoint.shards import SINGLE
from tests.support.hybrids import SMALL
from tests.support.oracle import load
from tests.support.sparse import BASE, LATENT, QWEN, TABLE, V4, save_sparse

_ONE_ATTENTION = {"layer_types": ["full_attention"]}
_ONE_MOE = {"first_k_dense_replace": 0}
_NEXTN = {"num_nextn_predict_layers": 1, "scoring_func": "sigmoid"}
_PLAIN_LATENT = {key: value for key, value in LATENT.items() if not key.startswith("index_")} | _NEXTN
_QWEN3_5 = SMALL["qwen3.5"]["text_config"] | {"mtp_num_hidden_layers": 1}
_GLM = BASE | _NEXTN | {"n_routed_experts": 6, "first_k_dense_replace": 1, "num_key_value_heads": 2, "head_dim": 24}


class Case(NamedTuple):
    config: dict
    head: dict
    """What makes that the config of a model whose one layer is like the head's."""


CASES = {
    "qwen3.5": Case(_QWEN3_5, _ONE_ATTENTION),
    "qwen3.5-dense": Case(SMALL["qwen3.5-dense"]["text_config"], _ONE_ATTENTION),
    "qwen3-next": Case(SMALL["qwen3-next"], _ONE_ATTENTION),
    "qwen4": Case(
        (QWEN | TABLE | {"model_type": "qwen4_moe_text", "mtp_num_hidden_layers": 1}),
        _ONE_ATTENTION | {"ple_layer_ids": []},
    ),
    "flash-next": Case(
        QWEN | {"model_type": "qwen4_exp_text", "output_gate_type": "sigmoid", "mtp_num_hidden_layers": 1},
        _ONE_ATTENTION,
    ),
    "glm4.5": Case(_GLM | {"model_type": "glm4_moe", "use_qk_norm": True}, _ONE_MOE),
    "glm4.7-flash": Case(_PLAIN_LATENT | {"model_type": "glm4_moe_lite"}, {"mlp_layer_types": ["sparse"]}),
    "glm5": Case(
        LATENT | _NEXTN | {"model_type": "glm_moe_dsa", "indexer_types": ["full", "full", "shared"]},
        _ONE_MOE | {"indexer_types": ["full"]},
    ),
    "deepseek_v3": Case(_PLAIN_LATENT | {"model_type": "deepseek_v3"}, _ONE_MOE),
    "deepseek_v32": Case(LATENT | _NEXTN | {"model_type": "deepseek_v32"}, _ONE_MOE),
    "deepseek_v4": Case(V4, {"compress_ratios": [0], "num_hash_layers": 0}),
}


def _published_names(config):
    """The prefix of the head's layer, and its other modules by their names in transformers' `MtpLayer`."""
    family = config["model_type"]
    if family == "deepseek_v4":
        return "mtp.0.", {name: f"mtp.0.{name}" for name in ("enorm", "hnorm", "e_proj", "h_proj", "norm", "hc_head")}
    if family.startswith("qwen"):
        names = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden"}
        if family.startswith("qwen4"):
            names |= {"e_proj": "fc_embedding", "h_proj": "fc_hidden"}
            names["hyper_connection_mixer"] = "hyper_connection_mixer"
        else:
            names |= {"eh_proj": "fc", "norm": "norm"}
        return "mtp.layers.0.", {ours: f"mtp.{theirs}" for ours, theirs in names.items()}
    prefix = f"model.layers.{config['num_hidden_layers']}."
    return prefix, {name: prefix + name for name in ("enorm", "hnorm", "eh_proj")} | {
        "norm": prefix + "shared_head.norm"
    }


class WithHead:
    """Writes the checkpoint to `folder`. The head's layer and last norm are those of a second model, of one layer."""

    def __init__(self, folder, case):
        self.folder, donor, config = folder / "model", folder / "donor", case.config
        for place, own in ((self.folder, config), (donor, config | {"num_hidden_layers": 1} | case.head)):
            place.mkdir()
            save_sparse(place, own)
        config = json.loads((self.folder / "config.json").read_text()) | config
        self._main, self._donor = load(self.folder, config), load(donor)
        (self.folder / "config.json").write_text(json.dumps(config | {"architectures": [type(self._main).__name__]}))
        prefix, names = _published_names(config)
        self._start, head = _random_start(config, names), {}
        for name, tensor in (load_file(donor / SINGLE) | self._start).items():
            module, _, rest = name.removeprefix("model.").partition(".")
            if module == "layers":
                head[prefix + rest.removeprefix("0.")] = tensor
            elif module in names:
                head[f"{names[module]}.{rest}"] = tensor
        save_file(load_file(self.folder / SINGLE) | head, self.folder / SINGLE, {"format": "pt"})

    def logits(self, tokens, guesses):
        """The head's at each position but the last, and then after each of the guesses."""
        import torch

        with torch.no_grad():
            states = _last_states(self._main, torch.tensor([tokens[:-1]]))
            for count in range(len(guesses) + 1):
                logits, own_states = self._head(torch.tensor([[*tokens[1:], *guesses[:count]]]), states)
                states = torch.cat([states, own_states[:, -1:]], 1)
        return logits[0].numpy()

    def _head(self, tokens, states):
        """Through transformers' own module, which has no form for DeepSeek-V4."""
        import torch
        from transformers.modeling_layers import MtpLayer, MtpLayerHC

        donor, embeddings = self._donor.model, self._main.model.embed_tokens(tokens)
        weights = {name: torch.tensor(tensor) for name, tensor in self._start.items()}
        if donor.config.model_type == "deepseek_v4":
            start = _start_of_deepseek_v4(weights, embeddings, states, donor.config.rms_norm_eps)
        else:
            block = donor.layers[0]
            norm = next(type(module) for name, module in block.named_modules() if "norm" in name)
            if hasattr(donor, "hyper_connection_mixer"):
                layer = MtpLayerHC(donor.config, type(block), norm, type(donor.hyper_connection_mixer), 0)
                layer.hyper_connection_mixer = torch.nn.Identity()
            else:
                layer = MtpLayer(donor.config, type(block), norm, 0, use_post_norm=False)
            assert not layer.load_state_dict(weights, strict=False).unexpected_keys
            layer.mtp_block.forward = lambda values, **_: values  # the donor runs it, with its own masks and positions
            start = layer(embeddings, states, None, None, None, None)
        with donor.layers[0].register_forward_pre_hook(lambda _, given: (start, *given[1:])):
            own_states = _last_states(self._donor, tokens)
            return self._main.lm_head(donor(tokens, use_cache=False).last_hidden_state), own_states


def _random_start(config, names):
    random, hidden = np.random.default_rng(1), config["hidden_size"]
    offset, streams = config["model_type"].startswith("qwen"), 4 if "hyper_connection_mixer" in names else 1
    tensors = {"enorm": random.uniform(0.5, 1.5, hidden), "hnorm": random.uniform(0.5, 1.5, streams * hidden)}
    tensors = {name: gain - offset for name, gain in tensors.items()}
    depths = {"eh_proj": 2 * hidden, "e_proj": hidden, "h_proj": hidden}
    tensors |= {name: random.normal(0, depth**-0.5, (hidden, depth)) for name, depth in depths.items() if name in names}
    return {f"{name}.weight": tensor.astype(np.float32) for name, tensor in tensors.items()}


def _last_states(model, tokens):
    """After the last norm. Several residual streams are taken before they are mixed."""
    mixer = getattr(model.model, "hyper_connection_mixer", None) or getattr(model.model, "hc_head", None)
    if mixer is None:
        return model.model(tokens, use_cache=False).last_hidden_state
    seen = []
    with mixer.register_forward_pre_hook(lambda _, given: seen.append(given[0])):
        model.model(tokens, use_cache=False)
    return seen[0]


def _start_of_deepseek_v4(weights, embeddings, states, eps):
    """As in llama.cpp. The states are [1, tokens, streams, hidden]."""
    from torch.nn.functional import linear, rms_norm

    def part(x, letter):
        return linear(rms_norm(x, x.shape[-1:], weights[f"{letter}norm.weight"], eps), weights[f"{letter}_proj.weight"])

    return part(embeddings, "e")[:, :, None] + part(states, "h")
