"""A caller's connection to one worker, which carries one call at a time and knows that call's reply from any other."""

import secrets
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpud.errors import GpudError
from gpud.experts.channel import messages
from gpud.experts.channel.cipher import Cipher, unsealed
from gpud.experts.channel.messages import ExpertCall, ExpertReply
from gpud.experts.channel.transport import Connection, Spin, sleep_on
from gpud.protocol.wire import Peer


class CallOutcome(NamedTuple):
    answer: ExpertReply
    """Its `error` also tells of a peer that did not answer."""
    payload: memoryview = memoryview(b"")


class PeerLink:
    def __init__(self, peer: Peer, caller: int, connection: Connection) -> None:
        self.peer, self.caller, self.connection = peer, caller, connection
        self.nonce = secrets.randbits(62)
        """Of the last call."""
        self.has_answered = False
        self._cipher = Cipher(peer.key, caller, "caller", peer.endpoint.encrypted)

    def send(self, call: ExpertCall, arrays: Sequence[np.ndarray] = ()) -> None:
        self.nonce = call.nonce = self.nonce + 1
        self.connection.send(self._cipher.seal(messages.pack(call, arrays)))

    def receive(self) -> CallOutcome | None:
        frame = self.connection.receive()
        if frame is None:
            return None
        if self.peer.key and (message := unsealed(frame)) is not None:
            # Forging a refusal gains no more than cutting the line. Nothing else of it is believed.
            refusal = messages.unpack(message, ExpertReply)[0].error
            raise GpudError(refusal or "its answer is not signed")
        answer, payload = messages.unpack(self._cipher.open(frame), ExpertReply)
        # The controller must notice a restart. A router may go on, since each of its calls names the checkpoint.
        restarted = self.caller == messages.CONTROLLER and answer.boot != self.peer.boot
        if not answer.error and (answer.nonce != self.nonce or restarted):
            raise GpudError("another process answers at its address")
        self.has_answered = True
        return CallOutcome(answer, payload)

    def round_trip(self, call: ExpertCall, arrays: Sequence[np.ndarray] = ()) -> float:
        """The seconds until the answer. Raises a GpudError if that is an error, or late."""
        began = time.perf_counter()
        self.send(call, arrays)
        spin = Spin()
        while (outcome := self.receive()) is None:
            if time.perf_counter() - began > call.patience:
                raise GpudError(f"no answer in {call.patience:.1f} s")
            if not spin.again():
                sleep_on([self.connection], 0.02)
        if outcome.answer.error:
            raise GpudError(outcome.answer.error)
        return time.perf_counter() - began

    def close(self) -> None:
        self.connection.close()
