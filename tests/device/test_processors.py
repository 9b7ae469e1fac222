"""Each instruction set has code of its own."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from gpud.device.cpu.simd import FEATURES

pytestmark = [pytest.mark.slow, pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 features")]

_AVX2 = ["avx", "avx2", "fma", "f16c"]
PROCESSORS = {"AVX-VNNI": [*_AVX2, "avxvnni"], "AVX2": _AVX2, "no F16C": ["sse4.2"]}


@pytest.mark.parametrize("features", PROCESSORS.values(), ids=PROCESSORS)
def test_other_processors_compute_alike(features):
    if not FEATURES.issuperset(features):
        pytest.skip("this processor cannot run that code")
    environment = os.environ | {
        "NUMBA_CPU_NAME": "x86-64-v2",
        "NUMBA_CPU_FEATURES": ",".join(f"+{f}" for f in features),
    }
    files = [Path(__file__).with_name(f"test_{name}.py") for name in ("panels", "formats", "kernels")]
    chosen = "panels" if "avxvnni" in features else "not cuda"
    command = [sys.executable, "-m", "pytest", "-q", "-m", "slow or not slow", "-k", chosen, *files]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
