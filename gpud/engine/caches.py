"""All that sequences keep between steps: KV pages, and beside those, recurrent states and sliding layers' pages."""

from collections import deque
from collections.abc import Callable, Collection

from gpud.device.interface import PAGE_TOKENS
from gpud.engine.model.limits import Limits
from gpud.engine.pages import Pages
from gpud.engine.sequence import Sequence
from gpud.engine.states import States
from gpud.engine.windows import Windows

MOST_DRAFTS = PAGE_TOKENS - 1
"""For one sequence in one step. They need at most one more page."""


class Caches:
    """Keeps the three allocators in step. Whether there is room for a sequence is the scheduler's to see to.

    A draft's keys and values are written past the computed tokens, where nothing finds them. They count once the draft
    has proved right, and are otherwise overwritten.
    """

    def __init__(self, limits: Limits, clock: Callable[[], float]) -> None:
        self.pages = Pages(limits.kv_pages, limits.idle_pages, clock)
        self.states = States(limits.state_slots, limits.idle_states, clock) if limits.state_slots else None
        self.windows = None
        if limits.window_pages:
            self.windows = Windows(
                limits.window_pages, limits.window, limits.step_tokens, limits.idle_window_pages, clock
            )
        self._keepers = [keeper for keeper in (self.states, self.windows) if keeper]
        """Of what a sequence has beside its pages, and needs in order to go on from one of them."""

    def resumable_keys(self, sequence: Sequence) -> list[bytes]:
        """Of the pages that it need not compute."""
        keys = sequence.reusable_keys()
        cached = keys[: len(self.pages.find(keys))]
        while True:
            resumable = min((keeper.resumable(cached) for keeper in self._keepers), key=len, default=cached)
            if len(resumable) == len(cached):
                return cached
            cached = resumable

    def start(self, sequence: Sequence) -> None:
        """It holds its cached pages already, and there is room for the rest."""
        for keeper in self._keepers:
            keeper.start(sequence, len(self.pages.find(sequence.reusable_keys())))
        self.pages.grow(sequence.lease, sequence.missing_pages)

    def plan(self, sequence: Sequence, size: int) -> int:
        """Prepare for its next `size` tokens. Returns how many of them one step can take."""
        for keeper in self._keepers:
            size = keeper.plan(sequence, size)
        return size

    def advance(self, sequence: Sequence, size: int) -> None:
        """So many more of its tokens have been computed."""
        self._advance_pages(sequence, size)
        if self.states:
            self.states.advance(sequence, size)

    def release(self, sequence: Sequence) -> None:
        sequence.drafts.clear()
        self.pages.release(sequence.lease)
        for keeper in self._keepers:
            keeper.release(sequence)

    def draft_room(self, sequence: Sequence, running: Collection[Sequence]) -> int:
        """How many drafts may follow its planned tokens. They take no page that a running sequence may need next."""
        room = min(MOST_DRAFTS, sequence.max_length - sequence.length - 1)
        if self.states:
            room = min(room, self.states.draft_room(sequence))
        in_its_pages = len(sequence.lease.pages) * PAGE_TOKENS - sequence.length
        if room <= in_its_pages:
            return room
        free = min(self.pages.free, self.windows.spare(running)) if self.windows else self.pages.free
        return room if free >= len(running) else in_its_pages

    def add_drafts(self, sequence: Sequence, drafts: list[int]) -> None:
        """No more than there is room for."""
        sequence.drafts = deque(drafts)
        self.pages.grow(sequence.lease, sequence.missing_pages)
        if self.windows:
            self.windows.plan(sequence, sequence.uncomputed + len(drafts))
        if self.states:
            self.states.plan_drafts(sequence)

    def check_draft(self, sequence: Sequence, token: int) -> None:
        """Its first draft counts as computed if it is the token that has just come. If not, all its drafts go."""
        is_right = sequence.drafts.popleft() == token
        if not is_right:
            sequence.drafts.clear()
        if self.states and not sequence.drafts:
            self.states.end_drafts(sequence, is_right)
        # A recurrent state is known only from before the drafts and from after all of them.
        if is_right and not (self.states and sequence.drafts):
            self._advance_pages(sequence, sequence.uncomputed)

    def _advance_pages(self, sequence: Sequence, size: int) -> None:
        sequence.computed += size
        full = sequence.computed // PAGE_TOKENS
        if full > sequence.lease.published:
            self.pages.publish(sequence.lease, sequence.page_keys(sequence.lease.published, full))
        if self.windows:
            self.windows.advance(sequence)
