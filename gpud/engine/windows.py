"""Who has which page of the sliding layers' cache. A sequence holds only the pages that its window reaches.

A page that it has left behind stays cached under the same key as in the other layers' cache. A sequence can go on from
wherever a whole window is still there. Pages are soon forgotten unless they are of a window that ends:

- at the end of a prompt, where a chat goes on if the template rewrites the answer;
- where a prompt parts from an earlier one, such as after a system prompt;
- where a sequence stopped, from which it goes on after preemption, and a chat that keeps the answer.
"""

from collections.abc import Callable, Iterable

from gpud.device.interface import PAGE_TOKENS
from gpud.engine.pages import Pages
from gpud.engine.sequence import Sequence
from gpud.engine.states import REWRITTEN_TOKENS
from gpud.layers.layer import window_reach


class Windows:
    """The allocator of those pages. Sequences run only while `spare` is not negative, so no step lacks any."""

    def __init__(self, count: int, window: int, step_tokens: int, idle: float, clock: Callable[[], float]) -> None:
        self.pages = Pages(count, idle, clock)
        self._reach = window_reach(window)
        self._for_sequences = count - step_tokens // PAGE_TOKENS

    def need(self, sequence: Sequence) -> int:
        """The most that it holds, beside the whole pages that a step fills. Its window may start and end inside one."""
        return min(len(sequence.lease.pages) + sequence.missing_pages, self._reach + 2)

    def spare(self, running: Iterable[Sequence]) -> int:
        return self._for_sequences - sum(map(self.need, running))

    def resumable(self, keys: list[bytes]) -> list[bytes]:
        """The keys of a sequence's first pages, up to the last that ends a whole window."""
        end = len(keys)
        for number in reversed(range(len(keys))):
            if number < end - self._reach:
                break
            if not self.pages.find([keys[number]]):
                end = number
        return keys[:end]

    def start(self, sequence: Sequence, shared_pages: int) -> None:
        """From the window that its computed tokens left. Earlier sequences have left `shared_pages` of its pages."""
        lease, pages, prompt = sequence.window, sequence.computed // PAGE_TOKENS, len(sequence.prompt.tokens)
        lease.first = max(pages - self._reach, 0)
        self.pages.reuse(lease.held, sequence.page_keys(lease.first, pages))
        lease.milestones = {pages, shared_pages, (prompt - REWRITTEN_TOKENS) // PAGE_TOKENS, prompt // PAGE_TOKENS}

    def plan(self, sequence: Sequence, size: int) -> int:
        """Give it the pages for its next `size` tokens. Returns how many to compute: all."""
        lease, end = sequence.window, -(-(sequence.computed + size) // PAGE_TOKENS)
        self.pages.grow(lease.held, end - lease.first - len(lease.held.pages))
        return size

    def advance(self, sequence: Sequence) -> None:
        """More of its tokens have been computed."""
        lease = sequence.window
        published = lease.first + lease.held.published
        self.pages.publish(lease.held, sequence.page_keys(published, sequence.computed // PAGE_TOKENS))
        # It keeps the window that ends with its last full page, which is where it would go on after a stop.
        while lease.first < sequence.computed // PAGE_TOKENS - self._reach:
            is_wanted = any(end - self._reach <= lease.first < end for end in lease.milestones)
            self.pages.release_first(lease.held, forget_soon=not is_wanted)
            lease.first += 1

    def release(self, sequence: Sequence) -> None:
        self.pages.release(sequence.window.held)
