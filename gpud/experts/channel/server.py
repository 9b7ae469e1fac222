"""The answering side of the expert channel. One thread owns the socket."""

import collections
import logging
import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import zmq

from gpud.errors import Forbidden, GpudError, Invalid, Unauthorized, describe
from gpud.experts.channel import messages
from gpud.experts.channel.client import context, readable
from gpud.experts.channel.lanes import CallLane, QueuedCall
from gpud.experts.channel.messages import ExpertCall, ExpertReply
from gpud.experts.channel.patience import call_seconds
from gpud.experts.store import ExpertStore, LocalWork
from gpud.loop import Loop
from gpud.protocol.wire import KeyLimits, Target, check_protocol
from gpud.tokens import ADMIN, INFER

log = logging.getLogger(__name__)

INLINE_BYTES = 128 * 2**20
"""A call that reads fewer weights is done on the socket's thread, as a hand-over would cost a tenth of its time.

But not while other messages wait, so that a ping is never behind more than one such call.
"""

Result = tuple[ExpertReply, list[np.ndarray]]


class _Computation(NamedTuple):
    work: Callable[[], Result]
    patience: float
    quick: bool


class ChannelServer:
    """Computes this worker's experts for others, and answers their pings meanwhile."""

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
        self._small_calls, self._large_calls = CallLane("small-calls"), CallLane("large-calls")
        self._limits: dict[int, KeyLimits] = {}
        """By caller."""
        self._names: dict[int, list[str]] = {}
        """By model: its name and its aliases."""
        self._finished: collections.deque[list[bytes]] = collections.deque()
        self._doorbell = os.eventfd(0, os.EFD_CLOEXEC)
        self._socket = context().socket(zmq.ROUTER)
        self._socket.ipv6 = ":" in host
        self._socket.rcvhwm = 2  # a link carries one call at a time; by default a stranger could park 1,000 here
        self._socket.sndhwm = 4  # and as many replies that it never reads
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
        roles, limits = target.credentials.roles, target.credentials.keys
        metered = {digest for digest, key in limits.items() if key.is_metered}  # nothing is counted here
        clients = [messages.client_id(digest) for digest in roles.keys() - metered if roles[digest] in (ADMIN, INFER)]
        self._names = {model.id: [model.name, *model.aliases] for model in target.models}
        self._limits = {messages.client_id(digest): key for digest, key in limits.items()}
        secret, everyone = target.channel_secret, (messages.CONTROLLER, *target.callers, *clients)
        self._keys = {caller: messages.pair_key(secret, caller) for caller in everyone} if secret else None

    def stop(self) -> None:
        os.eventfd_write(self._doorbell, 1)
        if self.loop.stop():
            self._socket.close()
        self._small_calls.stop()
        self._large_calls.stop()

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
            key = self._key_of(call)
            lane = self._large_calls if call.large else self._small_calls
            if call.kind in ("experts", "digests") and not lane.has_room(call.caller, len(frame)):
                self._send(sender, messages.pack(ExpertReply(error="its queue of calls is full", busy=True), (), b""))
                return
            messages.check_signature(frame, key)
            if call.caller < 0 and call.kind not in ("experts", "ping"):
                raise Forbidden(f"a client may only call experts and ping, not send `{call.kind}`")
            plan = self._plan(call, payload)
        except GpudError as error:
            self._send(sender, messages.pack(ExpertReply(error=str(error)), (), b""))
            return
        if isinstance(plan, ExpertReply):
            self._send(sender, self._pack(plan, [], call, key))
        elif plan.quick and not readable([self._socket], 0, eager=False):
            self._decoding = True
            self._send(sender, self._perform(plan.work, call, key))
        else:
            perform = partial(self._perform_aside, sender, plan.work, call, key)
            lane.add(QueuedCall(call.caller, call.nonce, len(frame), plan.patience, perform))

    def _key_of(self, call: ExpertCall) -> bytes:
        check_protocol(call.protocol)
        key = b"" if self._keys is None else self._keys.get(call.caller)
        if key is None:
            who = "the client's token" if call.caller < 0 else f"worker {call.caller}"
            raise Unauthorized(f"{who} is not among this worker's callers")
        if limits := self._limits.get(call.caller):
            if limits.has_expired:
                raise Unauthorized(f"the key {limits.name} has expired")
            if call.kind == "experts" and call.model in self._names and not limits.permits(*self._names[call.model]):
                raise Forbidden(f"the key {limits.name} may not use this model")
        return key

    def _plan(self, call: ExpertCall, payload: memoryview) -> _Computation | ExpertReply:
        """Check a call. Returns what is to be computed, or the reply if nothing is."""
        if call.kind == "nudge":
            self._on_nudge()
        if call.kind in ("nudge", "ping"):
            lanes = self._small_calls, self._large_calls
            if any(lane.hangs for lane in lanes):
                raise GpudError("a computation on it is past its deadline")
            renewed = [lane.renew(call.caller, call.about) for lane in lanes]
            return ExpertReply(queued=any(renewed))
        store = self.stores.get((call.model, call.fingerprint))
        if store is None:
            return ExpertReply() if call.kind == "digests" else ExpertReply(missing=[-1])
        if call.row >= len(store.spec.moe_layers):
            raise Invalid(f"malformed channel message: there is no MoE layer number {call.row}")
        if call.kind == "digests":
            return _Computation(lambda: (ExpertReply(digests=store.digests(call.row)), []), call.patience, quick=False)
        x, ids, weights = messages.call_arrays(call, payload, store.spec.hidden)
        if call.top_k > store.spec.top_k:
            raise Invalid(f"malformed channel message: a token may name at most {store.spec.top_k} experts")
        if ids.min() < -1 or ids.max() >= store.spec.experts:
            raise Invalid("malformed channel message: an expert id is out of range")
        share = store.compute(call.row, x, ids, weights)
        if share.rest is not None and (missing := np.unique(share.rest[share.rest >= 0]).tolist()):
            return ExpertReply(missing=missing)
        # Not the call's own patience, with which a client could make this worker look hung.
        patience = call_seconds(store.spec, call.row, call.tokens, call.top_k)
        quick = ids.size * store.spec.expert_layouts[call.row].size <= INLINE_BYTES
        return _Computation(partial(_sum, share), patience, quick)

    def _perform(self, work: Callable[[], Result], call: ExpertCall, key: bytes) -> bytes:
        try:
            reply, arrays = work()
        except Exception as error:
            log.exception("a channel call failed")
            reply, arrays = ExpertReply(error=describe(error)), []
        return self._pack(reply, arrays, call, key)

    def _perform_aside(self, sender: bytes, work: Callable[[], Result], call: ExpertCall, key: bytes) -> None:
        self._finished.append([sender, self._perform(work, call, key)])
        os.eventfd_write(self._doorbell, 1)

    def _pack(self, reply: ExpertReply, arrays: list[np.ndarray], call: ExpertCall, key: bytes) -> bytes:
        reply.nonce, reply.boot = call.nonce, self._boot
        return messages.pack(reply, arrays, key)


def _sum(share: LocalWork) -> Result:
    total = np.zeros(share.x.shape, np.float32)
    share.add_to(total)
    return ExpertReply(), [total]
