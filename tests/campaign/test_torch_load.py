"""Whatever `torch.save` writes, `gs.load` gives what `torch.load` gives, tied as it is tied."""

import argparse
import collections
import contextlib
import io
import itertools
import pickle
import random
import sys
import zipfile
from collections.abc import Mapping
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import gds_store as gs
from tests.formats.samples import in_memory
from tests.support import optional

torch = optional("torch")
config = optional("torch.utils.serialization.config")

pytestmark = pytest.mark.filterwarnings("ignore")

DTYPES = sorted({value for value in vars(torch).values() if type(value) is torch.dtype}, key=str)
DTYPES = [dtype for dtype in DTYPES if "torch.q" not in str(dtype)]
Pair = collections.namedtuple("Pair", "left right")


class Marked(torch.Tensor):
    pass


def new_tensor(rng):
    dtype = rng.choice(
        DTYPES if rng.random() < 0.3 else [torch.float32, torch.bfloat16, torch.int64]
    )
    shape = [rng.choice([0, 1, *[2, 3, 5] * 5]) for _ in range(rng.randrange(4))]
    data = np.frombuffer(rng.randbytes((int(np.prod(shape)) + 1) * dtype.itemsize), "u1")
    flat = torch.from_numpy(data % 2 if dtype == torch.bool else data.copy()).view(dtype)
    return flat[rng.choice([slice(1, None), slice(-1)])].view(shape)


def view_of(rng, tensor):
    axis = rng.randrange(tensor.ndim)
    return rng.choice(
        [
            lambda: tensor,
            lambda: tensor.detach(),
            lambda: tensor.permute(rng.sample(range(tensor.ndim), tensor.ndim)),
            lambda: tensor.select(axis, -1),
            lambda: tensor[
                (slice(None),) * axis + (slice(rng.randrange(3), None, rng.randint(1, 3)),)
            ],
            lambda: tensor.expand(rng.randrange(4), *tensor.shape),
            lambda: tensor.unfold(axis, 2, 1),
            lambda: tensor.diagonal(),
        ]
    )()


def other_form(rng, tensor):
    floats = torch.tensor([[rng.random() for _ in range(4)] for _ in range(2)])
    scales, zeros = torch.tensor([0.1, 0.2]), torch.tensor([0, 1])
    return rng.choice(
        [
            lambda: torch.nn.Parameter(tensor, requires_grad=tensor.is_floating_point()),
            lambda: tensor.as_subclass(Marked),
            lambda: (vars(tensor).update(note=floats), tensor)[1],
            lambda: torch.complex(floats, -floats).conj(),
            lambda: torch.complex(floats, -floats).conj().imag,
            lambda: floats.to_sparse(layout=rng.choice([torch.sparse_coo, torch.sparse_csr])),
            lambda: torch.quantize_per_tensor(floats, 0.1, 3, torch.quint8),
            lambda: torch.quantize_per_channel(floats, scales, zeros, 0, torch.qint8),
            lambda: torch.nested.nested_tensor([floats[0], floats[1, :2]]),
            lambda: floats.to("meta"),
            lambda: argparse.Namespace(inside=tensor),
            lambda: {tensor},
            lambda: floats.untyped_storage(),
        ]
    )()


def tree_of(rng, made, depth=0):
    """`made` are the earlier tensors and nests, which it may hold again."""
    if rng.random() < (0.95, 0.3, 0.2, 0)[depth]:
        members = [tree_of(rng, made, depth + 1) for _ in range(rng.randrange(6))]
        keys = rng.sample(["w", "bias", "é 名", "a/b", 7, 2.5, None, (1, 2), "x.y"], len(members))
        kind = rng.choice([dict, dict, collections.OrderedDict, list, tuple])
        value = kind(members if kind in (list, tuple) else zip(keys, members, strict=True))
        value = Pair(*members) if len(members) == 2 and rng.random() < 0.2 else value
    elif (chance := rng.random()) < 0.15:
        others = [1, 2.5, None, "text", b"\xff", 1j, torch.Size([2]), torch.int8, {3}, range(2)]
        return rng.choice(others[: rng.choice([-1] * 5 + [None])])
    else:
        value = rng.choice(made) if made and chance < 0.6 else new_tensor(rng)
        with contextlib.suppress(AttributeError, TypeError, RuntimeError, IndexError, ValueError):
            value = other_form(rng, value) if rng.random() < 0.1 else view_of(rng, value)
    made.append(value)
    return value


def file_of(rng, tree):
    # In its old format PyTorch builds special tensors from memory that it has not filled yet.
    has_special = any(is_special(tensor) for _, tensor in tensors_in(tree))
    zipped = rng.random() < 0.8 or has_special
    order = "big" if rng.random() < 0.1 and zipped and not has_special else "little"
    with (
        config.patch("save.compute_crc32", has_crc := rng.random() < 0.8),
        config.patch("save.storage_alignment", rng.choice([64, 64, 1, 4096])),
        mock.patch.object(sys, "byteorder", order),
    ):
        protocol = rng.choice([2] * 20 + [3, 4])
        torch.save(tree, file := io.BytesIO(), pickle, protocol, zipped)
    if zipped and has_crc and rng.random() < 0.3:
        method = rng.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
        with (
            zipfile.ZipFile(file) as old,
            zipfile.ZipFile(file := io.BytesIO(), "w", method) as new,
        ):
            for name in rng.sample(old.namelist(), len(old.namelist())):
                new.writestr(name, old.read(name))
    return file.getvalue()


def tensors_in(value, keys=()):
    if isinstance(value, torch.Tensor):
        yield ".".join(map(str, keys)), value
    elif isinstance(value, Mapping | list | tuple):
        for key, member in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from tensors_in(member, (*keys, key))


def is_special(tensor):
    kinds = tensor.is_quantized, tensor.is_nested, tensor.is_meta, tensor.layout != torch.strided
    return any(kinds)


def has_numpy_dtype(tensor):
    name = str(tensor.dtype).removeprefix("torch.")
    return name == "float4_e2m1fn_x2" or hasattr(np, name) or hasattr(ml_dtypes, name)


def addresses(tensor):
    """Of each item's first byte, in C order."""
    axes = np.indices(tensor.shape)
    steps = sum((a * s for a, s in zip(axes, tensor.stride(), strict=True)), np.zeros((), int))
    return np.reshape(tensor.data_ptr() + steps * tensor.itemsize, -1)


def bits(array):
    if not isinstance(array, torch.Tensor):
        return (array.get() if hasattr(array, "get") else np.asarray(array)).tobytes()
    if is_special(array):
        return repr(array)
    array = array.resolve_conj().resolve_neg()
    storage = torch.empty(0, dtype=torch.uint8).set_(array.untyped_storage()).numpy()
    starts = addresses(array) - storage.ctypes.data
    return storage[starts[:, None] + np.arange(array.itemsize)].tobytes()


def ties(tensors):
    """The pairs of names that share an item."""
    items = {n: set(addresses(t).tolist()) for n, t in tensors.items()}
    pairs = itertools.combinations(tensors, 2)
    return {
        (a, b) for a, b in pairs if items[a] & items[b] and tensors[a].dtype == tensors[b].dtype
    }


def compare(payload, expected):
    """Gives whether `torch.load` was said to have read the file."""
    reasons = []
    where = in_memory(payload, on_transfer=lambda transfer: reasons.append(transfer.reason))
    found = gs.load(where, framework="torch")
    is_bare = isinstance(expected, torch.Tensor)
    found, tensors = {"": found} if is_bare else found, dict(tensors_in(expected))
    assert list(found) == list(tensors)
    for name, tensor in tensors.items():
        assert (found[name].dtype, bits(found[name])) == (tensor.dtype, bits(tensor)), name
        assert tensor.is_nested or found[name].shape == tensor.shape
    plain = {n: t for n, t in tensors.items() if not (is_special(t) or t.is_conj() or t.is_neg())}
    assert ties({name: found[name] for name in plain}) == ties(plain)
    if is_bare:
        return any("torch.load" in reason for reason in reasons)

    with gs.open_tensors(where, framework="torch") as lazy:
        assert {n: bits(t) for n, t in lazy.iterate()} == {n: bits(t) for n, t in tensors.items()}
        for value in lazy.metadata.values():
            if isinstance(value, argparse.Namespace | set):
                inside = vars(value).values() if isinstance(value, argparse.Namespace) else value
                assert not any(t.is_meta for _, t in tensors_in(list(inside))) or b"meta" in payload
    for name, tensor in tensors.items():
        if is_special(tensor) or not has_numpy_dtype(tensor):
            with pytest.raises(TypeError, match='framework="torch"'):
                gs.load(where, select=[name])
            continue
        array = gs.load(where, select=[name])[name]
        assert (array.shape, bits(array)) == (tensor.shape, bits(tensor)), name
        if tensor.ndim and len(tensor):
            part = gs.load(where, select={name: -1}, framework="torch")[name]
            assert bits(part) == bits(tensor[-1]), name
        into = {name: torch.empty(tensor.shape, dtype=tensor.dtype)}
        assert bits(gs.load(where, into=into)[name]) == bits(tensor), name
    return any("torch.load" in reason for reason in reasons)


def test_files_of_torch_save(long, seed, tally):
    outcomes = collections.Counter()
    with torch.serialization.safe_globals([argparse.Namespace, Marked, Pair]):
        for number in range(4000 if long else 150):
            rng = random.Random(f"{seed} {number}")
            tree = tree_of(rng, [])
            try:
                payload = file_of(rng, tree)
            except (KeyError, RuntimeError, NotImplementedError):
                continue  # PyTorch cannot save it.
            try:
                expected = torch.load(io.BytesIO(payload), weights_only=True)
            except Exception:
                with pytest.raises(gs.FormatError):
                    gs.load(in_memory(payload))
                outcomes["refused by both"] += 1
                continue
            try:
                by_owner = compare(payload, expected)
            except Exception as error:
                error.add_note(f"file {number}")
                raise
            outcomes["read through torch.load" if by_owner else "read in place"] += 1
    for outcome, count in outcomes.items():
        tally(f"files of torch.save: {outcome}", count)
    assert len(outcomes) == 3
