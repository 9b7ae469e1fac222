"""How long a daemon that is told to stop goes on taking requests."""

from types import SimpleNamespace

import pytest

from gpud.api.http.readiness import Readiness
from gpud.errors import Unavailable


@pytest.mark.parametrize(
    ("checks_before", "pause", "checks_after", "notice"),
    [(0, 0, 0, 0), (1, 0, 0, 0), (2, 60, 0, 0), (2, 1, 3, 2), (2, 1, 2, 10)],
    ids=["never asked", "a script", "long ago", "a quick proxy", "a slow proxy"],
)
def test_only_a_proxy_is_waited_for(checks_before, pause, checks_after, notice):
    clock = SimpleNamespace(now=0)
    readiness = Readiness(lambda: clock.now)
    for _ in range(checks_before):
        readiness.check()
    clock.now = pause
    readiness.withdraw()
    for _ in range(checks_after):
        with pytest.raises(Unavailable, match="is stopping"):
            readiness.check()
    while not readiness.is_withdrawal_known():
        clock.now += 1
    assert clock.now - pause == notice
