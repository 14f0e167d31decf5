"""Operators and sinks give what plain Python gives, in order, and say where they fail."""

import itertools
import operator
import pickle
import time
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gds_store as gs
from tests.support import python

numbers = gs.Flow.from_iter(range(10))


def weight(item):
    return sum(map(weight, item)) if isinstance(item, list) else item


def uneven(item):
    time.sleep(weight(item) % 3 * 1e-4)
    return weight(item) + 1


def odd(item):
    return weight(item) % 2


def repeated(item):
    return [item] * (weight(item) % 3)


def fails_on_seven(item):
    return [1 / (item - 7)]


STEPS = st.one_of(
    st.integers(1, 4).map(lambda n: (lambda f: f.map(uneven, workers=n), partial(map, uneven))),
    st.just((lambda f: f.filter(odd), partial(filter, odd))),
    st.just((lambda f: f.flat_map(repeated), lambda xs: [y for x in xs for y in repeated(x)])),
    st.integers(1, 4).map(
        lambda n: (lambda f: f.batch(n), lambda xs: [xs[i : i + n] for i in range(0, len(xs), n)])
    ),
    st.sampled_from([(0, 1), (0, 2), (1, 2), (2, 3)]).map(
        lambda s: (lambda f: f.shard(*s), lambda xs: xs[s[0] :: s[1]])
    ),
)


@given(st.lists(st.integers(0, 99), max_size=40), st.lists(STEPS, max_size=5))
def test_any_chain_equals_plain_python(items, steps):
    flow, expected, reports = gs.Flow.from_iter(items), items, []
    for extend, apply in steps:
        flow, expected = extend(flow), list(apply(expected))
    assert list(flow) == expected
    assert flow.collect(on_report=reports.append) == expected
    assert flow.fold([], lambda total, item: [*total, item]) == expected
    assert reports[0].items == len(expected)


def test_it_is_lazy_and_may_be_endless():
    seen = []
    flow = gs.Flow.from_iter(itertools.count()).map(lambda n: seen.append(n) or n).filter(odd)
    iterator = iter(flow)
    assert seen == []
    assert list(itertools.islice(iterator, 2)) == [1, 3]
    assert seen == [0, 1, 2, 3]


def test_it_is_immutable_and_its_runs_are_independent():
    doubled = numbers.map(partial(operator.mul, 2), workers=2)
    assert list(zip(doubled, doubled, numbers, strict=True)) == [
        (2 * n, 2 * n, n) for n in range(10)
    ]
    assert repr(doubled) == "<Flow from_iter | map(mul)>"


def test_it_pickles():
    flow = numbers.shard(1, 2).map(operator.neg, workers=2).filter(bool).batch(3).flat_map(reversed)
    assert pickle.loads(pickle.dumps(flow)).collect() == [-5, -3, -1, -9, -7]


@pytest.mark.parametrize("make", [lambda: iter([1, 2]), lambda: (n for n in [1, 2])])
def test_an_iterator_serves_one_run(make):
    flow = gs.Flow.from_iter(make())
    assert flow.map(str).collect() == ["1", "2"]
    with pytest.raises(gs.FlowError, match="an earlier run has drawn from it"):
        flow.collect()


@pytest.mark.parametrize(
    ("flow", "name", "before"),
    [
        (numbers.map(fails_on_seven), "map", 7),
        (numbers.map(fails_on_seven, workers=3), "map", 7),
        (numbers.filter(fails_on_seven), "filter", 7),
        (numbers.flat_map(fails_on_seven), "flat_map", 7),
        (numbers.shard(1, 2).map(fails_on_seven), "map", 3),
        (numbers.filter(odd).map(fails_on_seven).map(str, workers=2), "map", 3),
        (numbers.map(fails_on_seven).batch(4).flat_map(iter), "map", 7),
    ],
)
def test_a_failure_names_operator_and_item_after_the_items_before_it(flow, name, before):
    delivered = []
    message = rf"^{name}\(fails_on_seven\) failed on item 7 of from_iter with ZeroDivisionError"
    with pytest.raises(gs.FlowError, match=message) as caught:
        delivered.extend(flow)
    assert len(delivered) == before
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda: numbers.fold(0, lambda _, n: 1 / (n - 7)), r"fold\(<lambda>\) failed on item 7"),
        (numbers.map(lambda _: next(iter(()))).collect, "item 0 .* StopIteration"),
        (numbers.map(lambda _: next(iter(())), workers=2).collect, "item 0 .* StopIteration"),
        (numbers.flat_map(abs).collect, "'int' object is not iterable"),
        (numbers.flat_map(lambda n: (1 / (n - k) for k in [-1, 2])).collect, "item 2"),
        (numbers.filter(lambda _: np.ones(2)).collect, "truth value"),
    ],
)
def test_other_failures_of_functions(run, message):
    with pytest.raises(gs.FlowError, match=message):
        run()


@pytest.mark.parametrize("workers", [1, 3])
def test_the_iterables_own_error_keeps_its_type(workers):
    delivered = []
    with pytest.raises(ZeroDivisionError):
        delivered.extend(gs.Flow.from_iter(6 // n for n in [3, 2, 0]).map(str, workers=workers))
    assert delivered == ["2", "3"]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: gs.Flow([1]), TypeError, "from_iter"),
        (lambda: gs.Flow.from_iter(3), TypeError, "takes an iterable"),
        (lambda: gs.Flow.from_files(3), TypeError, "expected a path"),
        (lambda: gs.Flow.from_chunks("f", chunk_bytes=0), ValueError, "chunk_bytes"),
        (lambda: gs.Flow.from_chunks("f", record_bytes=-1), ValueError, "record_bytes"),
        (lambda: numbers.shard(2, 2), ValueError, "index must be from 0 to 1"),
        (lambda: numbers.shard(-1, 2), ValueError, "index"),
        (lambda: numbers.shard(0, 0), ValueError, "count"),
        (lambda: numbers.map(3), TypeError, "map takes a function"),
        (lambda: numbers.map(str, workers=0), ValueError, "workers"),
        (lambda: numbers.batch(1.5), TypeError, "integer"),
        (lambda: numbers.fold(operator.add, 0), TypeError, "fold takes a function"),
        (lambda: numbers.iterate(on_report=True), TypeError, "on_report"),
    ],
)
def test_bad_arguments_fail_at_once(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_write_joins_arrays_bytes_and_lists_of_them(tmp_path):
    table = np.arange(12, dtype="<u2").reshape(3, 4)
    items = [b"ab", table.T, np.uint16(7), [b"c", (table[0], b"")]]
    expected = b"ab" + table.T.tobytes() + b"\7\0c" + table[0].tobytes()
    assert gs.Flow.from_iter(items).write(tmp_path / "new/out") == len(expected)
    assert (tmp_path / "new/out").read_bytes() == expected
    assert gs.Flow.from_iter([]).write(tmp_path / "new/out") == 0
    assert (tmp_path / "new/out").read_bytes() == b""


def interrupt(_):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("last", "error", "message"),
    [
        (lambda _: 1 / 0, gs.FlowError, "ZeroDivisionError"),
        (lambda _: "text", gs.FlowError, "write failed on item 2 .* str is not a buffer"),
        (lambda _: 5, gs.FlowError, "write failed on item 2 .* int is not a buffer"),
        (interrupt, KeyboardInterrupt, None),
    ],
)
def test_write_is_whole_or_not_at_all(tmp_path, last, error, message):
    (tmp_path / "out").write_bytes(b"old")
    flow = numbers.map(lambda n: bytes(1 << 20) if n < 2 else last(n))
    with pytest.raises(error, match=message):
        flow.write(tmp_path / "out")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"out": b"old"}


def test_a_host_flow_loads_nothing_heavy_and_may_be_left_running_at_exit(tmp_path):
    code = """
        import atexit, sys, gds_store as gs
        store = gs.Store(sys.argv[1], device="cpu")
        store.write("f", bytes(5 << 20))
        flow = gs.Flow.from_chunks((store, "f"), chunk_bytes=1 << 20).map(len, workers=2)
        atexit.register(lambda: print(sum(flow)))
        left = iter(flow)
        next(left)
        print([name for name in "cupy rich torch dask asyncio".split() if name in sys.modules])
    """
    assert python(code, tmp_path).splitlines() == ["[]", str(5 << 20)]
