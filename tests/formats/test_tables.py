"""Tables from other libraries' writers, beside pyarrow's own reading of them."""

import contextlib
import datetime
import decimal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gds_store as gs
from tests.formats.samples import to_numpy
from tests.support import MIB, optional, python

pa = optional("pyarrow")
pq, ds = optional("pyarrow.parquet"), optional("pyarrow.dataset")
field = ds.field


def write_arrow(table, path, rows=None, kind=pa.ipc.new_file, **options):
    with kind(str(path), table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, rows)


WRITERS = {
    "parquet": lambda table, path, rows: pq.write_table(table, path, rows),
    "arrow": write_arrow,
    "lz4": lambda *given: write_arrow(*given, compression="lz4"),
    "zstd": lambda *given: write_arrow(*given, compression="zstd"),
    "stream": lambda *given: write_arrow(*given, kind=pa.ipc.new_stream),
}


def values_of(table, name):
    """As pyarrow's `to_pylist` gives them, but with times as counts."""
    column = to_numpy(table[name])
    column = column.view("i8") if column.dtype.kind in "mM" else column
    valid = to_numpy(table.valid[name]) if name in table.valid else np.ones(len(column), bool)
    assert not column[~valid].any()
    words = table.categories.get(name)
    return [
        (v if words is None else words[v]) if ok else None
        for v, ok in zip(column.tolist(), valid, strict=True)
    ]


def assert_holds(table, expected):
    assert list(table) == expected.column_names
    assert set(table.valid) == {n for n in table if expected[n].null_count}
    for name in table:
        column = expected[name]
        if pa.types.is_temporal(column.type):
            column = column.cast(f"int{column.type.bit_width}")
        assert values_of(table, name) == column.to_pylist(), name


KINDS = [
    (pa.int8(), st.integers(-128, 127)),
    (pa.uint64(), st.integers(0, 2**64 - 1)),
    (pa.float32(), st.floats(width=32, allow_nan=False)),
    (pa.bool_(), st.booleans()),
    (pa.string(), st.text(max_size=2)),
    (pa.large_binary(), st.binary(max_size=2)),
    (pa.dictionary(pa.int8(), pa.string()), st.sampled_from("abc")),
    (pa.timestamp("us", "UTC"), st.integers(-(2**50), 2**50)),
    (pa.date32(), st.integers(-9999, 99999)),
    (pa.duration("ms"), st.integers(0, 99)),
]


@st.composite
def tables(draw):
    rows = draw(st.integers(0, 20))
    columns = {"n": pa.array(range(rows), pa.int64())}
    for number, (kind, values) in enumerate(draw(st.lists(st.sampled_from(KINDS), max_size=4))):
        values = st.none() | values if draw(st.booleans()) else values
        columns[f"c.{number}"] = pa.array(
            draw(st.lists(values, min_size=rows, max_size=rows)), kind
        )
    return pa.table(columns)


@pytest.mark.parametrize("device", ["cpu", "auto"])
@given(
    tables(),
    st.sampled_from([*WRITERS]),
    st.integers(1, 21),
    st.none() | st.integers(0, 20),
    st.data(),
)
def test_any_table_is_what_pyarrow_reads(tmp_path, device, table, writer, rows, least, data):
    WRITERS[writer](table, path := tmp_path / "t", rows)
    names = data.draw(st.lists(st.sampled_from(table.column_names), min_size=1, unique=True))
    options = {"columns": names, "filter": None if least is None else field("n") >= least}
    expected = table.slice(least or 0).select(names)
    assert_holds(gs.read_table(path, device=device, **options), expected)
    size, skipped = data.draw(st.integers(1, 9)), data.draw(st.integers(0, 2))
    flow = gs.Flow.from_table((gs.Store(tmp_path, device=device), "t"), rows=size, **options)
    starts = range(0, len(expected), size)[skipped:][1::2]
    for found, start in zip(flow.skip(skipped).shard(1, 2), starts, strict=True):
        assert_holds(found, expected.slice(start, size))
    assert pa.table(flow).to_pydict() == expected.to_pydict()


def frame():
    day = datetime.datetime(2024, 2, 29, 12)
    return {
        "price": [1.5, None, 3.0, 4.0],
        "city": ["Oslo", None, "Zürich", "Oslo"],
        "paid": [True, False, None, True],
        "at": [day, None, day, day],
        "year": [2023, 2023, 2024, 2024],
    }


@pytest.mark.parametrize("writer", ["pandas", "feather", "polars", "polars ipc", "duckdb"])
def test_other_writers(tmp_path, writer):
    path, table = str(tmp_path / "t"), pa.table(frame())
    {
        "pandas": lambda: optional("pandas").DataFrame(frame()).to_parquet(path),
        "feather": lambda: optional("pandas").DataFrame(frame()).to_feather(path),
        "polars": lambda: optional("polars").DataFrame(frame()).write_parquet(path),
        "polars ipc": lambda: optional("polars").DataFrame(frame()).write_ipc(path),
        "duckdb": lambda: optional("duckdb").from_arrow(table).write_parquet(path),
    }[writer]()
    found = gs.read_table(path, device="cpu")
    for name in ("price", "city", "paid"):
        assert values_of(found, name) == frame()[name]
    assert found["at"][0] == np.datetime64("2024-02-29T12")
    assert found.categories["city"][found["city"]][2] == "Zürich"
    found = gs.read_table(
        path, columns=["city"], filter=field("city") == "Oslo", framework="torch", device="cpu"
    )
    assert values_of(found, "city") == ["Oslo"] * 2


def test_categoricals_of_polars(tmp_path):
    polars = optional("polars")
    cities = polars.DataFrame({"city": frame()["city"]}, {"city": polars.Categorical})
    for write in (cities.write_ipc, cities.write_parquet):
        write(tmp_path / "t")
        assert values_of(gs.read_table(tmp_path / "t"), "city") == frame()["city"]
        assert len(gs.read_table(tmp_path / "t", filter=field("city") == "Oslo")["city"]) == 2


def counting(root, **options):
    transfers = []
    return gs.Store(root, on_transfer=transfers.append, **options), transfers


@pytest.mark.parametrize("writer", ["parquet", "arrow", "lz4"])
def test_only_chosen_columns_are_read_in_few_transfers(tmp_path, writer):
    noise = np.random.default_rng(0).random((10, MIB // 8))
    WRITERS[writer](pa.table(dict(zip("abcdefghij", noise, strict=True))), tmp_path / "t", 8192)
    store, transfers = counting(tmp_path, device="cpu")
    np.testing.assert_array_equal(gs.read_table((store, "t"), columns=["h", "b"])["h"], noise[7])
    assert sum(transfer.nbytes for transfer in transfers) < 2.8 * MIB
    assert len(transfers) <= 4
    transfers.clear()
    (last,) = gs.Flow.from_table((store, "t"), rows=8192).skip(15)
    np.testing.assert_array_equal(last["j"], noise[9, -8192:])
    assert sum(transfer.nbytes for transfer in transfers) < 6 * MIB


@pytest.mark.parametrize("kind", ["parquet", "arrow"])
def test_partitions_that_are_ruled_out_are_not_opened(tmp_path, kind):
    table, by = pa.table(frame()), {"partitioning": ["year", "city"], "partitioning_flavor": "hive"}
    ds.write_dataset(table, tmp_path, format=kind, **by)
    (tmp_path / "_SUCCESS").touch()
    assert_holds(
        gs.read_table(tmp_path), ds.dataset(tmp_path, format=kind, partitioning="hive").to_table()
    )
    next(tmp_path.glob("year=2024/city=Oslo/*")).write_bytes(b"spoilt")
    for rule, prices in [
        (field("year") < 2024, [1.5, None]),
        ((field("city") > "P") & (field("price") > 2), [3]),
    ]:
        for url in (tmp_path, f"{tmp_path}/**/*.{kind}"):
            assert values_of(gs.read_table(url, filter=rule), "price") == prices


def test_row_groups_that_are_ruled_out_are_not_read(tmp_path):
    pq.write_table(pa.table({"n": np.arange(MIB)}), tmp_path / "t", MIB // 16)
    store, transfers = counting(tmp_path, device="cpu")
    assert gs.read_table((store, "t"), filter=field("n") == 7)["n"].tolist() == [7]
    assert sum(transfer.nbytes for transfer in transfers) < (tmp_path / "t").stat().st_size / 10


def test_files_whose_columns_differ(tmp_path):
    pq.write_table(pa.table({"a": pa.array([1], "int8")}), tmp_path / "1")
    write_arrow(pa.table({"a": [300], "b": ["x"]}), tmp_path / "2")
    assert_holds(gs.read_table(tmp_path), pa.table({"a": [1, 300], "b": [None, "x"]}))
    pq.write_table(pa.table({"a": ["text"]}), tmp_path / "3")
    with pytest.raises(gs.FormatError, match="columns do not agree"):
        gs.read_table(tmp_path)


@pytest.mark.parametrize("writer", ["parquet", "arrow"])
def test_lists_of_one_length_are_rows(tmp_path, writer):
    table = pa.table({"e": pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.float32(), 2))})
    WRITERS[writer](table, tmp_path / "t", 2)
    assert_holds(gs.read_table(tmp_path / "t"), table)
    assert pa.table(gs.Flow.from_table(tmp_path / "t"))["e"].to_pylist() == table["e"].to_pylist()


def test_plain_arrow_columns_go_by_cufile_and_parquet_says_that_it_does_not(
    working_cufile, tmp_path
):
    values = np.arange(MIB)
    table = pa.table({"a": values, "b": pa.array(values, mask=values % 3 == 1)})
    write_arrow(table, tmp_path / "arrow"), pq.write_table(table, tmp_path / "parquet")
    store, transfers = counting(tmp_path, gds="require")
    found = gs.read_table((store, "arrow"))
    np.testing.assert_array_equal(found["b"].get(), values * (values % 3 != 1))
    assert sum(t.nbytes for t in transfers if t.route == "cufile") == 16 * MIB
    with pytest.raises(gs.GdsUnavailable, match="decoded on the host"):
        gs.read_table((store, "parquet"))
    gs.Flow.from_table(tmp_path / "parquet").collect(on_report=(reports := []).append)
    assert "bounce (Parquet is decoded on the host" in reports[0].stages[0].note


def test_what_does_not_fit_is_named(tmp_path):
    table = pa.table({"a": [1], "money": [decimal.Decimal(1)], "tags": [["x"]]})
    pq.write_table(table, path := tmp_path / "t")
    with pytest.raises(TypeError, match=r"'money' is decimal.*'tags' is list.*columns="):
        gs.read_table(path)
    with pytest.raises(KeyError, match="lacks 'b'"):
        gs.read_table(path, columns=["b"])
    with pytest.raises(ValueError, match="filter does not fit"):
        gs.read_table(path, columns=["a"], filter=field("b") > 1)
    with pytest.raises(gs.NotFound):
        gs.read_table(tmp_path / "absent")


@pytest.mark.parametrize("writer", ["parquet", "arrow", "lz4"])
def test_damage_is_a_format_error(tmp_path, writer):
    WRITERS[writer](pa.table(frame()), path := tmp_path / "t", 2)
    whole = path.read_bytes()
    for payload, words in [
        (whole[:-9], "truncated"),
        (b"", "empty"),
        (b"a,b\n1,2\n", "not Parquet"),
        (whole[:8] + whole[-len(whole) // 2 :], "damaged"),
    ]:
        path.write_bytes(payload)
        with pytest.raises(gs.FormatError, match=f"{words}|truncated"):
            gs.read_table(path)


def test_engines_take_a_flow_as_it_is(tmp_path):
    pq.write_table(table := pa.table(frame()), tmp_path / "t")
    flow = gs.Flow.from_table(tmp_path / "t", rows=3).map_gpu(
        lambda t: {**t, "twice": 2 * t["price"]}
    )
    query = "select city, sum(twice), count(price) from flow group by city order by city"
    assert optional("duckdb").sql(query).fetchall() == [
        ("Oslo", 11, 2),
        ("Zürich", 6, 1),
        (None, 0, 0),
    ]
    assert optional("polars").DataFrame(flow)["at"].to_list() == frame()["at"]
    stream = pa.RecordBatchReader.from_stream(flow) if pa.__version__.startswith("18.") else flow
    ds.write_dataset(stream, tmp_path / "out", format="parquet")
    assert pq.read_table(tmp_path / "out").drop_columns("twice").to_pydict() == table.to_pydict()
    dicts = gs.Flow.from_iter([{"a": np.arange(2)}, {"a": np.arange(1, dtype="i1")}])
    assert pa.table(dicts)["a"].to_pylist() == [0, 1, 0]
    with pytest.raises(TypeError, match="tables or dicts"):
        pa.table(gs.Flow.from_iter([1]))


def test_a_missing_library_is_named(tmp_path):
    (tmp_path / "h").write_bytes(b"\x89HDF\r\n\x1a\n" + bytes(99))
    code = """
        import sys, gds_store as gs
        sys.modules["pyarrow"] = sys.modules["h5py"] = None
        for use in (gs.read_table, gs.Flow.from_table, gs.open_array):
            try:
                use(sys.argv[1])
            except ImportError as error:
                print(str(error).partition("install ")[2])
    """
    assert python(code, tmp_path / "h").split() == ['"gds-store[arrow]"'] * 2 + [
        '"gds-store[hdf5]"'
    ]


def test_statistics_do_not_rule_out_nan(tmp_path):
    table = pa.table({"f": [1, np.nan, 1, np.nan], "n": range(4)})
    pq.write_table(table, path := tmp_path / "t", 2)
    for rule in (field("f").is_nan(), field("f") != 1, ~(field("f") < 2) & (field("n") > 1)):
        assert_holds(gs.read_table(path, columns="n", filter=rule), table.filter(rule).select("n"))


def test_times_of_spark_do_not_wrap_round(tmp_path):
    path, times = tmp_path / "t", np.array(["9999-12-31", "0001-01-01", "2024-02-29"], "M8[us]")
    pq.write_table(pa.table({"t": times}), path, flavor="spark")
    np.testing.assert_array_equal(gs.read_table(path, device="cpu")["t"], times)
    pq.write_table(pa.table({"t": np.array([1001], "M8[ns]")}), path, flavor="spark")
    with pytest.raises(gs.Unsupported, match="have nanoseconds"):
        gs.read_table(path)


@pytest.mark.parametrize("keys", [["007", "7"], ["0x10", "16"], [2**40, -1]])
def test_partitions_keep_their_values(tmp_path, keys):
    pq.write_to_dataset(pa.table({"_key": keys, "n": [0, 1]}), tmp_path, partition_cols=["_key"])
    (tmp_path / "_SUCCESS").touch()
    for url in (tmp_path, f"{tmp_path}/**"):
        assert sorted(values_of(gs.read_table(url), "_key")) == sorted(keys)


def test_a_delta_table_is_refused(tmp_path):
    (store := gs.Store(tmp_path)).write("_delta_log/0.json", b"{}")
    pq.write_table(pa.table({"n": [1]}), tmp_path / "0.parquet")
    with pytest.raises(gs.Unsupported, match="rows that were deleted"):
        gs.read_table(tmp_path)
    assert values_of(gs.read_table((store, "*.parquet")), "n") == [1]


def test_columns_that_have_changed_over_time(tmp_path):
    for day, columns in enumerate(
        [{"a": [2**60 + 1], "b": [1]}, {"a": [0.5], "b": ["x"], "c": [3]}]
    ):
        pq.write_to_dataset(pa.table({"day": [day], **columns}), tmp_path, partition_cols=["day"])
    assert values_of(gs.read_table(tmp_path, columns=["c"]), "c") == [None, 3]
    assert values_of(gs.read_table(tmp_path, columns=["c"], filter=field("day") == 0), "c") == [
        None
    ]
    with pytest.raises(gs.FormatError, match="'a' is int64 here"):
        gs.read_table(tmp_path, columns=["a"])


def test_a_filter_on_a_struct_of_polars(tmp_path):
    rows = {"s": [{"a": 1, "b": "x"}, {"a": 2, "b": "y"}], "n": [5, 6]}
    optional("polars").DataFrame(rows).write_ipc(path := tmp_path / "t")
    assert values_of(gs.read_table(path, columns=["n"], filter=field("s", "a") == 2), "n") == [6]


def test_a_stream_that_was_cut_between_batches_is_refused(tmp_path):
    WRITERS["stream"](pa.table(frame()), path := tmp_path / "t", 2)
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(gs.FormatError, match="no end mark"):
        gs.read_table(path)


@pytest.mark.parametrize("writer", ["parquet", "arrow"])
def test_no_damaged_byte_ends_the_process(tmp_path, writer):
    table, path = pa.table({"name": [1, None]}), tmp_path / "t"
    WRITERS[writer](table, path, 2)
    whole = path.read_bytes()
    # One makes Parquet's column required, which its statistics then contradict.
    for at in (at for at, byte in enumerate(whole) if byte in b"\2\xffn"):
        path.write_bytes(
            whole[:at] + (b"\xff" if whole[at] == ord("n") else b"\0") + whole[at + 1 :]
        )
        with contextlib.suppress(gs.FormatError, TypeError):
            gs.read_table(path, device="cpu")


def test_codes_past_the_dictionary_are_damage(tmp_path):
    pq.write_table(pa.table({"s": [*"abc"] * 8}), path := tmp_path / "t", compression="none")
    packed = bytes([0b00100100, 0b01001001])  # the codes 0, 1, 2, 0 and 1, 2, 0, 1
    path.write_bytes(path.read_bytes().replace(packed, b"\xff\xff", 1))
    with pytest.raises(gs.FormatError, match="damaged"):
        gs.read_table(path)
