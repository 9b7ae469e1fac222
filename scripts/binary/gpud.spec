# What goes into the single executable. scripts/build-binary runs this, with the flavour as its argument.

import subprocess
import sys
from fnmatch import fnmatch
from pathlib import Path

from PyInstaller.utils.hooks import collect_all, collect_submodules, copy_metadata

ROOT = Path(SPECPATH).parent.parent
CUDA = sys.argv[1] != "cpu"

# Libraries import these when they are there. The daemon has no use for them.
excludes = ["torch", "transformers", "gpud.client", "IPython", "matplotlib", "pandas", "scipy", "tkinter"]
excludes += ["pytest", "_pytest", "hypothesis", "mypy", "setuptools", "pip", "numba.cuda", "numba.tests"]
excludes += ["kernels", "pydantic", "pydantic_core", "ucxx"]
# The machine's own driver must be the one that loads, and gpud calls none of the CUDA toolkit's libraries.
unwanted = ["libcuda.so*", "libnv*", "libcublas*", "libcufft*", "libcurand*", "libcusolver*", "libcusparse*"]
unwanted += ["libcutensor*", "libnccl*", "libcudnn*", "libcufile*"]
# Triton's profiler, disassemblers and headers.
unwanted += ["triton/instrumentation/*", "triton/_C/libproton.so", "triton/backends/*/include/*"]
unwanted += ["triton/backends/amd/lib/*", "*/cupti/*", "libcupti*", "*/bin/nvdisasm", "*/bin/cuobjdump"]
unwanted += ["cupy/_core/include/*", "*.pyx", "*.pxd", "*.pxi", "*.pyi"]

package = [path.relative_to(ROOT) for path in (ROOT / "gpud").rglob("*.py")]
modules = [".".join(path.with_suffix("").parts).removesuffix(".__init__") for path in package]
modules += collect_submodules("huggingface_hub", lambda name: ".cli" not in name and ".inference" not in name)
modules += ["hf_xet"]
modules += ["numba._devicearray"]  # only C code imports it
files = [path for path in (ROOT / "gpud").rglob("*") if path.is_file() and "__pycache__" not in path.parts]
files = [path for path in files if path.suffix != ".py"]
files += [ROOT / "scripts/install", ROOT / "conf/system.toml", ROOT / "conf/gpud.toml", *(ROOT / "systemd").iterdir()]
datas = [(path, path.parent.relative_to(ROOT)) for path in files]
datas += copy_metadata("hf_xet")  # the hub's library looks for this, and without Xet refuses files over 50 GB
datas += copy_metadata("llguidance")  # it reads its own version when imported
binaries = []

if CUDA:
    datas += copy_metadata("triton")  # it finds its backends by entry point
    for name in ("cupy", "cupy_backends", "cuda.bindings", "cuda.pathfinder"):  # Cython hides their imports from PyInstaller
        found = collect_all(name, include_py_files=False)
        datas, binaries, modules = datas + found[0], binaries + found[1], modules + found[2]
    modules += ["graphlib", "scripts.binary.check_cuda"]
else:
    excludes += ["cupy", "triton", "gpud.device.cuda"]

analysis = Analysis(
    [ROOT / "scripts/binary/entry.py"],
    pathex=[ROOT],
    hiddenimports=[name for name in modules if not any(f"{name}.".startswith(f"{left}.") for left in excludes)],
    excludes=excludes,
    datas=datas,
    binaries=binaries,
    # Triton compiles a kernel from its source, and both compilers hash source files for their caches.
    module_collection_mode={"gpud": "pyz+py", "gpud.device": "py"},
)
contents = []
for name, source, kind in analysis.binaries + analysis.datas:
    if name == "triton/_C/libtriton.so":  # two thirds of it are symbols
        subprocess.run(["strip", source, "-o", source := f"{workpath}/libtriton.so"], check=True)
    if not any(fnmatch(name, pattern) for pattern in unwanted):
        contents.append((name, source, kind))
# Nothing is compressed: each start unpacks the file, and inflating LLVM would take several times as long as copying it.
EXE(PYZ(analysis.pure), analysis.scripts, contents, name="gpud", cdict={}, upx=False)
