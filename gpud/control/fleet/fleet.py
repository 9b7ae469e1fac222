"""The controller's side of the workers: enrolment, the exchange, and watching over their health."""

import logging
import secrets
from collections.abc import Iterable, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor

import msgspec

from gpud.control.decide.liveness import WorkerHealth
from gpud.control.decide.rows import WorkerRow, wall_time
from gpud.control.fleet.directory_feed import DirectoryFeed
from gpud.control.fleet.targets import Targets, peer_of
from gpud.control.state import ClusterState
from gpud.control.traffic import ExpertTraffic
from gpud.errors import Conflict, Forbidden, Gone, Invalid, Unauthorized
from gpud.experts.channel import messages
from gpud.experts.channel.client import Channel
from gpud.loop import Loop
from gpud.protocol.wire import Admission, Enrolment, Peer, Reply, Report, WorkerInfo
from gpud.tokens import new_token, token_hash

log = logging.getLogger(__name__)

PEERS_AT_ONCE = 64


class Fleet:
    def __init__(
        self,
        state: ClusterState,
        targets: Targets,
        traffic: ExpertTraffic,
        channel: Channel,
        callers: Executor | None = None,
    ) -> None:
        self._state, self._targets, self._traffic, self._channel = state, targets, traffic, channel
        self.heartbeats, self.prober = Loop("heartbeats", self.check_heartbeats, 0), Loop("prober", self.probe, 0)
        self.pace()
        self.directories = DirectoryFeed()
        # A frozen peer takes a second to give up on, which must not hold up the others.
        self._callers = callers or ThreadPoolExecutor(8, "fleet")
        self._credentials = {worker.credential_hash: worker.id for worker in state.store.workers}
        self._probing: set[int] = set()
        self._nudging: set[int] = set()

    def pace(self) -> None:
        """Follow the settings' heartbeat."""
        for loop, row in ((self.heartbeats, 0.25), (self.prober, 0.5)):
            loop.interval = row * self._state.settings.heartbeat_seconds
            loop.wake()

    def worker_of(self, credential: str) -> WorkerRow | None:
        return self._state.store.workers.by_id.get(self._credentials.get(token_hash(credential), 0))

    def check_assigned(self, credential: str, model: int) -> None:
        """A worker may read only the checkpoints of the models that it has a part in."""
        with self._state.lock:
            worker = self.worker_of(credential)
            target = self._targets.current.get(worker.id) if worker else None
        if not target or all(assigned.id != model for assigned in target.models):
            raise Forbidden(f"the model with id {model} is not assigned to this worker")

    def enrol(self, enrolment: Enrolment) -> Admission:
        state, info = self._state, enrolment.introduction
        identity, credential = token_hash(enrolment.identity), new_token()
        with state.lock:
            known = next((worker for worker in state.store.workers if worker.identity_hash == identity), None)
        if known:
            self._refuse_clone(known, enrolment.boot)
        with state.store.transaction():
            self._refuse_dismissed(enrolment.boot)
            self._check(info, known)
            if known and known.id in state.store.workers.by_id:
                worker = state.store.workers.change(known, credential_hash=token_hash(credential))
                self._credentials.pop(known.credential_hash, None)
            else:
                row = WorkerRow(
                    name=info.name,
                    identity_hash=identity,
                    credential_hash=token_hash(credential),
                    secret=secrets.token_bytes(32),
                    boot=enrolment.boot,
                    info=info,
                    cluster=info.cluster,
                    labels=info.labels,
                    proxy_mode=info.proxy_mode,
                )
                worker = state.store.workers.add(row)
                state.liveness.beat(worker.id, state.clock())
                log.info("worker %s joins from %s", worker.name, info.address)
            self._credentials[worker.credential_hash] = worker.id
        return Admission(credential=credential)

    def exchange(self, credential: str, report: Report) -> Reply:
        state = self._state
        if (worker := self.worker_of(credential)) and report.introduction:
            self._refuse_clone(worker, report.boot)
        if report.goodbye:
            return self._take_report(credential, report)
        if not state.store.lock_unless_etcd_is_slow():
            return self._note_beat(worker, report)
        try:
            return self._take_report(credential, report)
        finally:
            state.lock.release()

    def _note_beat(self, worker: WorkerRow | None, report: Report) -> Reply:
        """Without the lock. The rest of the report counts as lost, so its sender is later asked for it again."""
        liveness = self._state.liveness
        if worker and worker.boot == report.boot and (health := liveness.health.get(worker.id)):
            health.beat_at = self._state.clock()
        return Reply(interval=liveness.interval)

    def _take_report(self, credential: str, report: Report) -> Reply:
        state = self._state
        with state.lock:
            if (worker := self.worker_of(credential)) is None:
                self._refuse_dismissed(report.boot)
                raise Unauthorized("this credential belongs to no worker")
            if report.introduction:
                worker = self._update_info(worker, report.boot, report.introduction)
            health, now = state.liveness.health[worker.id], state.clock()
            if report.boot != worker.boot or not (report.goodbye or _is_next(report, health)):
                return Reply(interval=state.liveness.interval, resend=True)
            if health.said_goodbye:  # which overtook this report
                return Reply(interval=state.liveness.interval)
            changed = state.liveness.beat(worker.id, now)
            if changed:
                log.info("worker %s is back", worker.name)
            changed |= report.status not in (None, health.status) or report.target_version != health.target_version
            changed |= state.liveness.note_suspects(worker.id, report.suspects, now)
            changed |= report.stopping != health.stopping
            health.stopping = report.stopping
            health.status, health.target_version = report.status or health.status, report.target_version
            health.serial, health.heartbeat_at = report.serial, wall_time()
            for model, counts in report.tokens.items():
                self._traffic.count(state.store.models.by_id.get(model), counts)
            if report.goodbye:
                log.info("worker %s has stopped", worker.name)
                state.liveness.leave(worker.id, now)
            if changed or report.goodbye:
                state.on_change()
            self.suspect(report.suspects + report.unanswered)
            target = self._targets.current.get(worker.id)
            fresh = target if target and target.version != report.target_version else None
            directory = self.directories.update_for(worker.id, report.directory_version)
            return Reply(interval=health.interval, target=fresh, directory=directory)

    def suspect(self, workers: Iterable[int]) -> None:
        """A router's or an entrance's report and one failed probe confirm a loss."""
        for worker in workers:
            if (health := self._state.liveness.health.get(worker)) and health.state == "ready":
                health.probe_at = 0
                self.prober.wake()

    def check_heartbeats(self) -> None:
        state = self._state
        with state.lock:
            for number in state.liveness.check(state.clock()):
                if worker := state.store.workers.by_id.get(number):
                    log.warning("worker %s is not_ready: %s", worker.name, state.liveness.health[number].cause)
                state.on_change()

    def nudge(self, workers: Iterable[int]) -> None:
        """Ask workers to sync at once. If this fails, their next heartbeat does as well."""
        with self._state.lock:
            health, rows = self._state.liveness.health, self._state.store.workers.by_id
            due = [n for n in workers if n not in self._nudging and n in rows and health[n].state == "ready"]
            self._nudging.update(due)
            for peers in self._batches(due):
                self._callers.submit(self._nudge, peers)

    def call_roll(self) -> None:
        """After taking over from another leader: has all report at once, and finds those that died with that one."""
        with self._state.lock:
            for peers in self._batches(list(self._state.store.workers.by_id)):
                self._callers.submit(self._call_roll, peers)

    def _call_roll(self, peers: list[Peer]) -> None:
        answers = self._channel.ask(peers, messages.call("nudge"))
        self._note_probes({peer: answer for peer, answer in answers.items() if answer.closed})

    def stop(self) -> None:
        self._callers.shutdown(wait=False, cancel_futures=True)

    def _nudge(self, peers: list[Peer]) -> None:
        self._nudging.difference_update(peer.id for peer in peers)
        self._channel.ask(peers, messages.call("nudge"))

    def probe(self) -> None:
        state = self._state
        with state.lock:
            now = state.clock()
            due = [
                worker
                for worker, health in state.liveness.health.items()
                if health.state != "not_ready" and health.probe_at <= now
                if health.target_version  # before its first target, a worker admits nobody
                if worker not in self._probing and worker in state.store.workers.by_id
            ]
            self._probing.update(due)
            for peers in self._batches(due):
                self._callers.submit(self._ping, peers)

    def _ping(self, peers: list[Peer]) -> None:
        try:
            self._note_probes(self._channel.ask(peers, messages.call("ping")))
        finally:
            self._probing.difference_update(peer.id for peer in peers)

    def _note_probes(self, answers: Mapping[Peer, messages.ExpertReply]) -> None:
        state = self._state
        with state.lock:
            for peer, answer in answers.items():
                worker = state.store.workers.by_id.get(peer.id)
                if worker is None or worker.boot != peer.boot:
                    continue
                has_changed = state.liveness.probed(peer.id, answer.error, state.clock(), answer.closed)
                if has_changed:
                    if answer.error:
                        log.warning("worker %s is unreachable: %s", peer.name, answer.error)
                    else:
                        log.info("worker %s is reachable again", peer.name)
                    state.on_change()

    def _batches(self, workers: list[int]) -> list[list[Peer]]:
        peers = [self._peer(self._state.store.workers.by_id[worker]) for worker in workers]
        return [peers[start : start + PEERS_AT_ONCE] for start in range(0, len(peers), PEERS_AT_ONCE)]

    def _peer(self, worker: WorkerRow) -> Peer:
        return peer_of(worker, messages.CONTROLLER, self._state.settings.guarded)

    def _refuse_dismissed(self, boot: str) -> None:
        if boot in self._state.store.dismissals.by_name:
            raise Gone("this worker was deleted; restart it to join again")

    def _refuse_clone(self, worker: WorkerRow, boot: str) -> None:
        """A restarted worker and a clone look alike, but for the first process, which still answers."""
        if boot != worker.boot:
            (answer,) = self._channel.ask([self._peer(worker)], messages.call("ping")).values()
            if not answer.error:
                raise Conflict(
                    f"worker {worker.name} at {worker.info.address} has the same identity, so this data folder "
                    "is a clone of its own; give each worker its own, empty data folder"
                )

    def _check(self, info: WorkerInfo, known: WorkerRow | None) -> None:
        store = self._state.store
        if (other := store.workers.by_name.get(info.name)) and not (known and known.id == other.id):
            raise Conflict(
                f"the name {other.name!r} is taken by the worker at {other.info.address}; "
                "choose another with --name, or delete that worker"
            )
        moves = not known or info.cluster != known.info.cluster
        if moves and info.cluster not in store.clusters.by_name:
            raise Invalid(f"there is no cluster named {info.cluster!r}; create it first")

    def _update_info(self, worker: WorkerRow, boot: str, info: WorkerInfo) -> WorkerRow:
        state, before = self._state, worker.info
        self._check(info, worker)
        # Devices are remembered by UUID, so that a GPU that has fallen off the bus shows as failed.
        names, uuids = ({getattr(d, key) for d in info.devices} for key in ("name", "uuid"))
        gone = [
            msgspec.structs.replace(
                device,
                name=device.name if device.name not in names else f"cuda:{900 + n}",
                failure=f"GPU {device.uuid} is missing from this worker",
            )
            for n, device in enumerate(before.devices)
            if device.uuid and device.uuid not in uuids and not info.chosen_devices
        ]
        info = msgspec.structs.replace(info, devices=info.devices + gone)
        # What was set through the API stands, until the worker's own setting changes.
        settings = {key: getattr(info, key) for key in ("cluster", "labels", "proxy_mode")}
        settings = {key: value for key, value in settings.items() if value != getattr(before, key)}
        with state.store.transaction():
            changed = state.store.workers.change(worker, name=info.name, boot=boot, info=info, **settings)
        if boot != worker.boot:
            now = state.clock()
            state.liveness.health[worker.id] = WorkerHealth(now, now)
            self._targets.current.pop(worker.id, None)
            log.info("worker %s has started", changed.name)
        return changed


def _is_next(report: Report, health: WorkerHealth) -> bool:
    """One that timed out may still arrive, after later ones. One without a status needs the very report before it."""
    if report.status is None:
        return health.status is not None and 0 <= report.serial - health.serial <= 1
    return report.serial >= health.serial
