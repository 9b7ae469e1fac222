"""Reads from pipes stand in for a disk that hangs, or trickles."""

import os
import threading
import time

import pytest

from gpud.worker.weights.read_watch import HANG_SECONDS, ReadWatch
from tests.support.daemons import wait_for


class Disk:
    def __init__(self):
        self.now, self.readers = 0.0, {}
        self.watch = ReadWatch(lambda: self.now)

    def read(self, model):
        source, sink = os.pipe()
        began = threading.Event()

        def run():
            with self.watch.reading(model, "cpu"), open(source, "rb") as stream:
                began.set()
                stream.read()

        self.readers[model] = (thread := threading.Thread(target=run)), sink
        thread.start()
        began.wait()

    def trickle(self, model):
        thread, sink = self.readers[model]
        before = time.clock_gettime_ns(clock := time.pthread_getcpuclockid(thread.ident))
        os.write(sink, b"x")
        while time.clock_gettime_ns(clock) == before:
            time.sleep(0.001)

    def end(self, model):
        thread, sink = self.readers.pop(model)
        os.close(sink)
        thread.join()

    def run(self, seconds, each=lambda: None):
        """Returns the models whose reads hang."""
        for _ in range(int(seconds)):
            each()
            self.now += 1
            self.watch.look()
        return {model for model, _ in self.watch.hung}


@pytest.fixture
def disk():
    yield (made := Disk())
    for model in list(made.readers):
        made.end(model)


def test_a_trickle_is_no_hang_nor_is_a_wait_behind_it_nor_a_pause_of_the_process(disk):
    disk.read(1), disk.read(2)
    disk.run(1)
    for _ in range(10):
        disk.trickle(1)
        assert not disk.run(HANG_SECONDS - 5)
    disk.now += 10 * HANG_SECONDS
    assert not disk.run(1)


def test_a_read_that_stands_still_hangs_until_it_moves_or_ends(disk):
    disk.read(1), disk.read(2)
    # Until a reader has reached its read, it uses the CPU whenever it gets the interpreter.
    wait_for(lambda: disk.run(HANG_SECONDS) == {1, 2} and disk.run(3, lambda: disk.trickle(1)) == {2})
    disk.end(2)
    assert not disk.run(1)
