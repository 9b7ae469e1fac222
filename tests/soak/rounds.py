"""What was done to the cluster and when, and which failed requests that explains.

The rule rests on what the soak itself did. A daemon that gpud merely took for lost excuses nothing.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

CONTROLLERS = ("c1", "c2")
HEAL_SECONDS = 30
ANSWER_LOST = "the change was made, but its answer was lost with the controller that led"


@dataclass
class Outage:
    daemon: str
    kind: str
    began: float
    ended: float = math.inf
    """When the daemon answered again."""


class Failure(NamedTuple):
    entry: str
    began: float
    ended: float
    message: str


def excuse(failure, outages):
    """Why this request was allowed to fail, or None. Only a connection to a daemon that was killed or frozen may."""
    for outage in outages:
        if outage.kind == "stop" or failure.ended < outage.began or failure.began > outage.ended:
            continue
        if failure.entry == outage.daemon:
            return "their entrance was struck"
        if outage.daemon in CONTROLLERS and failure.message == ANSWER_LOST:
            return "the leader was struck between its commit and its answer to the standby"
    return None
