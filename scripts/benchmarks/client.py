"""The Python client against the `forward` route, and the transformers adapter against plain transformers.

One real daemon on loopback, with tokens on. The two sides of each comparison take turns.
"""

import argparse
import functools
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import safetensors.numpy

import gpud
from gpud.api.inference.forward import BINARY
from gpud.client.experts import ExpertClient
from gpud.http import Client
from gpud.sizes import format_size
from scripts.benchmarks.timing import spread
from tests.support.daemons import GRANITE, Daemons


def compare(title: str, sides: Mapping[str, Callable[[], object]], rounds: int, calls: int = 1) -> None:
    """The first side is the baseline. Each round takes the median of so many calls, and one more round warms up."""
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(rounds + 1):
        for name, side in sides.items():
            times[name].append(statistics.median(_milliseconds(side) for _ in range(calls)))
    baseline, ours = (values[1:] for values in times.values())
    cells = [f"{name} {spread(values[1:], 2)} ms" for name, values in times.items()]
    print(f"{title}: {'; '.join(cells)}; speed-up {spread(np.divide(baseline, ours), 2)}")


def _milliseconds(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return 1000 * (time.perf_counter() - began)


def one_layer(client: ExpertClient, http: Client, tokens: int, rounds: int) -> None:
    random, layer = np.random.default_rng(0), client.layers[0]
    inputs = {
        "hidden_states": random.standard_normal((tokens, client.hidden_size), np.float32),
        "topk_ids": random.random((tokens, client.num_experts)).argsort(1)[:, : client.top_k].astype(np.int32),
        "topk_weights": random.random((tokens, client.top_k), np.float32),
    }

    def route() -> np.ndarray:
        """At its fastest: safetensors, on a connection that stays open."""
        path = f"/api/v1/models/{client.name}/layers/{layer}/forward"
        reply = http.send("POST", path, headers={"Content-Type": BINARY}, data=safetensors.numpy.save(inputs))
        return safetensors.numpy.load(reply.content)["output"]

    direct = functools.partial(client.forward, layer, **inputs)
    assert np.array_equal(route(), direct())
    compare(f"one layer, {tokens} tokens", {"route": route, "client": direct}, rounds, max(3, 200 // tokens))


def whole_model(client: ExpertClient, dtype: str, prompt: int, tokens: int, rounds: int) -> None:
    import torch
    from transformers import AutoModelForCausalLM

    pooled = gpud.load_model(client, dtype=dtype)
    models = {"transformers": AutoModelForCausalLM.from_pretrained(pooled.name_or_path, dtype=dtype), "adapter": pooled}
    print(
        "weights in the process:", "; ".join(f"{n} {format_size(m.get_memory_footprint())}" for n, m in models.items())
    )

    def generate(model: Any, length: int, count: int) -> None:
        ids = torch.randint(model.config.get_text_config().vocab_size, (1, length))
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, min_new_tokens=count)

    for length, count in ((prompt, 1), (1, tokens)):
        sides = {name: functools.partial(generate, model, length, count) for name, model in models.items()}
        compare(f"{dtype}, a prompt of {length} and {count} new tokens", sides, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["client", "adapter"], help="client, adapter, or by default both")
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--device", default="cpu=4GiB")
    parser.add_argument("--dtype", default="float32", help="of the weights that transformers holds")
    parser.add_argument("--prompt", type=int, default=512)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Daemons(folder) as daemons:
        daemon = daemons.start(devices=options.device, require_token=True)
        daemon.token = (daemon.folder / "admin.token").read_text().strip()
        name = daemon.deploy(options.model, backend="experts")["name"]
        with ExpertClient(name, daemon.url, daemon.token) as client:
            for tokens in (1, options.prompt) if "client" in options.parts else ():
                one_layer(client, Client(daemon.url, daemon.token), tokens, options.rounds)
            if "adapter" in options.parts:
                whole_model(client, options.dtype, options.prompt, options.tokens, options.rounds)


if __name__ == "__main__":
    main()
