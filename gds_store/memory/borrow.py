"""`borrow`, which describes the caller's arrays, of any library, as `Memory`."""

from __future__ import annotations

import math
import re
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from gds_store.memory import cuda, dlpack, host, sharded
from gds_store.memory.copies import copy
from gds_store.memory.cuda import Fence, Gpu
from gds_store.memory.regions import DeviceView, HostRegion, Memory, host_memory, region_of


class _Loan(NamedTuple):
    view: Any  # a memoryview on the host, a DeviceView on a GPU
    read_only: bool
    gpu: Gpu | None = None
    stream: object = None  # where its library queues work on it; None if it does not say


class _ThreadState(threading.local):
    settled = False


_thread = _ThreadState()


@contextmanager
def settled() -> Iterator[None]:
    """A block in which the arrays that this thread borrows have been waited for already."""
    _thread.settled = True
    try:
        yield
    finally:
        _thread.settled = False


def borrow(arrays: object, *, writable: bool, stream: object = None) -> Memory:
    """Describe an array, or a list of them. Call it on the thread whose streams are meant.

    Raises:
        TypeError: It is no array, or holds Python objects.
        ValueError: It is not C-contiguous, or is read-only and has to be written.
    """
    if isinstance(arrays, Memory):
        return arrays
    loans = [_lend(a) for a in arrays] if isinstance(arrays, list | tuple) else [_lend(arrays)]
    if writable and any(loan.read_only for loan in loans):
        raise ValueError("the buffer is read-only")
    if stream is None and len(loans) == 1 and loans[0].gpu is None:
        return host_memory(loans[0].view)

    filled = [loan for loan in loans if len(loan.view)] or loans[:1]
    runs = groupby(filled, lambda loan: loan.gpu)
    regions = [region_of([loan.view for loan in run], gpu) for gpu, run in runs]
    return Memory(regions or [HostRegion([])], _fences(filled, stream))


def _fences(loans: list[_Loan], stream: object) -> list[Fence]:
    if stream is not None:
        # Pinned host memory, too, can have copies queued on it.
        gpus = {loan.gpu for loan in loans if loan.gpu} or {cuda.load().gpu(_index_of(stream))}
        return [gpu.fence(stream) for gpu in gpus]
    if _thread.settled:
        return []
    streams = {(loan.gpu, id(loan.stream)): loan.stream for loan in loans if loan.gpu}
    return [
        fence
        for (gpu, _), named in streams.items()
        for fence in (gpu.current_fences() if named is None else [gpu.fence(named)])
    ]


def _index_of(stream: Any) -> int | None:
    """The GPU of a stream of PyTorch's, which need not be the runtime's current one."""
    return stream.device.index if hasattr(stream, "cuda_stream") else None


def _lend(array: Any) -> _Loan:
    if isinstance(array, np.ndarray):
        return _lend_numpy(array)
    if isinstance(array, bytes | bytearray | memoryview):
        return _lend_buffer(memoryview(array))
    if is_instance(array, "cupy", "ndarray"):
        return _lend_cupy(array)
    if is_instance(array, "torch", "Tensor"):
        return _lend_torch(array)
    if sharded.is_sharded(array):
        return _lend(gathered(array))._replace(read_only=True)
    if hasattr(array, "__dlpack__") and hasattr(array, "__dlpack_device__"):
        return _lend_dlpack(array)
    if interface := getattr(array, "__cuda_array_interface__", None):
        return _lend_interface(array, interface)
    try:
        view = memoryview(array)
    except TypeError:
        raise TypeError(
            f"{type(array).__name__} is not a buffer: expected an array, bytes or the like "
            "(the buffer protocol, __cuda_array_interface__ or DLPack), or a list of them"
        ) from None
    return _lend_buffer(view)


def is_instance(array: object, module: str, name: str) -> bool:
    """Whether it is of a library's class. If the library was never imported, it cannot be."""
    return isinstance(array, getattr(sys.modules.get(module), name, ()))


def gathered(array: Any) -> Any:
    """A sharded array in one piece: one device's replica, or else a copy on the host."""
    if len(shards := sharded.shards_of(array)) == 1:
        return shards[0].data
    whole = np.empty(array.shape, array.dtype)
    for shard in shards:
        # JAX's own way to the host would keep the copy for as long as the array lives.
        block = np.empty(shard.data.shape, array.dtype)
        copy(borrow(shard.data, writable=False), borrow(block, writable=True))
        whole[shard.index] = block
    return whole


def _lend_numpy(array: np.ndarray[Any, Any]) -> _Loan:
    _refuse_objects(array.dtype.hasobject)
    if type(array) is not np.ndarray:
        refuse_masked(array)
        array = np.asarray(array)
    flags = array.flags
    _require_contiguous(flags.c_contiguous)
    # As bytes, because datetime64 and bfloat16 have no place in the buffer protocol.
    flat = array.reshape(-1).view(np.uint8) if array.nbytes else np.empty(0, np.uint8)
    return _Loan(flat.data, not flags.writeable)


def _lend_buffer(view: memoryview) -> _Loan:
    _refuse_objects(view.format != "B" and "O" in re.sub(":[^:]*:", "", view.format))
    _require_contiguous(view.c_contiguous)
    return _Loan(view.cast("B") if view.nbytes else memoryview(bytearray()), view.readonly)


def _lend_cupy(array: Any) -> _Loan:
    _require_contiguous(array.flags.c_contiguous)
    gpu = cuda.load().gpu(array.data.device_id)
    stream = gpu.cuda.cupy.cuda.get_current_stream(gpu.index)
    return _Loan(DeviceView(array.data.ptr, array.nbytes, array), False, gpu, stream)


def _lend_torch(tensor: Any) -> _Loan:
    # Its own DLPack refuses Parameters, and tensors on any GPU but the current one.
    torch = sys.modules["torch"]
    if tensor.device.type not in ("cpu", "cuda") or tensor.layout != torch.strided:
        raise ValueError(f"a {tensor.layout} tensor on {tensor.device} has no memory to use")
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError("the tensor is a lazy view; call resolve_conj() or resolve_neg()")
    _require_contiguous(tensor.is_contiguous())
    address, nbytes = torch_address(tensor), tensor.nbytes
    if nbytes and not address:
        raise ValueError(f"{type(tensor).__name__} has no memory of its own")
    if not tensor.is_cuda:
        return _Loan(host.view_at(address, nbytes, tensor.detach()), False)
    gpu = cuda.load().gpu(tensor.device.index)
    stream = torch.cuda.current_stream(gpu.index)
    return _Loan(DeviceView(address, nbytes, tensor.detach()), False, gpu, stream.cuda_stream)


def torch_address(tensor: Any) -> int:
    """The address of a tensor, or 0 if it has no memory.

    Once a storage is freed, as FSDP frees its own, PyTorch gives a view's offset as its address.
    """
    address = int(tensor.data_ptr())
    return address if address > tensor.storage_offset() * tensor.itemsize else 0


def _lend_dlpack(array: Any) -> _Loan:
    kind, index = array.__dlpack_device__()
    if kind not in dlpack.HOST_DEVICES + dlpack.CUDA_DEVICES:
        raise ValueError(f"the array is on a device that is neither host nor CUDA ({kind!r})")
    gpu = cuda.load().gpu(index) if kind in dlpack.CUDA_DEVICES else None
    if gpu:
        with gpu.current():
            export = dlpack.export(array, gpu.handover_stream)
    else:
        export = dlpack.export(array, None)
    nbytes = _packed_bytes(export.shape, export.strides, export.item_bytes)
    # JAX arrays are immutable, but their capsules do not say so.
    read_only = export.read_only or is_instance(array, "jax", "Array")
    if gpu:
        view = DeviceView(export.address, nbytes, export.capsule)
        return _Loan(view, read_only, gpu, gpu.handover_stream)
    return _Loan(host.view_at(export.address, nbytes, export.capsule), read_only)


def _lend_interface(array: object, interface: dict[str, Any]) -> _Loan:
    dtype = np.dtype(interface["typestr"])
    _refuse_objects(dtype.hasobject)
    if interface.get("mask") is not None:
        raise ValueError("a masked array is not plain bytes")
    nbytes = _packed_bytes(interface["shape"], interface.get("strides"), dtype.itemsize)
    address, read_only = interface["data"]
    loaded, index = cuda.load(), None
    if nbytes:
        attributes = loaded.call(loaded.runtime.pointerGetAttributes, address)
        if attributes.type == loaded.runtime.memoryTypeUnregistered:
            raise ValueError("__cuda_array_interface__ points to memory that CUDA does not know")
        index = attributes.device
    view = DeviceView(address or 0, nbytes, array)
    return _Loan(view, read_only, loaded.gpu(index), interface.get("stream"))


def _packed_bytes(shape: Sequence[int], strides: Sequence[int] | None, item_bytes: int) -> int:
    nbytes = math.prod(shape) * item_bytes
    if nbytes and strides is not None:
        step = item_bytes
        for length, stride in zip(reversed(shape), reversed(strides), strict=True):
            _require_contiguous(length == 1 or stride == step)
            step *= length
    return nbytes


def refuse_masked(array: object) -> None:
    if is_instance(array, "numpy.ma", "MaskedArray") and np.ma.is_masked(array):
        raise ValueError("the array has masked items, and its mask would be lost; use filled()")


def _require_contiguous(contiguous: bool) -> None:
    if not contiguous:
        raise ValueError("the buffer is not C-contiguous; use a contiguous array or copy")


def _refuse_objects(has_objects: bool) -> None:
    if has_objects:
        raise TypeError("the buffer holds Python objects, which are not plain bytes")
