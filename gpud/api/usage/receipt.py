"""What one request has taken, and how a worker tells that to the controller that relayed it."""

import secrets
import time
from collections.abc import Callable

from gpud.engine.generation import TokenCounts

NO_TOKENS = TokenCounts(0, 0, 0)
RECEIPT_HEADER = "X-Gpud-Receipt"
"""The id of the controller's receipt, with a relayed request."""
RECEIPTS_PATH = "/api/v1/receipts"
_COMMENT = b": gpud-tokens "


class Receipt:
    """Whatever answers a request notes here where its tokens can be read. It never holds the request's text."""

    def __init__(self) -> None:
        self.id = secrets.token_hex(16)
        self.began = time.monotonic()
        self.asked_for = ""
        """The name that the client sent, which may be an alias, or no model's."""
        self.model = ""
        self.read_tokens: Callable[[], TokenCounts] = lambda: NO_TOKENS
        """So far."""
        self.failed = False
        """Its stream ended with an error."""
        self.ends_stream: Callable[[bytes], bool] = lambda _: False

    def set_tokens(self, tokens: TokenCounts) -> None:
        self.read_tokens = lambda: tokens

    def annotate(self, event: bytes) -> bytes:
        """Puts a comment before an event. A stream need not carry its usage, and one that breaks off never does."""
        return _COMMENT + b"%d %d %d %d\n" % (*self.read_tokens(), self.failed) + event

    def take_annotation(self, event: bytes) -> bytes:
        """The reverse, at the controller. Returns the event as the client is to get it."""
        if not event.startswith(_COMMENT):
            return event
        numbers, _, event = event.removeprefix(_COMMENT).partition(b"\n")
        prompt, cached, output, failed = map(int, numbers.split())
        self.set_tokens(TokenCounts(prompt, cached, output))
        self.failed = bool(failed)
        return event
