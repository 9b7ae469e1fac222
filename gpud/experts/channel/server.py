"""The answering side of the expert channel. One thread owns the listeners, and computes the quick calls itself."""

import collections
import contextlib
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from gpud.errors import GpudError, describe
from gpud.experts.channel import messages, service
from gpud.experts.channel.admission import Admission
from gpud.experts.channel.cipher import Cipher, Frame, caller_of
from gpud.experts.channel.lanes import CallLane, QueuedCall
from gpud.experts.channel.messages import ExpertCall, ExpertReply
from gpud.experts.channel.shortcut import Shortcut
from gpud.experts.channel.transport import Listener, Spin, sleep_on
from gpud.experts.channel.ucx import UcxListener
from gpud.experts.channel.zeromq import ZeromqListener
from gpud.experts.store import ExpertStore
from gpud.loop import Loop
from gpud.protocol.wire import Target

log = logging.getLogger(__name__)

_Sender = tuple[Listener, Any]
_NO_KEY = Cipher(b"", 0, "worker")


class ChannelServer:
    """Computes this worker's experts for others, and answers their pings meanwhile."""

    def __init__(
        self,
        host: str,
        port: int,
        encrypts: bool,
        boot: str,
        on_nudge: Callable[[], None],
        ucx: UcxListener | None = None,
    ) -> None:
        """ZeroMQ listens on that port in any case, for the callers that have no UCX."""
        self.stores: Mapping[tuple[int, str], ExpertStore] = {}
        """By model id and fingerprint."""
        self.loop = Loop("channel", self._serve, 1.0)
        self._encrypts, self._boot, self._on_nudge = encrypts, boot, on_nudge
        self._admission = Admission(None, encrypts)
        self._decoding = False
        """The last call was a quick one, so the next layer's is about to come."""
        self._crowded = False
        """Other messages wait. Nothing is then computed on this thread, so a ping is behind one call at most."""
        self._shortcut = Shortcut()
        self._small_calls, self._large_calls = CallLane("small-calls"), CallLane("large-calls")
        self._finished: collections.deque[tuple[_Sender, Frame]] = collections.deque()
        zeromq = ZeromqListener(host, port)
        self.port = zeromq.port
        self._listeners: list[Listener] = [ucx, zeromq] if ucx else [zeromq]
        self._doorbell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)

    def admit(self, target: Target) -> None:
        """Nobody is admitted before the first call of this."""
        if target is not self._admission.target:
            self._admission = Admission(target, self._encrypts)

    def stop(self) -> None:
        os.eventfd_write(self._doorbell, 1)
        if self.loop.stop():
            for listener in self._listeners:
                listener.close()
        self._small_calls.stop()
        self._large_calls.stop()

    def _serve(self) -> float:
        arrivals = self._arrivals()
        arrivals = arrivals + self._arrivals() if arrivals else self._await_arrivals()
        self._decoding, self._crowded = False, len(arrivals) > 1
        for sender, frame in arrivals:
            self._receive(sender, frame)
        while self._finished:
            self._send(*self._finished.popleft())
        return 0

    def _arrivals(self) -> list[tuple[_Sender, Frame]]:
        """One from each listener at most."""
        arrivals = []
        for listener in self._listeners:
            if arrival := listener.receive():
                arrivals.append(((listener, arrival[0]), arrival[1]))
        return arrivals

    def _await_arrivals(self) -> list[tuple[_Sender, Frame]]:
        spin = Spin()
        while self._decoding and not self._finished and spin.again():
            if arrivals := self._arrivals():
                return arrivals
        sleep_on(self._listeners, 0.5, self._doorbell)
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self._doorbell)
        return []

    def _send(self, receiver: _Sender, frame: Frame) -> None:
        receiver[0].send(receiver[1], frame)

    def _receive(self, sender: _Sender, frame: Frame) -> None:
        admission, cipher = self._admission, _NO_KEY
        try:
            caller = caller_of(frame)
            cipher, message = admission.open(caller, frame)
            call, payload = messages.unpack(message, ExpertCall)
            admission.check(caller, call)
            store = self.stores.get((call.model, call.fingerprint)) if call.kind == "experts" else None
            if store and not self._crowded and (total := self._shortcut.compute(store, call, payload)) is not None:
                self._send(sender, self._reply(ExpertReply(), (total,), call, cipher))
                self._decoding = True
                return
            plan = self._plan(caller, call, payload)
        except GpudError as error:
            self._send(sender, cipher.seal(messages.pack(ExpertReply(error=str(error)), ())))
            return
        if isinstance(plan, ExpertReply):
            self._send(sender, self._reply(plan, (), call, cipher))
        elif plan.quick and not self._crowded:
            self._decoding = True
            self._send(sender, self._perform(plan.work, call, cipher))
        elif (lane := self._large_calls if call.large else self._small_calls).has_room(caller, len(frame)):
            perform = partial(self._perform_aside, sender, plan.work, call, cipher)
            lane.add(QueuedCall(caller, call.nonce, len(frame), plan.patience, perform))
        else:
            self._send(
                sender, self._reply(ExpertReply(error="its queue of calls is full", busy=True), (), call, cipher)
            )

    def _plan(self, caller: int, call: ExpertCall, payload: memoryview) -> service.Computation | ExpertReply:
        if call.kind in ("experts", "digests"):
            return service.plan(self.stores, call, payload)
        if call.kind == "echo":
            return service.Computation(lambda: (ExpertReply(), [np.frombuffer(payload, np.uint8)]), 60.0, quick=True)
        if call.kind == "nudge":
            self._on_nudge()
        lanes = self._small_calls, self._large_calls
        if any(lane.hangs for lane in lanes):
            raise GpudError("a computation on it is past its deadline")
        renewed = [lane.renew(caller, call.about) for lane in lanes]
        return ExpertReply(queued=any(renewed))

    def _perform(self, work: Callable[[], service.Result], call: ExpertCall, cipher: Cipher) -> Frame:
        try:
            reply, arrays = work()
        except Exception as error:
            log.exception("a channel call failed")
            reply, arrays = ExpertReply(error=describe(error)), ()
        return self._reply(reply, arrays, call, cipher)

    def _perform_aside(
        self, sender: _Sender, work: Callable[[], service.Result], call: ExpertCall, cipher: Cipher
    ) -> None:
        self._finished.append((sender, self._perform(work, call, cipher)))
        os.eventfd_write(self._doorbell, 1)

    def _reply(self, reply: ExpertReply, arrays: Sequence[np.ndarray], call: ExpertCall, cipher: Cipher) -> Frame:
        reply.nonce, reply.boot = call.nonce, self._boot
        return cipher.seal(messages.pack(reply, arrays))
