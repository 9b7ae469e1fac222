"""A projection, and no measurement: two large models in 4 bits, as placement and the dry run's estimate see them."""

import argparse
import json

import numpy as np

from gpud.checkpoint.spec import parse_spec
from gpud.control.placement.allocation import Allocation, Demand, Host
from gpud.control.placement.footprint import Footprint, Sizing
from gpud.control.placement.placement import place
from gpud.control.placement.teams import Team
from gpud.layers.layer import FeedForward, Projection
from gpud.protocol.speeds import DeviceSpeed, LinkSpeed
from gpud.speed.typical import typical_speed
from gpud.speed.work import Work, attention_operations
from tests.support.sparse import PUBLISHED

BITS = 4.5
"""For each weight, with its scales, as in Q4_K."""
QWEN = {"model_type": "qwen3_5_moe_text", "vocab_size": 248320, "hidden_size": 4096, "num_hidden_layers": 60}
QWEN |= {"num_attention_heads": 32, "num_key_value_heads": 2, "head_dim": 256, "linear_num_value_heads": 64}
QWEN |= {"num_experts": 512, "num_experts_per_tok": 10}
QWEN |= {"moe_intermediate_size": 1024, "shared_expert_intermediate_size": 1024}
MODELS = {"Qwen3.5-397B": (QWEN, 397e9), "DeepSeek-V4-Flash": (PUBLISHED["DeepSeek-V4-Flash"], 284e9)}
LINKS = {1: LinkSpeed(5e-4, 0.117e9), 10: LinkSpeed(1.5e-4, 1.17e9), 100: LinkSpeed(4e-5, 5e9)}
"""By Gbit/s. At 100, the rate is what one connection's thread can be expected to carry."""
MACHINES = (2, 4, 8, 16, 32)


def footprint_of(config: dict[str, object], parameters: float) -> Footprint:
    spec = parse_spec(json.dumps(config))
    model, head, expert = spec.check_decoder(), spec.vocab * spec.hidden, 3 * spec.hidden * spec.expert_width
    dense = 0
    for layer in model.layers:
        for tensor in layer.tensors(model.residual, 0).values():
            if isinstance(tensor, Projection):
                dense += sum(tensor.modules.values()) * tensor.depth
            elif isinstance(tensor, FeedForward):
                dense += 3 * tensor.hidden * tensor.width
    assert abs((dense + 2 * head + spec.expert_count * expert) / parameters - 1) < 0.01
    state = model.state(np.dtype(np.float16))
    work = Work(
        top_k=spec.top_k,
        hidden=spec.hidden,
        weights_per_byte=8 / BITS,
        integer=True,
        layers=len(model.layers),
        dense_bytes=int((dense + head) * BITS / 8),
        dense_weights=dense,
        head_weights=head,
        attention_operations=attention_operations(model),
        kv_token_bytes=state.token_bytes,
        state_bytes=state.sequence_bytes,
    )
    return Footprint(
        expert_layers=spec.moe_layers,
        layer_experts=spec.experts,
        expert_sizes=(int(expert * BITS / 8),) * len(spec.moe_layers),
        fixed_bytes=int((dense + 2 * head) * BITS / 8),
        step_token_bytes=model.step_token_bytes(),
        kv_token_bytes=state.token_bytes,
        max_context=32768,
        state_bytes=state.sequence_bytes,
        work=work,
    )


def cell(footprint: Footprint, machines: int, link: LinkSpeed, gpu: bool, options: argparse.Namespace) -> str:
    cpu = DeviceSpeed(options.memory_rate * 1e9, options.cores * 110e9, options.cores * 550e9)
    hosts = []
    for n in range(1, machines + 1):
        budgets = {"cpu": options.memory * 10**9} | ({"cuda:0": 22 * 10**9} if gpu and n == 1 else {})
        speeds, links = {"cpu": cpu, "cuda:0": typical_speed(True, 10**12)}, {n % machines + 1: link}
        hosts.append(Host(n, f"w{n}", "default", {}, "up", budgets, speeds, links, measured=True))
    demand = Demand(1, "model", "default", {}, Sizing(footprint, 32768), 1, unplaced=[1])
    plan = place(hosts, [demand])
    if plan.shortfalls:
        return "does not fit"
    demand = demand._replace(assignment=plan.assignments[1], placements=[plan.placements[1]])
    team = Team(Allocation(hosts, [demand]), demand, demand.assignment)
    rates = " / ".join(f"{each.tokens_per_second:,.0f}" for each in team.outlook(team.masks(demand.assignment)))
    used = len({device.worker for device in team.devices})
    return rates + (f" ({used})" if used < machines else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cores", type=int, default=16, help="of each machine")
    parser.add_argument("--memory", type=int, default=120, help="GB that each offers")
    parser.add_argument("--memory-rate", type=int, default=80, help="GB/s")
    options = parser.parse_args()
    print("Tokens a second: one stream / 8 streams / a prompt. In brackets, the machines used if not all.")
    for name, (config, parameters) in MODELS.items():
        footprint = footprint_of(config, parameters)
        print(f"\n| {name} | Machines | {' | '.join(f'{rate} Gbit/s' for rate in LINKS)} |\n|---|---|---|---|---|")
        for gpu, title in ((False, "CPUs only"), (True, "One has a GPU")):
            for machines in MACHINES:
                cells = [cell(footprint, machines, link, gpu, options) for link in LINKS.values()]
                print(f"| {title if machines == MACHINES[0] else ''} | {machines} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
