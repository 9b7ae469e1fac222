import shutil
from dataclasses import replace

import pytest

from gpud.checkpoint.families import FAMILIES
from gpud.checkpoint.inventory import Inventory, read_inventory
from gpud.checkpoint.manifest import derive_manifest, read_manifest
from gpud.errors import BadCheckpoint
from tests.support.daemons import CHECKPOINTS


def test_a_checkpoints_fingerprint_never_changes():
    """A Python client compares its own copy's with the controller's, which may be of another release."""
    assert read_inventory(CHECKPOINTS / "qwen3_moe").fingerprint == "b1a2be78beef684a3a05adf5f1acd3ee"


def test_the_fingerprint_does_not_depend_on_what_gpud_can_do_with_the_files(monkeypatch):
    before, family = read_manifest(CHECKPOINTS / "qwen3_moe"), FAMILIES["qwen3_moe"]
    monkeypatch.setitem(FAMILIES, "qwen3_moe", replace(family, builtin=False))
    after = read_manifest(CHECKPOINTS / "qwen3_moe")
    assert (after.backends, after.fingerprint) == (["experts"], before.fingerprint)


def test_the_fingerprint_covers_the_config_but_not_where_or_when_the_files_were_put(tmp_path):
    original = read_inventory(CHECKPOINTS / "qwen3_moe").fingerprint
    folder = shutil.copytree(CHECKPOINTS / "qwen3_moe", tmp_path / "copy", copy_function=shutil.copyfile)
    assert read_inventory(folder).fingerprint == original
    (config := folder / "config.json").write_text(config.read_text().replace("1e-06", "1e-05"))
    assert read_inventory(folder).fingerprint != original


def test_a_stored_inventory_gives_the_manifest_without_the_files(tmp_path):
    folder = shutil.copytree(CHECKPOINTS / "qwen3_moe", tmp_path / "copy")
    manifest, packed = read_manifest(folder), read_inventory(folder).pack()
    shutil.rmtree(folder)
    assert derive_manifest(Inventory.unpack(packed)) == manifest
    with pytest.raises(BadCheckpoint, match="damaged"):
        Inventory.unpack(packed[:-9])
