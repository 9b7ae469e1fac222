"""The coordinators that the settings name, as they come and go."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from gpud.config import Coordinator
from gpud.control.coordinators.announcer import Announcer
from gpud.control.coordinators.motor import TIMEOUT, Motor
from gpud.control.coordinators.sights import sights_of
from gpud.control.decide.liveness import WorkerHealth
from gpud.control.decide.world import World
from gpud.control.state import ClusterState
from gpud.loop import Loop


class Coordinators:
    """Runs an `Announcer` for each coordinator, and knows what the workers must be told about them."""

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._announcers: list[Announcer] = []
        self.trusted: list[tuple[str, str]] = []
        """The coordinators' networks, each with the model that it may ask."""
        self.models: list[str] = []
        """The names of those that a coordinator follows."""

    def loops(self) -> list[Loop]:
        return [loop for announcer in self._announcers for loop in (announcer.sender, announcer.prober)]

    def follow(self, wanted: Sequence[Coordinator]) -> None:
        """Changes nothing if a key cannot be read."""
        state, motors = self._state, [Motor.of(settings) for settings in wanted]
        kept = [announcer for announcer in self._announcers if announcer.motor in motors]
        for announcer in self._announcers:
            if announcer not in kept:
                announcer.stop(2 * TIMEOUT)  # its successor must not overtake it
        new = [Announcer(motor, state.store, state.clock) for motor in motors if all(motor != a.motor for a in kept)]
        for announcer in new:
            announcer.start()
        # No target may go out without the trusted networks, or the workers would refuse a coordinator's requests.
        with state.lock:
            self._announcers = kept + new
            self.observe(state.world())
        state.on_change()

    def withdraw(self, worker: int) -> None:
        """The last messages: what is gone or paused once this worker stops. Nobody could send those afterwards."""
        state = self._state
        with state.lock:
            world, notes, now = state.world(), state.notes(), state.clock()
            world.health = {**world.health, worker: WorkerHealth(now, now, "not_ready")}
            last = {announcer: sights_of(world, notes, announcer.model) for announcer in self._announcers}
        with ThreadPoolExecutor() as pool:
            list(pool.map(Announcer.send_last, last, last.values()))

    def stop(self) -> None:
        for announcer in self._announcers:
            announcer.stop(0)

    def observe(self, world: World) -> None:
        """Needs the state's lock."""
        state = self._state
        for announcer in self._announcers:
            announcer.observe(world, state.notes())
        self.models = sorted({announcer.model for announcer in self._announcers if announcer.model})
        self.trusted = [(network, a.model) for a in self._announcers if a.model for network in a.settings.allow_from]
