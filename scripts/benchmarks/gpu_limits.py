"""What a GPU's memory and its link to the host can move."""

import time

SIZE, COPIES = 2**30, 10


def measure(device: str) -> tuple[float, float]:
    """Bytes a second of a copy within the GPU, counting reads and writes, and of one from pinned host memory."""
    from cupy.cuda import runtime

    def rate(source: int) -> float:
        runtime.deviceSynchronize()
        began = time.perf_counter()
        for _ in range(COPIES):
            runtime.memcpyAsync(target, source, SIZE, runtime.memcpyDefault, 0)
        runtime.deviceSynchronize()
        return COPIES * SIZE / (time.perf_counter() - began)

    runtime.setDevice(int(device.removeprefix("cuda:")))
    target, near, host = runtime.malloc(SIZE), runtime.malloc(SIZE), runtime.hostAlloc(SIZE, 0)
    rates = 2 * max(rate(near) for _ in range(3)), max(rate(host) for _ in range(2))
    runtime.free(target)
    runtime.free(near)
    runtime.freeHost(host)
    return rates
