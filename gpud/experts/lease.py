"""What a Python client and the controller tell each other: a `Renewal` goes up, and a `Lease` comes down."""

import hashlib
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct, structs

from gpud.checkpoint.manifest import Manifest
from gpud.checkpoint.spec import ModelSpec
from gpud.formats.weight import Span
from gpud.protocol.expert_set import ExpertSet
from gpud.protocol.wire import Peer

_SAMPLE_BYTES = 256


class Renewal(Struct, frozen=True, kw_only=True):
    protocol: int
    model: int = 0
    """The id of the model whose outline the client has."""
    suspects: list[int] = []
    """Workers that it cannot reach."""
    tokens: dict[int, Annotated[int, Meta(ge=0, le=2**40)]] = {}
    """By expert number: the tokens routed since the last renewal."""


class Outline(Struct, frozen=True, kw_only=True):
    """What a router must know of a model."""

    fingerprint: str
    spec: ModelSpec
    heal_seconds: float

    @staticmethod
    def of(manifest: Manifest, heal_seconds: float) -> "Outline":
        """Without the decoder, whose layers are of many kinds and mean nothing to a router."""
        spec = structs.replace(manifest.spec, architecture=None)
        return Outline(fingerprint=manifest.fingerprint, spec=spec, heal_seconds=heal_seconds)


class Lease(Struct, frozen=True, kw_only=True):
    model: int
    outline: Outline | None
    """None if the client has it."""
    caller: int
    peers: list[Peer]
    routes: dict[int, ExpertSet]
    """What each of the peers can serve, by their ids."""
    lost: list[int]
    interval: float
    """Seconds until the next renewal."""


class Origin(Struct, frozen=True, kw_only=True):
    """Where a model's checkpoint came from, and how to know a copy of it."""

    source: str
    """A folder on the controller, or `ID@COMMIT` on the Hugging Face hub."""
    fingerprint: str
    expert_samples: str


def sample_experts(manifest: Manifest, folder: Path) -> str:
    """A digest of a little of every expert. The fingerprint's samples could all miss a fine-tune of a few of them."""
    digest = hashlib.sha256()
    for expert in manifest.layout.experts:
        for span in expert.spans:
            digest.update(Span(span.file, span.offset, min(span.size, _SAMPLE_BYTES)).under(folder).read())
    return digest.hexdigest()[:32]
