"""Learning from other workers which keys were made or revoked, while the controller is away."""

import contextlib
import hmac
from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace

from gpud.dialer import Dialer
from gpud.errors import GpudError
from gpud.protocol import wire
from gpud.protocol.seals import KEYS_PATH, keys_digest, peer_token, seal
from gpud.protocol.wire import Credentials, Target

PATIENCE_SECONDS = 1.0


def ask_neighbours(target: Target, dialer: Dialer) -> list[Credentials]:
    """What those in reach say. None of it is checked yet."""
    token = peer_token(target.channel_secret)

    def ask(worker: int, address: str) -> Credentials | None:
        try:
            with contextlib.closing(dialer.client(address, worker, token)) as client:
                reply = client.send("GET", KEYS_PATH, timeout=PATIENCE_SECONDS, allow_redirects=False)
            return wire.decode(reply.content, Credentials)
        except GpudError:
            return None

    addresses = target.credentials.neighbours
    with ThreadPoolExecutor(len(addresses) or 1, "peer-keys") as pool:
        return [answer for answer in pool.map(ask, addresses, addresses.values()) if answer]


def with_newest_keys(target: Target, answers: list[Credentials]) -> Target:
    """Only keys that the controller sealed for this worker count."""
    held = target.credentials
    newer = [answer for answer in answers if answer.serial > held.serial and _is_sealed(answer, target)]
    if not newer:
        return target
    newest = max(newer, key=lambda answer: answer.serial)
    roles = newest.roles | {digest: held.roles[digest] for digest in held.own}
    credentials = replace(held, roles=roles, keys=newest.keys, serial=newest.serial, seals=newest.seals)
    return replace(target, credentials=credentials)


def _is_sealed(answer: Credentials, target: Target) -> bool:
    expected = seal(target.channel_secret, keys_digest(answer))
    return hmac.compare_digest(answer.seals.get(target.worker_id, "").encode(), expected.encode())
