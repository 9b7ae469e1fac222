"""The CPU's kernels in a GPU's place. As a program it is `gpud` on a machine that has this as cuda:0."""

import functools
import sys

import numpy as np

import gpud.device
from gpud import cli
from gpud.device.cpu.device import CpuDevice
from gpud.device.interface import CpuOptions
from gpud.engine.sampling.sampler import BLOCK
from gpud.protocol.wire import DeviceInfo
from gpud.worker.hardware import hardware
from tests.support.interpreter import HostDriver

LAUNCHER = (sys.executable, "-m", "tests.support.pretend_gpu")


class PretendGpu(CpuDevice):
    name, is_gpu = "cuda:0", True

    def __init__(self):
        super().__init__(CpuOptions(1))

    def reserve(self, size):
        return np.full(size, 0xFF, np.uint8)

    def pin(self, host):
        pass

    def mark(self):
        return lambda: None

    def copy_beside(self, sources, targets):
        return HostDriver().copy_beside(sources, [target.ctypes.data for target in targets])

    def block_maxima(self, x, size):
        """The CPU has no such kernel to record, so they are found when they are fetched."""
        return x

    def download_all(self, *arrays):
        copies = [array.copy() for array in arrays]
        if len(arrays) == 2 and arrays[0].ctypes.data == arrays[1].ctypes.data:
            copies[1] = np.maximum.reduceat(copies[0], range(0, copies[0].shape[1], BLOCK), axis=1)
        return copies


def main():
    offered = DeviceInfo(name="cuda:0", product="a pretend GPU", budget_bytes=2**31, speed=10**12)
    hardware._probe_aside = lambda *_: ([offered], "")
    real, pretend = gpud.device._open, functools.cache(PretendGpu)
    gpud.device._open = lambda name, options: real(name, options) if name == "cpu" else pretend()
    cli.main()


if __name__ == "__main__":
    main()
