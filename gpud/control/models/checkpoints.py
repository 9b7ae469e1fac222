"""Hands out the deployed models' manifests, weights and hashes."""

from pathlib import Path

from gpud.checkpoint.external.checkpoint import pieces
from gpud.checkpoint.layout import Weight
from gpud.checkpoint.manifest import Manifest, changed_shard, read_manifest
from gpud.control.decide.rows import ModelRow
from gpud.control.state import State
from gpud.errors import BadCheckpoint, NotFound


class Checkpoints:
    """The one way to a deployed model's files, for workers and for the controller's own routers."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._manifests: dict[int, Manifest] = {}
        self._digests: dict[int, dict[str, str]] = {}

    def forget_removed(self) -> None:
        for notes in (self._manifests, self._digests):
            for number in set(notes) - self._state.store.models.by_id.keys():
                del notes[number]

    def as_deployed(self, model: ModelRow) -> Manifest:
        """What the checkpoint was, whatever has become of its weights since."""
        assert model.pinned and model.folder
        if (manifest := self._manifests.get(model.id)) is None:
            manifest = read_manifest(Path(model.folder))
            if manifest.fingerprint != model.pinned.fingerprint:
                raise _changed(model, "its config or weights")
            self._manifests[model.id] = manifest
        return manifest

    def manifest(self, number: int) -> Manifest:
        """Refuses a checkpoint that is no longer the one that was deployed."""
        return self.as_deployed(self._unchanged(number))

    def weight(self, number: int, name: str) -> Weight:
        """For an outside engine, a piece of a file."""
        model = self._unchanged(number)
        assert model.pinned and model.folder
        if not model.outside:
            return self.as_deployed(model).weight(name).under(Path(model.folder))
        if not (found := [weight for key, _, weight in pieces(model.pinned.stamps) if key == name]):
            raise NotFound(f"the checkpoint has no piece named {name!r}")
        return found[0].under(Path(model.folder))

    def digest(self, number: int, name: str) -> str:
        weight, digests = self.weight(number, name), self._digests.setdefault(number, {})
        if name not in digests:
            digest = weight.sha256()
            self._unchanged(number)  # it may have been written meanwhile
            digests[name] = digest
        return digests[name]

    def _unchanged(self, number: int) -> ModelRow:
        model = self._state.store.models.by_id.get(number)
        if model is None or model.pinned is None or model.folder is None:
            raise NotFound(f"there is no model with id {number} and a complete checkpoint")
        if shard := changed_shard(Path(model.folder), model.pinned.stamps):
            raise _changed(model, shard)
        return model


def _changed(model: ModelRow, what: str) -> BadCheckpoint:
    return BadCheckpoint(
        f"the checkpoint in {model.folder} has changed on disk since {model.name} was deployed ({what}); "
        "put it back as it was, or remove the model and deploy it again"
    )
