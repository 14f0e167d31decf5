"""Arrays that remember that their integers are codes or times, or which of their NaNs are nulls.

A function in a flow gets such a column as a view of a subclass, whose operations hand the tag on.
So what the function returns can be told from ordinary numbers, whatever it is named.
"""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from gds_store.memory.allocators import Array
from gds_store.memory.borrow import is_instance

# Of these operations the results are some of the first operand's values.
_SELECTIONS = {"__getitem__", "take", "repeat", "flip", "copy", "clone", "reshape"}
# These keep a time a time, as they do for NumPy's.
_EXTREMES = {"min", "max", "amin", "amax", "minimum", "maximum"}
_SUMS = {"add", "__add__", "__radd__", "__iadd__", "add_"}
_DIFFERENCES = {"subtract", "sub", "__sub__", "__isub__", "sub_"}
# These give numbers, whatever the dtype. The first are PyTorch's `astype`.
_NUMBERS = {"long", "int", "type", "argsort", "argmin", "argmax", "nonzero", "searchsorted"}
# These put some of another operand's values into the first.
_ASSIGNMENTS = {"__setitem__", "copyto", "put", "putmask", "place"}


class Tag(NamedTuple):
    """The column that an array's values come from.

    Attributes:
        name: That of the table's column.
        kind, categories: What its values are, as in `Column`.
        dtype: Results of any other dtype are plain numbers.
        is_exact: They are still of that kind. Otherwise nobody can tell.
    """

    name: str
    kind: Any
    categories: Any
    dtype: Any
    is_exact: bool = True


class Nulls(NamedTuple):
    """The tag of floats. A NaN is a null where `valid`, which has their shape, is false."""

    valid: Array


def tag_of(value: object) -> Tag | None:
    if isinstance(value, _Tagged) and isinstance(value.tag, Tag) and value.tag.dtype == value.dtype:
        return value.tag
    return None


def valid_of(value: object) -> Array | None:
    """The mask of floats that have `Nulls`."""
    return value.tag.valid if isinstance(value, _Tagged) and isinstance(value.tag, Nulls) else None


def is_tagged(value: object) -> bool:
    return isinstance(value, _Tagged) and value.tag is not None


def tagged(array: Array, tag: Tag | Nulls) -> Array:
    """A view with the tag. JAX's arrays cannot have one."""
    if isinstance(array, np.floating) and isinstance(tag, Nulls) and not tag.valid:
        array = np.asarray(array)
    if isinstance(array, np.ndarray):
        view: Any = array.view(_NumPy)
    elif isinstance(array, np.int32):
        view = _Code(array)
    elif is_instance(array, "cupy", "ndarray"):
        view = array.view(type=_cupy_class())
        # Not on the class, as the copies that CuPy makes in `cumsum` and the like must not have it.
        view.__cupy_override_elementwise_kernel__ = _run_kernel
    elif is_instance(array, "torch", "Tensor"):
        view = untagged(array).as_subclass(_torch_class())
    else:
        return array
    view.tag = tag
    return view


def untagged(value: Any) -> Any:
    """Also within lists and tuples."""
    if type(value) in (list, tuple):
        return type(value)(map(untagged, value))
    return value.without_tag() if isinstance(value, _Tagged) else value


def _operands(value: Any) -> Iterator[_Tagged]:
    if type(value) in (list, tuple):
        for member in value:
            yield from _operands(member)
    elif isinstance(value, _Tagged):
        yield value


def is_integer(dtype: Any) -> bool:
    """Of any library."""
    return "int" in str(dtype)


def _apply(name: str, function: Callable[..., Any], args: Any, options: dict[str, Any]) -> Any:
    """Call it with plain arrays, and tag the result if it is made of a tagged operand's values."""
    plain, plain_options = untagged(args), {key: untagged(value) for key, value in options.items()}
    result = function(*plain, **plain_options)
    operands = (*args, *(value for key, value in options.items() if key != "out"))
    name = name if args else ""  # Keywords may come in any order, so none counts as the first.
    if name in _ASSIGNMENTS:
        for source in operands[1:]:
            _note_assignment(args[0], source)
    if name in _NUMBERS or not hasattr(result, "dtype"):
        return result
    tag: Tag | Nulls | None
    if name in _SELECTIONS and (valid := valid_of(args[0])) is not None and "out" not in options:
        tag = Nulls(function(valid, *plain[1:], **plain_options))
    else:
        tag = _tag_after(name, operands, result.dtype) or _nulls_after(operands, result)
    target = next(_operands(options.get("out")), None)
    if target is None and args and result is plain[0] and isinstance(args[0], _Tagged):
        target = args[0]
        if not name.endswith("_"):  # PyTorch's `cpu` and its like may have nothing to do.
            return target
    return _with_tag(result if target is None else target, tag)


def _with_tag(result: Array, tag: Tag | Nulls | None) -> Array:
    if isinstance(result, _Tagged):  # A column that is changed in place stays the same object.
        result.tag = tag or result.tag
        return result
    return tagged(result, tag) if tag else result


def _tag_after(name: str, args: Any, dtype: Any) -> Tag | None:
    sources = args[:1] if name in _SELECTIONS else args  # Codes may index a lookup table.
    tags = [tag for operand in _operands(sources) if (tag := tag_of(operand))]
    if not tags:
        return None
    first = tags[0]
    are_times = all(tag.categories is None and tag.kind == first.kind for tag in tags)
    is_shift = len(tags) == 1 and (name in _SUMS or (name in _DIFFERENCES and tag_of(args[0])))
    if are_times and is_shift and is_integer(first.dtype) and is_integer(dtype):
        return first._replace(dtype=dtype)
    keeps_kind = name in _SELECTIONS or (are_times and (is_shift or name in _EXTREMES))
    is_instant = are_times and getattr(dtype, "kind", None) == "M"  # NumPy itself vouches for it.
    is_exact = bool(keeps_kind or is_instant) and all(tag.is_exact for tag in tags)
    return next((tag._replace(is_exact=is_exact) for tag in tags if tag.dtype == dtype), None)


def _nulls_after(args: Any, result: Array) -> Nulls | None:
    """A result is null where it is NaN and an operand is null.

    A sum over nulls stays NaN, since an engine would leave a null out of its total.
    """
    found = (valid_of(operand) for operand in _operands(args))
    masks = [valid for valid in found if valid is not None and valid.shape == result.shape]
    if not masks or "float" not in str(result.dtype):
        return None
    is_number = result == result
    if any(_place_of(valid) != _place_of(is_number) for valid in masks):
        return None
    return Nulls(functools.reduce(operator.and_, masks) | is_number)


def _place_of(array: Array) -> tuple[type, object]:
    return type(array), getattr(array, "device", None)


def _note_assignment(target: object, source: object) -> None:
    """Another column's codes would be taken for the target's own strings, and so would units."""
    ours, theirs = tag_of(target), tag_of(source)
    if not (ours and theirs and isinstance(target, _Tagged)):
        return
    if not (theirs.is_exact and theirs.kind == ours.kind and theirs.categories is ours.categories):
        target.tag = ours._replace(is_exact=False)


def _method(name: str) -> Callable[..., Any]:
    def method(self: _Tagged, *args: Any, **options: Any) -> Any:
        return _apply(name, getattr(type(self.without_tag()), name), (self, *args), options)

    return method


class _Tagged:
    tag: Tag | Nulls | None = None
    dtype: Any

    def without_tag(self) -> Array:
        raise NotImplementedError

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.without_tag().__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(self.without_tag())


class _LikeNumPy(_Tagged):
    __getitem__, take, repeat = _method("__getitem__"), _method("take"), _method("repeat")
    copy, reshape = _method("copy"), _method("reshape")
    min, max = _method("min"), _method("max")
    round, clip, __setitem__ = _method("round"), _method("clip"), _method("__setitem__")

    def __array_finalize__(self, source: object) -> None:
        tag = source.tag if isinstance(source, _Tagged) else None
        self.tag = tag._replace(is_exact=False) if isinstance(tag, Tag) else None

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return _apply(function.__name__, function, args, options)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **options: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else method
        return _apply(name, getattr(ufunc, method), args, options)

    def astype(self, *args: Any, **options: Any) -> Array:
        result = self.without_tag().astype(*args, **options)
        nulls = _nulls_after(self, result)
        return tagged(result, nulls) if nulls else result


class _NumPy(_LikeNumPy, np.ndarray):
    def without_tag(self) -> Array:
        return self.view(np.ndarray)


class _Code(np.int32, _Tagged):
    """One item of a NumPy array of codes. NumPy takes the dtype from the first base."""

    __reduce_ex__ = _Tagged.__reduce_ex__

    def without_tag(self) -> Array:
        return np.int32(int(self))


def _run_kernel(kernel: Any, *args: Any, **options: Any) -> Any:
    """CuPy calls this in place of a ufunc or an `ElementwiseKernel`, but drops the `size`."""
    name = kernel.name.removeprefix("cupy_")
    if _needs_size(kernel, args):
        raise TypeError(
            f"CuPy cannot give {kernel.name!r} its size beside a column that has nulls, strings or "
            "times. Pass column.view(type=cupy.ndarray)"
        )
    if len(args) != kernel.nin + 1:
        return _apply(name, kernel, args, options)
    # The target of an operation in place comes as one more operand.
    *operands, target = args
    kernel(*untagged(args), **options)
    if name.startswith("copy"):
        _note_assignment(target, operands[0])
        return target
    tag = _tag_after(name, operands, target.dtype)
    return _with_tag(target, tag or _nulls_after(operands, untagged(target)))


def _needs_size(kernel: Any, args: Any) -> bool:
    pairs = zip(getattr(kernel, "params", ()), args, strict=False)
    are_raw = [param.raw for param, arg in pairs if is_instance(arg, "cupy", "ndarray")]
    return bool(are_raw) and all(are_raw)


@functools.cache
def _cupy_class() -> type:
    base = sys.modules["cupy"].ndarray

    class CuPy(_LikeNumPy, base):  # type: ignore[misc,valid-type]
        def without_tag(self) -> Array:
            return self.view(type=base)

    return CuPy


@functools.cache
def _torch_class() -> type:
    torch = sys.modules["torch"]

    class Torch(_Tagged, torch.Tensor):  # type: ignore[misc,name-defined]
        def without_tag(self) -> Array:
            return self.as_subclass(torch.Tensor)

        @classmethod
        def __torch_function__(
            cls, function: Any, types: Any, args: Any = (), options: Any = None
        ) -> Any:
            return _apply(function.__name__, function, args, options or {})

    return Torch
