"""`Streams` on the CPU."""

import numpy as np

from gpud.device.cpu import stream_kernels as kernels
from gpud.device.cpu.launcher import Launcher
from gpud.device.cpu.native import start_of
from gpud.device.cpu.rowwise import PIECE_TOKENS, ROW_COST
from gpud.device.streams import Mixing
from gpud.formats.format import ceil_div

_F32 = np.dtype(np.float32)


class CpuStreams:
    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher

    def write(self, streams: np.ndarray, delta: np.ndarray, weights: np.ndarray | None) -> None:
        tokens, hidden = delta.shape
        call = kernels.WriteCall(
            tokens=tokens,
            streams=start_of(streams),
            stream_count=streams.shape[1] // hidden,
            hidden=hidden,
            delta=start_of(delta),
            weights=0 if weights is None else start_of(weights),
            weight_count=0 if weights is None else weights.shape[1],
        )
        self._for_each_token(kernels.write, call, streams)

    def silu(self, x: np.ndarray, width: int, dtype: np.dtype) -> np.ndarray:
        out = self._launcher.empty(_F32, len(x), width)
        call = kernels.SiluCall(tokens=len(x), x=start_of(x), x_width=x.shape[1], width=width, out=start_of(out))
        self._for_each_token(kernels.silu, call, out)
        return out

    def read_gated(
        self, streams: np.ndarray, gates: np.ndarray, logits: np.ndarray, count: int, dtype: np.dtype
    ) -> tuple[np.ndarray, np.ndarray]:
        tokens, hidden = len(streams), streams.shape[1] // count
        out, weights = self._launcher.empty(_F32, tokens, hidden), self._launcher.empty(_F32, tokens, count)
        call = kernels.ReadGatedCall(
            tokens=tokens,
            streams=start_of(streams),
            stream_count=count,
            hidden=hidden,
            gates=start_of(gates),
            logits=start_of(logits),
            logit_count=logits.shape[1],
            out=start_of(out),
            weights=start_of(weights),
        )
        self._for_each_token(kernels.read_gated, call, streams)
        return out, weights

    def read_mixed(self, streams: np.ndarray, logits: np.ndarray, mixing: Mixing) -> tuple[np.ndarray, np.ndarray]:
        tokens, count = len(streams), mixing.streams
        out = self._launcher.empty(_F32, tokens, streams.shape[1] // count)
        weights = self._launcher.empty(_F32, tokens, count + count * count)
        call = kernels.ReadMixedCall(
            tokens=tokens,
            streams=start_of(streams),
            stream_count=count,
            hidden=out.shape[1],
            logits=start_of(logits),
            logit_count=logits.shape[1],
            scales=start_of(mixing.scales),
            biases=start_of(mixing.biases),
            iterations=mixing.iterations,
            eps=mixing.eps,
            norm_eps=mixing.norm_eps,
            out=start_of(out),
            weights=start_of(weights),
        )
        self._for_each_token(kernels.read_mixed, call, streams)
        return out, weights

    def match(self, keys: np.ndarray, queries: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
        out = self._launcher.empty(_F32, *keys.shape)
        call = kernels.MatchCall(
            tokens=len(keys),
            keys=start_of(keys),
            queries=start_of(queries),
            stream_count=count,
            hidden=values.shape[1],
            values=start_of(values),
            out=start_of(out),
        )
        self._for_each_token(kernels.match, call, out)
        return out

    def _for_each_token(self, task: object, call: tuple[float, ...], largest: np.ndarray) -> None:
        self._launcher.run(task, call, ceil_div(len(largest), PIECE_TOKENS), ROW_COST * largest.size)
