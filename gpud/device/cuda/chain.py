"""Programmatic dependent launch: from sm_90, a kernel starts while the one before it runs, and waits for it inside.

A decode step is hundreds of kernels of a few microseconds, so starting them one by one takes as long as their work.
Every kernel has CHAINED as its last constant, and calls `follow` before it writes, or reads what a kernel wrote.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def follow(CHAINED: tl.constexpr) -> None:
    """The next kernel starts only after the wait, and so may at once read the inputs of this one."""
    if CHAINED:
        gdc_wait()
        gdc_launch_dependents()
