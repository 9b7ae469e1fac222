"""Decides which sequences are in the batch, and how many of their tokens a step computes.

Three things are scarce: slots in the batch, pages of the KV cache, and a step's tokens. Each is shared equally between
callers, and a caller's part between its requests. What one does not use goes to the others, and is taken back by
preemption: a running sequence gives up its slot and its pages, and waits. Its full pages stay cached until they are
needed, so it computes again little more than what was taken.
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from gpud.device.interface import PAGE_TOKENS, Phase
from gpud.engine.caches import Caches
from gpud.engine.chunks import Chunk, first_tokens, overtaking_length, share_prefill
from gpud.engine.model.limits import Limits
from gpud.engine.sequence import Finish, Sequence, SequenceGroup, SequenceStatus, pages_held
from gpud.engine.shares import can_take, divide
from gpud.errors import Busy

MAX_SEQUENCES = 4096
MAX_PROMPT_TOKENS = 2**22
"""These two bound one caller's unfinished requests."""
STALLED_SECONDS = 2.0
"""A request that has been paused for so long is the first to be preempted, for anyone."""
SHARED_SECONDS = 10.0
"""For so long after two callers have met, steps stay short, since either may be back."""
TURN_SECONDS = 2.0
WAIT_PER_TURN = 5
"""A request that does not fit in its share gets a turn after waiting so many times the turn's length."""

Draft = Callable[[dict[Sequence, int], int, bool], dict[Sequence, list[int]]]
"""`Drafter.draft`"""


class _Resource(NamedTuple):
    """Slots or pages, as a sequence that wants some sees them."""

    needed: int
    free: int
    held_by_caller: Callable[[str], int]
    held_by_group: Callable[[SequenceGroup], int]


class BatchScheduler:
    """Owns the status and the pages of every sequence. It knows no thread, tensor or reader."""

    def __init__(self, limits: Limits, clock: Callable[[], float]) -> None:
        self._caches = caches = Caches(limits, clock)
        self.pages, self.states, self.windows = caches.pages, caches.states, caches.windows
        self._limits, self._clock = limits, clock
        self._slots = min(limits.sequences, limits.step_tokens)
        self._groups: dict[str, list[SequenceGroup]] = {}  # unfinished, by caller, oldest first
        self._running: dict[str, list[Sequence]] = {}  # by caller, in the order of admission
        self._preempted: set[SequenceGroup] = set()  # for this step, and so not to be admitted to it
        self._now = clock()
        self._shared_until = self._turn_until = self._next_turn_at = -math.inf
        self._turn: Sequence | None = None
        self._hurried = False

    def groups(self) -> list[SequenceGroup]:
        return [group for groups in self._groups.values() for group in groups]

    def add(self, group: SequenceGroup) -> None:
        if others := self._groups.get(group.caller):
            _check_bounds([*others, group])
        if not self._groups:
            self._now = self._clock()  # nobody has waited since the last step
        cached = {}
        for sequence in group.sequences:
            if sequence.prompt not in cached:
                cached[sequence.prompt] = len(self._caches.resumable_keys(sequence)) * PAGE_TOKENS
            sequence.computed = cached[sequence.prompt]
        group.waiting += group.sequences
        line = self._groups.setdefault(group.caller, [])
        line.insert(0 if group.has_moved else len(line), group)
        self._running.setdefault(group.caller, [])
        if len(self._groups) > 1:
            self._shared_until = self._clock() + SHARED_SECONDS

    def schedule(self) -> list[Chunk]:
        """The next step, with the callers that have least in it first."""
        before, self._now = self._now, self._clock()
        self._preempted.clear()
        self._grow()
        self._give_turn(self._now - before)
        self._admit()
        self._bound_decoding()
        chunks = self._within_logit_rows(self._share_tokens())
        return [Chunk(sequence, self._caches.plan(sequence, size)) for sequence, size in chunks]

    def add_drafts(self, chunks: list[Chunk], draft: Draft) -> None:
        """To the step that was just scheduled, if it only decodes."""
        if not chunks or any(sequence.phase is Phase.PREFILL for sequence, _ in chunks):
            return
        running = list(self._all_running())
        rooms = {sequence: self._caches.draft_room(sequence, running) for sequence, _ in chunks}
        # Beside others, a constrained sequence would get one mask, and so one token, in each of their steps.
        if len(running) > 1:
            rooms |= {sequence: 0 for sequence in rooms if sequence.is_constrained}
        spare = self._limits.decode_tokens - sum(size for _, size in chunks)
        for sequence, drafts in draft(rooms, spare, self.states is not None).items():
            if room := self._caches.draft_room(sequence, running):  # the others' drafts may have taken some
                self._caches.add_drafts(sequence, drafts[:room])

    def advance(self, chunk: Chunk) -> None:
        """The chunk has been computed."""
        self._caches.advance(*chunk)

    def append(self, sequence: Sequence, token: int) -> Finish | None:
        """Returns why that was the last token, if it was."""
        sequence.group.token_at, sequence.group.starved_seconds = self._now, 0.0
        reason = sequence.append(token)
        if sequence.drafts:
            self._caches.check_draft(sequence, token)
        if reason:
            self.finish(sequence)
        return reason

    def finish(self, sequence: Sequence) -> None:
        """At any time, even during a step that it is in: its pages go to nobody before the next `schedule`."""
        group = sequence.group
        if sequence.status is SequenceStatus.FINISHED:
            return
        if sequence.status is SequenceStatus.RUNNING:
            self._release(sequence)
        else:
            group.waiting.remove(sequence)
        sequence.status = SequenceStatus.FINISHED
        if not group.running and not group.waiting:
            self._groups[group.caller].remove(group)
        if not self._groups[group.caller]:
            del self._groups[group.caller], self._running[group.caller]
            if self._groups:
                self._shared_until = self._clock() + SHARED_SECONDS

    # Growth

    def _grow(self) -> None:
        """Give a page to each running sequence that has filled its last."""
        for sequence in [sequence for sequence in self._all_running() if sequence.missing_pages]:
            while sequence.status is SequenceStatus.RUNNING and not self.pages.free:
                self._preempt(self._victim(self._page_resource(sequence), self._preemptible()))
            if sequence.status is SequenceStatus.RUNNING:
                self.pages.grow(sequence.lease, sequence.missing_pages)
        while self.windows and self.windows.spare(self._all_running()) < 0:
            among = self._preemptible()
            self._preempt(self._victim(self._slot_resource(among[0]), among))

    # Turns

    def _give_turn(self, elapsed: float) -> None:
        """Shares alone would starve a request that needs more than its own, so it gets a turn now and then.

        It preempts whoever is in its way, and nobody preempts it. Each of its turns is twice as long as the last, so
        that one outlasts its prefill, and two such requests take ever fewer turns.
        """
        if self._turn and (self._now >= self._turn_until or self._turn.status is not SequenceStatus.RUNNING):
            self._turn = None
        firsts = (next((group for group in groups if not group.paused), None) for groups in self._groups.values())
        starved = [group for group in firsts if group and not group.running]
        for group in starved:
            group.starved_seconds += elapsed
        overdue = [group for group in starved if group.starved_seconds >= WAIT_PER_TURN * _turn_seconds(group)]
        if not overdue or self._now < self._next_turn_at:
            return
        group = max(overdue, key=lambda group: group.starved_seconds)
        self._turn, seconds = group.waiting[0], _turn_seconds(group)
        self._turn_until = self._now + seconds
        self._next_turn_at = self._turn_until + WAIT_PER_TURN * seconds
        group.turns, group.starved_seconds = group.turns + 1, 0.0
        self._place(self._turn)

    # Admission

    def _admit(self) -> None:
        """One sequence at a time, for the caller with the fewest, until no caller has one that can run."""
        callers = [caller for caller, groups in self._groups.items() if any(group.waiting for group in groups)]
        while callers:
            caller = min(callers, key=self._slots_of)
            admitted = self._admit_one(caller)
            if not admitted:
                callers.remove(caller)

    def _admit_one(self, caller: str) -> bool:
        """The oldest of the requests with the fewest sequences goes first. A small one may pass it."""
        line = self._line(caller)
        if not line:
            return False
        first = min(line, key=lambda sequence: len(sequence.group.running))
        if self._place(first):
            return True
        smallest = min(line, key=lambda sequence: (len(sequence.group.running), sequence.length))
        share = (self.pages.free + self.pages.held_by(caller)) // len(self._groups[caller])
        if smallest is first or smallest.missing_pages > share:
            return False
        return self._place(smallest)

    def _line(self, caller: str) -> list[Sequence]:
        """The next sequence of each request, if it would get tokens in this step.

        One that would get none stays out, since by its time the start of its prompt may be in the cache.
        """
        prefilling = [sequence for sequence in self._active(caller) if sequence.phase is Phase.PREFILL]
        backlog = [sequence.uncomputed for sequence in prefilling]
        longest = math.inf if sum(backlog) < self._prompt_tokens() else overtaking_length(min(backlog))
        under_way = {s.prompt for s in prefilling if s.lease.published < s.prompt.shared_pages}
        groups = (group for group in self._groups[caller] if group.waiting and not group.paused)
        nexts = (group.waiting[0] for group in groups if group not in self._preempted)
        return [sequence for sequence in nexts if sequence.uncomputed <= longest and sequence.prompt not in under_way]

    def _place(self, sequence: Sequence) -> bool:
        """Run it, if there is room or it has a right to some. Otherwise nobody is preempted for it."""
        if self._whom_to_preempt(sequence, self._slot_resource(sequence)) is None:
            return False
        self.pages.reuse(sequence.lease, self._caches.resumable_keys(sequence))
        sequence.computed = len(sequence.lease.pages) * PAGE_TOKENS
        for resource_of in (self._page_resource, self._slot_resource):  # freeing pages frees slots as well
            victims = self._whom_to_preempt(sequence, resource_of(sequence))
            while victims and resource_of(sequence).free < resource_of(sequence).needed:
                victim = self._victim(resource_of(sequence), victims)
                victims.remove(victim)
                self._preempt(victim)
            if resource_of(sequence).free < resource_of(sequence).needed:
                self.pages.release(sequence.lease)
                return False
        self._caches.start(sequence)
        sequence.status, sequence.phase = SequenceStatus.RUNNING, Phase.PREFILL
        sequence.group.waiting.remove(sequence)
        sequence.group.running.append(sequence)
        self._running[sequence.group.caller].append(sequence)
        return True

    # Preemption

    def _whom_to_preempt(self, sequence: Sequence, resource: _Resource) -> list[Sequence] | None:
        """Those from whom it may take what it lacks of a resource. None if that would not be enough."""
        group, (needed, free, held_by_caller, held_by_group) = sequence.group, resource
        if needed <= free:
            return []
        if sequence is self._turn:
            return self._preemptible()
        stalled = [other for other in self.groups() if other.running and self._is_stalled(other)]
        if free + sum(map(held_by_group, stalled)) >= needed:
            return [victim for other in stalled for victim in other.running if victim is not self._turn]
        if self._turn:
            return None
        rivals = [caller for caller in self._groups if caller != group.caller]
        if can_take(needed, free, held_by_caller(group.caller), list(map(held_by_caller, rivals))):
            return [victim for caller in rivals for victim in self._running[caller]]
        if sequence.output:
            return None  # it gave way before, and one caller gains nothing from its requests taking turns
        siblings = [other for other in self._groups[group.caller] if other is not group]
        held = [held_by_group(other) if other.running else 0 for other in siblings]
        if can_take(needed, free, held_by_group(group), held):
            return [victim for other in siblings for victim in other.running]
        return None

    def _victim(self, resource: _Resource, among: list[Sequence]) -> Sequence:
        """One that is stalled. Or else, of the caller that holds most, the youngest whose request has above average."""
        stalled = [sequence for sequence in among if self._is_stalled(sequence.group)]
        if stalled:
            return stalled[-1]
        groups = dict.fromkeys(sequence.group for sequence in among)
        caller = max((group.caller for group in groups), key=resource.held_by_caller)
        held = {group: resource.held_by_group(group) for group in self._groups[caller] if group in groups}
        average = sum(held.values()) / len(held)
        youngest = [group for group in held if held[group] >= average][-1]
        return [sequence for sequence in among if sequence.group is youngest][-1]

    def _preempt(self, sequence: Sequence) -> None:
        self._release(sequence)
        sequence.status = SequenceStatus.WAITING
        sequence.group.waiting.appendleft(sequence)
        self._preempted.add(sequence.group)

    def _release(self, sequence: Sequence) -> None:
        self._caches.release(sequence)
        sequence.group.running.remove(sequence)
        self._running[sequence.group.caller].remove(sequence)

    def _slot_resource(self, sequence: Sequence) -> _Resource:
        free = self._slots - sum(map(len, self._running.values()))
        if self.states:
            free = min(free, self.states.room)
        if self.windows:
            free = min(free, self.windows.spare(self._all_running()) // self.windows.need(sequence))
        return _Resource(1, free, self._slots_of, lambda group: len(group.running))

    def _page_resource(self, sequence: Sequence) -> _Resource:
        def held_by_group(group: SequenceGroup) -> int:
            """With the cached pages that the sequence holds while it is being placed."""
            return pages_held({*group.running, sequence} if group is sequence.group else group.running)

        return _Resource(sequence.missing_pages, self.pages.free, self.pages.held_by, held_by_group)

    # A step's tokens

    def _bound_decoding(self) -> None:
        """With a recurrent state, right drafts may be yet to compute. Too many for a decode step go as prompts do."""
        decoding = [sequence for sequence in self._all_running() if sequence.phase is Phase.DECODE]
        if sum(sequence.uncomputed for sequence in decoding) > self._limits.decode_tokens:
            for sequence in decoding:
                sequence.phase = Phase.PREFILL if sequence.uncomputed > 1 else Phase.DECODE

    def _share_tokens(self) -> list[Chunk]:
        """Decoding comes first, so that prompts slow the streams by no more than one step's worth."""
        chunks: dict[str, list[Chunk]] = {}
        prefilling: dict[str, list[Sequence]] = {}
        for caller in self._groups:
            active = self._active(caller)
            chunks[caller] = [Chunk(own, own.uncomputed) for own in active if own.phase is Phase.DECODE]
            if len(chunks[caller]) < len(active):
                prefilling[caller] = [sequence for sequence in active if sequence.phase is Phase.PREFILL]
        decoding = sum(size for own in chunks.values() for _, size in own)
        tokens = min(self._limits.step_tokens - decoding, self._prompt_tokens())
        demands = {caller: sum(sequence.uncomputed for sequence in own) for caller, own in prefilling.items()}
        newcomers = []
        for caller, part in divide(tokens, demands).items():
            if part == demands[caller] and not chunks[caller]:
                newcomers.append(part)
            chunks[caller] += share_prefill(prefilling[caller], part)
        # While a caller waits for its first token, no other gets more of the step than it does. Never twice in a row,
        # or a run of tiny requests could hold everyone back.
        self._hurried = bool(newcomers) and len(chunks) > 1 and not self._hurried
        if self._hurried:
            chunks = {caller: first_tokens(own, max(newcomers)) for caller, own in chunks.items()}
        return [chunk for own in sorted(chunks.values(), key=len) for chunk in own]

    def _within_logit_rows(self, chunks: list[Chunk]) -> list[Chunk]:
        """There is memory for a row of logits for each slot. Prompts that are scored share the rows that are spare."""
        scored = [chunk for chunk in chunks if chunk.sequence.unscored]
        if not scored:
            return chunks
        spare = divide(self._slots - len(chunks), {sequence: size - 1 for sequence, size in scored})
        sizes = dict(chunks)
        for sequence, rows in spare.items():
            sizes[sequence] = min(sizes[sequence], sequence.logits_from - sequence.computed + 1 + rows)
        return [Chunk(sequence, size) for sequence, size in sizes.items()]

    def _prompt_tokens(self) -> int:
        """The most in one step."""
        if len(self._groups) > 1 or self._now < self._shared_until:
            return min(self._limits.shared_prompt_tokens, self._limits.step_tokens)
        return self._limits.step_tokens

    # Views

    def _all_running(self) -> Iterable[Sequence]:
        return (sequence for running in self._running.values() for sequence in running)

    def _preemptible(self) -> list[Sequence]:
        return [sequence for sequence in self._all_running() if sequence is not self._turn]

    def _active(self, caller: str) -> list[Sequence]:
        return [sequence for sequence in self._running[caller] if not sequence.group.paused]

    def _slots_of(self, caller: str) -> int:
        return len(self._running[caller])

    def _is_stalled(self, group: SequenceGroup) -> bool:
        return group.paused and self._now - group.token_at >= STALLED_SECONDS


def _check_bounds(groups: list[SequenceGroup]) -> None:
    advice = "at this instance; try again when some of its requests have finished"
    if sum(len(group.sequences) for group in groups) > MAX_SEQUENCES:
        raise Busy(f"one key may have {MAX_SEQUENCES} choices open {advice}")
    if sum(group.prompt_tokens for group in groups) > MAX_PROMPT_TOKENS:
        raise Busy(f"one key may have {MAX_PROMPT_TOKENS} tokens of prompts open {advice}")


def _turn_seconds(group: SequenceGroup) -> float:
    return TURN_SECONDS * 2.0**group.turns
