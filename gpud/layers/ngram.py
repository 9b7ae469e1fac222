"""Qwen4's n-gram embedding: rows of a huge table, chosen by hashes of the last tokens, are added to the streams."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpud.device.batch import Run
from gpud.device.interface import Array
from gpud.device.recurrence import Convolution
from gpud.device.sparse import HeadNorm, Heads
from gpud.errors import BadCheckpoint
from gpud.layers.layer import Forward, Integers, Layer, Parts, Projection, State, Step, Table, Tensors, Vector
from gpud.layers.recurrent import upload_columns

_F32 = np.dtype(np.float32)
_HASH_TENSORS = {
    "multipliers": "layer_multipliers",
    "sizes": "ngram_heads_vocab_sizes",
    "offsets": "ngram_heads_offsets",
}


class NgramHash(NamedTuple):
    multipliers: tuple[int, ...]
    """For a token, for the one before it, and so on."""
    sizes: tuple[int, ...]
    offsets: tuple[int, ...]
    """Of each head's part of the table. The heads of pairs come first, then those of triples."""

    def rows(self, runs: Sequence[Run], end_token: int) -> np.ndarray:
        """int64 [T, heads]. Tokens before a text's start, or before the end of an earlier one, count as its end."""
        reach = len(self.multipliers) - 1
        tokens: list[int] = []
        places: list[int] = []
        for run in runs:
            tokens += [*[end_token] * reach, *run.before][-reach:]
            places += range(len(tokens), len(tokens) + len(run.tokens))
            tokens += run.tokens
        grams = np.array(tokens, np.int64)[np.array(places)[:, None] - np.arange(reach + 1)]
        grams[:, 1:][np.logical_or.accumulate(grams[:, 1:] == end_token, axis=1)] = end_token
        hashes = np.bitwise_xor.accumulate(grams * self.multipliers, axis=1)[:, 1:]
        rows: np.ndarray = hashes.repeat(len(self.sizes) // reach, axis=1) % self.sizes + self.offsets
        return rows


class NgramEmbedding(Layer, frozen=True, kw_only=True):
    """It reads all the streams, and its result is as wide. The table stays on disk, and the host reads its rows."""

    streams: int
    longest: int
    """The most tokens of an n-gram. It is also the convolution's dilation."""
    heads: int
    """Over all lengths. Each gives one row."""
    depth: int
    """Of a row."""
    taps: int
    end_token: int
    norm_eps: float
    norm_offset: float
    hash: NgramHash | None = None
    """None if tensors have it. GGUF has it in its metadata."""

    def tensors(self) -> Tensors:
        width, joined = self.streams * self.hidden, self.heads * self.depth
        tensors: Tensors = {
            "table": Table("ple.ple_embedding.ngram_embedding", self.depth),
            "table_key": Projection({"ple.key_proj": width}, joined),
            "table_value": Projection({"ple.value_proj": self.hidden}, joined),
            "table_taps": Vector({"ple.conv1d.weight": (width, 1, self.taps)}),
        }
        for part in ("key", "query", "conv"):
            tensors[f"table_{part}_norm"] = Vector({f"ple.norm_{part}.weight": width}, self.norm_offset)
        for key, name in () if self.hash else _HASH_TENSORS.items():
            length = self.longest if key == "multipliers" else self.heads
            tensors[f"table_{key}"] = Integers(f"ple.ple_embedding.{name}", (length,))
        return tensors

    def state(self, dtype: np.dtype) -> State:
        return State(sequence_bytes=4 * (self.taps - 1) * self.longest * self.streams * self.hidden)

    def scratch_floats(self) -> int:
        return 2 * self.heads * self.depth + (4 * self.streams + 1) * self.hidden

    def build(self, parts: Parts) -> Forward:
        device, sparse, streams = parts.device, parts.device.sparse(), parts.device.streams()
        key, value, rows = parts.linear("table_key"), parts.linear("table_value"), self._build_lookup(parts)
        norms = {part: HeadNorm(self.norm_eps, parts.vector(f"table_{part}_norm")) for part in ("key", "query", "conv")}
        recurrence, width = device.recurrence(), self.streams * self.hidden
        convolution = Convolution(
            columns=upload_columns(device, [(0, width)]),
            taps=device.upload(parts.decoded("table_taps").reshape(width, self.taps).T),
            bias=None,
            history=recurrence.states(parts.state_slots, (self.taps - 1) * self.longest, width),
            dilation=self.longest,
        )

        def forward(x: Array, step: Step) -> Array:
            def normalised(values: Array, part: str) -> Array:
                return sparse.prepare(values, Heads(self.streams, self.hidden), norms[part], None, step.batch)

            shapes = [(count, rows.shape[1]) for count in (step.first_row, x.shape[0])]
            _, embeddings = device.split(rows, [(shape, _F32) for shape in shapes])
            keys = normalised(device.linear(embeddings, key), "key")
            gated = streams.match(keys, normalised(x, "query"), device.linear(embeddings, value), self.streams)
            result = recurrence.convolve(normalised(gated, "conv"), convolution, step.batch)
            streams.write(result, gated, None)
            return result

        return forward

    def _build_lookup(self, parts: Parts) -> Array:
        """float32 [the most tokens of a step, heads * depth], which is filled before each step."""
        device, table = parts.device, parts.table("table")
        hashing = self.hash or NgramHash(*(tuple(parts.integers(f"table_{key}").tolist()) for key in _HASH_TENSORS))
        for size, offset in zip(hashing.sizes, hashing.offsets, strict=True):
            if not 0 <= offset < offset + size <= table.rows:
                raise BadCheckpoint(f"the n-gram table has {table.rows} rows, but a head has {size} from row {offset}")
        rows = device.upload(np.zeros((parts.step_tokens, self.heads * self.depth), _F32))

        def look_up(runs: Sequence[Run]) -> None:
            numbers = hashing.rows(runs, self.end_token)
            device.upload(table.read(numbers.reshape(-1)).reshape(len(numbers), -1), into=rows)

        parts.before_each_step.append(look_up)
        return rows
