"""How much memory a model's experts and instances take."""

from bisect import bisect_right
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from msgspec import Struct

from gpud.checkpoint.external.checkpoint import ExternalCheckpoint
from gpud.checkpoint.layout import MtpMemory
from gpud.checkpoint.manifest import Manifest
from gpud.device.interface import LOGIT_ROWS, PAGE_TOKENS
from gpud.errors import Invalid
from gpud.layers.layer import WINDOW_SHARE, Sliding, State
from gpud.protocol.expert_set import NONE, ExpertSet
from gpud.sizes import format_size
from gpud.speed.work import Work, work_of

SMALLEST_CONTEXT = 256
USEFUL_CONTEXT = 4096
"""An automatic context gives way to spare copies and later models down to this, and to first copies below it."""
SIZEABLE_BYTES = 32 * 2**20
"""A token that reads less is done in about a millisecond anywhere. Nothing is measured or spread for such a model."""


class Footprint(Struct, frozen=True, dict=True):
    """A model's sizes in memory: all that placement knows of its checkpoint. It may have no experts."""

    expert_layers: tuple[int, ...]
    layer_experts: int
    expert_sizes: tuple[int, ...]
    """The bytes of one expert, for each of `expert_layers`."""
    fixed_bytes: int
    """An instance's dense weights and logits."""
    step_token_bytes: int
    kv_token_bytes: int
    max_context: int
    state_bytes: int = 0
    """One sequence's recurrent state."""
    sliding: Sliding = Sliding()
    work: Work = Work()
    mtp: MtpMemory | None = None

    @property
    def experts(self) -> int:
        return len(self.expert_layers) * self.layer_experts

    @cached_property
    def routed_bytes(self) -> int:
        """Of the experts that one token passes through."""
        return self.work.top_k * sum(self.expert_sizes)

    @property
    def is_sizeable(self) -> bool:
        return self.work.dense_bytes + self.routed_bytes >= SIZEABLE_BYTES

    @property
    def is_worth_spreading(self) -> bool:
        return self.routed_bytes >= SIZEABLE_BYTES

    def cache_bytes(self, kv_pages: int) -> int:
        return self.sliding.cache_bytes(kv_pages, self.kv_token_bytes)

    def cache_pages(self, size: int) -> int:
        """The most that fit in so many bytes."""
        whole = size // (PAGE_TOKENS * self.kv_token_bytes)
        more = range(whole + 1, WINDOW_SHARE * (whole + 1) if self.sliding.window else 0)
        return whole + bisect_right(more, size, key=self.cache_bytes)

    @cached_property
    def largest_expert(self) -> int:
        return max(self.expert_sizes, default=0)

    @cached_property
    def smallest_expert(self) -> int:
        return min(self.expert_sizes, default=0)

    def bytes_of(self, experts: ExpertSet) -> int:
        if self.smallest_expert == self.largest_expert:
            return len(experts) * self.largest_expert
        return sum(size * len(experts & members) for size, members in self._by_size.items())

    def largest_of(self, experts: ExpertSet) -> int:
        return max((size for size, members in self._by_size.items() if experts & members), default=0)

    def take(self, experts: ExpertSet, budget: int) -> ExpertSet:
        """Those that fit in so many bytes. The lowest numbers go first, which keeps a layer's experts together."""
        taken = NONE
        for size, members in self._runs:
            if budget < self.smallest_expert:
                break
            part = (experts & members).first(budget // size)
            taken |= part
            budget -= len(part) * size
        return taken

    def take_at_least(self, experts: ExpertSet, size: int) -> ExpertSet:
        """Those that make up so many bytes, with less than one expert over. All, if they are too few."""
        return self.take(experts, size + self.largest_expert - 1) if size > 0 else NONE

    @cached_property
    def _runs(self) -> list[tuple[int, ExpertSet]]:
        """Each stretch of layers with one size, and its experts."""
        runs, start = [], 0
        for size, layers in groupby(self.expert_sizes):
            end = start + len(list(layers)) * self.layer_experts
            runs.append((size, ExpertSet.below(end) - ExpertSet.below(start)))
            start = end
        return runs

    @cached_property
    def _by_size(self) -> dict[int, ExpertSet]:
        by_size: dict[int, ExpertSet] = {}
        for size, members in self._runs:
            by_size[size] = by_size.get(size, NONE) | members
        return by_size


class InstanceMemory(NamedTuple):
    """An instance's memory."""

    context: int
    kv_pages: int
    step_tokens: int
    claim_bytes: int
    mtp: bool = False
    """Whether that has room for the multi-token head."""


class Sizing(NamedTuple):
    """A model's footprint, and what its user asked of its instances."""

    footprint: Footprint
    max_context: int | None = None
    kv_cache_bytes: int | None = None
    drafts: bool = True

    def check(self) -> None:
        limit = self.footprint.max_context
        if self.max_context and self.max_context > limit:
            raise Invalid(f"max_context is {self.max_context}, but the model's own limit is {limit} tokens")
        needed = self.footprint.cache_bytes(-(-(self.max_context or 1) // PAGE_TOKENS))
        if self.kv_cache_bytes is not None and self.kv_cache_bytes < needed:
            purpose = "max_context" if self.max_context else "one page"
            raise Invalid(f"kv_cache_bytes is too small: {purpose} needs {needed} bytes ({format_size(needed)})")

    def instance_memory(self, device: str, context: int, mtp: bool = False) -> InstanceMemory:
        """`context` counts only where the user set neither limit."""
        sizes = self.footprint
        pages = sizes.cache_pages(self.kv_cache_bytes) if self.kv_cache_bytes else 0
        context = self.max_context or min(pages * PAGE_TOKENS or context, sizes.max_context)
        pages = pages or -(-context // PAGE_TOKENS)
        step = min(512 if device == "cpu" else 2048, pages * PAGE_TOKENS)
        claim = sizes.fixed_bytes + step * sizes.step_token_bytes + sizes.cache_bytes(pages)
        claim += State(sizes.kv_token_bytes, sizes.state_bytes).slots(pages) * sizes.state_bytes
        # On a GPU, steps are padded, into a page of their own. An outside engine takes no memory for our steps.
        padding_pages = 1 if device != "cpu" and sizes.step_token_bytes else 0
        claim += padding_pages * PAGE_TOKENS * sizes.kv_token_bytes
        if mtp and sizes.mtp:
            claim += sizes.mtp.total(pages + padding_pages, step)
            return InstanceMemory(context, pages, step, claim, mtp=True)
        return InstanceMemory(context, pages, step, claim)

    def largest(self, device: str, size: float) -> InstanceMemory:
        """Within `size` bytes if that can be, and else the smallest.

        A multi-token head is taken only if it leaves a useful context, so no model fails to fit for its sake.
        """
        mtp = self.drafts and self.instance_memory(device, USEFUL_CONTEXT, mtp=True).claim_bytes <= size
        contexts = range(SMALLEST_CONTEXT, self.footprint.max_context + PAGE_TOKENS, PAGE_TOKENS)
        fitting = bisect_right(
            contexts, size, key=lambda context: self.instance_memory(device, context, mtp).claim_bytes
        )
        return self.instance_memory(device, contexts[fitting - 1] if fitting else SMALLEST_CONTEXT, mtp)


def measure(manifest: Manifest) -> Footprint:
    spec, model = manifest.spec, manifest.spec.architecture
    state = model.state(spec.activation_dtype) if model else State(token_bytes=1)
    return Footprint(
        expert_layers=spec.moe_layers,
        layer_experts=spec.experts,
        expert_sizes=tuple(layout.size for layout in spec.expert_layouts),
        fixed_bytes=manifest.dense_bytes + LOGIT_ROWS * 4 * spec.vocab if model else 0,
        step_token_bytes=model.step_token_bytes() if model else 0,
        kv_token_bytes=state.token_bytes,
        max_context=spec.max_context,
        state_bytes=state.sequence_bytes,
        sliding=model.sliding(spec.activation_dtype) if model else Sliding(),
        work=work_of(manifest),
        mtp=manifest.layout.mtp.memory if manifest.layout.mtp else None,
    )


def measure_external(checkpoint: ExternalCheckpoint) -> Footprint:
    """Each instance has all of the weights to itself, so the pool has no experts to place."""
    return Footprint(
        expert_layers=(),
        layer_experts=0,
        expert_sizes=(),
        fixed_bytes=checkpoint.weight_bytes,
        step_token_bytes=0,
        kv_token_bytes=checkpoint.kv_token_bytes,
        max_context=checkpoint.max_context,
    )
