"""A stand-in GPU that is as late and as forgetful as a real one may be."""

import collections
import weakref
from functools import partial

import numpy as np

from gpud.device.cuda.launch import Owner
from tests.support.interpreter import Interpreter


class LateStream(Interpreter):
    """Work is done only when somebody waits for it. Freed memory becomes NaN, in the stream's order, and scratch
    memory goes to whoever asks next, as in CuPy's pool. So a kernel that reads either spoils the logits."""

    def __init__(self):
        super().__init__()
        self.graphs = 0
        self._queue, self._queued = collections.deque(), 0
        self._idle, self._blocks = collections.defaultdict(list), []

    def reserve(self, size):
        return self._lease(np.full(size, 0xFF, np.uint8), lambda memory: None)

    def _from_pool(self, size):
        idle = self._idle[size]
        return self._lease(idle.pop() if idle else np.full(size, 0xFF, np.uint8), idle.append)

    def _lease(self, memory, give_back):
        def free():
            self._enqueue(memory.fill, 0xFF)
            give_back(memory)

        self._blocks.append(memory)  # so that a wrong read is a failure, and not a crash
        weakref.finalize(owner := Owner(), free)
        return memory.ctypes.data, owner

    def read_files(self, weights):
        return [self._lease(memory, lambda memory: None) for _, memory in super().read_files(weights)]

    def write(self, host, address):
        self._enqueue(super().write, host.copy(), address)

    def run(self, *launch):
        self._enqueue(super().run, *launch)

    def read(self, *buffers):
        self.mark()()
        return super().read(*buffers)

    def mark(self):
        return partial(self._work_until, self._queued)

    def end_capture(self):
        self.graphs += 1
        return super().end_capture()

    def _enqueue(self, function, *arguments):
        self._queue.append(partial(function, *arguments))
        self._queued += 1

    def _work_until(self, count):
        while self._queued - len(self._queue) < count:
            self._queue.popleft()()
