"""Recordings on a GPU: a CUDA graph for each segment."""

import contextlib
from collections.abc import Callable
from functools import partial

from gpud.device.cuda.launch import Buffer, Driver, GraphMemory
from gpud.device.recording import Replay, Result


class CudaRecorder:
    def __init__(self, driver: Driver) -> None:
        self._driver, self._memory = driver, GraphMemory()
        self._graphs: list[Callable[[], None]] = []
        """Of the latest recording."""

    def record(self, work: Callable[[], Result]) -> tuple[Result, Replay]:
        graphs = self._graphs = []
        self._driver.begin_capture(self._memory)
        try:
            result = work()
        except BaseException:
            # The failure has spoilt or ended the capture, and what ending it says would hide the cause.
            with contextlib.suppress(Exception):
                self._driver.end_capture()
            raise
        graphs.append(self._driver.end_capture())
        return result, partial(self._replay, graphs)

    def cut(self) -> None:
        self._graphs.append(self._driver.end_capture())
        self._driver.begin_capture(self._memory)

    def borrow(self, array: Buffer) -> Buffer:
        return array._replace(owner=self._memory)

    def _replay(self, graphs: list[Callable[[], None]], first: int, stop: int) -> None:
        """A method, so that the graphs keep their memory."""
        for launch in graphs[first:stop]:
            launch()
