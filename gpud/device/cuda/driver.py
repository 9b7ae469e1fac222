"""One GPU through CuPy. All computing goes down one stream, so scratch memory can be reused without waiting."""

import contextlib
import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from gpud.device.cuda import staging
from gpud.device.cuda.launch import (
    Argument,
    Buffer,
    Chip,
    GraphMemory,
    Owner,
    Variant,
    compile_variant,
    parameter_codes,
    parameters,
)
from gpud.device.cuda.libcuda import DriverLauncher, LibCuda
from gpud.errors import GpudError
from gpud.formats.weight import Span

log = logging.getLogger(__name__)

MOST_LANES = 16
_MAX_DYNAMIC_SHARED = 8  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
_FOR_EVERY_GPU = 1  # cudaHostRegisterPortable
_OUT_OF_MEMORY = 2  # the status of both the runtime and the driver


class _Capture(threading.local):
    """The graph that a thread is making, if any."""

    stream: Any = None
    memory: GraphMemory | None = None


def _check(status: int) -> None:
    if status:
        raise cupy.cuda.driver.CUDADriverError(status)


def _lane_parts() -> list[Any]:
    first, second = (cupy.cuda.alloc_pinned_memory(staging.PIECE_BYTES) for _ in range(2))
    first_sent, second_sent = (cupy.cuda.Event(disable_timing=True) for _ in range(2))
    return [first, first_sent, second, second_sent, cupy.cuda.Stream(non_blocking=True)]


class CupyDriver:
    def __init__(self, index: int) -> None:
        self._index = index
        runtime.setDevice(index)
        facts = runtime.getDeviceProperties(index)
        capability = 10 * facts["major"] + facts["minor"]
        if capability < 80:
            raise GpudError(f"cuda:{index} is sm_{capability}; gpud's kernels need sm_80 (Ampere) or newer")
        chained = capability >= 90 and runtime.driverGetVersion() >= 12030  # an older one cannot capture it in a graph
        self.chip = Chip(capability, facts["sharedMemPerBlockOptin"], facts["multiProcessorCount"], chained)
        self._library = LibCuda()
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._allocating = cupy.cuda.Stream(non_blocking=True)
        self._copying = cupy.cuda.Stream(non_blocking=True)
        self._pinned: set[int] = set()
        self._pool = cupy.cuda.MemoryPool()
        self._capture = _Capture()
        self._launchers: dict[object, tuple[DriverLauncher, object]] = {}
        # Reading takes a core for each lane. The interpreter needs one too.
        self._lane_parts = [_lane_parts() for _ in range(min(max(len(os.sched_getaffinity(0)) - 2, 4), MOST_LANES))]
        lanes = [staging.Lane(*(part.ptr for part in parts)) for parts in self._lane_parts]
        self._lanes = staging.Lanes(lanes, self._allocating.ptr, self._library.address)

    def reserve(self, size: int) -> tuple[int, object]:
        # Unlike cudaMalloc, this allocator does not round each expert up to 2 MiB or stall the GPU to free it.
        with self._using():
            address = runtime.mallocAsync(size, self._allocating.ptr)
            self._allocating.synchronize()
        return address, self._owner(address)

    def _owner(self, address: int) -> object:
        weakref.finalize(owner := Owner(), self._release, address).atexit = False
        return owner

    def _release(self, address: int) -> None:
        # A finaliser can run inside a call for another GPU.
        with cupy.cuda.Device(self._index):
            runtime.freeAsync(address, self._stream.ptr)
            self._stream.synchronize()  # which is when the allocator hands free memory back

    def scratch(self, size: int) -> tuple[int, object]:
        runtime.setDevice(self._index)
        size = 1 << (size - 1).bit_length()  # few sizes, so that blocks find reuse
        graphs = self._capture.memory
        return graphs.take(size, self._from_pool) if graphs else self._from_pool(size)

    def _from_pool(self, size: int) -> tuple[int, object]:
        memory = self._pool.malloc(size)
        return memory.ptr, memory

    def pinned(self, size: int) -> np.ndarray:
        with self._using():
            array = np.frombuffer(cupy.cuda.alloc_pinned_memory(size), np.uint8, size)
        array[:] = 0
        return array

    def pin(self, host: np.ndarray) -> None:
        address = host.ctypes.data
        if address in self._pinned:
            return
        self._pinned.add(address)
        weakref.finalize(host, self._pinned.discard, address).atexit = False
        # It is refused beyond the system's limit, and if another GPU's driver has pinned it.
        with contextlib.suppress(runtime.CUDARuntimeError), self._using():
            runtime.hostRegister(address, host.nbytes, _FOR_EVERY_GPU)
            weakref.finalize(host, self._unpin, address).atexit = False

    def _unpin(self, address: int) -> None:
        with cupy.cuda.Device(self._index):
            runtime.hostUnregister(address)

    def copy_beside(self, sources: Sequence[np.ndarray], addresses: Sequence[int]) -> Callable[[], None]:
        for source in sources:
            self.pin(source)
        with self._using():
            launched, arrived = cupy.cuda.Event(disable_timing=True), cupy.cuda.Event(block=True, disable_timing=True)
            launched.record(self._stream)
            self._copying.wait_event(launched)
            for source, at in zip(sources, addresses, strict=True):
                runtime.memcpyAsync(
                    at, source.ctypes.data, source.nbytes, runtime.memcpyHostToDevice, self._copying.ptr
                )
            arrived.record(self._copying)
        return partial(self._call, arrived.synchronize)

    def read_files(self, weights: Sequence[Sequence[Span]]) -> list[tuple[int, object]]:
        with self._using():
            arrivals = self._lanes.copy(weights)
            if (last := arrivals[-1]).status or last.left:
                for address in filter(None, (arrival.address for arrival in arrivals)):
                    self._release(address)
            _check(last.status)
        last.check_reads(weights[len(arrivals) - 1])
        return [(arrival.address, self._owner(arrival.address)) for arrival in arrivals]

    def write(self, host: np.ndarray, address: int) -> None:
        with self._using():
            runtime.memcpyAsync(address, host.ctypes.data, host.nbytes, runtime.memcpyHostToDevice, self._stream.ptr)

    def read(self, *buffers: Buffer) -> list[np.ndarray]:
        arrays = []
        with self._using():
            for buffer in buffers:
                memory = cupy.cuda.alloc_pinned_memory(size := buffer.nbytes)
                runtime.memcpyAsync(memory.ptr, buffer.address, size, runtime.memcpyDeviceToHost, self._stream.ptr)
                arrays.append(np.frombuffer(memory, np.uint8, size).view(buffer.dtype).reshape(buffer.shape))
            self._stream.synchronize()
        return arrays

    def launch(self, variant: Variant, grid: tuple[int, ...], *arguments: Argument) -> None:
        kinds = [value.dtype if isinstance(value, Buffer) else type(value) for value in arguments]
        key = (id(variant.kernel), *variant[1:], *kinds)
        runtime.setDevice(self._index)
        launcher, _ = self._launchers.get(key) or self._launchers.setdefault(key, self._load(variant, arguments))
        stream = self._capture.stream or self._stream
        _check(launcher(grid, stream.ptr, parameters(arguments)))

    def _load(self, variant: Variant, arguments: tuple[Argument, ...]) -> tuple[DriverLauncher, object]:
        """With the module, which must outlive it."""
        binary = compile_variant(variant, arguments, self.chip)
        module = cupy.cuda.function.Module()
        module.load(binary.asm["cubin"])
        function, shared = module.get_function(binary.metadata.name).ptr, binary.metadata.shared
        cupy.cuda.driver.funcSetAttribute(function, _MAX_DYNAMIC_SHARED, shared)
        codes = parameter_codes(arguments)
        return DriverLauncher(self._library, function, 32 * variant.warps, shared, codes, self.chip.chained), module

    def mark(self) -> Callable[[], None]:
        with self._using():
            event = cupy.cuda.Event(disable_timing=True)
            event.record(self._stream)
        return partial(self._call, event.synchronize)

    def begin_capture(self, memory: GraphMemory) -> None:
        with self._using():
            stream = cupy.cuda.Stream(non_blocking=True)
            stream.begin_capture(runtime.streamCaptureModeRelaxed)
        self._capture.stream, self._capture.memory = stream, memory

    def end_capture(self) -> Callable[[], None]:
        stream, self._capture.stream, self._capture.memory = self._capture.stream, None, None
        with self._using():
            graph = stream.end_capture()
        return partial(self._call, graph.launch, self._stream)

    def _call(self, function: Callable[..., object], *arguments: object) -> None:
        with self._using():
            function(*arguments)

    @contextlib.contextmanager
    def _using(self) -> Iterator[None]:
        """Makes the GPU this thread's current one. Exits the daemon on an error that has ruined the CUDA context."""
        try:
            runtime.setDevice(self._index)
            yield
        except (runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError) as failure:
            try:
                self._allocating.synchronize()
            except runtime.CUDARuntimeError as error:
                log.critical("cuda:%d is unusable until gpud restarts: %s", self._index, error)
                os._exit(os.EX_SOFTWARE)
            if failure.status == _OUT_OF_MEMORY:
                # The pool gives up idle scratch memory only for its own sake, so each retry of a load would fail too.
                self._pool.free_all_blocks()
            raise
