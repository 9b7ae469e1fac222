"""What stands in for a speed that has not been measured."""

import functools

from gpud.protocol.speeds import DeviceSpeed, LinkSpeed

TYPICAL_LINK = LinkSpeed(delay=3e-4, rate=1e9)


@functools.lru_cache(256)
def typical_speed(gpu: bool, memory_rate: int) -> DeviceSpeed:
    """From `DeviceInfo.speed`. A GPU's ratios are those of an H200, and it multiplies all formats as floats."""
    rate = max(memory_rate, 10**6)
    if gpu:
        return DeviceSpeed(reads=0.9 * rate, floats=80 * rate, integers=70 * rate)
    return DeviceSpeed(reads=rate, floats=8 * rate, integers=16 * rate)
