"""From hosts and an assignment to the step model's terms, and so to what an instance can be expected to do."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from gpud.control.placement.allocation import Allocation, Demand, DeviceRef, ExpertAssignment, Host
from gpud.control.placement.caching import CACHED_BELOW, caching_gpus
from gpud.protocol.expert_set import NONE, ExpertSet
from gpud.protocol.speeds import DeviceSpeed, LinkSpeed, PaceTarget
from gpud.speed.lending import Lending, Outlook, best_lending
from gpud.speed.step_time import StepModel, Teammate, group_layers
from gpud.speed.typical import TYPICAL_LINK, typical_speed

_CLIENT = Teammate(typical_speed(False, 10**11), gpu=False, processor="client")
"""Stands in for the instance of a model that has none."""


def link_between(one: Host, other: Host) -> LinkSpeed | None:
    """As one of them measured it. Failing that, the worse of the best that each has with others."""
    if measured := one.links.get(other.id) or other.links.get(one.id):
        return measured
    if not (one.links and other.links):
        return None
    return LinkSpeed(
        delay=max(min(link.delay for link in host.links.values()) for host in (one, other)),
        rate=min(max(link.rate for link in host.links.values()) for host in (one, other)),
    )


class Team:
    """One of a model's instances and the devices that may compute its experts. Arrays over them are [..., D]."""

    def __init__(
        self, allocation: Allocation, demand: Demand, devices: Iterable[DeviceRef], home: DeviceRef | None = None
    ) -> None:
        """`home` is that instance's device. By default it is the first instance."""
        self._footprint, placements = demand.footprint, allocation.placements[demand.id]
        self.home = home or (placements[0].device if placements else None)
        self.devices = [self.home, *(device for device in dict.fromkeys(devices) if device != self.home)]
        busy = allocation.workers_with_instances()
        members = [self._member(allocation, demand, device, busy) if device else _CLIENT for device in self.devices]
        self.model = StepModel(demand.footprint.work, members)
        hosts = [allocation.hosts[device.worker] for device in self.devices if device]
        self.is_measured = all(host.measured for host in hosts) and all(m.link is not TYPICAL_LINK for m in members)

    def masks(self, assignment: Mapping[DeviceRef, ExpertSet]) -> np.ndarray:
        """bool [layers, experts, D]"""
        footprint = self._footprint
        sets = [assignment.get(device, NONE) if device else NONE for device in self.devices]
        held = np.stack([experts.mask(footprint.experts) for experts in sets], -1)
        return held.reshape(len(footprint.expert_sizes), footprint.layer_experts, len(sets))

    def assignment(self, held: np.ndarray) -> ExpertAssignment:
        return {device: ExpertSet.from_mask(held[..., n].ravel()) for n, device in enumerate(self.devices) if device}

    def outlook(self, held: np.ndarray, load: np.ndarray | None = None) -> Outlook:
        """With the copies of `masks`. load [layers, experts] has the tokens that they have had, if that is known."""
        return self._lending(held, load).outlook

    def pace(self, assignment: ExpertAssignment) -> PaceTarget:
        """For the instance's router, which knows workers and not their devices."""
        held = self.masks(assignment)
        lending, holds, remote = self._lending(held), held.any((0, 1)), self.model.remote
        own = holds & ~remote if (holds & ~remote).any() else ~remote

        def by_worker(
            figures: np.ndarray, members: np.ndarray, combine: Callable[[list[float]], float]
        ) -> dict[int, float]:
            listed = defaultdict(list)
            for n, device in enumerate(self.devices):
                if device and members[n]:
                    listed[device.worker].append(float(figures[n]))
            return {worker: combine(each) for worker, each in listed.items()}

        return PaceTarget(
            own_speed=float(self.model.speeds[own].sum()),
            speeds=by_worker(self.model.speeds, holds & remote, sum),
            delays=by_worker(lending.decoding.lags, lending.decoding.borrowers, max),
            fewest_streams=lending.decoding.fewest_streams,
            own_prompt_weight=float(lending.prompts.weights[own].sum()),
            prompt_weights=by_worker(lending.prompts.weights, lending.prompts.borrowers, sum),
            overlaps=lending.prompts.chunks > 1,
        )

    def _lending(self, held: np.ndarray, load: np.ndarray | None = None) -> Lending:
        footprint = self._footprint
        return best_lending(self.model, group_layers(held, footprint.expert_sizes, footprint.work.top_k, load))

    def _member(self, allocation: Allocation, demand: Demand, device: DeviceRef, busy: set[int]) -> Teammate:
        host, home = allocation.hosts[device.worker], self.home
        processor = f"{host.id}/{device.name}" if device.gpu or not host.processor else host.processor
        member = Teammate(host.speed(device.name), device.gpu, processor)
        if home is None:
            return member._replace(link=TYPICAL_LINK)
        if device.worker != home.worker:
            link = link_between(allocation.hosts[home.worker], host)
            return member._replace(
                speed=_times(member.speed, 1 / len(allocation.placements[demand.id])),  # each replica may call it
                link=link or TYPICAL_LINK,
                idle=link is not None and host.measured and host.availability == "up" and host.id not in busy,
            )
        if not device.gpu and home in caching_gpus(allocation, demand):
            # The host is left the experts that the GPU has no copy of. Room for half of them serves about 85%.
            room = min(max(allocation.free[home], 0) / demand.footprint.bytes_of(demand.everything), CACHED_BELOW)
            return member._replace(speed=_times(member.speed, (1 - room) ** -3))
        return member


def _times(speed: DeviceSpeed, factor: float) -> DeviceSpeed:
    return DeviceSpeed(factor * speed.reads, factor * speed.floats, factor * speed.integers)
