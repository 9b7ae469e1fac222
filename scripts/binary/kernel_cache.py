"""Numba names its cache after the kernels' folder, which is a new one at each start of the executable."""

import os
import sys
from pathlib import Path
from typing import Any


def keep_between_runs() -> None:
    sys.meta_path.insert(0, _BeforeKernels())


class _BeforeKernels:
    """Numba is slow to import, and its variable for this setting would reach outside engines, which lack the class."""

    def find_spec(self, name: str, *_: object) -> None:
        if name == "gpud.device.cpu.native":
            import numba

            numba.config.CACHE_LOCATOR_CLASSES = f"{__name__}.Locator"


class Locator:
    """Numba's interface for finding a function's place in the cache."""

    def __init__(self, function: Any, file: str) -> None:
        import numba

        caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        self._folder = Path(numba.config.CACHE_DIR or caches / "numba") / "gpud-moe"
        self._line, self._py_file = function.__code__.co_firstlineno, file

    @classmethod
    def from_function(cls, function: Any, file: str) -> "Locator":
        locator = cls(function, file)
        try:
            locator.ensure_cache_path()
            writable = os.access(locator._folder, os.W_OK)
        except OSError:
            writable = False
        if not writable:  # an account with no home compiles at each start
            locator._folder = Path(file).parent / "__pycache__"
        return locator

    def ensure_cache_path(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)

    def get_cache_path(self) -> str:
        return str(self._folder)

    def get_source_stamp(self) -> tuple[int, int]:
        build = os.stat("/proc/self/exe")
        return build.st_size, build.st_mtime_ns

    def get_disambiguator(self) -> str:
        return str(self._line)
