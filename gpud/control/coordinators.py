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
        self._announcers: list[Announcer] = []

    def loops(self) -> list[Loop]:
        return [loop for announcer in self._announcers for loop in (announcer.sender, announcer.prober)]

    def follow(self, wanted: Sequence[Coordinator]) -> None:
        """Changes nothing if a key cannot be read."""
        state, lines = self._state, [Motor.of(settings) for settings in wanted]
        before, self._announcers = self._announcers, [a for a in self._announcers if a.line in lines]
        for announcer in before:
            if announcer.line not in lines:
                announcer.stop(2 * TIMEOUT)  # its successor must not overtake it
        for line in lines:
            if all(line != announcer.line for announcer in before):
                (announcer := Announcer(line, state.store, state.clock)).start()
                self._announcers = [*self._announcers, announcer]
        state.on_change()

    def stop(self) -> None:
        for announcer in self._announcers:
            announcer.stop(0)

    def observe(self) -> None:
        state, announcers = self._state, self._announcers
        with state.lock:
            for announcer in announcers:
                announcer.observe(state.world(), state.notes())
            state.trusted = [(network, a.model) for a in announcers if a.model for network in a.settings.allow_from]
