"""Reads a checkpoint when it is deployed, and notes in the model's row what it was."""

import contextlib
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from gpud.checkpoint import source
from gpud.checkpoint.external import source as external_source
from gpud.checkpoint.external.checkpoint import fingerprint, read_external
from gpud.checkpoint.inventory import errors_in, read_inventory
from gpud.checkpoint.manifest import Manifest, derive_manifest
from gpud.control.decide.rows import ExternalPin, ModelRow, OwnPin
from gpud.control.placement.footprint import measure
from gpud.control.store.store import Store
from gpud.engine.text.tokenizer import Tokenizer
from gpud.errors import BadCheckpoint
from gpud.protocol.wire import Format


class Draft(NamedTuple):
    """A model's row, with what must be stored in the same transaction."""

    row: ModelRow
    inventory: bytes | None = None
    """Packed. None for an outside engine, and before a download."""

    def add_to(self, store: Store) -> ModelRow:
        row = store.models.add(self.row)
        if self.inventory:
            store.checkpoints.add_inventory(row.id, self.inventory)
        return row


def pin_source(
    row: ModelRow, named: external_source.ExternalSource, formats: Collection[Format], dry_run: bool
) -> Draft:
    """The row stays unpinned if its files have yet to be downloaded."""
    origin, choice = named
    if row.outside:
        return _draft_external(row, named, formats, dry_run)
    if isinstance(origin, Path):
        return pin_own(row, origin, choice)
    if dry_run:
        with contextlib.suppress(BadCheckpoint):
            return pin_own(row, source.cached_folder(origin), choice)
    return Draft(row)


def pin_own(row: ModelRow, folder: Path, choice: str = "") -> Draft:
    inventory = read_inventory(folder, choice)
    with errors_in(folder):
        manifest = derive_manifest(inventory)
    manifest.spec.check_backend(row.backend)
    if row.backend == "builtin":
        Tokenizer(manifest.texts, (), manifest.spec.family)  # so that a broken one is refused now, not on a worker
    row = structs.replace(
        row, folder=str(folder), pinned=OwnPin(manifest.fingerprint, manifest.stamps, measure(manifest))
    )
    row.sizing.check()
    return Draft(row, inventory.pack())


def outline_own(row: ModelRow, manifest: Manifest) -> ModelRow:
    """With the sizes of a model that is not downloaded yet. It is for placement to try, and is never stored."""
    manifest.spec.check_backend(row.backend)
    row = structs.replace(row, pinned=OwnPin("", {}, measure(manifest)))
    row.sizing.check()
    return row


def _draft_external(
    row: ModelRow, named: external_source.ExternalSource, formats: Collection[Format], dry_run: bool
) -> Draft:
    if isinstance(named.origin, Path):
        return pin_external(row, named.origin, named.choice, formats)
    if dry_run:
        with contextlib.suppress(BadCheckpoint):
            return pin_external(row, source.commit_folder(named.origin, offline=True), named.choice, formats)
    return Draft(row)


def pin_external(row: ModelRow, folder: Path, choice: str, formats: Collection[Format]) -> Draft:
    checkpoint, stamps = read_external(folder, choice, formats)
    row = structs.replace(row, folder=str(folder), pinned=ExternalPin(fingerprint(stamps), stamps, checkpoint))
    row.sizing.check()
    return Draft(row)
