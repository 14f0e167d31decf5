"""NumPy's dtypes as the common language of all array libraries."""

from __future__ import annotations

import ast
import functools
from typing import Any, TypeAlias, cast

import numpy as np

DType: TypeAlias = np.dtype[Any]


def numpy_dtype(dtype: Any) -> DType:
    """NumPy's dtype for that of any library, or for a name such as "bfloat16".

    Raises:
        TypeError: NumPy and ml_dtypes have none like it.
    """
    if isinstance(dtype, np.dtype):
        return dtype
    if type(dtype).__module__ == "torch":
        dtype = str(dtype).removeprefix("torch.")
    try:
        return cast(DType, np.dtype(dtype))
    except TypeError:
        import ml_dtypes  # noqa: F401  It teaches NumPy its names.
    try:
        return cast(DType, np.dtype(dtype))
    except TypeError:
        raise TypeError(f"NumPy has no dtype {dtype}; view the array as uint8") from None


@functools.lru_cache(maxsize=256)
def to_text(dtype: DType) -> str:
    """A spelling from which `from_text` makes the same dtype, on any machine.

    Raises:
        TypeError: It is not made of plain bytes, or has no such spelling.
    """
    if not dtype.hasobject:
        # To NumPy's own spelling the types of ml_dtypes are mere runs of bytes.
        ours = dtype.type.__module__ == "numpy"
        text = repr(np.lib.format.dtype_to_descr(dtype)) if ours else dtype.name
        if from_text(text) == dtype:
            return text
    raise TypeError(f"dtype {dtype} cannot be stored as plain bytes")


@functools.lru_cache(maxsize=256)
def from_text(text: str) -> DType:
    if text.isidentifier():
        return numpy_dtype(text)
    return np.lib.format.descr_to_dtype(ast.literal_eval(text))
