"""Which controller leads. etcd decides that; each controller only asks, and acts on the answer."""

import contextlib
import logging
import secrets
from collections.abc import Callable
from typing import Protocol

from gpud.control.etcd.cipher import Undecryptable
from gpud.control.etcd.client import PATIENCE, EtcdFailure, LeaseEnded, Stored
from gpud.control.etcd.lease import LEASE_SECONDS, RENEW_SECONDS, EtcdLease
from gpud.control.etcd.log import Member, Sighted, look, next_head
from gpud.control.etcd.membership import Membership
from gpud.control.etcd.replica import image_of, read_head
from gpud.control.etcd.term import Term
from gpud.errors import Conflict, GpudError, NotLeader, OutcomeUnknown, Unavailable, describe
from gpud.loop import Loop
from gpud.protocol.leadership import Leadership

log = logging.getLogger(__name__)

LOOK_SECONDS = 0.2
"""A leader that dies is replaced after the lease, up to half a second for etcd to notice, and one look."""
MOST_ENTRIES, MOST_BYTES = 5000, 2**24
"""In the log. Past either, or past the size of the snapshot if that is more, the leader writes a new snapshot."""


class Candidate(Protocol):
    def lead(self, term: Term) -> None:
        """The database is up to date, and must from now on be written through `term`."""

    def announce(self) -> None:
        """It has taken over from another, and takes requests now. This is not called when the whole pool starts."""

    def step_down(self) -> None:
        """Once this returns, the database is no longer written."""


class Election:
    """Keeps a standby's database up to date, and makes it the leader when there is none.

    A leader that loses touch with etcd stays in office until it hears of a successor. It can store nothing meanwhile,
    but goes on telling the workers their routes, and answers what only reads.
    """

    def __init__(self, membership: Membership, candidate: Candidate, url: str, clock: Callable[[], float]) -> None:
        self._membership, self._candidate, self._clock = membership, candidate, clock
        self._shared, self._replica = membership.log, membership.replica
        self.member = Member(url, secrets.token_hex(8))
        self.lease = EtcdLease(self._shared, self.member, clock)
        self.term: Term | None = None
        """While this controller leads."""
        self.leader: Leadership | None = None
        """The latest that is known, which may be this controller. None while nobody leads."""
        self.others: list[str] = []
        """The URLs of the other controllers, as last seen."""
        self.outage = ""
        """Why etcd is of no use at present."""
        self._lease_failure = ""
        self._is_welcome = membership.has_reached_etcd
        """Whether etcd was last seen to hold this pool. Nothing is written to one that does not."""
        self._resigned, self._has_followed, self._unfit_until = False, False, 0.0
        self.loop = Loop("election", self.step, LOOK_SECONDS)
        renewer = Loop("etcd-lease", self.renew_lease, RENEW_SECONDS)
        self.loops = [self.loop, renewer, Loop("etcd-snapshots", self.shorten_log, 5.0)]

    def leadership(self) -> Leadership | None:
        """This controller's, if it leads."""
        term = self.term
        return self.leadership_in(term) if term else None

    def leadership_in(self, term: Term) -> Leadership:
        urls = self.member.url, *self.others
        return Leadership(founding=term.head.founding, term=term.number, controllers=urls, confirmed=term.is_confirmed)

    def hear(self, claim: Leadership) -> None:
        """Of another controller, from that one itself."""
        is_news = self.leader.is_older_than(claim) if self.leader else bool(self.outage)
        if is_news:
            self.leader = claim
            self.loop.wake()

    def renew_lease(self) -> None:
        if not self._is_welcome:
            return
        had_none = not self.lease.valid
        try:
            with contextlib.suppress(LeaseEnded):  # before it was used, so the next turn takes another
                self.lease.renew()
            self._lease_failure = ""
        except EtcdFailure as error:
            self._lease_failure = str(error)
        if had_none:
            self.loop.wake()

    def step(self) -> None:
        try:
            self._act_on(look(self._shared.etcd, 1.0 if self.outage else PATIENCE))
        except GpudError as error:
            self._is_welcome &= not isinstance(error, Conflict)
            self._note_outage(str(error))
            own = self.leadership()
            if own and self.leader and own.is_older_than(self.leader):
                self._step_down(f"the one at {self.leader.controllers[0]} does")
        else:
            self._is_welcome = True
            self._note_outage("" if self.lease.valid else self._lease_failure)

    def resign(self) -> None:
        """For good, so that another takes over at once. The last controller goes on leading."""
        self._resigned = True
        self.loop.wake()

    def stop(self) -> None:
        self._resigned = True
        for loop in self.loops:
            loop.stop(0.5)
        if self.term and self.loop.stop(0):
            self._step_down("it is stopping")
        self.lease.revoke()

    def has_made(self, request: str) -> bool:
        """Whether a request that was passed on to an earlier leader has changed something. Only the leader may ask."""
        if (term := self.term) is None:
            raise NotLeader("this controller no longer leads")
        try:
            return self._shared.has_request(request, term.head)
        except EtcdFailure as error:
            raise OutcomeUnknown(f"the change may or may not have been made, since {error}") from None

    def shorten_log(self) -> None:
        term = self.term
        if term is None or term.in_doubt or self.outage:
            return
        with contextlib.suppress(Unavailable):  # the election tells of an outage
            last = self._shared.snapshot()
            entries = term.head.position - last.head.position
            if entries >= MOST_ENTRIES or term.logged_bytes >= max(MOST_BYTES, last.size):
                self.write_snapshot(term)

    def write_snapshot(self, term: Term) -> None:
        logged_bytes = term.logged_bytes
        with contextlib.closing(self._replica.copy()) as copy:
            head, image = read_head(copy), copy.serialize()
        assert head
        self._shared.shorten(term.number, head, image)
        term.logged_bytes -= logged_bytes

    def _act_on(self, seen: Sighted) -> None:
        self._membership.check(seen)
        assert seen.head and seen.keyring
        term = self.term
        holder = self._shared.read(seen.leader, Member) if seen.leader else None
        self.others = sorted(self._urls_of(seen.members) - {self.member.url})
        if seen.leader and holder and holder != self.member:
            self.leader = Leadership(founding=seen.head.founding, term=seen.leader.revision, controllers=(holder.url,))
            self._has_followed |= holder.url != self.member.url
            if self.term:
                self._step_down(f"the one at {holder.url} does")
        elif not self.term:
            self.leader = None
        has_new_tokens = self._membership.share_tokens(seen.keyring)
        if self.term and has_new_tokens:
            self._step_down("the tokens have changed")
        if self.term and self._resigned and self.others:
            self._step_down("it is stopping")
        if self.term:
            self._stay_in_office(self.term, seen)
        if self.term:
            return
        if term and term.head.position > seen.head.position:  # it committed between the look and stepping down
            self._act_on(look(self._shared.etcd))
        else:
            self._follow(seen, is_vacant=holder in (None, self.member), is_mine=holder == self.member)

    def _urls_of(self, members: list[Stored]) -> set[str]:
        urls = set()
        for stored in members:
            with contextlib.suppress(Undecryptable):  # of a pool that was here before, until it notices
                urls.add(self._shared.read(stored, Member).url)
        return urls

    def _stay_in_office(self, term: Term, seen: Sighted) -> None:
        if seen.leader and seen.leader.revision == term.number and not term.in_doubt:
            return
        if term.disk_failed:
            self._unfit_until = self._clock() + LEASE_SECONDS
            self._step_down("its database cannot be written")
        elif seen.head != term.head:
            self._step_down("etcd has a change that it lacks")
        elif lease := self.lease.valid:
            number = self._shared.claim(seen, self.member, lease)
            if number:
                term.renew(number, lease)
                self.leader = self.leadership()

    def _follow(self, seen: Sighted, is_vacant: bool, is_mine: bool) -> None:
        assert seen.head
        try:
            self._membership.follower.catch_up(seen.head)
            may_lead = not self._resigned and self._clock() >= self._unfit_until
            if is_vacant and may_lead and self._replica.head() == seen.head and (lease := self.lease.valid):
                is_mine = False
                self._take_office(seen, lease)
        finally:
            if is_mine and seen.leader:
                self._shared.release(seen.leader.revision)

    def _take_office(self, seen: Sighted, lease: int) -> None:
        assert seen.head
        head, must_migrate = seen.head, self._replica.is_outdated()
        number = self._shared.claim(seen, self.member, lease)
        if number is None:
            return
        try:
            if must_migrate:
                head = next_head(head)
                with contextlib.closing(self._replica.current_copy()) as store:
                    image = image_of(store.db.conn, head)
                log.info("the database is migrated, and kept as %s", self._replica.keep_aside())
                self._shared.start_over(number, seen.head, head, image)
                self._replica.install(image)
            term = Term(self._shared, head, self.lease, self.loop.wake)
            term.renew(number, lease)
            self._candidate.lead(term)
        except Exception as error:
            self._unfit_until = self._clock() + LEASE_SECONDS  # and the next step lets another have the office
            log.error("this controller cannot lead: %s", describe(error), exc_info=not isinstance(error, GpudError))
            return
        self.term = term
        self.leader = self.leadership()
        if self._has_followed:
            self._candidate.announce()
        log.info("this controller leads, in term %d", number)

    def _step_down(self, cause: str) -> None:
        term, self.term = self.term, None
        assert term
        term.is_over = True
        if self.leader and self.leader.controllers[0] == self.member.url:
            self.leader = None
        self._candidate.step_down()
        log.info("this controller no longer leads, as %s", cause)

    def _note_outage(self, cause: str) -> None:
        if cause and not self.outage:
            log.error("%s", cause)
        elif self.outage and not cause:
            log.info("etcd serves again")
        self.outage = cause
        if term := self.term:
            term.outage = cause
