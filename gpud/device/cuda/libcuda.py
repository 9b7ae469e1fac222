"""The few calls into NVIDIA's driver that CuPy does not offer."""

import ctypes
from collections.abc import Sequence

import numpy as np

_PROGRAMMATIC_STREAM_SERIALIZATION = 6
_CHAINED = (ctypes.c_int32 * 18)(_PROGRAMMATIC_STREAM_SERIALIZATION, 0, 1)
"""A CUlaunchAttribute."""


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.c_void_p),
        ("attribute_count", ctypes.c_uint),
    )


class LibCuda:
    def __init__(self, path: str = "libcuda.so.1") -> None:
        # Its calls keep the interpreter lock: a launch takes less time than winning that back.
        self._library = ctypes.PyDLL(path)
        self._library.cuLaunchKernelEx.argtypes = [ctypes.c_void_p] * 4

    def copy_functions(self) -> list[int]:
        """The addresses that a `Lane` ends with."""
        names = ("cuEventSynchronize", "cuMemcpyHtoDAsync_v2", "cuEventRecord", "cuStreamSynchronize")
        return [ctypes.cast(self._library[name], ctypes.c_void_p).value or 0 for name in names]

    def launch(
        self,
        function: int,
        grid: tuple[int, ...],
        threads: int,
        shared_bytes: int,
        stream: int,
        chained: bool,
        parameters: Sequence[np.generic],
    ) -> int:
        """Returns the driver's status."""
        config = _LaunchConfig((*grid, 1, 1)[:3], (threads, 1, 1), shared_bytes, stream)
        config.attributes, config.attribute_count = ctypes.addressof(_CHAINED), chained
        values = ctypes.create_string_buffer(b"".join([value.tobytes().ljust(8) for value in parameters]))
        start = ctypes.addressof(values)
        pointers = (ctypes.c_void_p * len(parameters))(*range(start, start + 8 * len(parameters), 8))
        status: int = self._library.cuLaunchKernelEx(ctypes.byref(config), function, pointers, None)
        return status
