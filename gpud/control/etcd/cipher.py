"""What goes to etcd is encrypted, so that whoever reads or writes there gains nothing."""

import hmac
import secrets

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from gpud.errors import Conflict

_NONCE_BYTES = 12


class Undecryptable(Conflict):
    pass


class Cipher:
    """`place` says where a value belongs, and it cannot be decrypted for any other."""

    def __init__(self, secret: bytes) -> None:
        self.secret = secret
        self._aes = AESGCM(hmac.digest(secret, b"etcd", "sha256"))

    def encrypt(self, place: str, data: bytes) -> bytes:
        nonce = secrets.token_bytes(_NONCE_BYTES)
        return nonce + self._aes.encrypt(nonce, data, place.encode())

    def decrypt(self, place: str, data: bytes) -> bytes:
        try:
            return self._aes.decrypt(data[:_NONCE_BYTES], data[_NONCE_BYTES:], place.encode())
        except (InvalidTag, ValueError):
            raise Undecryptable(f"{place} in etcd was not written by a controller of this pool") from None
