"""What travels on the channel: one frame of a signature, a header's length, the header, and raw arrays."""

import hashlib
import hmac
from collections.abc import Sequence
from typing import Annotated, Literal, TypeVar

import msgspec
import numpy as np
from msgspec import Meta, Struct

from gpud.errors import Invalid, Unauthorized
from gpud.protocol.wire import PROTOCOL

MAX_TOKENS = 2048
SMALL_TOKENS = 256
"""No decoding step has more. A call of up to so many never waits behind a larger one."""
MAX_BYTES = 256 * 2**20
SLOW_LINK = 5e6
"""The bytes a second that deadlines allow for."""
CONTROLLER = 0
"""The caller id of the controller."""
_SIGNATURE, _START = 32, 36


class ExpertCall(Struct, kw_only=True, omit_defaults=True):
    """An `experts` call is followed by float32 x [tokens, H], int32 ids [tokens, top_k] and their float32 weights."""

    protocol: int
    kind: Literal["experts", "digests", "ping", "nudge"] = "experts"
    caller: int = CONTROLLER
    nonce: int = 0
    model: int = 0
    fingerprint: str = ""
    row: Annotated[int, Meta(ge=0)] = 0
    tokens: Annotated[int, Meta(ge=0, le=MAX_TOKENS)] = 0
    top_k: Annotated[int, Meta(ge=0, le=4096)] = 0
    patience: Annotated[float, Meta(ge=0)] = 1.0
    """Seconds after which the caller gives up, not counting the time that the call is known to wait its turn."""
    about: int = 0
    """Of a ping: the nonce of the call that its sender waits for."""

    @property
    def large(self) -> bool:
        return self.tokens > SMALL_TOKENS or self.kind == "digests"


class ExpertReply(Struct, kw_only=True, omit_defaults=True):
    """Followed by the float32 sum [tokens, H], unless something is `missing` or there is an `error`."""

    nonce: int = 0
    boot: str = ""
    error: str = ""
    busy: bool = False
    """With an `error`: there was no room to queue the call, which may be sent again."""
    closed: bool = False
    """With an `error`: the peer's machine refused or closed the connection, as it does once the process has ended."""
    queued: bool = False
    """To a ping: the call that it is about waits its turn."""
    missing: list[int] = []
    digests: dict[str, dict[int, str]] = {}


Header = TypeVar("Header", ExpertCall, ExpertReply)
_DECODERS = {kind: msgspec.msgpack.Decoder(kind) for kind in (ExpertCall, ExpertReply)}


def call(kind: Literal["digests", "ping", "nudge"]) -> ExpertCall:
    return ExpertCall(protocol=PROTOCOL, kind=kind)


def client_id(token_hash: str) -> int:
    """The caller id of the Python clients that have this token. Only these are negative."""
    return -1 - int(token_hash[:15], 16)


def pair_key(secret: bytes, caller: int) -> bytes:
    """A worker derives each caller's key from its own secret, so no caller can pass for another."""
    return hmac.digest(secret, b"caller %d" % caller, "sha256") if secret else b""


def pack(header: ExpertCall | ExpertReply, arrays: Sequence[np.ndarray], key: bytes) -> bytes:
    text = msgspec.msgpack.encode(header)
    padding = -(_START + len(text)) % 4
    parts: list[bytes | memoryview] = [len(text).to_bytes(4, "little"), text, bytes(padding)]
    parts += [array.data for array in arrays]
    if not key:
        return b"".join([bytes(_SIGNATURE), *parts])
    signature = hmac.new(key, digestmod=hashlib.sha256)
    for part in parts:
        signature.update(part)
    return b"".join([signature.digest(), *parts])


def unpack(frame: bytes, kind: type[Header]) -> tuple[Header, memoryview]:
    view = memoryview(frame)
    end = _START + int.from_bytes(view[_SIGNATURE:_START], "little")
    try:
        return _DECODERS[kind].decode(view[_START:end]), view[end + -end % 4 :]  # type: ignore[return-value]
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Invalid(f"malformed channel message: {error}") from None


def check_signature(frame: bytes, key: bytes) -> None:
    if key and not hmac.compare_digest(frame[:_SIGNATURE], hmac.digest(key, memoryview(frame)[_SIGNATURE:], "sha256")):
        raise Unauthorized("the channel message is not signed with the right key")


def call_arrays(header: ExpertCall, payload: memoryview, hidden: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    tokens, top_k = header.tokens, header.top_k
    if not tokens or not top_k or len(payload) != 4 * tokens * (hidden + 2 * top_k):
        raise Invalid(
            f"malformed channel message: {len(payload)} bytes are not {tokens} tokens with {top_k} experts each"
        )
    words = np.frombuffer(payload, np.float32)
    x, ids, weights = words[: tokens * hidden], words[tokens * hidden : -tokens * top_k], words[-tokens * top_k :]
    return x.reshape(tokens, hidden), ids.view(np.int32).reshape(tokens, top_k), weights.reshape(tokens, top_k)
