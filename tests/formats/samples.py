"""Files for the tests of reading, made without the code under test."""

import io
import json

import numpy as np

import gds_store as gs
from tests import support


def framed(header, data=b""):
    """A safetensors file with any header."""
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def one_tensor(code, shape, data):
    return framed({"x": {"dtype": code, "shape": shape, "data_offsets": [0, len(data)]}}, data)


def safetensors_bytes(tensors):
    return support.optional("safetensors.numpy").save(tensors)


def npy_bytes(array, version=None):
    np.lib.format.write_array(file := io.BytesIO(), array, version)
    return file.getvalue()


def npz_bytes(arrays, save=np.savez):
    save(file := io.BytesIO(), **arrays)
    return file.getvalue()


def index_bytes(weight_map):
    return json.dumps({"metadata": {}, "weight_map": weight_map}, indent=2).encode()


def write_shards(folder, shards, tag="model"):
    """A checkpoint with a file for each mapping of tensors."""
    folder.mkdir(parents=True, exist_ok=True)
    weight_map = {}
    for number, tensors in enumerate(shards, 1):
        file = f"{tag}-{number:05}-of-{len(shards):05}.safetensors"
        (folder / file).write_bytes(safetensors_bytes(tensors))
        weight_map |= dict.fromkeys(tensors, file)
    replace(folder / "model.safetensors.index.json", index_bytes(weight_map))


def replace(path, payload):
    (draft := path.with_name("draft")).write_bytes(payload)
    draft.replace(path)


def in_memory(payload, **options):
    """The location of these bytes, under a name that says nothing of their format."""
    tree = support.Tree()
    tree.put("file", payload)
    return gs.Store(tree.url, **{"device": "cpu"} | options), "file"


def numbers(*shape, dtype="f4", start=0):
    return np.arange(start, start + np.prod(shape, dtype=int)).astype(dtype).reshape(shape)


def to_numpy(array):
    return array.get() if hasattr(array, "get") else np.asarray(array)


def assert_same(found, expected):
    """Equal in names, shapes, dtypes and bits, whatever the byte order."""
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for name in expected:
            assert_same(found[name], expected[name])
        return
    found, expected = to_numpy(found), np.asarray(expected)
    assert found.shape == expected.shape
    same_order = found.astype(expected.dtype, casting="equiv")
    for field in expected.dtype.names or [...]:
        assert same_order[field].tobytes() == expected[field].tobytes()
