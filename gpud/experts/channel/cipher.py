"""Encrypts and signs the channel's frames with AES-256-GCM, whichever transport carries them.

A frame is an envelope in the clear (the caller's id, a salt and a count), the message, and a tag. Each sender draws a
salt, derives a key of its own from that and the pair's key, and counts its frames, so no key meets a nonce twice.
A replayed call gains nothing: calls change no state, and the reply is sealed anew.
"""

import hmac
import itertools
import secrets
import struct
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from gpud.errors import Invalid, Unauthorized

_ENVELOPE = struct.Struct("<q16s8s")
_START, _TAG = _ENVELOPE.size, 16
_NONCE = slice(_START - 12, _START)
_UNSEALED = bytes(16)
"""The salt of a frame that has no tag: any while tokens are off, and the refusal of a caller that has no key."""
_MOST_SALTS = 256

Frame = bytes | memoryview


def caller_of(frame: Frame) -> int:
    """Who the frame claims to be from, or for."""
    if len(frame) < _START:
        raise Invalid("malformed channel message: it is too short")
    caller: int = _ENVELOPE.unpack_from(frame)[0]
    return caller


def unsealed(frame: Frame) -> memoryview | None:
    """The message of a frame that anybody could have made, or None for any other."""
    return memoryview(frame)[_START:] if frame[8:24] == _UNSEALED else None


class Cipher:
    """One end's use of the key between a caller and a worker. With an empty key it leaves messages as they are."""

    def __init__(self, key: bytes, caller: int, end: Literal["caller", "worker"], encrypts: bool = True) -> None:
        """Unless it `encrypts`, messages can be read on the way, but not changed."""
        self.key, self._encrypts, self._calls = key, encrypts, end == "caller"
        salt = secrets.token_bytes(16) if key else _UNSEALED
        self._prefix, self._count = _ENVELOPE.pack(caller, salt, b"")[:-8], itertools.count()
        self._own = self._derive(salt, self._calls)
        self._theirs: dict[bytes, AESGCM] = {}

    def seal(self, parts: Sequence[Any]) -> Frame:
        """The frame for a message in several buffers. Any thread may call it."""
        envelope = self._prefix + next(self._count).to_bytes(8, "little")
        if not self.key:
            return b"".join([envelope, *parts])
        if not self._encrypts:
            signed = b"".join([envelope, *parts])
            return signed + self._own.encrypt(envelope[_NONCE], b"", signed)
        message = b"".join(parts)
        frame = np.empty(_START + len(message) + _TAG, np.uint8).data
        frame[:_START] = envelope
        self._own.encrypt_into(envelope[_NONCE], message, envelope, frame[_START:])
        return frame

    def open(self, frame: Frame) -> memoryview:
        """The message of a frame from the other end."""
        view = memoryview(frame)
        if not self.key:
            return view[_START:]
        if len(view) < _START + _TAG:
            raise Invalid("malformed channel message: it is too short")
        envelope = bytes(view[:_START])
        salt = envelope[8:24]
        theirs = self._theirs.get(salt) or self._derive(salt, not self._calls)
        try:
            if self._encrypts:
                message = memoryview(theirs.decrypt(envelope[_NONCE], view[_START:], envelope))
            else:
                theirs.decrypt(envelope[_NONCE], view[-_TAG:], view[:-_TAG])
                message = view[_START:-_TAG]
        except InvalidTag:
            raise Unauthorized("the channel message is not signed with the right key") from None
        if len(self._theirs) >= _MOST_SALTS:
            self._theirs.clear()
        self._theirs[salt] = theirs
        return message

    def _derive(self, salt: bytes, for_calls: bool) -> AESGCM:
        """Each direction has its own, so that a call cannot be passed off as a reply."""
        purpose = b"channel %d %d " % (for_calls, self._encrypts)
        return AESGCM(hmac.digest(self.key, purpose + salt, "sha256"))
