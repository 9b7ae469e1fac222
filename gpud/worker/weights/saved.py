"""What a worker keeps on disk about its models' checkpoints, so that it can start them while the controller is away."""

import contextlib
import hashlib
import re
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

import msgspec
from msgspec.structs import replace

from gpud.checkpoint.inventory import Inventory, Stamps, read_inventory, shard_samples
from gpud.errors import BadCheckpoint
from gpud.protocol.wire import ModelTarget
from gpud.tokens import write_private


class SavedCheckpoint:
    """One model's folder under `checkpoints/` in the worker's data folder."""

    def __init__(self, data_folder: Path, target: ModelTarget) -> None:
        self._target = target
        self._folder = data_folder / "checkpoints" / _key(target)
        self._old_manifest = data_folder / f"manifest-{_key(target)}.json"

    def inventory(self) -> Inventory | None:
        try:
            return Inventory.unpack((self._folder / "inventory").read_bytes())
        except (OSError, BadCheckpoint):
            return None

    def save_inventory(self, inventory: Inventory) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        write_private(self._folder / "inventory", inventory.pack())
        self._old_manifest.unlink(missing_ok=True)

    def hashes(self) -> dict[str, str]:
        """By the keys of their extents. One that is lost, as on a line cut short by a crash, is asked for again."""
        try:
            text = (self._folder / "hashes").read_text(errors="replace")
        except OSError:
            return {}
        return dict(re.findall(r"([0-9a-f]{32}) ([0-9a-f]{64})\n", text))

    def save_hashes(self, hashes: Mapping[str, str]) -> None:
        with contextlib.suppress(OSError), (self._folder / "hashes").open("a") as stream:
            stream.writelines(f"{key} {sha256}\n" for key, sha256 in hashes.items())

    def inventory_from_0_1_0(self) -> Inventory | None:
        """That release saved neither the config nor the tensor table, but enough to recognise the files with them."""
        folder = Path(self._target.folder)
        try:
            old = msgspec.json.decode(self._old_manifest.read_bytes(), type=_OldManifest)
            found = read_inventory(folder)
            digest = hashlib.sha256(found.config.encode() + msgspec.msgpack.encode(old.layout))
            digest.update(b"".join(shard_samples(folder, found.stamps)))
        except (OSError, BadCheckpoint, msgspec.DecodeError):
            return None
        if found.stamps != old.stamps or digest.hexdigest()[:32] != old.fingerprint:
            return None
        return replace(found, fingerprint=old.fingerprint, texts=old.texts)


def forget_all_but(data_folder: Path, targets: Iterable[ModelTarget]) -> None:
    kept = {_key(target) for target in targets}
    for folder in data_folder.glob("checkpoints/*"):
        if folder.name not in kept:
            shutil.rmtree(folder, ignore_errors=True)
    for file in data_folder.glob("manifest-*.json"):
        if file.stem.removeprefix("manifest-") not in kept:
            file.unlink(missing_ok=True)


class _OldManifest(msgspec.Struct):
    layout: object
    texts: dict[str, str]
    fingerprint: str
    stamps: Stamps


def _key(target: ModelTarget) -> str:
    return f"{target.id}-{target.fingerprint}"
