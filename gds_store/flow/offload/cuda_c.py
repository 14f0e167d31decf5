"""Kernels in CUDA C: compilation, the check of their arguments, and the launch."""

from __future__ import annotations

import functools
import re
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gds_store.memory import cuda
from gds_store.memory.allocators import Array
from gds_store.memory.dtypes import DType

_BLOCK_THREADS = 256
_MAX_PARAMETERS = 64
_NAME = re.compile(r"(?:[A-Za-z_]\w*::)*[A-Za-z_]\w*(?:<[\w:, <>*-]+>)?", re.ASCII)
_KINDS = {
    "f": ("float", "double"),
    "i": (
        *("char", "signed char", "unsigned char", "short", "unsigned short", "int", "unsigned"),
        *("long", "unsigned long", "long long", "unsigned long long"),
    ),
}

# Only the compiler sees through typedefs, macros and templates, so it is asked for the signature.
_DESCRIBER = """
namespace gds_store_signature {
template <class T> struct Value { static constexpr int code = sizeof(T) << 9 | '?' << 1; };
template <> struct Value<void> { static constexpr int code = '?' << 1; };
%(known)s
template <class T> struct Parameter { static constexpr int code = Value<T>::code; };
template <class T> struct Parameter<T*> { static constexpr int code = Value<T>::code | 1; };
template <class T> struct Parameter<const T*> : Parameter<T*> {};
template <class T> struct Parameter<T* __restrict__> : Parameter<T*> {};
template <class F> struct Of;
template <class... A> struct Of<void(A...)> {
    static __device__ void write(int* out) {
        const int codes[] = {(int)sizeof...(A), Parameter<A>::code...};
        for (int i = 0; i <= (int)sizeof...(A) && i <= %(most)d; ++i) out[i] = codes[i];
    }
};
}
extern "C" __global__ void gds_store_describe(int* gds_store_out) {
    gds_store_signature::Of<decltype(%(name)s)>::write(gds_store_out);
}
"""


class Parameter(NamedTuple):
    """A parameter's type, or the type that it points to."""

    pointer: bool
    kind: str  # "f", "i" for either sign, or "?" for any other
    nbytes: int  # 0 for void

    def __str__(self) -> str:
        noun = {"f": "float", "i": "integer"}.get(self.kind, "type")
        value = f"a type of {self.nbytes} bytes" if noun == "type" else f"{noun}{self.nbytes * 8}"
        return f"a pointer to {value if self.nbytes else 'void'}" if self.pointer else value

    def points_to(self, dtype: DType) -> bool:
        kind = "i" if dtype.kind in "iubmM" else dtype.kind
        return self.pointer and self.nbytes in (0, dtype.itemsize) and self.kind in ("?", kind)


def check_signature(name: str, parameters: Sequence[Parameter], dtypes: Sequence[DType]) -> None:
    """Raise `TypeError` unless the parameters fit arrays of these dtypes, and then their length."""
    if len(parameters) != len(dtypes) + 1:
        raise TypeError(
            f"{name} has {len(parameters)} parameters, but is called with {len(dtypes) + 1}: "
            f"{len(dtypes) - 1} for the item, then out, then long long n"
        )
    for index, (parameter, dtype) in enumerate(zip(parameters, dtypes, strict=False), 1):
        if not parameter.points_to(dtype):
            fix = "; set out_dtype" if index == len(dtypes) and parameter.pointer else ""
            raise TypeError(
                f"parameter {index} of {name} is {parameter}, but gets an array of {dtype}{fix}"
            )
    if parameters[-1] != Parameter(False, "i", 8):
        raise TypeError(f"the last parameter of {name} must be long long n, not {parameters[-1]}")


def described(source: str, name: str) -> str:
    """The source, and a kernel that writes down the signature of `name`."""
    known = "\n".join(
        f"template <> struct Value<{c_type}> "
        f"{{ static constexpr int code = sizeof({c_type}) << 9 | '{kind}' << 1; }};"
        for kind, c_types in _KINDS.items()
        for c_type in c_types
    )
    return f"{source}\n" + _DESCRIBER % {"known": known, "name": name, "most": _MAX_PARAMETERS}


class CudaFunction:
    """A kernel's GPU function, as `Kernel.from_cuda` describes it."""

    def __init__(self, source: str, name: str, out_dtype: DType | None) -> None:
        if not isinstance(source, str):
            raise TypeError(f"source must be CUDA C in a str, not {type(source).__name__}")
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise ValueError(f"name must be that of a __global__ function, not {name!r}")
        self.source, self.__name__, self.out_dtype = source, name, out_dtype

    def __call__(self, *arrays: Array) -> Array:
        cupy = cuda.load().cupy
        with _compiling:
            function, parameters = _compile(self.source, self.__name__, cupy.cuda.Device().id)
        inputs = [cupy.ascontiguousarray(array) for array in arrays]
        dtype = inputs[0].dtype if self.out_dtype is None else self.out_dtype
        check_signature(self.__name__, parameters, [*(array.dtype for array in inputs), dtype])
        out = cupy.empty(arrays[0].shape, dtype)
        if out.size:
            blocks = -(-out.size // _BLOCK_THREADS)
            function((blocks,), (_BLOCK_THREADS,), (*inputs, out, np.int64(out.size)))
        return out


_compiling = threading.Lock()


@functools.cache
def _compile(source: str, name: str, gpu_index: int) -> tuple[Any, list[Parameter]]:
    """The function on the current GPU, which is the one named, and its parameters."""
    cupy = cuda.load().cupy
    module = cupy.RawModule(code=described(source, name), name_expressions=[name])
    try:
        function = module.get_function(name)
    except cupy.cuda.compiler.CompileException as error:
        if f'identifier "{name}" is undefined' in str(error):
            raise ValueError(f"the source has no __global__ function named {name}") from None
        raise ValueError(f"the source of {name} does not compile:\n{error}") from None
    written = cupy.empty(1 + _MAX_PARAMETERS, np.int32)
    module.get_function("gds_store_describe")((1,), (1,), (written,))
    count, *codes = written.get().tolist()
    return function, [Parameter(bool(c & 1), chr(c >> 1 & 0xFF), c >> 9) for c in codes[:count]]
