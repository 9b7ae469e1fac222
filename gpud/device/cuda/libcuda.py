"""The few calls into NVIDIA's driver that CuPy does not offer."""

import ctypes
import struct
import threading
from collections.abc import Sequence

_PROGRAMMATIC_STREAM_SERIALIZATION = 6
_CHAINED = (ctypes.c_int32 * 18)(_PROGRAMMATIC_STREAM_SERIALIZATION, 0, 1)
"""A CUlaunchAttribute."""
_CONFIG = struct.Struct("3I 3I I P P I 0P")
"""A CUlaunchConfig: grid, block, shared bytes, stream, attributes and their number."""


class LibCuda:
    def __init__(self) -> None:
        # Its calls keep the interpreter lock: a launch takes less time than winning that back.
        self._library = ctypes.PyDLL("libcuda.so.1")
        self.launch = self._library.cuLaunchKernelEx
        self.launch.argtypes = [ctypes.c_void_p] * 4

    def address(self, function: str) -> int:
        return ctypes.cast(self._library[function], ctypes.c_void_p).value or 0


class DriverLauncher:
    """Of one loaded kernel, whose parameters have these `struct` codes."""

    def __init__(
        self, library: LibCuda, function: int, threads: int, shared_bytes: int, codes: Sequence[str], chained: bool
    ) -> None:
        self._launch, self._function = library.launch, function
        self._block, self._attributes = (threads, 1, 1, shared_bytes), (ctypes.addressof(_CHAINED), chained)
        self._layout = struct.Struct("".join(f"{code}0Q" for code in codes))
        self._values = (ctypes.c_uint64 * len(codes))()
        start = ctypes.addressof(self._values)
        self._pointers = (ctypes.c_void_p * len(codes))(*range(start, start + 8 * len(codes), 8))
        self._lock = threading.Lock()

    def __call__(self, grid: tuple[int, ...], stream: int, parameters: Sequence[float]) -> int:
        """Returns the driver's status."""
        config = _CONFIG.pack(*(*grid, 1, 1)[:3], *self._block, stream, *self._attributes)
        with self._lock:
            self._layout.pack_into(self._values, 0, *parameters)
            status: int = self._launch(config, self._function, self._pointers, None)
        return status
