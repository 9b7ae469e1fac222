"""`gpud`, with faults that a test switches on by creating a file of that name in the folder FAULTS.

SIGUSR2 makes the next step of every loop raise.
"""

import datetime
import os
import signal
import threading
import time
import weakref
from pathlib import Path

from gpud.cli import main
from gpud.control.decide import rows
from gpud.control.models.checkpoints import Checkpoints
from gpud.engine.drafts.drafter import Drafter
from gpud.engine.model.decoder import Decoder
from gpud.errors import BadCheckpoint
from gpud.experts.channel.shortcut import Shortcut
from gpud.experts.store import ExpertStore, LocalWork
from gpud.loop import Loop
from gpud.worker.weights import read_watch
from gpud.worker.weights.checkpoint import Checkpoint


def active(fault):
    return (Path(os.environ["FAULTS"]) / fault).exists()


def inject(owner, method, hangs="-", fails="-"):
    plain = getattr(owner, method)

    def faulty(*arguments):
        while active(hangs):
            time.sleep(0.02)
        if active(fails):
            raise OSError(f"injected: {fails}")
        return plain(*arguments)

    setattr(owner, method, faulty)


def shift():
    return 3600 * (active("clock-ahead") - active("clock-behind"))


class ShiftedDatetime(datetime.datetime):
    @classmethod
    def now(cls, tz=None):
        return datetime.datetime.now(tz) + datetime.timedelta(seconds=shift())


def load_experts(self, device, numbers, plain=Checkpoint.load_experts):
    arrays = plain(self, device, numbers)
    if active("flip-a-bit") and 9 in numbers:
        arrays[numbers.index(9)].view("u1").flat[0] ^= 1
    return arrays


def locate(self, *names, plain=Checkpoint.locate):
    """`disk-hangs` is a named pipe, on which reads block until it is opened for writing."""
    if active("disk-hangs"):
        read_watch.HANG_SECONDS = 1
        os.close(os.open(Path(os.environ["FAULTS"]) / "disk-hangs", os.O_RDONLY))
    return plain(self, *names)


POISON = 250
PERMITS = threading.Lock()
"""An instance that was stopped may still wait for one."""


def step(self, runs, *rest, plain=Decoder.step):
    """While `steps-counted` exists, each step uses up a file named step-*. The token POISON may kill."""
    while active("steps-counted"):
        with PERMITS:
            if permit := next(Path(os.environ["FAULTS"]).glob("step-*"), None):
                permit.unlink()
                break
        time.sleep(0.005)
    if any(POISON in run.tokens for run in runs):
        if active("poison-kills"):
            os._exit(1)
        if active("poison-fails"):
            raise OSError("injected: poison")
    return plain(self, runs, *rest)


def draft(self, *arguments, plain=Drafter.draft):
    """A step that is counted gives each sequence one token, so that a test knows how far an answer has come."""
    return {} if active("steps-counted") else plain(self, *arguments)


def check_readable(self, *arguments, plain=Checkpoints.check_readable):
    """As on a controller's machine that does not have the files."""
    if active("lacks-files"):
        raise BadCheckpoint("injected: lacks-files")
    plain(self, *arguments)


LOOPS = weakref.WeakSet()


def start_loop(self, plain=Loop.start):
    LOOPS.add(self)
    plain(self)


def trip(loop):
    plain = loop._step

    def step():
        loop._step = plain
        raise OSError("injected: a loop fails")

    loop._step = step
    loop.wake()


if __name__ == "__main__":
    Loop.start = start_loop
    signal.signal(signal.SIGUSR2, lambda *_: [trip(loop) for loop in list(LOOPS)])
    Checkpoint.load_experts, Checkpoint.locate = load_experts, locate
    Checkpoints.check_readable = check_readable
    inject(Shortcut, "compute", hangs="compute-hangs")
    inject(LocalWork, "add_to", hangs="compute-hangs")
    inject(ExpertStore, "warm_up", hangs="compiler-hangs")
    inject(Checkpoint, "load_experts", hangs="loads-hang", fails="loads-fail")
    inject(Decoder, "warm_up", hangs="instances-hang")
    Decoder.step, Drafter.draft = step, draft
    inject(Decoder, "step", hangs="steps-hang", fails="steps-fail")
    rows.datetime, time.time = ShiftedDatetime, lambda now=time.time: now() + shift()
    main()
