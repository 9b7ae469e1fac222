import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpud.experts.cache.policy import HALF_LIFE, choose, reheat
from tests.support import routing


@pytest.mark.parametrize(("top_k", "slots"), [(8, 192), (2, 384)])
def test_it_beats_a_fixed_set_and_lru_at_equal_copying_on_texts_that_it_was_not_tuned_on(top_k, slots):
    reads = routing.recorded_reads(routing.JUDGING[:4], top_k)
    start = routing.hot_set(routing.recorded_reads(routing.TUNING, top_k), slots)
    ours = routing.replay_policy(reads, start)
    others = routing.replay_fixed(reads, start), routing.replay_lru(reads, start, ours.copies)
    assert (
        max(other.hit_rate for other in others) + 0.01 < ours.hit_rate < routing.replay_optimum(reads, start).hit_rate
    )


def test_heat_fades_with_its_layer_s_steps_and_not_without_any():
    heat = reheat(np.array([0.5, 0.5, 0.0]), np.array([0, 0, HALF_LIFE]), np.array([0, HALF_LIFE, HALF_LIFE]))
    assert heat.tolist() == [0.5, 0.25, 0.5]


@given(
    st.lists(st.tuples(st.floats(0, 1), st.booleans(), st.booleans()), min_size=1), st.integers(0, 9), st.integers(1, 9)
)
def test_a_swap_stays_within_its_bounds_and_repeated_ones_come_to_rest(experts, slots, most):
    heat, cached, on_host = map(np.array, zip(*experts, strict=True))
    cached &= on_host
    for _ in range(len(heat) + 2):
        admitted, evicted = choose(heat, cached, on_host, slots, most)
        assert len(admitted) <= most and (on_host & ~cached)[admitted].all() and cached[evicted].all()
        cached[evicted], cached[admitted] = False, True
        assert cached.sum() <= slots
    assert (len(admitted), len(evicted), cached.sum()) == (0, 0, min(slots, on_host.sum()))
