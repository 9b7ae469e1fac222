"""Secrets: making them, keeping them in files, and knowing them by their hashes."""

import hashlib
import hmac
import os
import secrets
from pathlib import Path

from gpud.errors import Invalid

ADMIN, JOIN, SCRAPE, INFER, WORKER = "admin", "join", "scrape", "infer", "worker"
"""Roles. The first three each have a file in the controller's data folder."""


def new_token() -> str:
    return "gpud_" + secrets.token_urlsafe(32)


def token_hash(token: str) -> str:
    """Tokens are looked up by this, so the time that a look-up takes tells nothing about any token."""
    return hashlib.sha256(token.encode()).hexdigest()


def forwarding_token(worker_secret: bytes) -> str:
    """What the controller shows when it passes a request on to that worker."""
    return hmac.digest(worker_secret, b"forwarding", "sha256").hex()


def read_token(path: Path) -> str:
    try:
        token = path.read_text("utf-8-sig").strip()
    except (OSError, UnicodeDecodeError) as error:
        raise Invalid(f"cannot read the token file {path}: {error}") from None
    if not (token.isascii() and token.isprintable() and token):
        raise Invalid(f"{path} does not hold a token: one line of ASCII")
    return token


def given_token(file: str | None) -> str:
    """From the file if one is named, else from GPUD_TOKEN, else empty. Under systemd, a bare name is a credential."""
    if not file:
        return os.environ.get("GPUD_TOKEN", "").strip()
    return read_token(os.environ.get("CREDENTIALS_DIRECTORY", "") / Path(file).expanduser())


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
