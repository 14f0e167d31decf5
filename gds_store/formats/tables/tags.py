"""Arrays that remember that their integers are codes or times, or which of their values are nulls.

A table gives such a column as a view of a subclass, whose operations hand that on, by the rules of
`meanings`. So what is made of it can be told from ordinary numbers, whatever it is named.
"""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from gds_store.formats.tables import meanings
from gds_store.formats.tables.column import NAT, Column
from gds_store.formats.tables.meanings import Nulls, Tag
from gds_store.memory.allocators import Array
from gds_store.memory.borrow import is_instance


def tag_of(value: object) -> Tag | None:
    if isinstance(value, _Tagged) and value.tag and value.tag.dtype == value.dtype:
        return value.tag
    return None


def nulls_in(value: object) -> Nulls | None:
    return value.nulls if isinstance(value, _Tagged) else None


def is_tagged(value: object) -> bool:
    return isinstance(value, _Tagged) and bool(value.tag or value.nulls)


def tagged(array: Array, tag: Tag | None, nulls: Nulls | None = None) -> Array:
    """A view that has them. JAX's arrays cannot."""
    if isinstance(array, np.generic):  # A single value is wrapped only where it would lose by it.
        nulls = nulls if nulls and not nulls.valid else None
        if isinstance(array, np.datetime64) and not getattr(tag and tag.kind, "tz", None):
            tag = None
        if nulls or (tag and not isinstance(array, np.int32)):
            array = np.asarray(array)
    if not (tag or nulls):
        return array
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
    view.tag, view.nulls = tag, nulls
    return view


def untagged(value: Any) -> Any:
    """Also within lists and tuples."""
    if type(value) in (list, tuple):
        return type(value)(map(untagged, value))
    return value.without_tag() if isinstance(value, _Tagged) else value


def column_of(value: Any) -> Column:
    """A computed value as a column, with all that its tags tell."""
    tag, (valid, null) = tag_of(value), nulls_in(value) or (None, None)
    value = untagged(value)
    column = Column(values=value, valid=valid, null=null, made="computed")
    if not tag:
        return column
    if not tag.is_exact:
        return Column(values=value, doubt=tag.name) if meanings.is_integer(tag.dtype) else column
    if meanings.is_integer(tag.dtype):
        return replace(column, kind=tag.kind, categories=tag.categories)
    if valid is None and np.isnat(value).any():
        column = replace(column, valid=~np.isnat(value), null=NAT)
    return replace(column, kind=tag.kind, values=value.view(np.int64), times=value.dtype)


def _flat(value: Any) -> list[Any]:
    if type(value) in (list, tuple):
        return [operand for member in value for operand in _flat(member)]
    return [value]


def _apply(name: str, function: Callable[..., Any], args: Any, options: dict[str, Any]) -> Any:
    """Call it with plain arrays, and tag the result if it is made of a tagged operand's values."""
    name = name if args else ""  # Keywords may come in any order, so none counts as the first.
    is_selection = name in meanings.SELECTIONS
    given = (*args, *(value for key, value in options.items() if key != "out"))
    operands = _flat(args[0] if is_selection else given)  # Codes may index a lookup table.
    meanings.check_together(name, tags := [*map(tag_of, operands)])
    plain, plain_options = untagged(args), {key: untagged(value) for key, value in options.items()}
    codes = next((tag for tag in tags if tag and tag.categories is not None), None)
    if codes and name in meanings.EQUALITIES | {"where"}:
        plain = _with_codes(name, plain, codes)
    result = function(*plain, **plain_options)
    if name in meanings.ASSIGNMENTS:
        for source in given[1:]:
            _note_assignment(args[0], source)
        if name == "__setitem__":
            _note_filled(args[0], plain[1], args[2])
    if name in meanings.NUMBERS or name == "searchsorted" or not hasattr(result, "dtype"):
        return result
    target = next(filter(is_tagged, _flat(options.get("out"))), None)
    if target is None and args and result is plain[0] and isinstance(args[0], _Tagged):
        target = args[0]
        if not name.endswith("_"):  # PyTorch's `cpu` and its like may have nothing to do.
            return target
    tag, nulls = _meaning(name, operands, result, not is_selection)
    if is_selection and not options.keys() & {"out", "dtype"} and any(map(nulls_in, operands)):
        sources = args[0] if type(args[0]) in (list, tuple) else args[:1]
        nulls = meanings.nulls_among(
            lambda masks: function(masks, *plain[1:], **plain_options),
            plain[0],
            [*map(nulls_in, sources)],
        )
    return _with(result if target is None else target, tag, nulls)


def _with_codes(name: str, args: Any, tag: Tag) -> Any:
    """NumPy would find a code unequal to every string, or print it beside them."""
    has_words = any(np.asarray(one).dtype.kind in "US" for one in _flat(args) if _is_words(one))
    if has_words and (name == "where" or not tag.is_exact):
        raise TypeError(
            f"these are integers, made of the codes of {tag.name!r}. A string's code is "
            f"table.categories[{tag.name!r}].index(string)"
        )
    return args if name == "where" else [meanings.codes_for(one, tag.categories) for one in args]


def _is_words(value: object) -> bool:
    return isinstance(value, str | bytes | np.ndarray)


def _meaning(
    name: str, operands: list[Any], result: Array, is_computed: bool = True
) -> tuple[Tag | None, Nulls | None]:
    tag = meanings.tag_after(name, operands, [*map(tag_of, operands)], result.dtype)
    nulls = [one for one in map(nulls_in, operands) if one and is_computed]
    if name == "where" and tag and tag.is_exact and nulls:  # It may be there to fill them.
        valid = functools.reduce(operator.and_, (one.valid for one in nulls))
        is_known = valid.shape == result.shape and len({one.null for one in nulls}) == 1
        if not is_known or nulls[0].null is None:
            return tag._replace(is_exact=False), None
        return tag, Nulls(valid, nulls[0].null)
    return tag, meanings.nulls_after(name, nulls, result, tag)


def _with(result: Array, tag: Tag | None, nulls: Nulls | None) -> Array:
    if not isinstance(result, _Tagged):
        return tagged(result, tag, nulls)
    # A column that is changed in place stays the same object.
    result.tag, result.nulls = tag or result.tag, nulls or result.nulls
    return result


def _note_assignment(target: Any, source: object) -> None:
    """Another column's codes would be taken for the target's own strings, and so would units."""
    ours, theirs = tag_of(target), tag_of(source)
    if ours and theirs and not ours.is_like(theirs):
        target.tag = ours._replace(is_exact=False)


def _note_filled(target: Any, index: Any, source: object) -> None:
    """A null that is given the very value that stood for it is none any more."""
    if (ours := nulls_in(target)) and not ours.are_nan:
        valid, theirs = ours.valid | False, nulls_in(source)
        valid[index] = theirs.valid if theirs else True
        target.nulls = ours._replace(valid=valid)


def _method(name: str) -> Callable[..., Any]:
    def method(self: _Tagged, *args: Any, **options: Any) -> Any:
        return _apply(name, getattr(type(self.without_tag()), name), (self, *args), options)

    return method


class _Tagged:
    tag: Tag | None = None
    nulls: Nulls | None = None
    dtype: Any

    def without_tag(self) -> Array:
        raise NotImplementedError

    def __eq__(self, other: object) -> Any:
        return _apply("equal", operator.eq, (self, other), {})

    def __ne__(self, other: object) -> Any:
        return _apply("not_equal", operator.ne, (self, other), {})

    def __arrow_array__(self, type: Any = None) -> Any:
        from gds_store.formats.tables.export import to_arrow

        array = to_arrow({"array": column_of(self)})[0].combine_chunks()
        return array if type is None else array.cast(type)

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
        self.tag = tag and tag._replace(is_exact=False)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return _apply(function.__name__, function, args, options)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **options: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else method
        return _apply(name, getattr(ufunc, method), args, options)

    def __str__(self) -> str:
        return str(self.without_tag())

    def astype(self, *args: Any, **options: Any) -> Array:
        result = self.without_tag().astype(*args, **options)
        tag, nulls = _meaning("astype", [self], result)
        return tagged(result, tag if result.dtype.kind == "M" else None, nulls)


class _NumPy(_LikeNumPy, np.ndarray):
    def without_tag(self) -> Array:
        return self.view(np.ndarray)


class _Code(np.int32, _Tagged):
    """One item of a NumPy array of codes. NumPy takes the dtype from the first base."""

    __eq__, __ne__, __hash__ = _Tagged.__eq__, _Tagged.__ne__, np.int32.__hash__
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
    meanings.check_together(name, [*map(tag_of, operands)])
    kernel(*untagged(args), **options)
    if name.startswith("copy"):
        _note_assignment(target, operands[0])
        return target
    return _with(target, *_meaning(name, operands, untagged(target)))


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

        get = _method("get")

    return CuPy


@functools.cache
def _torch_class() -> type:
    torch = sys.modules["torch"]

    class Torch(_Tagged, torch.Tensor):  # type: ignore[misc,name-defined]
        __hash__ = torch.Tensor.__hash__

        def without_tag(self) -> Array:
            return self.as_subclass(torch.Tensor)

        @property
        def dtype(self) -> Any:  # PyTorch's own would come back to `_apply`, which asks for it.
            return self.without_tag().dtype

        @classmethod
        def __torch_function__(
            cls, function: Any, types: Any, args: Any = (), options: Any = None
        ) -> Any:
            return _apply(function.__name__, function, args, options or {})

    return Torch
