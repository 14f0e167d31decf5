"""Random indices, and the ways in which an array in a file can be read."""

import pickle

import numpy as np

import gds_store as gs
from tests.formats.samples import to_numpy


def any_index(random, shape):
    """Anything that NumPy takes for an array of this shape."""
    terms, count = [], random.randint(0, 5)
    for length in shape[: random.randint(0, len(shape))]:
        kind = random.choice(["all", "slice", "slice", "item", "list"]) if length else "all"
        if kind == "slice":
            ends = (random.choice([None, random.randint(-length, length)]) for _ in range(2))
            terms.append(slice(*ends, random.choice([None, None, 2, 3, -1, -2])))
        elif kind == "item":
            terms.append(random.randrange(-length, length))
        elif kind == "list":
            terms.append(np.array([random.randrange(-length, length) for _ in range(count)], int))
        else:
            terms.append(slice(None))
    if shape and random.random() < 0.1:
        masked = shape[: random.randint(1, len(shape))]
        terms = [np.random.default_rng(random.getrandbits(32)).random(masked) < 0.5]
    if random.random() < 0.1:
        terms.insert(random.randint(0, len(terms)), None)
    return (*terms, ...)


def any_outer_index(random, expected):
    """An index for `oindex`, and what it selects."""
    terms = []
    for axis, length in reversed([*enumerate(expected.shape)]):
        term = random.choice([slice(None), slice(1, None, 2), slice(None, None, -1)])
        if length and random.random() < 0.7:
            some = random.choices(range(-length, length), k=random.randint(1, 5))
            term = random.choice([some, some, some[0], np.arange(length) % 3 != 1])
        terms.insert(0, term)
        expected = expected[*[slice(None)] * axis, term, ...]
    return (*terms, ...), expected


def native(dtype):
    return dtype if dtype.kind == "T" else dtype.newbyteorder("=")


def assert_equal(found, expected):
    """The same dtype but for its byte order, and the same values. NaN equals NaN."""
    found = to_numpy(found)
    assert found.shape == expected.shape
    assert native(found.dtype) == native(expected.dtype)
    if expected.dtype.names:
        for name in expected.dtype.names:
            assert_equal(found[name], expected[name])
    elif expected.dtype.hasobject:
        for ours, theirs in zip(found.flat, expected.flat, strict=True):
            assert type(ours) is type(theirs)
            np.testing.assert_array_equal(ours, theirs)
    else:
        np.testing.assert_array_equal(found, expected)


def assert_reads(random, lazy, expected):
    """Whole, by some indices, and at times after pickling, in a flow or through Dask."""
    if random.random() < 0.3:
        lazy = pickle.loads(pickle.dumps(lazy))
    assert (lazy.shape, lazy.dtype) == (expected.shape, native(expected.dtype))
    for index in [..., *(any_index(random, expected.shape) for _ in range(3))]:
        assert_equal(lazy[index], expected[index])
    index, selected = any_outer_index(random, expected)
    assert_equal(lazy.oindex[index], selected)
    if not (expected.size and expected.ndim):
        return
    way = random.choice(["flow", "map_gpu", "dask", *[None] * 7])
    if way == "dask":
        chunks = lazy.to_dask(chunks=random.randint(3, 9))
        assert_equal(chunks.compute(scheduler="synchronous"), expected)
    elif way:
        flow = gs.Flow.from_rows(lazy, rows=random.randint(2, 9))
        if way == "map_gpu" and expected.dtype.kind in "iuf" and expected.dtype.char != "g":
            flow = flow.map_gpu(lambda batch: batch)
        batches = [to_numpy(batch) for batch in flow.collect()]
        assert_equal(np.concatenate(batches, dtype=batches[0].dtype), expected)
