"""`gpud` on cores of its own that seem so slow that spreading a tiny model pays, whatever the links measure."""

import os

from gpud.cli import main
from gpud.control.placement import footprint
from gpud.protocol.speeds import Cores, DeviceSpeed
from gpud.worker import worker

if __name__ == "__main__":
    footprint.SIZEABLE_BYTES = 0
    worker.own_cores = lambda: Cores(str(os.getpid()), frozenset([0]))
    worker.measure_cpu = lambda _threads: DeviceSpeed(10, 100, 100)
    main()
