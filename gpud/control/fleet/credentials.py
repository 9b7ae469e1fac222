"""What each worker is told about tokens: the keys that all share, and the tokens that are valid only there."""

import hmac
from collections.abc import Sequence

from msgspec.structs import replace

from gpud.control.decide.rows import WorkerRow
from gpud.protocol.seals import keys_digest, peer_token, seal
from gpud.protocol.wire import Credentials
from gpud.tokens import INFER, WORKER, forwarding_token, lookup_hash

LOGS = "logs"
"""The role in which the controller reads a worker's engine logs, which no API key may do."""
NEIGHBOURS = 32
"""In a larger fleet a worker knows only so many others, or each join would change every target."""


def logs_token(worker: WorkerRow) -> str:
    return hmac.digest(worker.secret, LOGS.encode(), "sha256").hex()


def credentials_by_worker(shared: Credentials, workers: Sequence[WorkerRow]) -> dict[int, Credentials]:
    ring = [worker for worker in workers if shared.guarded or worker.info.guarded]
    digest = keys_digest(shared)
    seals = {worker.id: seal(worker.secret, digest) for worker in ring}
    peer_hashes = {worker.id: lookup_hash(peer_token(worker.secret)) for worker in ring}
    neighbours_of = {worker.id: _neighbours(ring, position) for position, worker in enumerate(ring)}
    found = {}
    for worker in workers:
        neighbours = neighbours_of.get(worker.id, [])
        own = {lookup_hash(forwarding_token(worker.secret)): INFER, lookup_hash(logs_token(worker)): LOGS}
        own |= {peer_hashes[other.id]: WORKER for other in neighbours}
        found[worker.id] = replace(
            shared,
            roles=shared.roles | own,
            own=list(own),
            neighbours={other.id: other.info.address for other in neighbours},
            seals={other.id: seals[other.id] for other in [worker, *neighbours] if other.id in seals},
        )
    return found


def _neighbours(ring: Sequence[WorkerRow], position: int) -> list[WorkerRow]:
    """As many on either side, so that being neighbours is mutual."""
    reach = min(NEIGHBOURS, len(ring)) // 2
    positions = {(position + step) % len(ring) for step in range(-reach, reach + 1)} - {position}
    return [ring[other] for other in sorted(positions)]
