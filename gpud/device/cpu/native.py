"""What Numba lacks for systems code: raw addresses, named arguments, atomics and calls through a pointer."""

import functools
import logging
import re
import struct
import threading
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from llvmlite import binding, ir
from numba import __version__, carray, cfunc, njit, types
from numba.core import cgutils, codegen
from numba.extending import intrinsic

log = logging.getLogger(__name__)
T = TypeVar("T")
_building = threading.RLock()


def _has_cache() -> bool:
    """With no folder to write to, as for a read-only install and an account with no home, Numba would refuse."""
    try:
        njit(cache=True)(_has_cache)
    except RuntimeError:
        log.warning("kernels will be compiled at each start; set NUMBA_CACHE_DIR to a folder that gpud may write to")
        return False
    return True


# No "nnan" or "ninf": a NaN must reach the sampler, which refuses it.
_OPTIONS = {"cache": _has_cache(), "fastmath": {"reassoc", "contract", "arcp", "nsz"}, "error_model": "numpy"}
_PACKAGES = Path(__file__).parents[3]
_IMPORT = re.compile(r"^from (gpud[.\w]+) import (.+)", re.MULTILINE)
_TARGET = f"{__version__} {binding.get_host_cpu_name()} {codegen.get_host_cpu_features()}"


@functools.cache
def _source_version(module: str) -> int:
    """Changes with the module, and with all that it imports from its own package, the CPU's kernels or the formats."""
    text, imported = _file(module).read_text(), []
    for source, names in _IMPORT.findall(text):
        if source.startswith((module.rpartition(".")[0], "gpud.device.cpu", "gpud.formats")):
            modules = [source, *(f"{source}.{name}" for name in re.findall(r"\w+", names))]
            imported += [name for name in modules if _file(name).exists()]
    return zlib.crc32(repr([text, _TARGET, *map(_source_version, imported)]).encode())


def _file(module: str) -> Path:
    return _PACKAGES / f"{module.replace('.', '/')}.py"


def _versioned(function: Callable[..., Any]) -> Callable[..., Any]:
    """Numba's disk cache watches only a function's own file, so it could keep a stale callee or imported constant.

    It also numbers a function's binaries with no lock, so unlike machines that share it could run each other's code.
    """
    named = [function.__globals__.get(name) for name in function.__code__.co_names]
    constants = [value for value in named if isinstance(value, int | float)]
    function.__qualname__ += f"_{zlib.crc32(repr(constants).encode(), _source_version(function.__module__)):08x}"
    return function


def kernel(function: Callable[..., Any]) -> Any:
    """A short kernel. It keeps the interpreter lock, which costs less than winning it back."""
    return njit(**_OPTIONS)(_versioned(function))


def long_kernel(function: Callable[..., Any]) -> Any:
    return njit(nogil=True, **_OPTIONS)(_versioned(function))


def routine(function: Callable[..., None]) -> Any:
    """A function of int64s that is called by its address. A kernel would be compiled again into each of its callers."""
    return cfunc(types.void(*[types.int64] * function.__code__.co_argcount), **_OPTIONS)(_versioned(function))


def built_once(function: Callable[..., T]) -> Callable[..., T]:
    """For what kernels know by its address. `functools.cache` may build it twice, and drop the one in use."""
    cached = functools.cache(function)

    @functools.cache
    def locked(*args: Any, **options: Any) -> T:
        with _building:
            return cached(*args, **options)

    return locked


def specialised(function: Callable[..., None], variant: object) -> Any:
    """A routine that was defined for one `variant`, such as a format, which names it in the cache."""
    function.__qualname__ += f"_{zlib.crc32(repr(variant).encode()):08x}"
    return routine(function)


@functools.cache
def _packer(kind: Any) -> struct.Struct:
    return struct.Struct("".join("d" if field == types.float64 else "q" for field in _field_types(kind)))


def pack(arguments: tuple[Any, ...]) -> bytes:
    """A NamedTuple of ints and floats, as `read` finds it. Routines take their arguments so, and use them by name."""
    return _packer(type(arguments)).pack(*arguments)


def _field_types(kind: Any) -> list[Any]:
    return [types.float64 if field is float else types.int64 for field in kind.__annotations__.values()]


def _stored_type(kind: Any) -> Any:
    return types.BaseTuple.from_types(_field_types(kind), kind)


@intrinsic
def read(_: Any, address: Any, kind: Any, index: Any) -> Any:
    """The NamedTuple of that class with this index, in an array of them at an address."""
    result = _stored_type(kind.instance_class)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        first = builder.inttoptr(args[0], context.get_value_type(result).as_pointer())
        return builder.load(builder.gep(first, [args[2]]))

    return result(types.int64, kind, types.int64), emit


@intrinsic
def on_stack(_: Any, arguments: Any) -> Any:
    """The address of a copy of a NamedTuple. It lasts until the caller returns, or comes by here again."""
    stored = _stored_type(arguments.instance_class)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        given = zip(cgutils.unpack_tuple(builder, args[0]), arguments, stored, strict=True)
        fields = [context.cast(builder, value, source, target) for value, source, target in given]
        copy = cgutils.alloca_once_value(builder, context.make_tuple(builder, stored, fields))
        return builder.ptrtoint(copy, ir.IntType(64))

    return types.int64(arguments), emit


@intrinsic
def pointer(_: Any, address: Any, kind: Any) -> Any:
    """An address as a pointer to elements of a NumPy scalar type."""
    result = types.CPointer(kind.instance_type)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(result))

    return result(types.int64, kind), emit


@intrinsic
def address_of(_: Any, array: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.ptrtoint(context.make_array(array)(context, builder, args[0]).data, ir.IntType(64))

    return types.int64(array), emit


def _atomic(operation: str) -> Any:
    @intrinsic
    def update(_: Any, address: Any, value: Any) -> Any:
        def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
            word = builder.inttoptr(args[0], ir.IntType(64).as_pointer())
            return builder.atomic_rmw(operation, word, args[1], "seq_cst")

        return types.int64(types.int64, types.int64), emit

    return update


fetch_add = _atomic("add")
exchange = _atomic("xchg")


@intrinsic
def peek(_: Any, address: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.load_atomic(builder.inttoptr(args[0], ir.IntType(64).as_pointer()), "acquire", 8)

    return types.int64(types.int64), emit


@intrinsic
def pause(_: Any) -> Any:
    """Tells an x86 processor that this loop only waits."""

    def emit(context: Any, builder: Any, *_: Any) -> Any:
        if binding.get_process_triple().startswith("x86"):
            signature = ir.FunctionType(ir.VoidType(), [])
            builder.call(cgutils.get_or_insert_function(builder.module, signature, "llvm.x86.sse2.pause"), [])
        return context.get_dummy_value()

    return types.void(), emit


@intrinsic
def call(_: Any, function: Any, arguments: Any) -> Any:
    """Run the `routine` at an address, with a tuple of arguments."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        signature = ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * len(arguments))
        builder.call(builder.inttoptr(args[0], signature.as_pointer()), cgutils.unpack_tuple(builder, args[1]))
        return context.get_dummy_value()

    return types.void(types.int64, types.UniTuple(types.int64, len(arguments))), emit


@intrinsic
def keep_alive(_: Any, *arrays: Any) -> Any:
    """Numba frees an array after its last use by name, although its address may still be in use."""
    return types.void(types.StarArgTuple(arrays)), lambda context, *_: context.get_dummy_value()


@kernel
def floats(address: int, shape: Any) -> np.ndarray:
    """The float32 array at an address."""
    array: np.ndarray = carray(pointer(address, np.float32), shape)
    return array


@kernel
def ints(address: int, shape: Any) -> np.ndarray:
    """The int32 array at an address."""
    array: np.ndarray = carray(pointer(address, np.int32), shape)
    return array


@kernel
def start_of(array: np.ndarray) -> int:
    """An array's address, for Python. NumPy's own ways take five times as long."""
    return int(address_of(array))
