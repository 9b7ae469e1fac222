"""One instance, without a worker around it."""

import contextlib
import weakref

import pytest

from gpud.checkpoint.manifest import read_manifest
from gpud.device import open_device
from gpud.device.interface import CpuOptions
from gpud.engine.model.decoder import Decoder
from gpud.engine.sampling.sampler import Sampling
from gpud.engine.token_stream import TokenJob, TokenStream
from gpud.errors import Unavailable
from gpud.experts.budget import Budget
from gpud.experts.channel.client import Channel
from gpud.experts.router import Router
from gpud.experts.store import ExpertStore
from gpud.protocol.wire import InstanceTarget
from gpud.worker.instance import BuiltinInstance
from tests.support.daemons import CHECKPOINTS, wait_for

FOLDER = CHECKPOINTS / "qwen3_moe"


def test_a_failed_decoder_frees_its_memory_and_only_then_its_claim(monkeypatch):
    def fail(decoder, *_):
        decoders.append(weakref.ref(decoder))
        raise MemoryError("gone")

    def locate(name):
        return contextlib.nullcontext(manifest.weight(name).under(FOLDER))

    manifest, decoders, left_at_release = read_manifest(FOLDER), [], []
    monkeypatch.setattr(Decoder, "step", fail)
    monkeypatch.setattr("gpud.engine.batcher.log.disabled", True)  # pytest's record of it would keep the traceback
    budget = Budget(2**30, lambda: left_at_release.append(decoders[0]()))
    sizes = {"context": 64, "kv_pages": 2, "step_tokens": 64, "claim_bytes": 2**30}
    instance = BuiltinInstance(InstanceTarget(id=1, name="one", attempt=0, device="cpu", **sizes), 4, lambda: None)
    router = Router(1, "", ExpertStore(manifest.spec), Channel(), 1)
    instance.start(manifest, locate, router, budget, lambda: open_device("cpu", CpuOptions(2)))
    try:
        wait_for(lambda: instance.report().state != "starting")
        assert instance.report().state == "running" and not budget.free
        stream = TokenStream(instance.engine, TokenJob(prompts=[bytes(4)], max_lengths=[9], sampling=Sampling()), "")
        with pytest.raises(Unavailable, match="gone"):
            wait_for(lambda: stream.receive().events)
        wait_for(lambda: left_at_release)
        assert left_at_release == [None] and instance.report().state == "error"
    finally:
        instance.stop("the test is over")
