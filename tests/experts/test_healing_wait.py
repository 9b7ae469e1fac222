import threading

import numpy as np
import pytest

from gpud.checkpoint.manifest import read_manifest
from gpud.errors import NoLiveCopy
from gpud.experts.channel.client import Channel
from gpud.experts.router import Router
from gpud.experts.store import ExpertStore
from gpud.loop import STALL_SECONDS, Loop
from tests.support.daemons import CHECKPOINTS, wait_for


def test_a_long_wait_for_healing_is_no_stall():
    """Or the watchdog would kill a daemon whose heal_seconds is above two minutes."""
    manifest, now, entered = read_manifest(CHECKPOINTS / "mixtral"), [0.0], threading.Event()
    router = Router(1, manifest.fingerprint, ExpertStore(manifest.spec), Channel(), 3600)
    x, ids = np.zeros((1, manifest.spec.hidden), np.float32), np.zeros((1, 1), np.int32)

    def step():
        entered.set()
        with pytest.raises(NoLiveCopy):
            router.forward(0, x, ids, np.ones((1, 1), np.float32))

    loop = Loop("batcher", step, 5, lambda: now[0])
    loop.start()
    try:
        assert entered.wait(60)
        now[0] = 10 * STALL_SECONDS
        wait_for(lambda: not loop.stalled)
    finally:
        router.close()
    assert loop.stop(60) and loop.errors == 0
