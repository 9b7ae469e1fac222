"""What a worker computes for a call. Nothing in a call is trusted."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from gpud.errors import Invalid
from gpud.experts.channel import messages
from gpud.experts.channel.messages import ExpertCall, ExpertReply
from gpud.experts.channel.patience import call_seconds
from gpud.experts.store import ExpertStore, LocalWork

QUICK_BYTES = 128 * 2**20
"""A call that reads fewer weights is quick: handing it to another thread would cost a tenth of its time."""

Result = tuple[ExpertReply, Sequence[np.ndarray]]


class Computation(NamedTuple):
    work: Callable[[], Result]
    patience: float
    quick: bool


def plan(
    stores: Mapping[tuple[int, str], ExpertStore], call: ExpertCall, payload: memoryview
) -> Computation | ExpertReply:
    """Check a call for experts or digests. Returns what is to be computed, or the reply if nothing is."""
    store = stores.get((call.model, call.fingerprint))
    if store is None:
        return ExpertReply() if call.kind == "digests" else ExpertReply(missing=[-1])
    spec = store.spec
    if call.row >= len(spec.moe_layers):
        raise Invalid(f"malformed channel message: there is no MoE layer number {call.row}")
    if call.kind == "digests":
        return Computation(lambda: (ExpertReply(digests=store.digests(call.row)), ()), call.patience, quick=False)
    x, ids, weights = messages.call_arrays(call, payload, spec.hidden)
    if call.top_k > spec.top_k:
        raise Invalid(f"malformed channel message: a token may name at most {spec.top_k} experts")
    named = ids.ravel().tolist()
    if min(named) < -1 or max(named) >= spec.experts:
        raise Invalid("malformed channel message: an expert id is out of range")
    share = store.compute(call.row, x, ids, weights)
    if share.rest is not None and (missing := np.unique(share.rest[share.rest >= 0]).tolist()):
        return ExpertReply(missing=missing)
    # Not the call's own patience, with which a client could make this worker look hung.
    patience = call_seconds(spec, call.row, call.tokens, call.top_k)
    quick = (len(named) - named.count(-1)) * spec.expert_layouts[call.row].size <= QUICK_BYTES
    return Computation(partial(_sum, share), patience, quick)


def _sum(share: LocalWork) -> Result:
    total = np.zeros(share.x.shape, np.float32)
    share.add_to(total)
    return ExpertReply(), (total,)
