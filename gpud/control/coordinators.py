"""The coordinators that the settings name, as they come and go."""

from collections.abc import Sequence

from gpud.config import Coordinator
from gpud.control.announcer import Announcer
from gpud.control.motor import TIMEOUT, Motor
from gpud.control.state import State
from gpud.loop import Loop


class Coordinators:
    def __init__(self, state: State) -> None:
        self._state = state
        self._first = _lines(state.settings.all_coordinators)
        self._running: list[tuple[Motor, Announcer]] = []

    def loops(self) -> list[Loop]:
        return [loop for _, announcer in self._running for loop in (announcer.sender, announcer.prober)]

    def start(self) -> None:
        self._switch(self._first)

    def stop(self) -> None:
        for _, announcer in self._running:
            announcer.stop(0)

    def reload(self, wanted: Sequence[Coordinator]) -> None:
        """Changes nothing if a key cannot be read."""
        self._switch(_lines(wanted))

    def observe(self) -> None:
        state = self._state
        with state.lock:
            world = state.world() if self._running else None
            for _, announcer in self._running:
                assert world
                announcer.observe(world, state.notes())
            announcers = (announcer for _, announcer in self._running if announcer.model)
            state.trusted = [(network, a.model) for a in announcers for network in a.settings.allow_from]

    def _switch(self, lines: list[Motor]) -> None:
        state = self._state
        kept = [(line, announcer) for line, announcer in self._running if line in lines]
        leaving, self._running = [announcer for line, announcer in self._running if line not in lines], kept
        for announcer in leaving:
            announcer.stop(2 * TIMEOUT)  # its successor must not overtake it
        for line in lines:
            if all(line != running for running, _ in kept):
                announcer = Announcer(line.settings, line, state.store, state.clock)
                announcer.start()
                self._running = [*self._running, (line, announcer)]
        state.on_change()


def _lines(wanted: Sequence[Coordinator]) -> list[Motor]:
    return [Motor.of(settings) for settings in wanted]
