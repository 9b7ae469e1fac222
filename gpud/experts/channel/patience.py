"""How long a call may take, once its turn has come, before it counts as hung. Both ends work that out alike."""

from gpud.checkpoint.spec import ModelSpec
from gpud.experts.channel.messages import SLOW_LINK

FIXED_SECONDS = 5.0
# On top of that, it allows for a machine this slow.
_SLOW_READS, _SLOW_FLOPS = 0.5e9, 5e9


def call_seconds(spec: ModelSpec, moe_index: int, tokens: int, top_k: int) -> float:
    size, pairs = spec.expert_layouts[moe_index].size, tokens * top_k
    computing = min(pairs, spec.experts) * size / _SLOW_READS + pairs * size / _SLOW_FLOPS
    return FIXED_SECONDS + computing + 8 * tokens * spec.hidden / SLOW_LINK
