"""What shows etcd that a controller lives."""

import contextlib
from collections.abc import Callable

from gpud.control.etcd.client import EtcdFailure
from gpud.control.etcd.log import MEMBERS, Member, SharedLog

LEASE_SECONDS, RENEW_SECONDS = 3, 0.5


class EtcdLease:
    """This process's. Its key among the members, and the leader's key if it holds that, end with it."""

    def __init__(self, shared: SharedLog, member: Member, clock: Callable[[], float]) -> None:
        self._shared, self._member, self._clock = shared, member, clock
        self._held = 0, 0.0
        """Its id, and the time until which etcd cannot have ended it."""

    @property
    def valid(self) -> int:
        """Its id, or 0 if it may have ended."""
        lease, until = self._held
        return lease if self._clock() < until else 0

    def renew(self) -> None:
        etcd, (lease, _), asked_at = self._shared.etcd, self._held, self._clock()
        if not (lease and etcd.keep_alive(lease)):
            self._held, asked_at = (0, 0.0), self._clock()
            lease = etcd.grant(LEASE_SECONDS)
            etcd.transact({}, [self._shared.put(MEMBERS + self._member.boot, self._member, lease)])
        self._held = lease, asked_at + LEASE_SECONDS

    def revoke(self) -> None:
        (lease, _), self._held = self._held, (0, 0.0)
        if lease:
            with contextlib.suppress(EtcdFailure):  # then it expires
                self._shared.etcd.revoke(lease)
