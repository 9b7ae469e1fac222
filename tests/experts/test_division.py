import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpud.experts.division import LONG_CALL_TOKENS, Division, Holder
from gpud.protocol.wire import Endpoint, Peer

EXPERTS, MS = 16, 1e-3


def holder(number, held=range(EXPERTS), seconds=MS, delay=0.0):
    """Number 0 is the caller."""
    peer = Peer(id=number, name="w", boot="", endpoint=Endpoint(address="tcp://w.invalid:1")) if number else None
    return Holder(peer, np.isin(np.arange(EXPERTS), held), seconds, delay)


def shares_of(holders, ids):
    shares, unheld = Division(holders, EXPERTS, caller=1).divide(np.array(ids, np.int32))
    return {peer.id if peer else 0: pairs for peer, pairs in shares}, unheld


@pytest.mark.parametrize(
    ("holders", "counts"),
    [
        ([holder(0), holder(1)], {0: 4, 1: 4}),
        ([holder(0, seconds=3 * MS), holder(1)], {0: 2, 1: 6}),
        ([holder(0), holder(1, delay=2 * MS)], {0: 5, 1: 3}),
        ([holder(0), holder(1, delay=8 * MS)], {0: 8}),
        ([holder(0, range(6)), holder(1, range(3, 16))], {0: 4, 1: 4}),
        ([holder(1, seconds=1e-6), holder(2, seconds=1e-6)], {1: 8}),  # not worth a second message
    ],
)
def test_a_tokens_experts_are_shared_so_that_their_holders_finish_together(holders, counts):
    shares, _ = shares_of(holders, [range(8)])
    assert {number: (pairs >= 0).sum() for number, pairs in shares.items()} == counts


@settings(max_examples=60, deadline=None)
@given(st.lists(st.sets(st.integers(0, EXPERTS - 1)), max_size=4), st.sampled_from([1, 9, 200]), st.integers(0, 99))
def test_each_pair_goes_to_one_holder_and_in_a_short_call_whatever_the_other_tokens(holdings, tokens, seed):
    random = np.random.default_rng(seed)
    holders = [holder(n, list(held), random.uniform(1, 3) * MS) for n, held in enumerate(holdings)]
    ids = random.integers(-1, EXPERTS, (tokens, 4))
    shares, unheld = shares_of(holders, ids)
    parts = [*shares.values(), np.full_like(ids, -1) if unheld is None else unheld]
    assert (np.max(parts, 0) == ids).all() and (np.sum(np.array(parts) >= 0, 0) == (ids >= 0)).all()
    assert all(set(pairs.ravel()) <= holdings[number] | {-1} for number, pairs in shares.items())
    assert not set(parts[-1].ravel()) & set().union(*holdings)
    if tokens <= LONG_CALL_TOKENS:
        alone, _ = shares_of(holders, ids[-1:])
        assert all((pairs[0] == shares[number][-1]).all() for number, pairs in alone.items())
