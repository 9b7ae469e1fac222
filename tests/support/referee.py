"""What must hold at each step of a simulation, and once it has come to rest."""

from gpud.control.decide import views
from gpud.protocol.expert_set import NONE, ExpertSet
from gpud.tokens import relay_token
from tests.support.machine import expert_sizes


def _wanted(target):
    return {(part.id, device): experts for part in target.models for device, experts in part.experts.items()}


def _has_directory(machine, directory, world):
    """However many updates were lost or late, it has the controller's, with tokens of its own."""
    tokens = {worker.id: relay_token(worker.secret, machine.id) for worker in world.workers.values()}
    models = {name: entry.with_tokens(tokens) for name, entry in directory.models.items()}
    held = machine.directory
    return (held.models, held.awaited, held.members.workers) == (models, directory.awaited, world.workers.keys())


class Referee:
    def __init__(self, storm):
        self.position = 0
        """In the event log."""
        self._writes = 0
        self._storm, self._replayed, self._newest, self._ran, self._live = storm, {}, {}, set(), {}

    def check_step(self):
        storm, world = self._storm, self._storm.state.world()
        self._check_last_copies(world)
        self._ran |= {n for m in storm.machines.values() for n, (_, state) in m.started.items() if state == "running"}
        assert storm.motor.active.keys() <= self._ran, "an instance that never ran was announced"
        if not storm.cannot_store:
            storm.check_plan()
            self._check_events(world)

    def read_events_anew(self):
        """For another controller's database."""
        self._writes = None

    def complaint(self):
        """Why this is no state to rest in."""
        storm, world = self._storm, self._storm.state.world()
        for row in storm.store.workers:
            if (state := storm.worker(row.name).state) not in ("ready", "maintenance"):
                return f"worker {row.name} is {state}"
            if world.health[row.id].status != storm.machines[row.name].status():
                return f"the controller is wrong about what worker {row.name} holds"
            if not _has_directory(storm.machines[row.name], storm.directory(), world):
                return f"worker {row.name} has a wrong directory"
        if any(row.removed for row in [*storm.store.models, *storm.store.instances]):
            return "something that was removed is still there"
        instances = storm.instances()
        for row in storm.store.models:
            if world.loaded(row.id) != world.assignments[row.id]:
                return f"{row.name} has {world.loaded(row.id)} loaded, and {world.assignments[row.id]} assigned"
            states = [instance.state for instance in instances if instance.model == row.name]
            if name := self._with_room(row, "pending" in states):
                return f"worker {name} has room for what {row.name} lacks"
            if row.id in storm.state.shortfalls:
                if not set(states) <= {"running", "paused", "pending"}:
                    return f"{row.name}'s instances are {states}"
            elif states != ["running"] * row.wanted_instances:
                return f"{row.name} wants {row.wanted_instances} instances, and they are {states}"
            elif (model := storm.model(row.name)).state not in ("ready", "degraded", "stopped"):
                return f"{row.name} is {model.state}: {model.state_message}"
            elif name := self._without_route(row):
                return f"worker {name} has no route to some of {row.name}'s experts"
        told = {
            state: {i.id for i in instances if (i.model, i.state) == ("m", state)} for state in ("running", "paused")
        }
        if storm.motor.active.keys() != told["running"] or not storm.motor.paused.keys() <= told["paused"]:
            return f"the coordinator has {[*storm.motor.active]} and {[*storm.motor.paused]} paused, not {told}"
        return None

    def _with_room(self, row, unplaced):
        """Judged from the machines alone, and only where it is plain: one device has the room, as things are."""
        storm, (footprint, *_) = self._storm, row.sizing
        copies = storm.copies(row.name)
        sizes = expert_sizes(row.pinned.fingerprint) if copies else []
        short = ExpertSet.of(n for n, count in enumerate(copies) if count < row.expert_copies)
        need = sum(size for size, count in zip(sizes, copies, strict=True) if not count)
        if unplaced:
            need += footprint.fixed_bytes + (row.kv_cache_bytes or 256 * footprint.kv_token_bytes)
        for worker in storm.store.workers if row.replicas else ():
            machine = storm.machines[worker.name]
            free = max(machine.free(device) for device in machine.budgets if device not in machine.broken)
            welcome = not worker.maintenance and row.worker_selector.items() <= worker.labels.items()
            if welcome and (free >= need if need else any(sizes[n] <= free for n in short - machine.has(row.id))):
                return worker.name
        return None

    def _without_route(self, row):
        held = {machine.id: machine.has(row.id) for machine in self._storm.machines.values()}
        for machine in self._storm.machines.values():
            for part in (part for part in machine.target.models if part.id == row.id and part.instances):
                reached = ExpertSet.union(experts & held[other] for other, experts in part.routes.items())
                if len(reached | held[machine.id]) < row.pinned.footprint.experts:
                    return machine.name
        return None

    def _check_last_copies(self, world):
        """A live copy, one that is loaded and routed to, is told to go only while another stays."""
        storm, kept, live, dropped = self._storm, {}, {}, {}
        for row in world.workers.values():
            machine, health = storm.machines[row.name], world.health[row.id]
            target = storm.targets.current.get(row.id, machine.target)
            wanted, received = _wanted(target), _wanted(machine.target)
            if machine.boot == row.boot:
                held = {key: experts & received.get(key, NONE) for key, experts in machine.held.items()}
            else:  # a crash that the controller cannot know of yet
                held = {(h.model, h.device): h.loaded for h in health.status.holdings} if health.status else {}
            for key, experts in held.items():
                model, staying = key[0], experts & wanted.get(key, NONE)
                kept[model] = kept.get(model, NONE) | staying
                was_live = self._live.get((row.boot, key), NONE) & experts
                dropped[model] = dropped.get(model, NONE) | was_live - staying
                if world.alive(row.id) and health.status:
                    routed = storm.targets.routes.get(model, {}).get(row.id, NONE)
                    live[row.boot, key] = staying & routed & world.loaded(model).get((row.id, key[1]), NONE)
                else:
                    live[row.boot, key] = was_live & staying
        # A model that is scaled to 0 has no live copies, also on a worker that cannot be told until it is scaled up.
        stopped = {model.id for model in world.models.values() if not model.replicas}
        self._live = {(boot, key): experts for (boot, key), experts in live.items() if key[0] not in stopped}
        for model in (model for model in world.models.values() if model.replicas):
            gone = dropped.get(model.id, NONE) - kept.get(model.id, NONE)
            assert not gone, f"the last live copy of {model.name}'s experts {list(gone)} is dropped"

    def _check_events(self, world):
        store, notes = self._storm.store, self._storm.state.notes()
        written, self._writes = store.db.conn.total_changes != self._writes, store.db.conn.total_changes
        for event in store.events.after(self.position, 10_000) if written else ():
            self.position, (kind, verb) = event.id, event.type.split(".")
            record = kind, event.subject
            assert (record in self._replayed) == (verb != "created"), f"{event} is out of order"
            if verb == "created":
                assert event.subject > self._newest.get(kind, 0), f"the {kind} id {event.subject} is used again"
                self._newest[kind], self._replayed[record] = event.subject, None
            elif verb == "state":
                assert self._replayed[record] != event.state, f"{event} tells of no change"
                self._replayed[record] = event.state
            elif verb == "deleted":
                del self._replayed[record]
        shown = {("cluster", row.id): views.cluster(world, row).state for row in store.clusters}
        shown |= {("worker", row.id): views.worker_state(world, row)[0] for row in store.workers}
        shown |= {("model", row.id): views.model(world, notes, row).state for row in store.models.listed()}
        shown |= {("instance", row.id): views.instance_state(world, notes, row)[0] for row in store.instances.listed()}
        unknown = [record for record, state in shown.items() if state == "unknown"]
        assert not unknown or world.unheard(world.workers), f"every worker has reported, but {unknown} are unknown"
        assert "unknown" not in self._replayed.values(), "an event tells of what is not known"
        shown |= {record: self._replayed[record] for record in unknown}
        assert self._replayed == shown, f"the events give {self._replayed}, and the API {shown}"
