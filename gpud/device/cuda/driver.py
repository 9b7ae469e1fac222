"""One GPU through CuPy. All computing goes down one stream, so scratch memory can be reused without waiting."""

import contextlib
import logging
import os
import queue
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from gpud.checkpoint.shards import Span
from gpud.device.cuda import staging
from gpud.device.cuda.launch import Argument, Buffer, Chip, Variant, compile_variant, parameters
from gpud.device.cuda.libcuda import LibCuda
from gpud.errors import GpudError

log = logging.getLogger(__name__)

LANES = 12
_MAX_DYNAMIC_SHARED = 8  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES


class _Owner:
    pass


def _check(status: int) -> None:
    if status:
        raise cupy.cuda.driver.CUDADriverError(status)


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
        self._pool = cupy.cuda.MemoryPool()
        self._graph_memory: dict[int, list[Any]] = {}
        self._graph_lock = threading.Lock()
        self._capture = threading.local()
        self._functions: dict[object, tuple[Any, Any, int]] = {}
        self._lanes: queue.SimpleQueue[tuple[staging.Lane, object]] = queue.SimpleQueue()
        for _ in range(LANES):
            self._lanes.put(self._new_lane())

    def _new_lane(self) -> tuple[staging.Lane, object]:
        """With what keeps its addresses valid."""
        parts = []
        for _ in range(2):
            parts += [cupy.cuda.alloc_pinned_memory(staging.PIECE_BYTES), cupy.cuda.Event(disable_timing=True)]
        parts.append(cupy.cuda.Stream(non_blocking=True))
        return staging.Lane(*(part.ptr for part in parts), *self._library.copy_functions()), parts

    def reserve(self, size: int) -> tuple[int, object]:
        # Unlike cudaMalloc, this allocator does not round each expert up to 2 MiB or stall the GPU to free it.
        with self._using():
            address = runtime.mallocAsync(size, self._allocating.ptr)
            self._allocating.synchronize()
        owner = _Owner()
        weakref.finalize(owner, self._release, address).atexit = False
        return address, owner

    def _release(self, address: int) -> None:
        # A finaliser can run inside a call for another GPU.
        with cupy.cuda.Device(self._index):
            runtime.freeAsync(address, self._stream.ptr)
            self._stream.synchronize()  # which is when the allocator hands free memory back

    def scratch(self, size: int) -> tuple[int, object]:
        runtime.setDevice(self._index)
        size = 1 << (size - 1).bit_length()  # few sizes, so that blocks find reuse
        if getattr(self._capture, "stream", None) is None:
            memory = self._pool.malloc(size)
            return memory.ptr, memory
        # Graphs run one after another on the stream, and their results are copied out at once, so they share memory.
        # It never goes back to CuPy's pool, which frees its idle blocks when the GPU is full.
        idle, owner = self._graph_memory.setdefault(size, []), _Owner()
        memory = idle.pop() if idle else self._pool.malloc(size)
        weakref.finalize(owner, idle.append, memory)
        return memory.ptr, owner

    def read_files(self, spans: tuple[Span, ...], address: int) -> None:
        lane, parts = self._lanes.get()
        try:
            with self._using():
                _check(lane.copy(spans, address))
        finally:
            self._lanes.put((lane, parts))

    def write(self, host: np.ndarray, address: int) -> None:
        with self._using():
            runtime.memcpyAsync(address, host.ctypes.data, host.nbytes, runtime.memcpyHostToDevice, self._stream.ptr)

    def read(self, buffer: Buffer) -> np.ndarray:
        size = buffer.nbytes
        with self._using():
            memory = cupy.cuda.alloc_pinned_memory(size)
            runtime.memcpyAsync(memory.ptr, buffer.address, size, runtime.memcpyDeviceToHost, self._stream.ptr)
            self._stream.synchronize()
        return np.frombuffer(memory, np.uint8, size).view(buffer.dtype).reshape(buffer.shape)

    def launch(self, variant: Variant, grid: tuple[int, ...], *arguments: Argument) -> None:
        key = (
            id(variant.kernel),
            *variant[1:],
            *[getattr(argument, "dtype", type(argument)) for argument in arguments],
        )
        runtime.setDevice(self._index)
        _, function, shared = self._functions.get(key) or self._functions.setdefault(
            key, self._load(variant, arguments)
        )
        stream = getattr(self._capture, "stream", None) or self._stream
        sizes = (grid, 32 * variant.warps, shared)
        _check(self._library.launch(function.ptr, *sizes, stream.ptr, bool(self.chip.chained), parameters(arguments)))

    def _load(self, variant: Variant, arguments: tuple[Argument, ...]) -> tuple[Any, Any, int]:
        binary = compile_variant(variant, arguments, self.chip)
        module = cupy.cuda.function.Module()
        module.load(binary.asm["cubin"])
        function = module.get_function(binary.metadata.name)
        cupy.cuda.driver.funcSetAttribute(function.ptr, _MAX_DYNAMIC_SHARED, binary.metadata.shared)
        return module, function, binary.metadata.shared

    def record(self, work: Callable[[], Buffer]) -> Callable[[], Buffer]:
        with self._graph_lock, self._using():
            stream = self._capture.stream = cupy.cuda.Stream(non_blocking=True)
            stream.begin_capture(runtime.streamCaptureModeRelaxed)
            try:
                result = work()._replace(owner=None)
            finally:
                self._capture.stream = None
                graph = stream.end_capture()

        def replay() -> Buffer:
            with self._using(), self._graph_lock:
                graph.launch(self._stream)
                address, owner = self.scratch(size := result.nbytes)
                runtime.memcpyAsync(address, result.address, size, runtime.memcpyDeviceToDevice, self._stream.ptr)
            return result._replace(address=address, owner=owner)

        return replay

    @contextlib.contextmanager
    def _using(self) -> Iterator[None]:
        """Makes the GPU this thread's current one. Exits the daemon on an error that has ruined the CUDA context."""
        try:
            runtime.setDevice(self._index)
            yield
        except (runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError):
            try:
                self._allocating.synchronize()
            except runtime.CUDARuntimeError as error:
                log.critical("cuda:%d is unusable until gpud restarts: %s", self._index, error)
                os._exit(os.EX_SOFTWARE)
            raise
