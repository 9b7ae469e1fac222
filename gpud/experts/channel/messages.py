"""What travels on the channel: messages of a header's length, the header, and raw arrays."""

import hmac
from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeVar

import msgspec
import numpy as np
from msgspec import Meta, Struct

from gpud.errors import Invalid
from gpud.experts.channel import widths
from gpud.protocol.wire import PROTOCOL

MAX_TOKENS = 2048
SMALL_TOKENS = 256
"""No decoding step has more. A call of up to so many never waits behind a larger one."""
MAX_BYTES = 256 * 2**20
SLOW_LINK = 5e6
"""The bytes a second that deadlines allow for."""
CONTROLLER = 0
"""The caller id of the controller."""
_ALIGNMENT = 16
_F32, _I32 = np.dtype(np.float32), np.dtype(np.int32)


class ExpertCall(Struct, kw_only=True, omit_defaults=True):
    """An `experts` call is followed by x [tokens, H], int32 ids [tokens, top_k] and their float32 weights."""

    protocol: int
    kind: Literal["experts", "digests", "ping", "nudge", "echo"] = "experts"
    nonce: int = 0
    model: int = 0
    fingerprint: str = ""
    row: Annotated[int, Meta(ge=0)] = 0
    tokens: Annotated[int, Meta(ge=0, le=MAX_TOKENS)] = 0
    top_k: Annotated[int, Meta(ge=0, le=4096)] = 0
    width: widths.Width = "F32"
    block: Annotated[int, Meta(ge=0)] = 0
    """Both tell in which form x travels."""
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
_encode = msgspec.msgpack.Encoder().encode
_DECODERS = {kind: msgspec.msgpack.Decoder(kind) for kind in (ExpertCall, ExpertReply)}


def call(kind: Literal["digests", "ping", "nudge", "echo"], patience: float = 1.0) -> ExpertCall:
    return ExpertCall(protocol=PROTOCOL, kind=kind, patience=patience)


def client_id(lookup_hash: str) -> int:
    """The caller id of the Python clients that have this token. Only these are negative."""
    return -1 - int(lookup_hash[:15], 16)


def pair_key(secret: bytes, caller: int) -> bytes:
    """A worker derives each caller's key from its own secret, so no caller can pass for another."""
    return hmac.digest(secret, b"caller %d" % caller, "sha256") if secret else b""


def pack(header: ExpertCall | ExpertReply, arrays: Sequence[np.ndarray]) -> list[Any]:
    """A message, as buffers to be joined."""
    text = _encode(header)
    return [len(text).to_bytes(4, "little"), text, bytes(-(4 + len(text)) % _ALIGNMENT), *arrays]


def unpack(message: memoryview, kind: type[Header]) -> tuple[Header, memoryview]:
    end = 4 + int.from_bytes(message[:4], "little")
    try:
        return _DECODERS[kind].decode(message[4:end]), message[end + -end % _ALIGNMENT :]  # type: ignore[return-value]
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Invalid(f"malformed channel message: {error}") from None


def call_arrays(header: ExpertCall, payload: memoryview, hidden: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """x is float32, however it travelled."""
    tokens, top_k, x_bytes = header.tokens, header.top_k, widths.token_bytes(header.width, header.block, hidden)
    if not tokens or not top_k or not x_bytes or len(payload) != tokens * (x_bytes + 8 * top_k):
        raise Invalid(
            f"malformed channel message: {len(payload)} bytes are not {tokens} tokens with {top_k} experts each"
        )
    ids = np.ndarray((tokens, top_k), _I32, payload, tokens * x_bytes)
    weights = np.ndarray((tokens, top_k), _F32, payload, tokens * x_bytes + ids.nbytes)
    return widths.widen(header.width, header.block, tokens, hidden, payload), ids, weights
