"""The start of a multi-token head, which joins a position's hidden state with the embedding of the token after it."""

from collections.abc import Callable

import numpy as np
from msgspec import Struct

from gpud.device.interface import Array, Batch, Device
from gpud.device.sparse import HeadNorm, Heads
from gpud.layers.layer import Parts, Projection, Tensors, Vector
from gpud.layers.recurrent import upload_columns

Join = Callable[[Array, Array, Batch], Array]
"""From embeddings [T,H] and hidden states [T, streams * H] to the values of the head's residual streams."""


class MtpInput(Struct, frozen=True, kw_only=True):
    """Each stream starts as a projection of the normalised embedding, plus one of that stream's normalised state."""

    hidden: int
    streams: int
    norm_eps: float
    norm_offset: float
    gain_per_stream: bool
    one_matrix: bool
    """Whether the two projections are stored side by side."""

    def tensors(self) -> Tensors:
        hidden, gains = self.hidden, self.streams if self.gain_per_stream else 1
        norms: Tensors = {
            "embedding_norm": Vector({"enorm.weight": hidden}, self.norm_offset),
            "state_norm": Vector({"hnorm.weight": gains * hidden}, self.norm_offset),
        }
        if self.one_matrix:
            return norms | {"from_both": Projection({"eh_proj": hidden}, 2 * hidden)}
        return norms | {
            "from_embedding": Projection({"e_proj": hidden}, hidden),
            "from_state": Projection({"h_proj": hidden}, hidden),
        }

    def scratch_floats(self) -> int:
        return 7 * self.streams * self.hidden

    def build(self, parts: Parts) -> Join:
        shape = (self.streams, self.hidden)
        embedding_gain = np.broadcast_to(parts.decoded("embedding_norm").reshape(-1), shape)
        state_gain = np.broadcast_to(parts.decoded("state_norm").reshape(-1, self.hidden), shape)
        return (self._build_joined if self.one_matrix else self._build_apart)(parts, embedding_gain, state_gain)

    def _build_apart(self, parts: Parts, embedding_gain: np.ndarray, state_gain: np.ndarray) -> Join:
        device, sparse, streams = parts.device, parts.device.sparse(), parts.device.streams()
        from_embedding, from_state = parts.linear("from_embedding"), parts.linear("from_state")
        embedding_norm, state_norm = self._norm(device, embedding_gain[0]), self._norm(device, state_gain)

        def join(embeddings: Array, states: Array, batch: Batch) -> Array:
            states = sparse.prepare(states, Heads(self.streams, self.hidden), state_norm, None, batch)
            values = _in_rows(device, device.linear(_in_rows(device, states, self.hidden), from_state), states.shape[1])
            embeddings = sparse.prepare(embeddings, Heads(1, self.hidden), embedding_norm, None, batch)
            streams.write(values, device.linear(embeddings, from_embedding), None)
            return values

        return join

    def _build_joined(self, parts: Parts, embedding_gain: np.ndarray, state_gain: np.ndarray) -> Join:
        """A quantised matrix cannot be cut between its columns, so its input is laid out whole, for each stream.

        Both parts are copied into both halves, and each one's gain is zero in the other's half.
        """
        device, sparse, recurrence, hidden = parts.device, parts.device.sparse(), parts.device.recurrence(), self.hidden
        from_both, zeros, halves = parts.linear("from_both"), np.zeros_like(state_gain), Heads(2 * self.streams, hidden)
        embedding_norm = self._norm(device, np.hstack([embedding_gain, zeros]))
        state_norm = self._norm(device, np.hstack([zeros, state_gain]))
        embedding_copies = upload_columns(device, [(0, hidden)] * halves.number)
        state_copies = upload_columns(device, [(half // 2 * hidden, hidden) for half in range(halves.number)])

        def join(embeddings: Array, states: Array, batch: Batch) -> Array:
            both = sparse.prepare(recurrence.pick(embeddings, embedding_copies), halves, embedding_norm, None, batch)
            device.add(both, sparse.prepare(recurrence.pick(states, state_copies), halves, state_norm, None, batch))
            return _in_rows(device, device.linear(_in_rows(device, both, 2 * hidden), from_both), states.shape[1])

        return join

    def _norm(self, device: Device, gain: np.ndarray) -> HeadNorm:
        return HeadNorm(self.norm_eps, device.upload(gain.flatten()))


def _in_rows(device: Device, x: Array, width: int) -> Array:
    """The same numbers, in rows of another width."""
    return device.split(x, [((x.shape[0] * x.shape[1] // width, width), x.dtype)])[0]
