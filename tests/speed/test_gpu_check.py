"""scripts/gpu-check and its benchmarks run to their ends, on small models and stand-ins. No time means anything."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from gpud.device.cuda.tiles import Tile
from gpud.formats.floats import Floats
from scripts.benchmarks import (
    formats,
    gpu,
    gpu_limits,
    gpu_loading,
    gpu_model,
    gpu_split,
    gpu_tiles,
    random_gguf,
    segments,
    shifting_gguf,
)
from tests.support import pretend_gpu
from tests.support.daemons import Daemons

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs a benchmark with narrower experts, or fewer, on a pretend GPU. Returns what it prints."""

    def narrow_layer(number):
        for name, size in shape.layer_tensors(number):
            yield name, tuple(32 if length == 768 else length for length in size)

    shape = random_gguf.SHAPES["qwen3-30b"]
    keys = {key: 32 if value == 768 else value for key, value in shape.keys.items()}
    small = shape._replace(vocab=4200, keys=keys, layer_tensors=narrow_layer)
    monkeypatch.setitem(random_gguf.SHAPES, "qwen3-30b", small)
    monkeypatch.setattr(shifting_gguf, "_SHAPE", small)
    monkeypatch.setattr(gpu_model, "VOCAB", 512)
    monkeypatch.setattr(gpu_model, "WIDTH", 16)
    monkeypatch.setitem(formats.SHAPES, "qwen3-30b", (256, 256, 2, 1))
    monkeypatch.setattr(gpu_limits, "measure", lambda device: (1e11, 1e10))
    new, options = Daemons.new, {"launcher": pretend_gpu.LAUNCHER, "env": {"PYTHONPATH": str(ROOT)}}
    monkeypatch.setattr(Daemons, "new", lambda *arguments, **settings: new(*arguments, **options | settings))

    def run(benchmark, arguments):
        monkeypatch.setattr(sys, "argv", [benchmark.__name__, *arguments.split()])
        benchmark.main()
        return capsys.readouterr().out

    return run


def test_a_whole_model(run, monkeypatch):
    for name, value in {"ROUNDS": 1, "TOKENS": 3, "LONG": 40, "DECODING": ((1, 4), (5, 4))}.items():
        monkeypatch.setattr(gpu, name, value)
    printed = run(gpu, "--layers 1 --device cuda:0")
    assert printed.count("runs on cuda:0") == 2 and "failed a trial" not in printed
    assert re.search(r"Q4_K_M over bf16.* [\d.]+x with 5 from 4", printed)


def test_a_split_model(run, monkeypatch):
    monkeypatch.setattr(gpu_split, "ROUNDS", 1)
    printed = run(gpu_split, "--layers 5 --device cuda:0 --tokens 8 --prompt 64")
    assert len(re.findall(r"one stream is [\d.]+x the even split", printed)) == 2


def test_loading(run, monkeypatch, tmp_path):
    monkeypatch.setattr(gpu_loading, "peers", lambda *_: {})
    assert run(gpu_loading, f"--layers 1 --device cuda:0 --disk {tmp_path}").count("gpud is 1.00x") == 2


def test_formats(run):
    assert re.search(r"8 +Q4_K( +[\d.]+){3}\n", run(formats, "--tokens 8 --rounds 1"))


def test_the_hosts_time_for_a_layer(run):
    assert run(segments, "--layers 2 --rounds 1").count("without graphs, a ratio of") == 2


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_the_search_leaves_out_tiles_that_fail_or_are_wrong(run, monkeypatch, device):
    right, wrong, broken = Tile(8, 256, 256, 4), Tile(8, 256, 256, 4, persistent=-1), Tile(8, 255, 256, 4)
    monkeypatch.setitem(formats.SHAPES, "qwen3-30b", (32, 32, 2, 1))
    monkeypatch.setitem(gpu_tiles.CASES, "tiny", gpu_tiles.Case(Floats("BF16"), 2, [right, wrong, broken]))
    monkeypatch.setattr(gpu_tiles, "open_device", lambda *_: device)
    monkeypatch.setattr(gpu_tiles, "random_picks", lambda *_: np.int32([[[0], [1]]]))
    printed = run(gpu_tiles, "tiny")
    assert f"WRONG: {wrong, wrong}" in printed and f"does not run: {broken, broken}" in printed
    assert re.search(r"tiny: [\d.]+ microseconds by default, [\d.]+ at best", printed)


FAKE_PYTHON = """#!/bin/sh
case "$*" in
*--collect-only*tests/device) printf 'tests/device/test_kernels.py::a\\ntests/device/test_decoder.py::b\\n' ;;
*--collect-only*) echo tests/engine/test_graphs.py::c ;;
*) echo "$*" >>"$0.log"; case "$*" in *test_kernels*|*benchmarks.formats*) exit 1 ;; esac ;;
esac
"""


def test_the_script_tests_kernels_first_goes_on_after_a_failure_and_names_it(tmp_path):
    (python := tmp_path / "python").write_text(FAKE_PYTHON)
    python.chmod(0o755)

    def check(*parts):
        environment = os.environ | {"PYTHON": str(python)}
        return subprocess.run([ROOT / "scripts/gpu-check", *parts], env=environment, capture_output=True, text=True)

    done, calls = check(), (tmp_path / "python.log").read_text()
    assert done.returncode == 1 and done.stdout.endswith("failed: kernels formats\n")
    files, benchmarks = re.findall(r"tests/\S+", calls), re.findall(r"scripts\.benchmarks\.(\w+)", calls)
    assert files[0] == "tests/device/test_kernels.py" and len(set(files)) == len(files) == 4
    assert benchmarks == ["gpu_split", "gpu", "formats", "gpu_tiles", "gpu_loading"]
    assert check("tiles").returncode == 0
    assert "usage: scripts/gpu-check" in check("--layers").stderr
