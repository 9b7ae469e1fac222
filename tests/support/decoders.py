"""A decoder without a daemon, whose experts can be moved between its device and a stand-in for other workers."""

import contextlib

import numpy as np

from gpud.checkpoint.manifest import read_manifest
from gpud.device import open_device
from gpud.device.interface import CpuOptions
from gpud.engine.model.decoder import Decoder
from gpud.engine.model.limits import Limits
from gpud.experts.channel.client import Channel
from gpud.experts.router import Router
from gpud.experts.store import ExpertStore, Resident
from gpud.layers.layer import Pending
from gpud.protocol.expert_set import ExpertSet

LIMITS = Limits(512, 24, 512, 8, state_slots=8)


class WithPeers(Router):
    """What the device lacks is computed by the CPU from a store of its own, as late as possible."""

    def __init__(self, store, elsewhere):
        super().__init__(1, "", store, Channel(), 1)
        self.events, self.while_waiting, self.overlaps = [], lambda moe_index: None, False
        self._elsewhere = elsewhere

    def calls_peers(self, device, tokens):
        return self.overlaps

    def _begin_on_host(self, moe_index, pairs):
        def finish():
            self.events.append(("finish", moe_index))
            self.while_waiting(moe_index)
            total = np.zeros(pairs.x.shape, np.float32)
            self._elsewhere.compute(moe_index, pairs.x.astype(np.float32), *pairs[1:]).add_to(total)
            return total

        self.events.append(("begin", moe_index))
        return Pending(finish, lambda: self.events.append(("abandon", moe_index)))


class Model:
    def __init__(self, device, folder, file="", limits=LIMITS):
        self.device, self._folder, self._manifest = device, folder, read_manifest(folder, file)
        self.spec = self._manifest.spec
        self.all = range(self.spec.expert_count)
        self.store, elsewhere = ExpertStore(self.spec), ExpertStore(self.spec)
        self._load(elsewhere, open_device("cpu", CpuOptions(2)), self.all)
        self.router = WithPeers(self.store, elsewhere)
        self.decoder = Decoder(self._manifest, self._locate, device, self.router, limits)

    def hold(self, numbers):
        """The device's experts, from now on."""
        self.store.keep_only({self.device.name: ExpertSet.of(numbers)})
        held = set(self.store.loaded().get(self.device.name, ()))
        self._load(self.store, self.device, [number for number in numbers if number not in held])

    def logits(self, runs):
        return np.array([logits.row for logits in self.decoder.step(runs)])

    def plain_logits(self, runs):
        """Without a recording."""
        graphs = self.decoder._graphs
        forms, graphs.forms = graphs.forms, set()
        try:
            return self.logits(runs)
        finally:
            graphs.forms = forms

    def _locate(self, name):
        return contextlib.nullcontext(self._manifest.weight(name).under(self._folder))

    def _load(self, store, device, numbers):
        for number in numbers:
            store.add(
                device, number, Resident(None, device.load(self._manifest.layout.experts[number].under(self._folder)))
            )
