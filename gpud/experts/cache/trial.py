"""Before a cache is used: whether its copies arrive whole, and from how many tokens on streaming a layer pays."""

import math
import timeit

import numpy as np

from gpud.checkpoint.spec import ModelSpec
from gpud.device.interface import Gpu
from gpud.errors import GpudError
from gpud.experts.store import Resident, ResidentLayer

EXPERTS = 8
_TOKENS, _ROUNDS = 32, 3


def check_copies(gpu: Gpu, host: ResidentLayer, slots: list[Resident]) -> None:
    """Each slot is written twice, since a copy that does not wait for the one before would only then show."""
    originals = [resident.array for resident in host.residents.values()]
    for sources in (originals[-len(slots) :][::-1], originals[: len(slots)]):
        targets = [slot.array for slot in slots[: len(sources)]]
        gpu.copy_beside(sources, targets)()
        # One at a time, because the pinned memory of a download is kept for reuse, outside the host's budget.
        for source, target in zip(sources, targets, strict=True):
            if not np.array_equal(source, gpu.download(target)[: len(source)]):
                raise GpudError("an expert that was copied to it has other bytes")


def break_even(spec: ModelSpec, gpu: Gpu, host: ResidentLayer, slots: list[Resident]) -> int:
    """The tokens for which the CPU takes as long over an expert as its copy to the GPU does."""
    indices = list(host.residents)[: len(slots)]
    sources, targets = [host.residents[index].array for index in indices], [slot.array for slot in slots]
    x = np.random.default_rng(0).standard_normal((_TOKENS * len(indices), spec.hidden), np.float32)
    ids = np.full((len(x), spec.top_k), -1, np.int32)
    ids[:, 0] = np.repeat(indices, _TOKENS)
    weights = np.ones(ids.shape, np.float32)
    copying = min(timeit.repeat(lambda: gpu.copy_beside(sources, targets[: len(sources)])(), number=1, repeat=_ROUNDS))
    computing = min(timeit.repeat(lambda: host.device.experts(x, ids, weights, host.table), number=1, repeat=_ROUNDS))
    return math.ceil(_TOKENS * copying / computing * spec.experts / spec.top_k)
