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
        kept = [announcer for announcer in self._announcers if announcer.line in lines]
        for announcer in self._announcers:
            if announcer not in kept:
                announcer.stop(2 * TIMEOUT)  # its successor must not overtake it
        new = [Announcer(line, state.store, state.clock) for line in lines if all(line != a.line for a in kept)]
        for announcer in new:
            announcer.start()
        # No target may go out without the trusted networks, or the workers would refuse a coordinator's requests.
        self._announcers = kept + new
        self.observe()
        state.on_change()

    def stop(self) -> None:
        for announcer in self._announcers:
            announcer.stop(0)

    def observe(self) -> None:
        state = self._state
        with state.lock:
            announcers = self._announcers
            for announcer in announcers:
                announcer.observe(state.world(), state.notes())
            state.trusted = [(network, a.model) for a in announcers if a.model for network in a.settings.allow_from]
