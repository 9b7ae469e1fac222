"""What the driver does about CUDA's errors, with a stand-in for CuPy."""

import runpy
import sys
from unittest.mock import MagicMock

import numpy as np
import pytest

from gpud.device.cuda import staging
from gpud.device.cuda.recorder import CudaRecorder
from gpud.device.cuda.staging import Arrival
from gpud.formats.weight import Span


class CudaError(Exception):
    def __init__(self, status):
        self.status = status


@pytest.fixture
def cuda(monkeypatch):
    cupy = MagicMock()
    cupy.cuda.runtime.CUDARuntimeError = cupy.cuda.driver.CUDADriverError = CudaError
    facts = {"major": 8, "minor": 0, "sharedMemPerBlockOptin": 1, "multiProcessorCount": 1}
    cupy.cuda.runtime.getDeviceProperties.return_value = facts
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setitem(sys.modules, "cupy.cuda", cupy.cuda)
    monkeypatch.setattr("gpud.device.cuda.libcuda.LibCuda", MagicMock())
    monkeypatch.setattr("gpud.device.cuda.staging.Lanes", MagicMock())
    monkeypatch.setattr("os._exit", sys.exit)
    return cupy.cuda


def new_driver():
    """From a copy of the module, so that the stand-in does not stay in the real one."""
    return runpy.run_module("gpud.device.cuda.driver")["CupyDriver"](0)


def test_a_load_that_finds_no_room_gets_idle_scratch_memory_on_its_next_try(cuda):
    def allocate(size, stream):
        if not cuda.MemoryPool().free_all_blocks.called:
            raise CudaError(2)
        return 4096

    driver, cuda.runtime.mallocAsync = new_driver(), allocate
    with pytest.raises(CudaError):
        driver.reserve(100)
    assert driver.reserve(100)[0] == 4096


@pytest.mark.parametrize(("last", "freed"), [(Arrival(0, 2, 9), [64]), (Arrival(128, 1, 9), [64, 128])])
def test_a_load_that_fails_midway_frees_all_that_it_took(cuda, last, freed):
    driver = new_driver()
    staging.Lanes().copy.return_value = [Arrival(64, 0, 0), last]
    with pytest.raises(CudaError):
        driver.read_files([[Span("shard", 0, 9)]] * 3)
    assert [call.args[0] for call in cuda.runtime.freeAsync.call_args_list] == freed


def test_an_error_that_ruins_the_context_ends_the_process(cuda, caplog):
    driver = new_driver()
    cuda.runtime.mallocAsync.side_effect = cuda.Stream().synchronize.side_effect = CudaError(700)
    with pytest.raises(SystemExit):
        driver.reserve(100)
    assert "cuda:0 is unusable until gpud restarts" in caplog.text


def test_a_host_array_is_pinned_once_and_unpinned_before_it_goes_and_a_refusal_stops_no_copy(cuda):
    def refuse(*_):
        raise CudaError(2)

    driver, first, second = new_driver(), np.zeros(8, np.uint8), np.zeros(8, np.uint8)
    driver.pin(first)
    cuda.runtime.hostRegister.side_effect = refuse
    driver.copy_beside([first, second], [64, 128])()
    assert (cuda.runtime.hostRegister.call_count, cuda.runtime.memcpyAsync.call_count) == (2, 2)
    address = first.ctypes.data
    del first, second
    cuda.runtime.hostUnregister.assert_called_once_with(address)


@pytest.mark.parametrize("in_a_cut", [False, True])
def test_a_recording_that_fails_gives_the_first_cause_and_leaves_the_thread_launching_again(cuda, in_a_cut):
    def work():
        if in_a_cut:
            recorder.cut()
        raise CudaError(1)

    recorder = CudaRecorder(driver := new_driver())
    cuda.Stream().end_capture.side_effect = CudaError(2)
    with pytest.raises(CudaError) as failure:
        recorder.record(work)
    assert failure.value.status == (2 if in_a_cut else 1) and driver._capture.stream is None
