"""The Python client: a model's experts, called over the channel from the caller's own process."""

import os
import threading
import weakref
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from gpud.client.feed import Feed
from gpud.config import DEFAULT_LISTEN
from gpud.errors import Gone, Unauthorized
from gpud.experts.inputs import row_of
from gpud.experts.lease import Origin
from gpud.http import ControllerClient, Unproven, local_token, path_of
from gpud.protocol import wire
from gpud.tokens import given_token


class ExpertClient:
    """The routed experts of the deployed model `name`. Any number of threads may share one.

    `url` is the controller's, by default GPUD_URL or the local daemon. `token` is an API key, by default GPUD_TOKEN or
    a local daemon's admin token. A call on an expert with no live copy waits `heal_seconds`, by default the
    controller's setting, and then raises `NoLiveCopy`.
    """

    def __init__(
        self, name: str, url: str | None = None, token: str | None = None, *, heal_seconds: float | None = None
    ) -> None:
        self._http = ControllerClient(url or os.environ.get("GPUD_URL") or DEFAULT_LISTEN)
        try:
            self._feed = _open_feed(self._http, (token or "").strip() or given_token(None), name, heal_seconds)
        except Unauthorized as error:
            raise Unauthorized(f"{error}. Pass an API key as `token`, or set GPUD_TOKEN.") from None
        spec = self._feed.outline.spec
        self.name = name
        self.layers: tuple[int, ...] = spec.moe_layers
        """The checkpoint's numbers of the layers that have experts."""
        self.hidden_size: int = spec.hidden
        self.num_experts: int = spec.experts
        """In each layer."""
        self.top_k: int = spec.top_k
        self._pid = os.getpid()
        # On a thread of its own, since the collector may strike in one that closing would wait for.
        self._finalizer = weakref.finalize(self, threading.Thread(target=self._feed.close, daemon=True).start)
        self._finalizer.atexit = False

    def forward(self, layer: int, hidden_states: ArrayLike, topk_ids: ArrayLike, topk_weights: ArrayLike) -> np.ndarray:
        """hidden_states [T,H], integer topk_ids [T,K] and topk_weights [T,K] give the float32 weighted sum [T,H]."""
        if os.getpid() != self._pid:
            raise Gone(f"this client of {self.name} was made before a fork; make one in each process")
        return self._feed.forward(row_of(self.name, self.layers, layer), hidden_states, topk_ids, topk_weights)

    def origin(self) -> Origin:
        """Where the model's checkpoint came from."""
        return wire.decode(self._http.send("GET", path_of("models", self.name, "origin"), timeout=600).content, Origin)

    def close(self) -> None:
        """Ends its threads, its connections, and the calls that wait for healing."""
        if self._finalizer.detach() and os.getpid() == self._pid:
            self._feed.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __deepcopy__(self, _: object) -> Self:
        """A copy of a model shares its client."""
        return self

    def __repr__(self) -> str:
        return f"ExpertClient({self.name!r}, {self._http.url!r})"


def _open_feed(http: ControllerClient, token: str, name: str, heal_seconds: float | None) -> Feed:
    http.token = token or local_token(http.url)
    try:
        return Feed(http, name, heal_seconds)
    except Unproven:
        if token:
            raise
    http.token = ""  # it was that of an earlier daemon at this address, and today's may need none
    return Feed(http, name, heal_seconds)
