"""Each instruction set has code of its own."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from gpud.device.cpu.simd import FEATURES
from tests.support.matrices import PANELS

pytestmark = [pytest.mark.slow, pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 features")]

ROOT = Path(__file__).parents[2]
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


ARM = """
from llvmlite import binding, ir
from gpud.device.cpu import panel_tiles
from gpud.device.cpu.simd import I64, Emitter
from tests.support.matrices import PANELS

binding.initialize_all_targets()
binding.initialize_all_asmprinters()
machine = binding.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine(features="+dotprod")
for form in PANELS.values():
    function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), [I64] * 5), "tile")
    e, code = Emitter(ir.IRBuilder(function.append_basic_block())), panel_tiles.PanelCode(form)
    x, panel, blocks, pace, out = function.args
    code.round_inputs(e, out, x)
    code.read_row(e, panel, pace, blocks, out)
    e.store(code.multiply(e, panel_tiles.PanelTile([x], [panel], blocks, pace, pace))[0][0], out)
    e.b.ret_void()
    assembly = machine.emit_assembly(binding.parse_assembly(str(function.module)))
    print("sdot" in assembly, ("tbl" in assembly) or not form.levels)
"""


def test_the_integer_kernels_compile_for_arms_dot_product():
    environment = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": "+dotprod,+f16c"}
    done = subprocess.run([sys.executable, "-c", ARM], env=environment, capture_output=True, text=True, cwd=ROOT)
    assert done.stdout.splitlines() == ["True True"] * len(PANELS), done.stderr


CACHED = """
from gpud.device.cpu import float_products, panel_products
from tests.support.matrices import PANELS

routines = [*panel_products._routines(PANELS["8 bits"]), float_products._multiplier(0), float_products._preparer(0)]
print([routine.cache_hits for routine in routines])
"""


def test_a_second_process_compiles_no_product_again():
    for _ in range(2):
        done = subprocess.run([sys.executable, "-c", CACHED], capture_output=True, text=True, cwd=ROOT)
    assert done.stdout.strip() == "[1, 1, 1, 1, 1]", done.stderr
