"""One expert layer of Qwen3-30B-A3B's shape beside vLLM's Triton kernel, on the same memory. It needs PyTorch.

For vLLM's file: pip download --no-deps vllm==0.36.0; unzip -j vllm-*.whl '*/layers/fused_moe/fused_moe.py'
"""

import argparse
import ast
import runpy
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from gpud.device.cuda.device import CudaDevice
from gpud.device.cuda.driver import CupyDriver
from gpud.device.cuda.launch import Buffer
from gpud.device.interface import ExpertTable
from gpud.formats.format import DTYPES
from scripts.benchmarks import gpu_limits
from scripts.benchmarks.formats import Watch, random_picks, replay_watch
from scripts.benchmarks.gpu_model import EXPERT_BYTES, EXPERTS, HIDDEN, TOP_K, WIDTH
from tests.support.daemons import DEVICE
from tests.support.matrices import float_mlp

_FEW = [(16, 64, 128, 1, 4, 3), (16, 64, 256, 1, 4, 2), (16, 128, 128, 1, 4, 3), (16, 256, 128, 1, 8, 2)]
VLLM_TILES = {
    1: [(16, 64, 64, 1, 4, 5), (16, 64, 128, 1, 4, 4), (16, 32, 128, 1, 4, 4), (16, 32, 256, 1, 4, 3)],
    8: _FEW,
    64: _FEW,
    512: [(64, 128, 64, 1, 4, 3), (64, 64, 64, 1, 4, 3), (64, 128, 128, 1, 4, 3)],
    4096: [(128, 256, 64, 16, 8, 4), (128, 256, 64, 1, 8, 3), (128, 128, 64, 1, 8, 3)],
}
"""Tokens, outputs, depth, group, warps and stages. Each list has the one that vLLM ships for an H200."""


@triton.jit
def _activate(both: tl.tensor, inner: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """vLLM has this and the next in CUDA C++."""
    row, i = tl.program_id(0), tl.arange(0, BLOCK)
    gate = tl.load(both + 2 * row * WIDTH + i, i < WIDTH).to(tl.float32)
    up = tl.load(both + (2 * row + 1) * WIDTH + i, i < WIDTH).to(tl.float32)
    tl.store(inner + row * WIDTH + i, gate * tl.sigmoid(gate) * up, i < WIDTH)


@triton.jit
def _add(parts: tl.tensor, out: tl.tensor, TOP_K: tl.constexpr, HIDDEN: tl.constexpr, BLOCK: tl.constexpr) -> None:
    t, i = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    rows = t * TOP_K + tl.arange(0, TOP_K)[:, None]
    tl.store(out + t * HIDDEN + i, tl.sum(tl.load(parts + rows * HIDDEN + i[None, :]).to(tl.float32), 0))


def read_kernel(path: Path, folder: Path) -> Any:
    """The file's other parts need all of vLLM."""
    wanted = ("write_zeros_to_output", "fused_moe_kernel")
    parts = [ast.unparse(node) for node in ast.parse(path.read_text()).body if getattr(node, "name", "") in wanted]
    (copy := folder / "kernel.py").write_text("\n".join(["import triton", "import triton.language as tl", *parts]))
    return runpy.run_path(str(copy))["fused_moe_kernel"]


def aligned(ids: np.ndarray, size: int) -> list[Any]:
    """What vLLM's sorting gives: each expert's pairs padded to whole tiles, each tile's expert, and the total."""
    pairs, order, experts = ids.size, None, ids.ravel()
    if len(ids) > 1:
        counts, most = np.bincount(experts, minlength=EXPERTS), min(pairs * size, pairs + EXPERTS * (size - 1))
        places = np.arange(pairs) + np.repeat(np.cumsum(-counts % size) - -counts % size, counts)
        order = np.full(-(-most // size) * size, pairs)
        order[places] = np.argsort(experts, kind="stable")
        experts = np.repeat(np.arange(EXPERTS), -(-counts // size))
    arrays = (order, experts, np.array([len(experts) * size]))
    return [None if array is None else torch.tensor(array, dtype=torch.int32).cuda() for array in arrays]


def vllm_layer(kernel: Any, tile: tuple[int, ...], x: Any, blocks: Any, weights: Any) -> Callable[[list[Any]], Any]:
    tokens, (size, outputs, depth, group, warps, stages) = len(x), tile
    both, inner, parts = (x.new_empty(tokens * TOP_K, width) for width in (2 * WIDTH, WIDTH, HIDDEN))
    out, first, down = torch.empty_like(x), blocks[:, : 2 * WIDTH * HIDDEN], blocks[:, 2 * WIDTH * HIDDEN :]
    options = {"BLOCK_SIZE_M": size, "BLOCK_SIZE_N": outputs, "BLOCK_SIZE_K": depth, "GROUP_SIZE_M": group}
    options |= {"SPLIT_K": 1, "group_n": 0, "group_k": 0, "num_warps": warps, "num_stages": stages}
    options |= {name: False for name in kernel.arg_names if name.startswith(("use_", "per_", "HAS_", "SWAP_"))}

    def product(a: Any, b: Any, c: Any, sorting: list[Any]) -> None:
        n, k, rows = c.shape[1], a.shape[1], len(c) * size if sorting[0] is None else len(sorting[0])
        arrays, strides = (a, b, None, c, None, None, None, weights, *sorting, None), (k, 1, b.stride(0), 1, k, n, 1)
        kind = {"MUL_ROUTED_WEIGHT": c is parts, "top_k": len(c) // len(a), "naive_block_assignment": tokens == 1}
        launch = kernel[(rows // size * (n // outputs),)]
        launch(*arrays, n, k, rows, len(c), *strides, *[0] * 7, compute_type=tl.bfloat16, **kind, **options)

    def layer(sorting: list[Any]) -> Any:
        product(x, first, both, sorting)
        _activate[(len(both),)](both, inner, WIDTH, 1024)
        product(inner, down, parts, sorting)
        _add[tokens, HIDDEN // 1024](parts, out, TOP_K, HIDDEN, 1024)
        return out

    return layer


def graph_watch(layer: Callable[[list[Any]], Any], sortings: list[list[Any]], expected: np.ndarray) -> Watch:
    found = layer(sortings[0]).float().cpu().numpy()
    assert np.linalg.norm(found - expected) < 0.01 * np.linalg.norm(expected), "gpud and vLLM disagree"
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for sorting in sortings:
            layer(sorting)

    def measure(_inputs: object = layer) -> float:
        began = time.perf_counter()
        graph.replay()
        torch.cuda.synchronize()
        return (time.perf_counter() - began) / len(sortings)

    return measure


def compare(device: CudaDevice, kernel: Any, blocks: Any, picks: np.ndarray) -> np.ndarray:
    """Seconds of gpud without sorting and with it, and of vLLM's best tile without it."""
    calls, tokens, _ = picks.shape
    table = ExpertTable(
        device.upload(blocks.data_ptr() + EXPERT_BYTES * np.arange(EXPERTS)), float_mlp(HIDDEN, WIDTH, DTYPES["BF16"])
    )
    x, weights = torch.randn(tokens, HIDDEN).to(blocks), torch.rand(tokens, TOP_K).cuda()
    torch.cuda.synchronize()
    our_x, our_weights = (
        Buffer(array.data_ptr(), tuple(array.shape), DTYPES[dtype], array)
        for array, dtype in ((x, "BF16"), (weights, "F32"))
    )
    ids = [device.upload(call) for call in picks]
    pairs = [device.sort_pairs(tokens, call, table) for call in ids]
    watches = [
        replay_watch(device, lambda n: device.sorted_experts(our_x, ids[n], pairs[n], our_weights, table), calls),
        replay_watch(device, lambda n: device.experts(our_x, ids[n], our_weights, table), calls),
    ]
    expected = device.download(device.experts(our_x, ids[0], our_weights, table))
    for tile in VLLM_TILES[tokens]:
        sortings = [aligned(call, tile[0]) for call in picks]
        watches.append(graph_watch(vllm_layer(kernel, tile, x, blocks, weights), sortings, expected))
    seconds = np.median([[watch() for watch in watches] for _ in range(11)], axis=0)
    return np.append(seconds[:2], seconds[2:].min())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fused_moe", type=Path, help="vLLM's fused_moe.py")
    parser.add_argument("--device", default=DEVICE if DEVICE != "cpu" else "cuda:0")
    options = parser.parse_args()
    torch.cuda.set_device(options.device)
    device = CudaDevice("cuda", CupyDriver(torch.cuda.current_device()))
    bandwidth, _ = gpu_limits.measure(options.device)
    blocks = torch.empty(EXPERTS, EXPERT_BYTES // 2, dtype=torch.bfloat16, device="cuda").normal_(std=0.02)
    square = blocks.view(-1)[: 8192**2].view(8192, 8192)
    flops = 2 * 8192**3 / triton.testing.do_bench(lambda: square @ square, return_mode="median") * 1000
    print(f"{torch.cuda.get_device_name()}: a copy moves {bandwidth / 1e9:.0f} GB/s, cuBLAS {flops / 1e12:.0f} TFLOP/s")
    print("tokens  microseconds: gpud  with sorting  vLLM without it   floor  gpud's speed over vLLM's")
    with tempfile.TemporaryDirectory() as folder:
        kernel = read_kernel(options.fused_moe, Path(folder))
        for tokens in VLLM_TILES:
            picks = random_picks(device, tokens, EXPERTS, TOP_K)
            ours, whole, theirs = 1e6 * compare(device, kernel, blocks, picks)
            touched = np.mean([len(np.unique(call)) for call in picks])
            floor = 1e6 * EXPERT_BYTES * max(touched / bandwidth, tokens * TOP_K / flops)
            print(f"{tokens:6}  {ours:18.1f}  {whole:12.1f}  {theirs:15.1f}  {floor:6.1f}  {theirs / ours:24.2f}")


if __name__ == "__main__":
    main()
