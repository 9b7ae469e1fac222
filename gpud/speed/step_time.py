"""How long a step takes on some devices, and what it waits for. L layers of E experts, D members, S typical steps.

A product takes the time to read its weights plus the time to multiply them. In an MoE layer all members compute at
once, and the instance waits for the last answer. A prompt may go in halves, so that the instance computes one's
attention while other workers have the other's experts. Each half then reads the weights.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from gpud.protocol.speeds import DeviceSpeed, LinkSpeed
from gpud.speed.picks import Picks, picks_by_load, typical_picks
from gpud.speed.shares import Loads, decoding_loads, owners_by_token, prompt_loads
from gpud.speed.work import ONE_STREAM, PROMPT, STREAMS, Work, Workload

Cause = Literal["memory", "arithmetic", "link delay", "link rate", "overhead"]
CAUSES: tuple[Cause, ...] = ("memory", "arithmetic", "link delay", "link rate", "overhead")
_MEMORY, _ARITHMETIC, _DELAY, _RATE, _OVERHEAD = range(len(CAUSES))

# gpud's own costs, as measured on the machines of docs/performance.md.
STEP_SECONDS, SEQUENCE_SECONDS, LAYER_SECONDS = 4e-4, 1e-4, 1.5e-5
"""Of scheduling a step, of sampling and sending one sequence's token, and of starting a layer's kernels."""
CPU_SPLIT_SECONDS, GPU_SPLIT_SECONDS = 1e-4, 2e-4
"""What a layer costs an instance beyond that, if another device has a part in it."""
CALL_SECONDS, ANSWER_SECONDS = 1e-4, 3e-5
"""What a call costs its sender, and what it takes beyond an empty round trip."""
DIVIDING_SECONDS = 1.2e-5
"""What it costs to divide one token's experts among their copies, while decoding."""
NUMBER_SECONDS = 2.5e-9
"""What it costs its sender for each number of its tokens, to pack it and to add the answer."""
FLOAT_BYTES, INTEGER_BYTES, FEWEST_INTEGERS = 4, 1.125, 8192
"""Of such a number. A host gets integers for quantised experts, in calls of so many numbers. Answers are floats."""


class Teammate(NamedTuple):
    """A device that may compute experts for an instance. The first of a team is the instance's own."""

    speed: DeviceSpeed
    gpu: bool
    processor: str
    """Members with the same one take turns."""
    link: LinkSpeed | None = None
    """From the instance's worker. None for that worker's own devices."""
    idle: bool = False
    """It may be asked for experts that the instance's worker holds too."""


class Layers(NamedTuple):
    """Some MoE layers that take equally long."""

    held: np.ndarray
    """bool [E, D]"""
    expert_bytes: float
    picks: Picks
    number: int


class PromptPlan(NamedTuple):
    """How a prompt's work is divided."""

    borrowers: np.ndarray
    """bool [D]: those that may compute what the instance's worker holds too."""
    weights: np.ndarray
    """[D]: by which an expert's copies divide its tokens."""
    chunks: int
    """2 if it goes in halves."""


class Estimate(NamedTuple):
    """Of one step."""

    workload: Workload
    waits: np.ndarray
    """[D, CAUSES]: the seconds that it waits for each member, by cause."""

    @property
    def seconds(self) -> float:
        return float(self.waits.sum())

    @property
    def tokens_per_second(self) -> float:
        return self.workload.tokens / self.seconds

    @property
    def bound(self) -> tuple[Cause, int, float]:
        """What takes the longest, the member that has the most of it, and its share of the step."""
        cause = int(self.waits.sum(0).argmax())
        return CAUSES[cause], int(self.waits[:, cause].argmax()), float(self.waits[:, cause].sum()) / self.seconds


def group_layers(held: np.ndarray, sizes: Sequence[int], top_k: int, load: np.ndarray | None = None) -> list[Layers]:
    """From bool held [L, E, D] and the experts' sizes [L]. load [L, E] has the tokens that they have had, if known."""
    if load is not None:
        return [Layers(held[n], size, picks_by_load(load[n], top_k), 1) for n, size in enumerate(sizes)]
    alike: dict[bytes, list[int]] = {}
    for layer, copies in enumerate(held):
        alike.setdefault(np.packbits(copies).tobytes(), []).append(layer)
    return [
        Layers(held[group[0]], np.take(sizes, group).mean(), typical_picks(held.shape[1], top_k), len(group))
        for group in alike.values()
    ]


class StepModel:
    """The steps of one instance with one team, wherever the experts are among its members."""

    def __init__(self, work: Work, members: Sequence[Teammate]) -> None:
        self.work, self.members = work, members
        speeds, links = [member.speed for member in members], [member.link for member in members]
        self._reads = np.array([speed.reads for speed in speeds])
        operations = np.array([speed.integers if work.integer else speed.floats for speed in speeds])
        self._home_operations = operations[0]
        self.pair_seconds = 2 * work.weights_per_byte / operations
        """[D]: the arithmetic of one token, for each byte of an expert."""
        self.speeds = 1 / (1 / self._reads + self.pair_seconds)
        """[D]: the bytes of experts that one token gets through in a second."""
        self.remote = np.array([link is not None for link in links])
        self.delays = np.array([link.delay + ANSWER_SECONDS if link else 0 for link in links])
        """[D]: what a call takes that computes and carries nothing."""
        self._number_seconds = np.array([work.hidden / link.rate if link else 0 for link in links])
        self.token_seconds = 2 * FLOAT_BYTES * self._number_seconds
        """[D]: what each token adds to that."""
        self._takes_integers = np.array([work.integer and not member.gpu for member in members])
        processors = np.array([member.processor for member in members])
        self._rivals = (processors[:, None] == processors).astype(float)
        self.apart = self.remote & (processors != processors[0])
        """bool [D]: the members that compute while the instance's worker does."""
        self._split_seconds = GPU_SPLIT_SECONDS if members[0].gpu else CPU_SPLIT_SECONDS

    def decoding(self, layers: Sequence[Layers], borrowers: np.ndarray, lags: np.ndarray) -> tuple[Estimate, Estimate]:
        """One stream, and several.

        bool borrowers [D] may take experts that the instance's worker holds too. Routers reckon with lags [D].
        """
        one, several = self._dense_waits(ONE_STREAM), self._dense_waits(STREAMS)
        for held, size, picks, number in layers:
            options, ids = self.options(held, borrowers), picks.ids
            owners = owners_by_token(ids, options, size / self.speeds, lags)
            each_alone = -1, 1, ids.shape[-1]
            loads = decoding_loads(ids.reshape(each_alone), owners.reshape(each_alone), *held.shape)
            one += number * _slowest(self._times(loads, size, options))
            several += number * _slowest(self._times(decoding_loads(ids, owners, *held.shape), size, options))
            if options.sum(1).max() > 1:
                one[0, _OVERHEAD] += number * DIVIDING_SECONDS
                several[0, _OVERHEAD] += number * DIVIDING_SECONDS * STREAMS.tokens
        return Estimate(ONE_STREAM, one), Estimate(STREAMS, several)

    def prompt(self, layers: Sequence[Layers], plan: PromptPlan) -> Estimate:
        waits, meanwhile = self._dense_waits(PROMPT), self.hidden_seconds(layers, plan)
        waits[0, _MEMORY] *= plan.chunks
        for group, times in zip(layers, self.prompt_times(layers, plan), strict=True):
            left = np.maximum(1 - meanwhile / np.maximum(times.sum(-1), 1e-12), 0)
            waits += group.number * _slowest(times * left[..., None])
        return Estimate(PROMPT, waits)

    def prompt_times(self, layers: Sequence[Layers], plan: PromptPlan) -> list[np.ndarray]:
        """[S, D, CAUSES] for each group of layers: how long each member takes over one of them."""
        found = []
        for held, size, picks, _ in layers:
            options = self.options(held, plan.borrowers)
            loads = prompt_loads(picks.counts, options, plan.weights, self.work.top_k, plan.chunks)
            found.append(self._times(loads, size, options))
        return found

    def hidden_seconds(self, layers: Sequence[Layers], plan: PromptPlan) -> np.ndarray:
        """[D]: how much of each member's time in a layer passes while the instance computes attention."""
        attention = self._dense_waits(PROMPT).sum() / max(sum(group.number for group in layers), 1)
        seconds: np.ndarray = self.apart * (attention if plan.chunks > 1 else 0.0)
        return seconds

    def options(self, held: np.ndarray, borrowers: np.ndarray) -> np.ndarray:
        """bool [E, D]: the copies that a router may choose from."""
        at_home = held[:, ~self.remote].any(1, keepdims=True)
        options: np.ndarray = held & (borrowers | ~self.remote | ~at_home)
        return options

    def _times(self, loads: Loads, expert_bytes: float, options: np.ndarray) -> np.ndarray:
        """[S, D, CAUSES]: until each member's part of a layer is in hand."""
        called = (loads.pairs > 0) & self.remote
        times = np.empty((*called.shape, len(CAUSES)))
        times[..., _MEMORY] = (loads.experts * expert_bytes / self._reads) @ self._rivals
        times[..., _ARITHMETIC] = (loads.pairs * expert_bytes * self.pair_seconds) @ self._rivals
        times[..., _DELAY] = called * self.delays
        # A call waits for its own tokens to go out, and for all the answers to come in through one port.
        numbers, carrying = loads.tokens * self.work.hidden * called, loads.tokens * self._number_seconds
        sent = np.where(self._takes_integers & (numbers >= FEWEST_INTEGERS), INTEGER_BYTES, FLOAT_BYTES)
        times[..., _RATE] = called * (sent * carrying + FLOAT_BYTES * carrying.sum(1, keepdims=True))
        calling = (called * CALL_SECONDS + numbers * NUMBER_SECONDS).sum(1, keepdims=True)
        times[..., _OVERHEAD] = calling + options[:, 1:].any() * self._split_seconds
        return times

    def _dense_waits(self, workload: Workload) -> np.ndarray:
        """[D, CAUSES], for all of a step but its routed experts."""
        work, (_, tokens, sequences, context) = self.work, workload
        caches = sequences * (context * work.kv_token_bytes + 2 * work.state_bytes)
        products = 2 * (tokens * work.dense_weights + sequences * work.head_weights)
        attention = tokens * context * work.attention_operations
        waits = np.zeros((len(self.members), len(CAUSES)))
        waits[0, _MEMORY] = (work.dense_bytes + caches) / self._reads[0]
        waits[0, _ARITHMETIC] = products / self._home_operations + attention / self.members[0].speed.floats
        waits[0, _OVERHEAD] = STEP_SECONDS + sequences * SEQUENCE_SECONDS + work.layers * LAYER_SECONDS
        return waits


def _slowest(times: np.ndarray) -> np.ndarray:
    """[D, CAUSES] from [S, D, CAUSES]: the mean over the steps of what their slowest member takes."""
    is_slowest = np.eye(times.shape[1])[times.sum(-1).argmax(1)]
    waits: np.ndarray = (times * is_slowest[..., None]).mean(0)
    return waits
