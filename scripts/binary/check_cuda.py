"""The last step of a CUDA build, inside the executable. It needs no GPU."""

from gpud.device.cuda import driver
from tests.device import compile_all

print(f"CuPy {driver.cupy.__version__} imports, with CUDA {driver.runtime.runtimeGetVersion()}. Compiled for sm_90:")
compile_all.main(90)
