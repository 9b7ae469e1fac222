"""The life cycle of benchmarks."""

from gpud.control.state import State
from gpud.loop import Loop


class Benchmarks:
    def __init__(self, state: State) -> None:
        self.loops: list[Loop] = []
