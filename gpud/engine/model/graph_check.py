"""A GPU's graphs prove themselves: before an instance serves, replayed steps must give what plain ones do."""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import cast

import numpy as np

from gpud.checkpoint.spec import ModelSpec
from gpud.device.batch import Run, StateSlots
from gpud.device.interface import Array, Device, Gpu, Phase
from gpud.device.recording import Pairs
from gpud.device.samples import random_mlp
from gpud.engine.model.graphs import Form, Graphs
from gpud.engine.model.limits import Limits
from gpud.errors import describe
from gpud.experts.channel.client import Channel
from gpud.experts.router import Router
from gpud.experts.store import ExpertStore, Resident
from gpud.layers.layer import Pending

log = logging.getLogger(__name__)

TOLERANCE = 1e-3
"""Of a row of logits. Both ways run the same kernels on the same numbers."""
_SEQUENCES = 5
"""Which padding makes six."""

Compute = Callable[[Router, Sequence[Run]], np.ndarray]
"""A step's logits."""


class _MadeUpHost(Router):
    """Stands in for the experts that the GPU lacks, with a sum that depends on all that the host is handed."""

    def __init__(self, store: ExpertStore) -> None:
        super().__init__(0, "", store, Channel(), 0)

    def _begin_on_host(self, moe_index: int, pairs: Pairs) -> Pending:
        shares = np.where(pairs.ids < 0, 0, pairs.weights * (1 + pairs.ids % 3)).sum(1, np.float32, keepdims=True)
        return Pending(lambda: np.where(shares == 0, 0, shares * np.tanh(pairs.x.astype(np.float32))))


def _load(device: Device, expert: np.ndarray) -> Array:
    """Not into a GPU's scratch memory, which would stay taken, outside the budget, after the trial."""
    return device.upload(expert, into=cast(Gpu, device).reserve(expert.nbytes) if device.is_gpu else None)


class GraphCheck:
    """It writes to the first pages and states. One random expert of each layout stands in for all."""

    def __init__(self, spec: ModelSpec, device: Device, limits: Limits, plain: Compute, replayed: Compute) -> None:
        self._spec, self._device, self._plain, self._replayed = spec, device, plain, replayed
        rng = np.random.default_rng(0)
        layouts = dict.fromkeys(spec.expert_layouts)
        self._experts = {layout: Resident(None, _load(device, random_mlp(rng, layout))) for layout in layouts}
        room = (limits.kv_pages, limits.window_pages, limits.state_slots, limits.sequences, limits.decode_tokens)
        self._sequences = min(_SEQUENCES, *filter(None, room))

    def restrict(self, graphs: Graphs) -> None:
        """Turns off what fails, and logs why."""
        faults, padding = self._faults(graphs), graphs.padding
        if faults and padding:
            graphs.pad_with(None)
            faults, with_padding = self._faults(graphs), faults
            for form in with_padding.keys() - faults.keys():
                self._log(f"padded steps {form.value}", with_padding[form], "records each batch size apart")
            if faults.keys() == with_padding.keys():  # so it was not the padding
                graphs.pad_with(padding)
        for form, fault in faults.items():
            graphs.forms.remove(form)
            self._log(f"steps {form.value}", fault, "launches their kernels one by one, which is slower")

    def _faults(self, graphs: Graphs) -> dict[Form, str]:
        forms = [form for form in Form if form in graphs.forms and (form is Form.WHOLE or self._spec.moe_layers)]
        faults = {form: self._fault(graphs, form) for form in forms}
        return {form: fault for form, fault in faults.items() if fault}

    def _fault(self, graphs: Graphs, form: Form) -> str:
        """Empty if there is none. Each recording is used twice, with other tokens and other experts."""
        for turn in range(2):
            router, runs = _MadeUpHost(self._store(form, turn)), list(self._runs(turn))
            expected = self._plain(router, graphs.padding.pad(runs) if graphs.padding else runs)[: len(runs)]
            try:
                found = self._replayed(router, runs)
            except Exception as error:
                return describe(error)
            worst = (np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()
            if not worst <= TOLERANCE:
                return f"logits are {worst:.1%} off" if np.isfinite(worst) else "logits are not finite"
        return ""

    def _store(self, form: Form, turn: int) -> ExpertStore:
        """In segments, every other expert. The second time they are the others, and the first layer is whole."""
        store, each = ExpertStore(self._spec), self._spec.experts
        for number in range(self._spec.expert_count):
            if form is Form.WHOLE or number % 2 == turn or (turn and number < each < self._spec.expert_count):
                store.add(self._device, number, self._experts[self._spec.expert_layouts[number // each]])
        return store

    def _runs(self, turn: int) -> Iterator[Run]:
        for n in range(self._sequences):
            token = (1 + n + turn * _SEQUENCES) % self._spec.vocab
            yield Run([token], 0, np.array([n], np.int32), Phase.DECODE, state=StateSlots(n, n))

    def _log(self, what: str, fault: str, instead: str) -> None:
        log.warning("%s failed a trial of %s: %s. This instance %s", self._device.name, what, fault, instead)
