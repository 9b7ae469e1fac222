"""A GGUF file's metadata, read with checks of each value's type."""

import reprlib
from collections.abc import Mapping
from typing import Any

import msgspec

from gpud.checkpoint.refusal import Unsupported
from gpud.errors import BadCheckpoint

_REQUIRED: Any = object()


class Metadata:
    """The keys that start with `prefix`, without it. It remembers which were never asked for."""

    def __init__(self, metadata: Mapping[str, Any], prefix: str) -> None:
        self._prefix = prefix
        self._values = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
        self._unused = set(self._values)

    def get(self, key: str, kind: Any, default: Any = _REQUIRED) -> Any:
        self._unused.discard(key)
        if key not in self._values:
            if default is _REQUIRED:
                raise BadCheckpoint(f"GGUF metadata: {self._prefix}{key} is missing")
            return default
        try:
            return msgspec.convert(self._values[key], kind)
        except msgspec.ValidationError as error:
            raise BadCheckpoint(f"GGUF metadata: {self._prefix}{key}: {error}") from None

    def size(self, key: str, default: Any = _REQUIRED) -> Any:
        """A file may give one for each layer, which gpud takes if they are the same in all that have one."""
        value = self.get(key, int | list[int], default)
        if isinstance(value, list) and len(set(value) - {0}) > 1:
            raise self.unsupported(key)
        return max(value, default=0) if isinstance(value, list) else value

    def allow(self, key: str, *harmless: object) -> None:
        """For a key that gpud does not act on."""
        self._unused.discard(key)
        if key in self._values and self._values[key] not in harmless:
            raise self.unsupported(key)

    def refuse_unused(self) -> None:
        if self._unused:
            raise self.unsupported(min(self._unused))

    def unsupported(self, key: str) -> Unsupported:
        return Unsupported(f"GGUF metadata: {self._prefix}{key} {reprlib.repr(self._values.get(key))} is not supported")
