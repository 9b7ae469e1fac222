import functools
import os

import pytest

from gpud.device import open_device
from gpud.device.interface import CpuOptions

ON_GPU = os.environ.get("GPUD_TEST_DEVICE", "cpu").startswith("cuda")
if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"


@functools.cache
def _interpreted():
    from gpud.device.cuda.device import CudaDevice
    from tests.support.interpreter import Interpreter

    return CudaDevice("cuda:0", Interpreter())


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """Each device in turn. `cuda` is a real GPU under scripts/gpu-check, and otherwise Triton's interpreter."""
    if request.param == "cpu":
        return open_device("cpu", CpuOptions(2))
    return open_device("cuda:0", CpuOptions(2)) if ON_GPU else _interpreted()
