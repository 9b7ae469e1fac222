"""How long a call may take, once its turn has come, before it counts as hung. Both ends work that out alike."""

from gpud.checkpoint.spec import ModelSpec

FIXED_SECONDS = 5.0
# On top of that, it allows for a machine this slow.
_SLOW_READS, _SLOW_FLOPS, _SLOW_LINK = 0.5e9, 5e9, 5e6


def call_seconds(spec: ModelSpec, moe_index: int, tokens: int, top_k: int) -> float:
    size, pairs = spec.expert_layouts[moe_index].size, tokens * top_k
    computing = min(pairs, spec.experts) * size / _SLOW_READS + pairs * size / _SLOW_FLOPS
    return FIXED_SECONDS + computing + 8 * tokens * spec.hidden / _SLOW_LINK
