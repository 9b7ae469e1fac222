"""The expert cache's hit rate beside other policies, on the real Granite model's recorded routing. It needs no GPU."""

import argparse
from itertools import product

from tests.support import routing
from tests.support.routing import EXPERTS, JUDGING, LAYERS, TUNING, recorded_reads

EXPERT_MB = 0.9728
"""Of Granite in Q4_K_M, on average."""
CASES = list(product((8, 2), (4, 2)))
"""The experts that count for each token, and what part of all has room. 2 of 32 is as sparse as Qwen3's 8 of 128."""


def judge(top_k: int, part: int) -> None:
    reads = recorded_reads(JUDGING, top_k)
    start = routing.hot_set(recorded_reads(TUNING, top_k), LAYERS * EXPERTS // part)
    ours = routing.replay_policy(reads, start)
    results = {
        "gpud": ours,
        "fixed hot set, from the tuning texts": routing.replay_fixed(reads, start),
        "fixed hot set, from these texts": routing.replay_fixed(reads, routing.hot_set(reads, len(start))),
        "LRU, copying as much as gpud": routing.replay_lru(reads, start, ours.copies),
        "LRU": routing.replay_lru(reads, start),
        "offline optimum": routing.replay_optimum(reads, start),
    }
    for title, result in results.items():
        print(f"  {title:38}{result.hit_rate:6.1%} hits, {result.copies * EXPERT_MB:6.1f} MB copied for each token")


def tune(top_k: int, part: int) -> None:
    reads = recorded_reads(TUNING, top_k)
    start = routing.hot_set(reads, LAYERS * EXPERTS // part)
    for half_life, margin in product((8, 16, 32, 64), (0.12, 0.25, 0.5)):
        hit_rate, copies = routing.replay_policy(reads, start, half_life, margin)
        print(f"  half-life {half_life:2}, margin {margin:4}: {hit_rate:.1%} hits, {copies * EXPERT_MB:.1f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tune", action="store_true", help="try the policy's constants on the tuning texts instead")
    run = tune if parser.parse_args().tune else judge
    for top_k, part in CASES:
        print(f"{top_k} of {EXPERTS} experts for each token, and room for 1/{part}:")
        run(top_k, part)


if __name__ == "__main__":
    main()
