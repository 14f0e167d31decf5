"""What engines get from a flow."""

import datetime

import numpy as np
import pytest

import gds_store as gs
from tests.support import optional, python

pa, pq = optional("pyarrow"), optional("pyarrow.parquet")


@pytest.mark.parametrize("workers", [1, 2])
def test_columns_that_map_hands_on_keep_their_nulls_strings_and_times(tmp_path, workers):
    table = pa.table({"n": [1, None], "city": ["Oslo", None], "on": [datetime.date.max] * 2})
    pq.write_table(table, tmp_path / "t")
    flow = gs.Flow.from_table(tmp_path / "t", nulls=0)
    flow = flow.map(dict, workers=workers).flat_map(lambda d: [{**d}])
    assert pa.table(flow) == table
    assert pa.table(flow.map_gpu(dict)) == table


def test_an_item_with_a_single_value_is_a_row():
    row = {"key": "abc", "on": datetime.date.min, "n": np.int8(1), "e": np.arange(3, dtype=">i4")}
    assert pa.table(gs.Flow.from_iter([row])).to_pylist() == [row | {"e": [0, 1, 2]}]


def test_columns_of_other_libraries():
    item = {"a": np.ma.array([1, 2], mask=[0, 1]), "b": optional("pandas").Series(["x", None])}
    assert pa.table(gs.Flow.from_iter([item])).to_pydict() == {"a": [1, None], "b": ["x", None]}


@pytest.mark.parametrize("values", [(True, 7), (1, "7"), (np.float32(1), 0.1), (None, 1)])
def test_later_items_are_not_forced_into_the_first_type(values):
    with pytest.raises(pa.ArrowException, match="the first item made it"):
        pa.table(gs.Flow.from_iter([{"a": value} for value in values]))


def test_the_interpreter_exits_while_an_engine_still_draws():
    code = """
        import itertools, time, gds_store as gs, pyarrow as pa, pyarrow.dataset as ds
        flow = gs.Flow.from_iter(itertools.count()).map(lambda n: time.sleep(0.002) or {"n": [n]})
        print(len(ds.Scanner.from_batches(pa.RecordBatchReader.from_stream(flow)).head(1)))
    """
    assert python(code).split() == ["1"]
