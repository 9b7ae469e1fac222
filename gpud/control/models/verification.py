"""`verify`: compares a layer's weights, on the controller's disk and in the workers' memory, with their hashes."""

import hashlib
from collections.abc import Iterable
from typing import NamedTuple

from gpud.control.decide.rows import ModelRow
from gpud.control.models.checkpoints import Checkpoints, changed_on_disk
from gpud.control.models.hashes import Hashes
from gpud.errors import BadCheckpoint


class ResidentCopy(NamedTuple):
    expert: int
    """Its index in the layer."""
    place: str
    sha256: str
    """Of its bytes in memory."""


class Verifier:
    def __init__(self, checkpoints: Checkpoints, hashes: Hashes) -> None:
        self._checkpoints, self._hashes = checkpoints, hashes

    def faults(self, model: ModelRow, moe_index: int, copies: Iterable[ResidentCopy]) -> list[str]:
        """The dense weights are checked along with the first layer of experts."""
        manifest = self._checkpoints.manifest(model)
        layer, count = manifest.spec.moe_layers[moe_index], manifest.spec.experts
        experts = [f"expert.{moe_index * count + index}" for index in range(count)]
        titles = {name: f"layer {layer}, expert {index}" for index, name in enumerate(experts)}
        on_disk = {name: self._fault_on_disk(model, name, title) for name, title in titles.items()}

        dense = self.dense_faults(model) if moe_index == 0 else []
        faults = list(dict.fromkeys([*filter(None, on_disk.values()), *dense]))
        for copy in copies:
            name = experts[copy.expert]
            if on_disk[name] and not self._hashes.is_recorded(model.id, name):
                continue  # there is nothing to compare with, and the fault says why
            if copy.sha256 == self._hashes.digest(model.id, name):
                continue
            # A load may have laid the bytes out anew. Only a sound file can show what that gives.
            if on_disk[name]:
                faults.append(f"{titles[name]} on {copy.place} does not have the recorded hash")
            elif copy.sha256 != hashlib.sha256(manifest.weight(name).under(model.path).read().data).hexdigest():
                faults.append(f"{titles[name]} on {copy.place} differs from the checkpoint")
        return faults

    def dense_faults(self, model: ModelRow) -> list[str]:
        names = self._checkpoints.manifest(model).layout.dense
        faults = (self._fault_on_disk(model, name, f"the weight {name}") for name in names)
        return list(dict.fromkeys(filter(None, faults)))

    def _fault_on_disk(self, model: ModelRow, name: str, title: str) -> str:
        try:
            extent, recorded = self._hashes.weight(model.id, name)
            if extent.sha256() != recorded:
                raise changed_on_disk(model, f"{title} does not have the recorded hash")
        except (BadCheckpoint, OSError) as error:
            return str(error)
        return ""
