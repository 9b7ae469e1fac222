import functools
import os

import pytest

from gpud.device import open_device
from gpud.device.interface import CpuOptions

pytest.register_assert_rewrite("tests.support")

from tests.support.daemons import DEVICE, Daemons  # noqa: E402

ON_GPU = DEVICE != "cpu"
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
    return open_device(DEVICE, CpuOptions(2)) if ON_GPU else _interpreted()


@pytest.fixture
def daemons(tmp_path):
    with Daemons(tmp_path) as made:
        yield made


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    """One daemon for a whole test file."""
    with Daemons(tmp_path_factory.mktemp("daemon")) as made:
        yield made.start()
