"""Who has which slot of recurrent state. Some states are saved, for the next sequence with the same start.

A state cannot be cut back as a KV cache can, so a sequence goes on only from a place where one was saved. Those are
ends of pages, and a saved state has its page's key. They are:

- near the end of each prompt, where a chat goes on if the template rewrites the answer;
- where a prompt parts from an earlier one, such as after a system prompt;
- the last that a sequence has passed, from which it goes on after preemption, and a chat that keeps the answer.

A step with drafts saves the state from before them. If one is wrong, the sequence goes on from there, and its next step
computes the right ones again. A step saves only once, so drafts stop short of a page's end.
"""

from collections.abc import Callable

from gpud.device.batch import StateSlots
from gpud.device.interface import PAGE_TOKENS
from gpud.engine.pages import Pages
from gpud.engine.sequence import Sequence

REWRITTEN_TOKENS = 16
"""So many of a prompt's last tokens open the answer, and the next turn may spell them otherwise."""
BRANCH_PAGES = 2
"""A prompt that shares so many more pages with earlier ones than it found a state for saves one where they part."""


class States:
    """The allocator of recurrent states. Slots are held, cached and forgotten just as pages are."""

    def __init__(self, count: int, idle: float, clock: Callable[[], float]) -> None:
        self.slots = Pages(count, idle, clock)

    @property
    def room(self) -> int:
        """For how many more sequences. One slot is left, for the saved state that the last of them starts from."""
        return max(self.slots.free - 1, 0)

    def resumable(self, keys: list[bytes]) -> list[bytes]:
        """The keys of a sequence's first pages, up to the last that has a saved state."""
        end = next((n for n in range(len(keys), 0, -1) if self.slots.find([keys[n - 1]])), 0)
        return keys[:end]

    def start(self, sequence: Sequence, shared_pages: int) -> None:
        """From the state that its computed tokens left. Earlier sequences have left `shared_pages` of its pages."""
        lease, pages = sequence.state, sequence.computed // PAGE_TOKENS
        self.slots.reuse(lease.source, sequence.page_keys(pages - 1, pages) if pages else [])
        self.slots.grow(lease.own, 1)
        milestones = {(len(sequence.prompt.tokens) - REWRITTEN_TOKENS) // PAGE_TOKENS}
        if shared_pages >= pages + BRANCH_PAGES:
            milestones.add(shared_pages)
        lease.milestones = sorted(page * PAGE_TOKENS for page in milestones if page > pages)

    def plan(self, sequence: Sequence, size: int) -> int:
        """Choose the slots for its next `size` tokens. Returns how many to compute, since a step saves only once."""
        lease, start = sequence.state, sequence.computed
        passed = [milestone for milestone in lease.milestones if milestone <= start + size]
        end = passed[0] if len(passed) > 1 else start + size
        place = passed[0] if passed else end - end % PAGE_TOKENS
        lease.slots = StateSlots((lease.source.pages or lease.own.pages)[0], lease.own.pages[0])
        if place > start and self.slots.free and not self.slots.find([_key(sequence, place)]):
            if lease.passing and not passed:
                self.slots.forget(lease.source.caller, lease.passing)
            self.slots.grow(lease.saving, 1)
            lease.slots = lease.slots._replace(saved=lease.saving.pages[0], saved_after=place - start)
            lease.passing = None if passed else _key(sequence, place)
        return end - start

    def advance(self, sequence: Sequence, size: int) -> None:
        """Its last `size` tokens have been computed as planned."""
        lease = sequence.state
        lease.milestones = [milestone for milestone in lease.milestones if milestone > sequence.computed]
        if lease.source.pages:
            self.slots.release(lease.source)
        if not lease.saving.pages:
            return
        place = sequence.computed - size + lease.slots.saved_after
        if place % PAGE_TOKENS == 0:
            self.slots.publish(lease.saving, [_key(sequence, place)])
        if sequence.drafts:
            lease.source, lease.saving = lease.saving, lease.source
        else:
            self.slots.release(lease.saving)

    def draft_room(self, sequence: Sequence) -> int:
        has_slot = sequence.state.saving.pages or self.room
        return PAGE_TOKENS - 1 - sequence.length % PAGE_TOKENS if has_slot else 0

    def plan_drafts(self, sequence: Sequence) -> None:
        """After `plan`, which has chosen the same place to save at if that is a page's end."""
        lease = sequence.state
        if not lease.saving.pages:
            self.slots.grow(lease.saving, 1)
        lease.slots = lease.slots._replace(saved=lease.saving.pages[0], saved_after=sequence.uncomputed)

    def end_drafts(self, sequence: Sequence, all_were_right: bool) -> None:
        """Its own slot has the state after them, and its source the one before."""
        lease = sequence.state
        if not all_were_right:
            if lease.source.published:
                return  # others may start from it too, so it is only read
            lease.own, lease.source = lease.source, lease.own
        self.slots.release(lease.source)

    def release(self, sequence: Sequence) -> None:
        for slot in (sequence.state.source, sequence.state.saving, sequence.state.own):
            self.slots.release(slot)


def _key(sequence: Sequence, tokens: int) -> bytes:
    """Of the state after so many of its tokens."""
    return sequence.page_keys(tokens // PAGE_TOKENS - 1, tokens // PAGE_TOKENS)[0]
