import subprocess
import sys
from pathlib import Path

import pytest

from tests.soak.rounds import ANSWER_LOST, Failure, Outage, excuse
from tests.soak.usage import Usage, growth
from tests.support.daemons import clean_environment


@pytest.mark.slow
def test_one_minute():
    command = [Path(__file__).parents[2] / "scripts" / "soak", "--minutes", "1", "--seed", "2"]
    done = subprocess.run(command, env=clean_environment(PYTHON=sys.executable), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    for evidence in ("rounds", "whole streams", "right sums", "acknowledged writes", "events", "abuses"):
        assert f" {evidence}\n" in done.stdout


@pytest.mark.parametrize(
    ("fault", "failure", "is_excused"),
    [
        ("kill c1", ("c1", 11, 12, "refused"), True),
        ("freeze w1", ("w1", 9, 21, "reset"), True),
        ("kill c1", ("c1", 8, 9, "refused"), False),
        ("kill c1", ("c1", 21, 22, "refused"), False),
        ("stop c1", ("c1", 11, 12, "it is stopping"), False),
        ("kill c1", ("c2", 11, 12, "no controller leads"), False),
        ("kill c1", ("c2", 9, 14, ANSWER_LOST), True),
        ("kill etcd1", ("c2", 9, 14, ANSWER_LOST), False),
        ("kill w1", ("c1", 9, 11, "worker w1 was lost while it was answering"), False),
        ("kill w3", ("w1", 11, 50, "expert 3 of layer 1 has no live copy"), False),
    ],
)
def test_only_a_connection_to_the_daemon_that_was_struck_may_fail(fault, failure, is_excused):
    assert bool(excuse(Failure(*failure), [Outage(*reversed(fault.split()), began=10, ended=20)])) == is_excused


def test_a_slow_leak_is_told_from_noise():
    usual = Usage(100, 20, 30)
    assert growth([Usage(100 + 50 * (n % 7 == 0), 20 + n % 9, 30 + n % 40) for n in range(900)], usual) == []
    assert growth([Usage(100 + n / 20, 20, 30 + n // 10) for n in range(900)], usual) == ["mebibytes", "descriptors"]
