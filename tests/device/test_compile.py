import json
import os
import subprocess
import sys

import pytest

from tests.device import compile_sparse
from tests.device.compile_all import SHARED_BYTES

KERNELS = {"gather", "add_norm", "route", "linear", "prepare", "attend", "merge"}
KERNELS |= {"sort_pairs", "expert_product", "sum_parts", "head_linear", "prepare_latent"}
KERNELS |= {"vector_linear", "vector_inner", "vector_outer", "block_maxima", "add", "embed", "vector_panels"}
KERNELS |= {"pick", "convolve", "scan", "gate", "soft_cap"}
KERNELS |= {"send_pairs", "receive_sums", "list_long_tiles", "persistent_product"}
KERNELS |= compile_sparse.KERNELS


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_every_kernel_compiles_within_the_chips_shared_memory(capability):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.device.compile_all", str(capability)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    binaries = json.loads(done.stdout)
    assert {name for name, _ in binaries} == KERNELS
    assert max(shared for _, shared in binaries) <= SHARED_BYTES[capability]
