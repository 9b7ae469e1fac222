from hypothesis import given
from hypothesis import strategies as st

from gpud.protocol import wire
from gpud.protocol.expert_set import ExpertSet
from tests.support.properties import STEADY

numbers = st.sets(st.integers(0, 200))


@STEADY
@given(numbers, numbers, st.integers(0, 210))
def test_it_behaves_like_a_set_of_numbers(a, b, count):
    left, right = ExpertSet.of(a), ExpertSet.of(b)
    assert [list(s) for s in (left | right, left & right, left - right)] == [sorted(s) for s in (a | b, a & b, a - b)]
    assert (len(left), bool(left), count in left, left == right) == (len(a), bool(a), count in a, a == b)
    assert ExpertSet.union([left, right]) == left | right
    assert list(left.first(count)) == sorted(a)[:count]
    assert list(ExpertSet.below(count)) == list(range(count))
    assert left.mask(count).tolist() == [number in a for number in range(count)]
    assert wire.decode(wire.encode(left), ExpertSet) == left
