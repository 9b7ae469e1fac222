"""How the daemon's log looks: for a terminal, for the journal, or as JSON."""

import json
import logging
import os
import sys
from datetime import UTC, datetime

from gpud.config import Settings

_PRIORITIES = {"DEBUG": 7, "INFO": 6, "WARNING": 4, "ERROR": 3, "CRITICAL": 2}


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool, journal: bool) -> None:
        super().__init__()
        self._as_json, self._journal = as_json, journal

    def format(self, record: logging.LogRecord) -> str:
        text = super().format(record)
        if self._as_json:
            time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")[:-6] + "Z"
            line = {"time": time, "level": record.levelname.lower(), "logger": record.name, "message": text}
            text = json.dumps(line | getattr(record, "fields", {}))
        if self._journal:  # which adds the time itself, and takes a priority from the start of each line
            return "\n".join(f"<{_PRIORITIES.get(record.levelname, 6)}>{line}" for line in text.splitlines())
        if self._as_json:
            return text
        return f"{self.formatTime(record, '%Y-%m-%d %H:%M:%S')} {record.levelname} " + text.replace("\n", "\n  ")


def configure(settings: Settings) -> None:
    stream = os.fstat(sys.stderr.fileno())
    journal = os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(settings.log_format == "json", journal))
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("gpud").setLevel(settings.log_level.upper())
