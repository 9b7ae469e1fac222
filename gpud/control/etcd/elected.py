"""A controller that is one of several."""

import contextlib
import logging
import time
from collections.abc import Callable
from typing import Any, cast

from prometheus_client.core import Metric
from werkzeug.local import LocalProxy

from gpud.certificates import RENEW_SECONDS
from gpud.checkpoint.extent import Extent
from gpud.config import Settings
from gpud.control.controller import Controller
from gpud.control.coordinators.motor import Motor
from gpud.control.etcd.client import Etcd
from gpud.control.etcd.election import Election
from gpud.control.etcd.leader_link import LeaderLink
from gpud.control.etcd.lending import borrow, lend
from gpud.control.etcd.membership import Membership
from gpud.control.etcd.term import Term
from gpud.dialer import Dialer
from gpud.errors import AlreadyExists, GpudError
from gpud.loop import Loop
from gpud.metrics import MetricFamily
from gpud.protocol import wire
from gpud.protocol.usage import REPORT_PATH, UsageReply, UsageReport

log = logging.getLogger(__name__)

HANDOVER_SECONDS = 2.0


class ElectedController:
    """Builds a new `Controller` for each term that it wins, so that taking over is no different from starting.

    In between, the last one is kept with its threads stopped. It holds a copy of the leader's directory.
    """

    def __init__(self, settings: Settings, url: str) -> None:
        """Other machines reach it at `url`."""
        for coordinator in settings.all_coordinators:
            Motor.of(coordinator)  # so that a key that cannot be read shows now, and not once it leads
        self._settings, self._membership = settings, Membership(settings, Etcd(settings))
        self.election = Election(self._membership, self, url, time.monotonic)
        self._current = Controller(settings, self._membership.replica.current_copy().db)
        self._previous: Controller | None = None
        self.link = LeaderLink(self.election, lambda: self._current)
        self.controller = cast(Controller, _CurrentController(lambda: self._current, self.link.refresh))
        certificate = Loop("standby-certificate", lambda: self._current.authority.renew(), RENEW_SECONDS)
        self._own_loops = [*self.election.loops, self.link.loop, certificate]

    @property
    def leads(self) -> bool:
        return self.election.term is not None

    def all_loops(self) -> list[Loop]:
        return self._own_loops + (self._current.all_loops() if self.leads else [])

    def start(self) -> None:
        if self._membership.has_reached_etcd:  # so that its own worker finds a leader at once
            self.election.renew_lease()
            self.election.step()
            self.link.refresh()
        for loop in self._own_loops:
            loop.start()
        if not self.leads and (leader := self.election.leader):
            log.info("this controller is a standby; the one at %s leads", leader.controllers[0])

    def reload(self, settings: Settings) -> None:
        if self.leads:
            self._current.reload(settings)
        self._settings = settings

    def hand_over(self) -> None:
        """Lets another lead while this daemon finishes its requests."""
        election, deadline = self.election, time.monotonic() + HANDOVER_SECONDS
        election.resign()
        while (self.leads or not election.leader) and election.others and not election.outage:
            if time.monotonic() > deadline:
                return
            time.sleep(0.02)

    def stop(self) -> None:
        """The election goes on until `close`, as the last requests and their usage still need a leader."""

    def close(self) -> None:
        self.link.loop.stop(0)
        if self.leads:
            with contextlib.suppress(GpudError):  # the daemons keep what is not stored, and report it again
                self._current.usage.store()
        self.election.stop()

    def report_usage(self, report: UsageReport) -> UsageReply:
        if self.leads:
            return self._current.usage.report(report)
        return wire.decode(self.link.post(REPORT_PATH, report, 1.5), UsageReply)

    def lend(self, model: int, extent: Extent) -> Extent:
        return lend(self._membership.replica.path, model, extent)

    def metrics(self) -> list[Metric]:
        return [
            MetricFamily("gpud_controller_leader", "1 while this controller leads").add(self.leads),
            MetricFamily("gpud_etcd_up", "1 while this controller can use etcd").add(not self.election.outage),
        ]

    def lead(self, term: Term) -> None:
        controller = Controller(self._settings, replication=term)
        controller.borrow = lambda model, extent: borrow(self.link, self.election.others, model, extent)
        controller.leadership = lambda: self.election.leadership_in(term)
        try:
            controller.start()
        except BaseException:
            term.is_over = True
            controller.retire()
            controller.close()
            raise
        if self._previous:  # the last one may still have requests that read it
            self._previous.close()
        self._previous, self._current = self._current, controller

    def announce(self) -> None:
        self._current.fleet.call_roll()

    def step_down(self) -> None:
        self._current.retire()

    def ensure(self, source: str) -> None:
        """Deploys a source, unless some model has it already."""
        if not (missing := self._current.catalog.missing(source)):
            return
        self.link.wait_for_leader()
        with contextlib.suppress(AlreadyExists):  # another controller was started with it too
            if self.leads:
                self._current.catalog.ensure(source)
            else:
                self.link.post("/api/v1/models", {"source": missing}, 600)


class _CurrentController:
    """Stands for whichever `Controller` is the present one. So do its parts, which the routes hold on to."""

    _VALUES = ("directory", "credentials", "settings", "is_deciding")

    def __init__(self, current: Callable[[], Controller], refresh_directory: Callable[[], None]) -> None:
        self._current, self.refresh_directory = current, refresh_directory
        self.dialer = Dialer(lambda: current().authority.for_calls())  # one for all terms, as it keeps connections

    def __getattr__(self, name: str) -> Any:
        if name in self._VALUES:
            return getattr(self._current(), name)
        return LocalProxy(lambda: getattr(self._current(), name))
