"""Who may call a worker's channel, with which key, and for what."""

from gpud.errors import Forbidden, GpudError, Unauthorized
from gpud.experts.channel import messages
from gpud.experts.channel.cipher import Cipher, Frame
from gpud.experts.channel.messages import ExpertCall
from gpud.protocol.wire import Target, check_protocol
from gpud.tokens import ADMIN, INFER


class Admission:
    """What one target allows. Without a target it admits nobody, and without a secret everybody."""

    def __init__(self, target: Target | None, encrypts: bool) -> None:
        self.target, self._encrypts = target, encrypts
        given = target or Target()
        roles, limits = given.credentials.roles, given.credentials.keys
        metered = {digest for digest, key in limits.items() if key.is_metered}  # nothing is counted here
        clients = [messages.client_id(digest) for digest in roles.keys() - metered if roles[digest] in (ADMIN, INFER)]
        self._secret, self._callers = given.channel_secret, {messages.CONTROLLER, *given.callers, *clients}
        self._limits = {messages.client_id(digest): key for digest, key in limits.items()}
        self._names = {model.id: [model.name, *model.aliases] for model in given.models}
        self._ciphers: dict[int, Cipher] = {}

    def open(self, caller: int, frame: Frame) -> tuple[Cipher, memoryview]:
        """The cipher for the reply, and the message, if the frame is from whom it says."""
        if self.target is None:
            raise _stranger(caller)
        cipher = self._ciphers.get(caller) or self._new_cipher(caller)
        try:
            message = cipher.open(frame)
        except GpudError:
            if caller in self._callers:
                raise
            raise _stranger(caller) from None
        if self._secret:  # or anybody could add to them
            self._ciphers[caller] = cipher
        else:
            self._ciphers = {caller: cipher}
        return cipher, message

    def check(self, caller: int, call: ExpertCall) -> None:
        """Any worker of the cluster may measure its link to this one, before it has a reason to call."""
        check_protocol(call.protocol)
        if self._secret and caller not in self._callers and not (call.kind == "echo" and caller > 0):
            raise _stranger(caller)
        if caller < 0 and call.kind not in ("experts", "ping"):
            raise Forbidden(f"a client may only call experts and ping, not send `{call.kind}`")
        if limits := self._limits.get(caller):
            if limits.has_expired:
                raise Unauthorized(f"the key {limits.name} has expired")
            if call.kind == "experts" and call.model in self._names and not limits.permits(*self._names[call.model]):
                raise Forbidden(f"the key {limits.name} may not use this model")

    def _new_cipher(self, caller: int) -> Cipher:
        return Cipher(messages.pair_key(self._secret, caller), caller, "worker", self._encrypts)


def _stranger(caller: int) -> Unauthorized:
    who = "the client's token" if caller < 0 else f"worker {caller}"
    return Unauthorized(f"{who} is not among this worker's callers")
