"""Replays decoding steps from recordings: CUDA graphs, or lists of native calls.

If the device holds every expert, a step is one segment. Otherwise each MoE layer ends two:

    ... attention, routing, send | the device's own experts | receive, next layer ...

The host looks at the routing of a split layer, and has the other experts computed while the device does its own.
It passes a whole layer without a look. So no recording depends on where the experts are.
"""

from collections.abc import Callable, Sequence
from enum import Enum
from typing import NamedTuple, cast

import numpy as np

from gpud.checkpoint.spec import ModelSpec
from gpud.device.batch import Run
from gpud.device.interface import Array, Gpu
from gpud.device.recording import Pairs, Replay
from gpud.engine.model.inputs import Batches, Inputs
from gpud.engine.model.padding import Padding, longest_bound
from gpud.experts.router import Router
from gpud.experts.store import ResidentLayer
from gpud.experts.tables import AddressTables
from gpud.layers.layer import Experts

Forward = Callable[[Batches, Experts, Array | None], Sequence[Array]]
"""With `Step.real_rows`. It returns arrays that have a row for each row of logits, or for each token."""


class Form(Enum):
    WHOLE = "as one graph"
    SEGMENTS = "in segments"


class _Shape(NamedTuple):
    """All that a recording depends on."""

    form: Form
    sequences: int
    tokens: int
    logit_rows: int
    longest_run: int


class _Stop(NamedTuple):
    """Where the host may take part in an MoE layer."""

    pairs: Pairs
    add: Callable[[np.ndarray], None]


class _Recording(NamedTuple):
    replay: Replay
    outputs: list[Array]
    stops: list[_Stop]
    """By MoE index. Layer n is routed in segment 2n, and its experts are segment 2n + 1."""


class Graphs:
    """One instance's recordings. Each is made when a step first has its shape."""

    def __init__(self, spec: ModelSpec, tables: AddressTables, inputs: Inputs, most_tokens: int) -> None:
        self.forms = set(Form)
        """Those that may be used."""
        self.padding: Padding | None = None
        self._tables, self._inputs, self._device = tables, inputs, tables.device
        self._gpu = cast(Gpu, self._device) if self._device.is_gpu else None
        self._recorder = self._device.recorder()
        self._handover = self._device.handover(most_tokens, spec.hidden, max(spec.top_k, 1))
        self._recordings: dict[_Shape, _Recording] = {}
        """The one that has been unused for longest is first."""
        self._real_rows, self._real_count = self._device.upload(np.zeros(1, np.int32)), 0

    def pad_with(self, padding: Padding | None) -> None:
        self.padding, self._recordings = padding, {}

    def run(
        self, forward: Forward, router: Router, runs: Sequence[Run], meanwhile: Callable[[], object]
    ) -> list[Array] | None:
        """What `forward` gives, which lasts until the next step. None, with nothing done, if the form is not allowed.

        With padding there is a row for each token, whatever the runs ask for.
        """
        tokens = sum(len(run.tokens) for run in runs)
        layers = [
            router.own_layer(self._tables, moe_index, tokens, len(runs)) for moe_index in range(len(self._tables))
        ]
        form = Form.WHOLE if all(layer and layer.whole for layer in layers) else Form.SEGMENTS
        if form not in self.forms:
            return None
        recording = self._prepare(forward, form, runs, tokens)
        if form is Form.SEGMENTS:
            layers.clear()
            meanwhile()
            self._replay_segments(recording, router, tokens, len(runs))
        elif self._gpu:
            recording.replay(0, 1)
            meanwhile()
        else:
            meanwhile()
            recording.replay(0, 1)
        return [self._first_rows(output, tokens) if self.padding else output for output in recording.outputs]

    def _prepare(self, forward: Forward, form: Form, runs: Sequence[Run], tokens: int) -> _Recording:
        """Uploads the step, and finds or makes its recording."""
        if self.padding:
            runs = self.padding.pad(runs)
            if tokens != self._real_count:
                self._device.upload(np.array([tokens], np.int32), into=self._real_rows)
                self._real_count = tokens
        self._inputs.prepare(runs)
        unpack = self._inputs.upload(runs, recorded=True)
        counts = sum(len(run.tokens) for run in runs), sum(run.logit_rows for run in runs)
        shape = _Shape(form, len(runs), *counts, longest_bound(runs))
        recording = self._recordings.pop(shape, None) or self._record(forward, shape, unpack())
        self._recordings[shape] = recording
        if len(self._recordings) > self._device.recordings:
            del self._recordings[next(iter(self._recordings))]
        return recording

    def _record(self, forward: Forward, shape: _Shape, batches: Batches) -> _Recording:
        device, recorder = self._device, self._recorder
        stops: list[_Stop] = []
        batch, window_batch = (batch._replace(longest_run=shape.longest_run) for batch in batches)

        def whole(moe_index: int, x: Array, ids: Array, weights: Array, plus: Array | None) -> Array:
            return device.experts(x, ids, weights, self._tables[moe_index], plus)

        def split(moe_index: int, x: Array, ids: Array, weights: Array, plus: Array | None) -> Array:
            assert moe_index == len(stops)
            table = self._tables[moe_index]
            pairs = self._handover.send(recorder.borrow(x), recorder.borrow(ids), recorder.borrow(weights), table)
            recorder.cut()
            total = device.experts(x, ids, weights, table, plus)
            recorder.cut()
            stops.append(_Stop(pairs, self._handover.receive(recorder.borrow(total), ids, table)))
            return total

        def work() -> list[Array]:
            experts, real_rows = whole if shape.form is Form.WHOLE else split, self._real_rows if self.padding else None
            return [recorder.borrow(output) for output in forward((batch, window_batch), experts, real_rows)]

        outputs, replay = recorder.record(work)
        return _Recording(replay, outputs, stops)

    def _replay_segments(self, recording: _Recording, router: Router, tokens: int, streams: int) -> None:
        replay, done = recording.replay, 0
        # It keeps the experts of the segments that are yet to be launched, and none while other workers are awaited.
        needed: list[ResidentLayer | None] = []
        for moe_index, stop in enumerate(recording.stops):
            needed.append(router.own_layer(self._tables, moe_index, tokens, streams))
            if needed[-1] and needed[-1].whole:
                continue
            own = 2 * moe_index + 1
            replay(done, own)
            done, pairs = own + 1, stop.pairs
            if self.padding:
                pairs = Pairs(pairs.x[:tokens], pairs.ids[:tokens], pairs.weights[:tokens])
            if self._gpu:
                wait_for_routing = self._gpu.mark()
                replay(own, done)
                wait_for_routing()
                rest = router.begin_rest(moe_index, needed[-1], pairs)
            else:
                rest = router.begin_rest(moe_index, needed[-1], pairs)
                replay(own, done)
            needed.clear()
            if rest:
                stop.add(rest.finish())
        replay(done, 2 * len(recording.stops) + 1)

    def _first_rows(self, array: Array, rows: int) -> Array:
        if rows == array.shape[0]:
            return array
        return self._device.split(array, [((rows, *array.shape[1:]), array.dtype)])[0]
