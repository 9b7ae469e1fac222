"""Secrets: making them, keeping them in files, and knowing them by their hashes."""

import hashlib
import hmac
import os
import re
import secrets
from pathlib import Path

from gpud.errors import Invalid
from gpud.files import read_text, user_path

ADMIN, JOIN, SCRAPE, INFER, WORKER = "admin", "join", "scrape", "infer", "worker"
"""Roles. The first three each have a file in the controller's data folder."""
RELAY = "relay"
"""The role in which one daemon calls another's worker. It may say for whom it passes a request on."""
IDENTITY = "worker.identity"
"""The file by which a worker is known, in its data folder."""
_PREFIX = "gpud_"


def new_token() -> str:
    return _PREFIX + secrets.token_urlsafe(32)


def token_hash(token: str) -> str:
    """What a controller stores. It proves itself to a token's holder with this, so no worker may learn it."""
    return hashlib.sha256(token.encode()).hexdigest()


def lookup_hash(token: str) -> str:
    """What every daemon knows a token by. The time that a look-up takes then tells nothing about any token."""
    return rehash(token_hash(token))


def rehash(stored_hash: str) -> str:
    """A token's `lookup_hash`, from its `token_hash`."""
    return token_hash(stored_hash)


def forwarding_token(worker_secret: bytes) -> str:
    """What a benchmark shows to that worker."""
    return hmac.digest(worker_secret, b"forwarding", "sha256").hex()


def relay_token(callee_secret: bytes, caller: int) -> str:
    """What one worker, or the controller, shows to another. It names the caller, and is valid at no third."""
    return f"relay.{caller}.{hmac.digest(callee_secret, b'relay %d' % caller, 'sha256').hex()}"


def relay_caller(callee_secret: bytes, token: str) -> int | None:
    """The reverse. None for any other token."""
    claim = re.fullmatch(r"relay\.([0-9]{1,18})\.[0-9a-f]{64}", token)
    if claim and callee_secret and hmac.compare_digest(token, relay_token(callee_secret, int(claim[1]))):
        return int(claim[1])
    return None


def read_token(path: Path) -> str:
    try:
        text = read_text(path)
    except (OSError, Invalid) as error:
        if path.name.startswith(_PREFIX) and len(path.name) == len(new_token()):  # which must not reach a log
            raise Invalid("a token was given in place of a file's name; put it in a file, or in GPUD_TOKEN") from None
        raise Invalid(f"cannot read the token file {path}: {error}") from None
    return _checked(text, path)


def _checked(text: str, origin: object) -> str:
    if not ((token := text.strip()) and token.isascii() and token.isprintable()):
        raise Invalid(f"{origin} does not hold a token: one line of ASCII")
    return token


def given_token(file: str | None) -> str:
    """From the file if one is named, else from GPUD_TOKEN, else empty."""
    if not file:
        return (token := os.environ.get("GPUD_TOKEN", "").strip()) and _checked(token, "GPUD_TOKEN")
    return read_token(credential_path(file))


def credential_path(name: str) -> Path:
    """Under systemd, a bare name is a credential."""
    return os.environ.get("CREDENTIALS_DIRECTORY", "") / user_path(name)


def ensure_token(path: Path) -> str:
    if not path.exists():
        write_private(path, f"{new_token()}\n".encode())
    return read_token(path)


def write_private(path: Path, data: bytes) -> None:
    """Replace a file whole or not at all, with mode 0600."""
    draft = path.with_name(path.name + ".new")
    try:
        with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as stream:
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
