import contextlib
from collections import Counter
from types import SimpleNamespace

import pytest

from gpud.api.inference.balancer import MOST_ASKED, SHUN_SECONDS, Balancer, Offer
from gpud.protocol.directory import Server

SERVERS = [Server(id=n, name=f"w{n}", address="", instance=f"m-{n}") for n in range(20)]
A, B, C = SERVERS[:3]


def chosen(balancer, candidates, offers):
    with balancer.choose(candidates, offers) as server:
        return server


@pytest.mark.parametrize(
    ("a", "b", "wanted"),
    [
        (Offer(0, 0), Offer(2, 64), B),
        (Offer(0, 0), Offer(3, 6400), A),
        (Offer(10, 0), Offer(22, 64), B),
        (Offer(1, 6400), Offer(2, 6432), A),
        (Offer(3, 64), Offer(1, 64), B),
    ],
)
def test_the_instance_with_the_prefix_is_chosen_unless_it_is_much_busier(a, b, wanted):
    assert chosen(Balancer(lambda _: False), [A, B, C], {A: a, B: b}) == wanted


def test_a_burst_that_got_the_same_offers_does_not_all_go_to_one_instance():
    balancer, offers = Balancer(lambda _: False), {A: Offer(0, 640), B: Offer(0, 0)}
    with contextlib.ExitStack() as stack:
        counts = Counter(stack.enter_context(balancer.choose([A, B], offers)) for _ in range(30))
    assert counts == {A: 21, B: 9}


def test_equals_take_turns_unless_one_is_preferred():
    plain, partial = Balancer(lambda _: False), Balancer(lambda server: server == B)
    assert [chosen(plain, [A, B], {}) for _ in range(4)] == [A, B, A, B]
    assert [chosen(partial, [A, B], {}) for _ in range(2)] == [B, B]
    with partial.choose([A, B], {}):
        assert chosen(partial, [A, B], {}) == A


def test_a_silent_worker_is_the_last_resort_for_a_while():
    clock = SimpleNamespace(now=0.0)
    balancer, tiers = Balancer(lambda _: False, lambda: clock.now), [[A, B], [C]]
    balancer.shun(A)
    assert [balancer.candidates(tiers, tried) for tried in ([], [1], [1, 2], [0, 1, 2])] == [[B], [C], [A], []]
    clock.now += SHUN_SECONDS
    assert balancer.candidates(tiers, []) == [A, B]


def test_of_many_instances_every_entrance_asks_the_same_few_until_those_are_much_busier():
    one, other = Balancer(lambda _: False), Balancer(lambda _: False)
    regulars = one.shortlist(SERVERS, b"topic")
    assert len(regulars) < MOST_ASKED and other.shortlist(SERVERS[::-1], b"topic") == regulars
    assert {server for n in range(100) for server in one.shortlist(SERVERS, bytes([n]))} == set(SERVERS)
    with contextlib.ExitStack() as stack:
        for _ in range(9):
            stack.enter_context(one.choose(regulars, {}))
        assert set(one.shortlist(SERVERS, b"topic")) > set(regulars)
