"""A worker whose own copy of a checkpoint differs from the controller's, with the same sizes and times."""

import os
import shutil

from gpud.checkpoint.extent import Extent, copy_checked
from gpud.checkpoint.inventory import read_inventory
from gpud.checkpoint.manifest import read_manifest
from gpud.dialer import Dialer
from gpud.errors import Unavailable
from gpud.protocol.wire import ModelTarget
from gpud.worker.weights.cache import WeightCache
from gpud.worker.weights.checkpoint import Checkpoint
from gpud.worker.weights.fetcher import Fetcher
from tests.support.daemons import CHECKPOINTS, wait_for

SOUND = CHECKPOINTS / "qwen3_moe"
MANIFEST = read_manifest(SOUND)


class SoundController:
    """It is away when the first hash is asked for."""

    def __init__(self):
        self.fetched, self._away = [], True

    def inventory(self, model):
        return read_inventory(SOUND)

    def needs_check(self, model, name):
        return True

    def digest(self, model, name):
        away, self._away = self._away, False
        if away:
            raise Unavailable("the controller is away")
        return Extent(MANIFEST.weight(name).spans).under(SOUND).sha256()

    def hashes(self, model, skip):
        return {}

    def weight_sources(self, model):
        return []

    def fetch(self, model, name, into):
        self.fetched.append(name)
        copy_checked(name, Extent(MANIFEST.weight(name).spans).under(SOUND).chunks(), self.digest(model, name), into)


def test_a_wrong_copy_on_its_own_disk_is_found_after_the_load_and_then_fetched(tmp_path):
    def is_sound(name):
        with checkpoint.locate(name) as (weight,):
            return bytes(weight.read()) == bytes(MANIFEST.weight(name).under(SOUND).read())

    own, link = shutil.copytree(SOUND, tmp_path / "own"), SoundController()
    span = MANIFEST.weight("expert.3").spans[0]
    with (own / span.file).open("r+b") as stream:
        stream.seek(span.offset)
        stream.write(bytes(8))
    os.utime(own / span.file, ns=(0, MANIFEST.stamps[span.file][1]))
    target = ModelTarget(id=1, name="m", fingerprint=MANIFEST.fingerprint, folder=str(own))
    checkpoint = Checkpoint(
        target, link, Fetcher(link, Dialer()), WeightCache(tmp_path / "cache", 10**6), None, local=True
    )

    assert (is_sound("expert.3"), is_sound("expert.4")) == (False, True)
    assert wait_for(checkpoint.take_wrong) == {"expert.3"}
    assert (is_sound("expert.3"), is_sound("expert.4"), link.fetched) == (True, True, ["expert.3"])
