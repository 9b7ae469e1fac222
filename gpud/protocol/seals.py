"""How workers pass keys on while the controller is away, without having to trust each other.

The controller seals each set of keys once for every worker, with that worker's secret, and gives the seals to its
neighbours. So a neighbour can hand a set on, but can neither alter it nor make an old one look new.
"""

import hashlib
import hmac

import msgspec

from gpud.protocol.wire import Credentials

KEYS_PATH = "/api/v1/peer-keys"


def peer_token(worker_secret: bytes) -> str:
    """What a worker shows when it asks a neighbour for its keys."""
    return hmac.digest(worker_secret, b"peer", "sha256").hex()


def keys_digest(credentials: Credentials) -> bytes:
    """Of what a seal covers."""
    covered = [credentials.serial, credentials.roles, credentials.keys]
    return hashlib.sha256(msgspec.json.encode(covered, order="sorted")).digest()


def seal(worker_secret: bytes, digest: bytes) -> str:
    return hmac.digest(worker_secret, b"keys " + digest, "sha256").hex()


def to_pass_on(credentials: Credentials) -> Credentials:
    """A worker's keys, without the tokens that are valid only at that worker."""
    roles = {digest: role for digest, role in credentials.roles.items() if digest not in credentials.own}
    return Credentials(roles=roles, keys=credentials.keys, serial=credentials.serial, seals=credentials.seals)
