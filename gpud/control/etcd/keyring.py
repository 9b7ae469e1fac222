"""The pool's three tokens, which every controller must have, and the secret with which etcd's values are encrypted."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

import msgspec
from msgspec import Struct

from gpud.control.etcd.cipher import Cipher, Undecryptable
from gpud.control.etcd.client import Put, Stored
from gpud.control.etcd.log import KEYRING, decode_plain
from gpud.tokens import ADMIN, JOIN, SCRAPE, ensure_token, write_private

Tokens = dict[str, str]
"""By role."""


class _Keyring(Struct):
    tokens: bytes
    """Encrypted with the pool's secret."""
    secret: bytes
    """Encrypted with the admin token. Not with the join token, since every worker has that."""
    open_secret: bytes = b""
    """Only while the controllers and etcd are all on one machine, where anybody may use the API without a token."""


def folder_tokens(folder: Path) -> Tokens:
    """Makes those that are missing."""
    return {role: ensure_token(folder / f"{role}.token") for role in (ADMIN, JOIN, SCRAPE)}


def write_tokens(folder: Path, tokens: Tokens) -> None:
    for role, token in tokens.items():
        write_private(folder / f"{role}.token", f"{token}\n".encode())


def put_keyring(cipher: Cipher, tokens: Tokens, is_open: bool) -> Put:
    keyring = _Keyring(
        cipher.encrypt(KEYRING, msgspec.json.encode(tokens)),
        Cipher(tokens[ADMIN].encode()).encrypt(KEYRING, cipher.secret),
        cipher.secret if is_open else b"",
    )
    return Put(KEYRING, msgspec.json.encode(keyring))


def tokens_in(stored: Stored, cipher: Cipher) -> Tokens:
    return msgspec.json.decode(cipher.decrypt(KEYRING, decode_plain(stored, _Keyring).tokens), type=Tokens)


def is_open(stored: Stored) -> bool:
    return bool(decode_plain(stored, _Keyring).open_secret)


def unlock(stored: Stored, known_secret: bytes, admin_tokens: Iterable[str], may_be_open: bool) -> Cipher | None:
    """None if nothing fits. An open secret proves nothing of who wrote it, so it counts only where it may be open."""
    keyring = decode_plain(stored, _Keyring)
    candidates = [known_secret, keyring.open_secret if may_be_open else b""]
    for token in filter(None, admin_tokens):
        with contextlib.suppress(Undecryptable):
            candidates.append(Cipher(token.encode()).decrypt(KEYRING, keyring.secret))
    for cipher in map(Cipher, filter(None, candidates)):
        with contextlib.suppress(Undecryptable):
            tokens_in(stored, cipher)
            return cipher
    return None
