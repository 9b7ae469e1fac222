import subprocess
import sys
from pathlib import Path

import pytest

from tests.soak.rounds import Failure, Outage, Round, excuse
from tests.soak.usage import Usage, growth
from tests.support.daemons import clean_environment

LOST, NO_COPY = "worker {} was lost while it was answering", "expert 3 of layer 1 has no live copy"


@pytest.mark.slow
def test_one_minute():
    command = [Path(__file__).parents[2] / "scripts" / "soak", "--minutes", "1", "--seed", "2"]
    done = subprocess.run(command, env=clean_environment(PYTHON=sys.executable), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    for evidence in ("rounds", "whole streams", "right sums", "acknowledged writes", "events", "abuses"):
        assert f" {evidence}\n" in done.stdout


@pytest.mark.parametrize(
    ("faults", "failure", "cause"),
    [
        ("kill controller", ("controller", 11, 12, "connection", ""), "its entry point died"),
        ("kill controller", ("controller", 21, 22, "connection", ""), None),
        ("kill controller", ("w1", 11, 12, "status", ""), None),
        ("freeze controller", ("controller", 11, 12, "connection", ""), None),
        ("freeze controller", ("controller", 11, 21, "stream", LOST.format("w1")), None),
        ("kill w1", ("controller", 9, 11, "stream", LOST.format("w1")), "its instance died"),
        ("kill w1", ("controller", 8, 9, "stream", LOST.format("w1")), None),
        ("kill w1", ("controller", 9, 11, "stream", LOST.format("w2")), None),
        ("kill w1", ("controller", 11, 12, "status", "worker w1 did not answer"), None),
        ("kill w1, stop w2", ("controller", 11, 12, "status", "m is loading"), "its instance died"),
        ("kill w1, stop w2", ("controller", 61, 62, "status", "m is loading"), None),
        ("kill w1, stop w2", ("controller", 11, 12, "status", "a write", False), None),
        ("kill w3", ("w1", 11, 50, "status", NO_COPY), None),
        ("kill w3, kill w4", ("w1", 11, 12, "status", NO_COPY), None),
        ("kill w3, kill w4", ("w1", 11, 50, "status", NO_COPY), "no copy could be placed"),
    ],
)
def test_only_a_request_s_own_loss_excuses_it(faults, failure, cause):
    outages = [Outage(*reversed(fault.split()), began=10, ended=20) for fault in faults.split(", ")]
    assert excuse(Failure(*failure), [Round({"m-0": "w1", "m-1": "w2"}, [["w3", "w4"]], outages, settled=60)]) == cause


def test_a_slow_leak_is_told_from_noise():
    usual = Usage(100, 20, 30)
    assert growth([Usage(100 + 50 * (n % 7 == 0), 20 + n % 9, 30 + n % 40) for n in range(900)], usual) == []
    assert growth([Usage(100 + n / 20, 20, 30 + n // 10) for n in range(900)], usual) == ["mebibytes", "descriptors"]
