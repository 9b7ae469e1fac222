"""A 4-bit model of Qwen3-30B-A3B's shape, whose routing shifts as the real Granite model's does over eight texts.

Its greedy answer counts upwards, and token FIRST + n is routed as step n of the recording was. Each layer's 8 of 128
experts are the 2 weightiest of 32 in each of four of Granite's layers.
"""

from pathlib import Path

import numpy as np

from scripts.benchmarks import random_gguf
from tests.support import routing

FIRST = 1024
_SHAPE, _EXPERTS, _TOP_K = random_gguf.SHAPES["qwen3-30b"], 128, 8
_PATTERNS = 6
"""Granite's layers make so many. Further layers repeat them."""
_MARKS = _PATTERNS * _EXPERTS
"""An embedding's first numbers mark the token's experts. The others are a code, by which the head knows the next."""
_LOUD = 1000
"""So that what the layers add to an embedding changes neither."""


def picks() -> np.ndarray:
    """[steps, _PATTERNS, _TOP_K]"""
    return routing.recorded_reads(routing.JUDGING, top_k=2).reshape(-1, _PATTERNS, _TOP_K) % _EXPERTS


def write(path: Path, layers: int) -> None:
    chosen = picks()
    steps = np.arange(len(chosen))
    codes = np.random.default_rng(0).choice([-1, 1], (len(steps), _SHAPE.hidden - _MARKS))
    embedding, head = np.zeros((2, _SHAPE.vocab, _SHAPE.hidden), np.float32)
    embedding[FIRST + steps, _MARKS:] = _LOUD * codes
    embedding[FIRST + steps[:, None, None], chosen + _EXPERTS * np.arange(_PATTERNS)[:, None]] = _LOUD
    head[FIRST + np.roll(steps, -1), _MARKS:] = codes
    routers = {
        f"blk.{layer}.ffn_gate_inp": np.eye(_EXPERTS, _SHAPE.hidden, layer % _PATTERNS * _EXPERTS, np.float32)
        for layer in range(layers)
    }
    random_gguf.write(
        path, _SHAPE._replace(layers=layers), "Q4_K_M", {"token_embd": embedding, "output": head} | routers
    )
