"""When workers measure their speeds, and which links each measures."""

from collections import defaultdict

from gpud.control.decide.world import World

NEIGHBOURS = 3
"""Each worker measures its links to the next so many, so the work grows with the pool and not with its square."""
PATIENCE = 4.0
"""The seconds that a new model or a dry run waits for a worker's measurements."""


class Survey:
    """It begins when a decision first depends on speeds, so a pool of small models measures nothing."""

    def __init__(self) -> None:
        self._began_at: float | None = None

    def begin(self, now: float) -> None:
        if self._began_at is None:
            self._began_at = now

    def is_awaited(self, world: World, cluster: str, now: float) -> bool:
        """Whether a worker there has yet to report what it finds, and has not had its time for that."""
        return self._began_at is not None and any(
            now - max(self._began_at, world.health[host.id].since) < PATIENCE
            for host in world.hosts.values()
            if host.cluster == cluster and host.availability == "up" and not host.measured
        )

    def neighbours(self, world: World) -> dict[int, list[int]]:
        """By living worker, in a ring through each cluster. Empty until it has begun."""
        rings: dict[str, list[int]] = defaultdict(list)
        for worker in sorted(world.workers) if self._began_at is not None else ():
            if world.alive(worker):
                rings[world.workers[worker].cluster].append(worker)
        return {
            worker: [ring[(place + step) % len(ring)] for step in range(1, min(NEIGHBOURS + 1, len(ring)))]
            for ring in rings.values()
            for place, worker in enumerate(ring)
        }
