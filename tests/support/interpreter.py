"""Stand-ins for a GPU. Triton chooses between interpreting and compiling when it is imported, so a process has one."""

import ctypes
import re
import struct
import threading
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from gpud.device.cuda.launch import TYPE_NAMES, Buffer, Chip, compile_variant, parameter_codes
from tests.support import ptx


def _bytes_at(address, size):
    return np.frombuffer((ctypes.c_uint8 * size).from_address(address), np.uint8)


class HostDriver:
    def __init__(self, chip=None):
        self.chip = chip or Chip(90, 232448, 6)
        self._capture = threading.local()

    def reserve(self, size):
        memory = np.full(size, 0xFF, np.uint8)  # NaN in every float type, so that reading what nobody wrote shows
        return memory.ctypes.data, memory

    def scratch(self, size):
        memory = getattr(self._capture, "memory", None)
        return memory.take(size, self._from_pool) if memory else self._from_pool(size)

    def _from_pool(self, size):
        return self.reserve(size)

    def pinned(self, size):
        return np.zeros(size, np.uint8)

    def pin(self, host):
        pass

    def copy_beside(self, sources, addresses):
        """As harmful as CUDA allows: the targets are spoilt at once, and are right only after the wait."""
        self.mark()()
        copies = [
            (address, source.ctypes.data, source.nbytes) for source, address in zip(sources, addresses, strict=True)
        ]
        for address, _, size in copies:
            ctypes.memset(address, 0xFF, size)
        return lambda: [ctypes.memmove(*copy) for copy in copies]

    def mark(self):
        return lambda: None

    def read_files(self, weights):
        arrays = [np.frombuffer(bytearray().join(span.read() for span in spans), np.uint8) for spans in weights]
        return [(memory.ctypes.data, memory) for memory in arrays]

    def write(self, host, address):
        ctypes.memmove(address, host.ctypes.data, host.nbytes)

    def read(self, *buffers):
        return [_bytes_at(b.address, b.nbytes).view(b.dtype).reshape(b.shape).copy() for b in buffers]

    def launch(self, variant, grid, *arguments):
        """Like CUDA, it keeps only the addresses, and none of the memory once it has returned."""
        bare = [a._replace(owner=None) if isinstance(a, Buffer) else a for a in arguments]
        if getattr(self._capture, "memory", None):
            self._capture.launches.append((variant, grid, *bare))
        else:
            self.run(variant, grid, *bare)

    def run(self, variant, grid, *arguments):
        raise NotImplementedError

    def begin_capture(self, memory):
        self._capture.memory, self._capture.launches = memory, []

    def end_capture(self):
        launches, self._capture.memory = self._capture.launches, None
        return lambda: [self.run(*launch) for launch in launches]


class Recorder(HostDriver):
    """Notes which kernels would have to be compiled, and runs none."""

    def __init__(self):
        super().__init__()
        self.variants = set()

    def read(self, *buffers):
        return [np.ones(buffer.shape, buffer.dtype) for buffer in buffers]

    def run(self, variant, grid, *arguments):
        kinds = tuple(getattr(argument, "dtype", type(argument)) for argument in arguments)
        self.variants.add((id(variant.kernel), *variant[1:], kinds))


class Compiler(HostDriver):
    """Compiles each kernel that is launched, and runs none."""

    def __init__(self, chip):
        super().__init__(chip)
        self.binaries = []

    def run(self, variant, grid, *arguments):
        self.binaries.append(binary := compile_variant(variant, arguments, self.chip))
        assert binary.metadata.num_warps == variant.warps and not binary.metadata.global_scratch_size
        declared = re.findall(r"\.param \.[a-z](\d+)", re.search(r"\.entry \w+\(([^)]*)\)", binary.asm["ptx"])[1])
        assert [8 * struct.calcsize(code) for code in parameter_codes(arguments)] == list(map(int, declared))


class Interpreter(HostDriver):
    """Needs TRITON_INTERPRET=1."""

    def __init__(self):
        super().__init__()
        _teach_bfloat16(builder := interpreter.interpreter_builder)
        builder.create_dot_scaled, builder.create_inline_asm = _dot_scaled, _inline_asm

    def run(self, variant, grid, *arguments):
        _patched.clear()
        with np.errstate(all="ignore"):
            variant.kernel[grid](*map(_as_triton, arguments), **dict(variant.constants), CHAINED=False)


def _as_triton(argument):
    if isinstance(argument, Buffer):
        kind = tl.str_to_ty("*" + TYPE_NAMES[argument.dtype], None)
        return tl.tensor(interpreter.TensorHandle(np.array([argument.address], np.uint64), kind), kind)
    return argument


def _teach_bfloat16(builder):
    """The interpreter keeps bf16 as uint16: it multiplies those as integers, and truncates where a GPU rounds."""
    plain = interpreter.InterpreterBuilder

    def cast(source, kind):
        if tl.bfloat16 not in (source.dtype.scalar, kind.scalar):
            return plain.cast_impl(builder, source, kind)
        if kind.scalar == tl.bfloat16:
            return interpreter.TensorHandle(source.data.astype(ml_dtypes.bfloat16).view(np.uint16), kind.scalar)
        return interpreter.TensorHandle(source.data.view(ml_dtypes.bfloat16).astype(np.float32), kind.scalar)

    def dot(a, b, *rest):
        return plain.create_dot(builder, cast(a, tl.float32), cast(b, tl.float32), *rest)

    builder.cast_impl, builder.create_dot = cast, dot


def _dot_scaled(codes, scales, _, inputs, *rest):
    """The interpreter lacks it. This is the one form that gpud uses: MXFP4 on the left, and plain bf16 on the right."""
    nibbles = np.stack([codes.data & 15, codes.data >> 4], -1).reshape(len(codes.data), -1)
    powers = scales.data.view(ml_dtypes.float8_e8m0fnu).repeat(32, 1)
    weights = np.multiply(nibbles.view(ml_dtypes.float4_e2m1fn), powers, dtype=np.float32)
    product = weights @ inputs.data.view(ml_dtypes.bfloat16).astype(np.float32)
    return interpreter.TensorHandle(rest[-1].data + product, tl.float32)


def _inline_asm(text, constraints, values, *_):
    """Words in and a word out, or four bytes in and four bf16 out."""
    if constraints.count("=") == 1:
        words = np.broadcast_arrays(*(value.data.view(np.uint32) for value in values))
        word = ptx.run(text, {f"${n}": given for n, given in enumerate(words, 1)})["$0"]
        return SimpleNamespace(get_result=lambda _: interpreter.TensorHandle(word, tl.uint32))
    assert constraints == "=r,=r,r"
    codes = np.ascontiguousarray(values[0].data)
    registers = ptx.run(text, {"$2": codes.view(np.uint32)})
    halves = np.stack([registers["$0"], registers["$1"]], -1).view(np.uint16).reshape(codes.shape)
    return SimpleNamespace(get_result=lambda _: interpreter.TensorHandle(halves, tl.bfloat16))


_patch_tensor = interpreter._patch_lang_tensor


def _patch_tensor_for_numpy_2(tensor, scope):
    """The interpreter calls int() on one-element arrays, which NumPy 2.4 refuses."""
    _patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


interpreter._patch_lang_tensor = _patch_tensor_for_numpy_2
_patch_language, _patched = interpreter._patch_lang, {}


def _patch_once_a_launch(function):
    """The interpreter patches the whole language again at each nested call, which would take most of its time."""
    if function.__module__ not in _patched:
        _patched[function.__module__] = _patch_language(function)
    return _patched[function.__module__]


interpreter._patch_lang = _patch_once_a_launch
