"""Runs the few PTX instructions that gpud's kernels spell out, as NVIDIA's manual defines them, on uint32 arrays."""

import ml_dtypes
import numpy as np


def _halves(words, dtype):
    return np.ascontiguousarray(words).view(dtype).astype(np.float64)


def _permute(low, high, selector):
    """Each nibble picks one of the eight bytes; with its top bit set, it spreads that byte's sign."""
    result = np.zeros_like(low)
    for place in range(4):
        nibble = selector >> 4 * place & 15
        byte = np.where(nibble & 4, high, low) >> 8 * (nibble & 3) & 255
        result |= np.where(nibble & 8, (byte >> 7) * 255, byte) << 8 * place
    return result


def _equal(a, b):
    return ((_halves(a, np.float16) == _halves(b, np.float16)) * np.uint16(0xFFFF)).view(np.uint32)


def _multiply_add(*words):
    a, b, c = (_halves(word, ml_dtypes.bfloat16) for word in words)
    return (a * b + c).astype(ml_dtypes.bfloat16).view(np.uint32)


def _round_pair(*words):
    high, low = (word.view(np.float32).astype(ml_dtypes.bfloat16).view(np.uint16).astype(np.uint32) for word in words)
    return high << 16 | low


INSTRUCTIONS = {
    "mov.b32": lambda a: a,
    "and.b32": np.bitwise_and,
    "shl.b32": np.left_shift,
    "prmt.b32": _permute,
    "abs.f16x2": lambda a: a & 0x7FFF7FFF,
    "set.eq.u32.f16x2": _equal,
    "fma.rn.bf16x2": _multiply_add,
    "cvt.rn.bf16x2.f32": _round_pair,
}


def run(text, registers):
    shape = next(iter(registers.values())).shape
    for statement in text.strip("{};\n").split(";"):
        name, target, *sources = statement.replace(",", " ").split()
        if name != ".reg":
            values = [registers[s] if s in registers else np.full(shape, int(s, 0), np.uint32) for s in sources]
            registers[target] = INSTRUCTIONS[name](*values)
    return registers
