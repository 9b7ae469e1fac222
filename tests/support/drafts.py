"""A drafter that knows the answers, so that a test decides which drafts are right."""

import contextlib
import random

from gpud.checkpoint.manifest import read_manifest
from gpud.control.placement.footprint import Sizing, measure
from gpud.device import open_device
from gpud.device.interface import CpuOptions
from gpud.engine.batcher import Batcher
from gpud.engine.drafts.drafter import Drafter
from gpud.engine.model.decoder import Decoder
from gpud.engine.sampling.sampler import Sampler
from gpud.engine.sequence import Prompt, SequenceGroup
from gpud.experts.channel.client import Channel
from gpud.experts.router import Router
from gpud.experts.store import ExpertStore, Resident
from gpud.protocol.wire import InstanceTarget
from gpud.worker.limits import instance_limits


class Seer(Drafter):
    def __init__(self, answer_of, wrong=0.15, seed=0):
        """`answer_of` gives a sequence's whole output. About a share `wrong` of the drafts are not its tokens."""
        super().__init__()
        self._answer_of, self._wrong, self._random = answer_of, wrong, random.Random(seed)

    def draft(self, rooms, spare, recomputes):
        drafts = {}
        for sequence, room in rooms.items():
            count = min(room, spare, self._random.choice([0, 1, 2, 3, 7, 31]))
            following = self._answer_of(sequence)[len(sequence.output) :][:count]
            if following:
                drafts[sequence] = [token ^ (self._random.random() < self._wrong) for token in following]
                spare -= len(following)
        return drafts


def decoder_of(source, device=None, cache_pages=16):
    """With the limits that a worker would give it."""
    folder, choice = (source, "") if source.is_dir() else (source.parent, source.name)
    manifest, device = read_manifest(folder, choice), device or open_device("cpu", CpuOptions(2))
    store = ExpertStore(manifest.spec)
    for number, weight in enumerate(manifest.layout.experts):
        store.add(device, number, Resident(None, device.load(weight.under(folder))))

    def locate(name):
        return contextlib.nullcontext(manifest.weight(name).under(folder))

    footprint = measure(manifest)
    memory = Sizing(footprint, 256, footprint.cache_bytes(cache_pages)).instance_memory("cpu", 0)
    limits = instance_limits(InstanceTarget(id=1, name="", attempt=0, device="cpu", **memory._asdict()), manifest, 64)
    return Decoder(manifest, locate, device, Router(1, "", store, Channel(), 1), limits)


def generate(decoder, prompts, count, sampling, drafter=None):
    """The picks for each prompt, and the meter."""
    failures, groups = [], [SequenceGroup() for _ in prompts]
    batcher = Batcher("test", decoder.step, decoder.limits, failures.append, drafter=drafter)
    for group, prompt in zip(groups, prompts, strict=True):
        group.add(Prompt(prompt), len(prompt) + count, Sampler(sampling, prompt, 7))
        batcher.submit(group)
    assert any(batcher.step() is None for _ in range(1000)) and not failures
    return [[group.events.get_nowait().pick for _ in range(count)] for group in groups], batcher.meter


def check_drafts_change_nothing(folder, sampling, cache_pages=16):
    """Returns the limits that it ran under."""
    decoder, lengths, count = decoder_of(folder, cache_pages=cache_pages), (5, 90), 70
    prompts = [random.Random(length).choices(range(256), k=length) for length in lengths]
    plain, _ = generate(decoder, prompts, count, sampling)
    answers = {length: [pick.token for pick in picks] for length, picks in zip(lengths, plain, strict=True)}
    drafted, meter = generate(decoder, prompts, count, sampling, Seer(lambda one: answers[len(one.prompt.tokens)]))
    assert drafted == plain
    assert count // 2 < meter.drafts().right < meter.drafts().checked
    return decoder.limits
