import subprocess

import psutil

from gpud.worker.benchmarks import FROZEN_SECONDS, REPORT_SECONDS, Pulse
from tests.support.daemons import wait_for

LOOKS = int(FROZEN_SECONDS / REPORT_SECONDS)


def test_a_generator_may_stand_still_only_while_its_dataset_is_fetched():
    pulse = Pulse()

    def dataset():
        assert not any(pulse.has_ceased(child.pid) for _ in range(2 * LOOKS))
        yield b"piece"

    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        wait_for(lambda: psutil.Process(child.pid).status() == psutil.STATUS_SLEEPING)
        assert list(pulse.feed(dataset())) == [b"piece"]
        assert [pulse.has_ceased(child.pid) for _ in range(LOOKS)] == [False] * (LOOKS - 1) + [True]
        child.stdin.close()
        wait_for(lambda: not pulse.has_ceased(child.pid))
