"""A load generator, from its parent's side."""

import contextlib
import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from gpud.bench.messages import BenchmarkOrder, Outcome, Update
from gpud.errors import describe
from gpud.protocol import wire

log = logging.getLogger(__name__)


class GeneratorProcess:
    def __init__(self, order: BenchmarkOrder, dataset: Iterable[bytes], on_end: Callable[[], None]) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-m", "gpud.bench.generator"],
            # The daemon's modules, and none from whatever folder it was started in.
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONSAFEPATH": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            start_new_session=True,  # Ctrl-C is for the daemon, which knows why the benchmark ends
        )
        self.update = Update(pid=self._process.pid)
        """The latest. It has an outcome only once the process is gone."""
        self._on_end = on_end
        threading.Thread(target=self._attend, args=(order, dataset), name="generator", daemon=True).start()

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def _attend(self, order: BenchmarkOrder, dataset: Iterable[bytes]) -> None:
        # A generator that dies breaks the pipe, and its exit status says more than that does.
        with self._errors, contextlib.suppress(BrokenPipeError), self._process:
            try:
                with contextlib.suppress(BrokenPipeError):
                    self._feed(order, dataset)
                last = self._listen()
            except Exception as error:
                last = replace(self.update, outcome=Outcome(message=describe(error)))
            self.kill()
            self.update = last
            self._on_end()

    def _feed(self, order: BenchmarkOrder, dataset: Iterable[bytes]) -> None:
        """Through the pipe, since the order holds a token."""
        pipe = self._process.stdin
        assert pipe
        pipe.write(wire.encode(order) + b"\n")
        for piece in filter(None, dataset):
            pipe.write(b"%d\n%b" % (len(piece), piece))
        pipe.write(b"0\n")
        pipe.flush()

    def _listen(self) -> Update:
        for line in self._process.stdout or ():
            if line.endswith(b"\n"):
                if (update := replace(wire.decode(line, Update), pid=self._process.pid)).outcome:
                    return update
                self.update = update
        if (status := self._process.wait()) < 0:
            cause = f"was killed by signal {-status} ({signal.strsignal(-status)})"
        else:
            self._errors.seek(0)
            printed = self._errors.read().decode(errors="replace").strip()
            log.error("the load generator failed: %s", printed)
            cause = f"exited with status {status}: " + printed.rpartition("\n")[2][:200]
        return replace(self.update, outcome=Outcome(message=f"the load generator {cause}"))
