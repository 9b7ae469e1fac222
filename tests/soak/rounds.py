"""What was done to the cluster and when, and which failed requests that explains.

The rule rests on what the soak itself did, and on the placement before it did so. A daemon that gpud merely took for
lost excuses nothing.
"""

import math
import re
from dataclasses import dataclass, field
from typing import NamedTuple

CONTROLLER = "controller"
HEAL_SECONDS = 30


@dataclass
class Outage:
    daemon: str
    kind: str
    began: float
    ended: float = math.inf
    """When the daemon answered again."""


@dataclass
class Round:
    """From one settled cluster to the next."""

    seats: dict[str, str]
    """Each instance's worker, before the round."""
    copies: list[list[str]]
    """Each expert's workers, before the round."""
    outages: list[Outage] = field(default_factory=list)
    settled: float = math.inf


class Failure(NamedTuple):
    entry: str
    began: float
    ended: float
    stage: str
    """`connection` if that broke, `status` for a refusal, `stream` for an error event."""
    message: str
    needs_instance: bool = True


def excuse(failure, rounds):
    """Why this request was allowed to fail, or None."""
    for past in rounds:
        outages = [outage for outage in past.outages if outage.began <= failure.ended and failure.began <= past.settled]
        if outages and (cause := _cause(failure, past, outages)):
            return cause
    return None


def _cause(failure, past, outages):
    struck = {outage.daemon for outage in outages}
    if failure.stage == "connection":
        died = any(o.daemon == failure.entry and o.kind != "freeze" and failure.began <= o.ended for o in outages)
        return "its entry point died" if died else None
    if "has no live copy" in failure.message:
        waited = failure.ended - min(outage.began for outage in outages) >= HEAL_SECONDS
        return "no copy could be placed" if waited and any(struck >= set(names) for names in past.copies) else None
    if not failure.needs_instance:
        return None
    if failure.entry != CONTROLLER:
        serving = {failure.entry}
    elif failure.stage == "stream":
        serving = set(re.findall(r"worker (\w+)", failure.message))
        serving |= {worker for name, worker in past.seats.items() if f"instance {name} " in failure.message}
    else:  # until the first token, the controller must try every replica
        serving = set(past.seats.values())
    return "its instance died" if serving and serving <= struck else None
