"""The tables through which one instance's kernels reach its device's experts."""

import numpy as np

from gpud.checkpoint.spec import ModelSpec
from gpud.device.interface import Device, ExpertTable
from gpud.experts.store import ResidentLayer


class AddressTables:
    """They stay where they are while experts come and go, so recordings can point to them.

    Only the thread that launches the kernels changes them, in order with those launches. So a kernel finds exactly
    the experts that this thread saw, and no pair is computed twice or not at all.
    """

    def __init__(self, spec: ModelSpec, device: Device) -> None:
        self.device = device
        self._none = np.zeros(spec.experts, np.int64)
        self._tables = [ExpertTable(device.upload(self._none), layout) for layout in spec.expert_layouts]
        self._written = [self._none] * len(self._tables)

    def __getitem__(self, moe_index: int) -> ExpertTable:
        return self._tables[moe_index]

    def __len__(self) -> int:
        return len(self._tables)

    def point_to(self, moe_index: int, layer: ResidentLayer | None) -> None:
        """Must precede each use of a layer's table, which may still name experts that have since been freed."""
        addresses = self._none if layer is None else layer.addresses
        if addresses is not self._written[moe_index]:
            self.device.upload(addresses, into=self._tables[moe_index].addresses)
            self._written[moe_index] = addresses
