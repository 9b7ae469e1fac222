"""A line for each inference request: who asked for what, and how it went."""

import json
import logging
from typing import NamedTuple

log = logging.getLogger("gpud.access")


class AccessRecord(NamedTuple):
    key: str | None
    """None if the caller is not known."""
    address: str | None
    route: str
    asked_for: str
    model: str
    status: int
    outcome: str
    """complete, refused, failed, or abandoned by the client."""
    input_tokens: int
    cached_tokens: int
    output_tokens: int
    first_token_seconds: float | None
    """Of a stream."""
    seconds: float

    def write(self) -> None:
        """Values are JSON in ASCII, so no name can end the line, begin another field or steer a terminal."""
        if log.isEnabledFor(logging.INFO):
            fields = self._asdict()
            words = " ".join(f"{name}={json.dumps(value)}" for name, value in fields.items())
            log.info("request %s", words, extra={"fields": fields})
