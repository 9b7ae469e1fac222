"""The answering side of the expert channel. One thread owns the socket."""

import collections
import logging
import os
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import zmq

from gpud.errors import Forbidden, GpudError, Invalid, Unauthorized, describe
from gpud.experts.channel import messages
from gpud.experts.channel.client import context, readable
from gpud.experts.channel.messages import ExpertCall, ExpertReply
from gpud.experts.store import ExpertStore, LocalWork
from gpud.loop import Loop
from gpud.protocol.wire import Target, check_protocol
from gpud.tokens import ADMIN, INFER

log = logging.getLogger(__name__)

INLINE_BYTES = 128 * 2**20
"""A call that reads fewer weights is done on the socket's thread, as a hand-over would cost a tenth of its time."""

Result = tuple[ExpertReply, list[np.ndarray]]


class ChannelServer:
    def __init__(
        self, host: str, port: int, curve_secret: bytes | None, boot: str, on_nudge: Callable[[], None]
    ) -> None:
        self.stores: Mapping[tuple[int, str], ExpertStore] = {}
        """By model id and fingerprint."""
        self.loop = Loop("channel", self._serve, 1.0)
        self._boot, self._on_nudge = boot, on_nudge
        self._keys: Mapping[int, bytes] | None = {}
        self._decoding = False
        """The last call was a small one for experts, so the next layer's is about to come."""
        self._pool = ThreadPoolExecutor(2, "experts")
        self._deadlines: dict[object, float] = {}
        self._finished: collections.deque[list[bytes]] = collections.deque()
        self._doorbell = os.eventfd(0, os.EFD_CLOEXEC)
        self._socket = context().socket(zmq.ROUTER)
        self._socket.ipv6 = ":" in host
        self._socket.rcvhwm = 2  # a link carries one call at a time; by default a stranger could park 1,000 here
        if curve_secret:
            self._socket.curve_secretkey, self._socket.curve_server = curve_secret, True
        try:
            self._socket.bind(f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}")
        except zmq.ZMQError as error:
            self._socket.close()
            raise GpudError(f"cannot open the channel on {host} port {port}: {error.strerror}") from None
        self.port = int(self._socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def admit(self, target: Target) -> None:
        """Nobody is admitted before the first call of this. Without a secret, everybody is."""
        clients = [messages.client_id(key) for key, role in target.credentials.roles.items() if role in (ADMIN, INFER)]
        secret, everyone = target.channel_secret, (messages.CONTROLLER, *target.callers, *clients)
        self._keys = {caller: messages.pair_key(secret, caller) for caller in everyone} if secret else None

    def stop(self) -> None:
        os.eventfd_write(self._doorbell, 1)
        if self.loop.stop():
            self._socket.close()
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _serve(self) -> float:
        eager, self._decoding = self._decoding, False
        for source in readable([self._socket, self._doorbell], 0.5, eager):
            if source != self._doorbell:
                sender, *frames = self._socket.recv_multipart()
                self._receive(sender, frames[0])
                continue
            os.eventfd_read(self._doorbell)
            while self._finished:
                self._send(*self._finished.popleft())
        return 0

    def _send(self, receiver: bytes, frame: bytes) -> None:
        self._socket.send(receiver, zmq.SNDMORE)
        self._socket.send(frame, copy=False)

    def _receive(self, sender: bytes, frame: bytes) -> None:
        try:
            call, payload = messages.unpack(frame, ExpertCall)
            check_protocol(call.protocol)
            key = b"" if self._keys is None else self._keys.get(call.caller)
            if key is None:
                who = "the client's token" if call.caller < 0 else f"worker {call.caller}"
                raise Unauthorized(f"{who} is not among this worker's callers")
            messages.check_signature(frame, key)
            if call.caller < 0 and call.kind not in ("experts", "ping"):
                raise Forbidden(f"a client may only call experts and ping, not send `{call.kind}`")
            work, quick = self._plan(call, payload)
        except GpudError as error:
            self._send(sender, messages.pack(ExpertReply(error=str(error)), (), b""))
            return
        if quick:
            self._decoding = call.kind == "experts"
            self._send(sender, self._perform(work, call, key))
        else:
            self._deadlines[work] = time.monotonic() + call.patience
            self._pool.submit(self._perform_aside, sender, work, call, key)

    def _plan(self, call: ExpertCall, payload: memoryview) -> tuple[Callable[[], Result], bool]:
        """Check a call. Returns its work, and whether that is quick."""
        if call.kind == "nudge":
            self._on_nudge()
        if call.kind in ("nudge", "ping"):
            if min(self._deadlines.copy().values(), default=np.inf) < time.monotonic():
                raise GpudError("a computation on it is past its deadline")
            return lambda: (ExpertReply(), []), True
        store = self.stores.get((call.model, call.fingerprint))
        if store and call.row >= len(store.spec.moe_layers):
            raise Invalid(f"malformed channel message: there is no MoE layer number {call.row}")
        if call.kind == "digests":
            return lambda: (ExpertReply(digests=store.digests(call.row) if store else {}), []), False
        if store is None:
            return lambda: (ExpertReply(missing=[-1]), []), True
        x, ids, weights = messages.call_arrays(call, payload, store.spec.hidden)
        if call.top_k > store.spec.top_k:
            raise Invalid(f"malformed channel message: a token may name at most {store.spec.top_k} experts")
        if ids.min() < -1 or ids.max() >= store.spec.experts:
            raise Invalid("malformed channel message: an expert id is out of range")
        share = store.compute(call.row, x, ids, weights)
        if share.rest is not None and (missing := np.unique(share.rest[share.rest >= 0]).tolist()):
            return lambda: (ExpertReply(missing=missing), []), True
        return partial(_sum, share), ids.size * store.expert_bytes <= INLINE_BYTES

    def _perform(self, work: Callable[[], Result], call: ExpertCall, key: bytes) -> bytes:
        try:
            answer, arrays = work()
        except Exception as error:
            log.exception("a channel call failed")
            answer, arrays = ExpertReply(error=describe(error)), []
        answer.nonce, answer.boot = call.nonce, self._boot
        return messages.pack(answer, arrays, key)

    def _perform_aside(self, sender: bytes, work: Callable[[], Result], call: ExpertCall, key: bytes) -> None:
        try:
            if time.monotonic() < self._deadlines[work]:
                self._finished.append([sender, self._perform(work, call, key)])
                os.eventfd_write(self._doorbell, 1)
        finally:  # a deadline that stayed would fail every ping for good
            del self._deadlines[work]


def _sum(share: LocalWork) -> Result:
    total = np.zeros(share.x.shape, np.float32)
    share.add_to(total)
    return ExpertReply(), [total]
