"""Tables from other libraries' writers, beside pyarrow's own reading of them."""

import datetime
import decimal
import os
import pickle

import numpy as np
import pytest

import gds_store as gs
from tests.campaign.tables import assert_arrays, assert_arrow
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
    """Through Arrow, to which tests/campaign/test_table_values.py holds the arrays."""
    return pa.table(table)[name].to_pylist()


def assert_holds(table, expected):
    assert_arrays(table, expected)
    assert_arrow(pa.table(table), expected)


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


@pytest.mark.parametrize("writer", ["parquet", "lz4"])
@pytest.mark.parametrize("names", ["ac", "abd"])
def test_long_columns_are_read_once_as_whole_pages(tmp_path, writer, names):
    noise = np.random.default_rng(0).random((3, 300_001))
    table = pa.table({"a": noise[0], "b": np.zeros(300_001), "c": noise[1], "d": noise[2]})
    WRITERS[writer](table, tmp_path / "t", None)
    store, transfers = counting(tmp_path, device="cpu")
    assert_holds(gs.read_table((store, "t"), columns=[*names]), table.select([*names]))
    (long,) = (transfer.nbytes for transfer in transfers if transfer.nbytes > MIB)
    assert long % 4096 in (0, (tmp_path / "t").stat().st_size % 4096)


@pytest.mark.parametrize("kind", ["parquet", "arrow"])
def test_partitions_that_are_ruled_out_are_not_opened(tmp_path, kind):
    table, by = pa.table(frame()), {"partitioning": ["year", "city"], "partitioning_flavor": "hive"}
    ds.write_dataset(table, tmp_path, format=kind, **by)
    (tmp_path / "_SUCCESS").touch()
    assert_holds(
        gs.read_table(tmp_path, device="cpu"),
        ds.dataset(tmp_path, format=kind, partitioning="hive").to_table(),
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
    found = gs.read_table((store, "arrow"), nulls=-1)
    np.testing.assert_array_equal(found["b"].get(), np.where(values % 3 == 1, -1, values))
    assert sum(t.nbytes for t in transfers if t.route == "cufile") == 16 * MIB
    with pytest.raises(gs.GdsUnavailable, match="decoded on the host"):
        gs.read_table((store, "parquet"))
    gs.Flow.from_table(tmp_path / "parquet").collect(on_report=(reports := []).append)
    assert "bounce (Parquet is decoded on the host" in reports[0].stages[0].note


def test_what_does_not_fit_is_named(tmp_path):
    pairs = pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int8()))
    table = pa.table({"a": [1], "money": [decimal.Decimal(2**53 + 1)], "pairs": pairs})
    pq.write_table(table, path := tmp_path / "t")
    found = gs.read_table(path)
    assert "pairs" in found
    with pytest.raises(TypeError, match=r"'money' is decimal.*lose a digit"):
        found["money"]
    with pytest.raises(TypeError, match=r"'pairs' is map.*no array form"):
        found["pairs"]
    with pytest.raises(TypeError, match="holds no lists"):
        found.ragged("a")
    with pytest.raises(ValueError, match="not by position"):
        gs.read_table(path, filter=field(0) > 1)
    with pytest.raises(ValueError, match="filter fails on the table's values"):
        gs.read_table(path, filter=field("a") / 0 > 1)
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
    flow = gs.Flow.from_table(tmp_path / "t", rows=3, nulls={"paid": False, "at": 0}).map_gpu(
        lambda t: {**t, "twice": 2 * t["price"]}
    )
    query = "select city, sum(twice), count(price) from flow group by city order by city"
    assert optional("duckdb").sql(query).fetchall() == [
        ("Oslo", 11, 2),
        ("Zürich", 6, 1),
        (None, None, 0),
    ]
    assert optional("polars").DataFrame(flow)["at"].to_list() == frame()["at"]
    stream = pa.RecordBatchReader.from_stream(flow) if pa.__version__.startswith("18.") else flow
    ds.write_dataset(stream, tmp_path / "out", format="parquet", use_threads=False)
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
    fine = np.array([1000, 1001], "M8[ns]")
    pq.write_table(pa.table({"t": fine}), path, flavor="spark")
    np.testing.assert_array_equal(gs.read_table(path, device="cpu")["t"], fine)
    pq.write_table(pa.table({"t": fine}), path, 1, flavor="spark")
    with pytest.raises(gs.Unsupported, match="do not fit in microseconds"):
        gs.read_table(path)


@pytest.mark.parametrize(
    "keys", [["007", "7"], ["007", "012"], ["-0", "1"], ["0x10", "16"], [2**40, -1]]
)
def test_partitions_keep_their_values(tmp_path, keys):
    pq.write_to_dataset(pa.table({"_key": keys, "n": [0, 1]}), tmp_path, partition_cols=["_key"])
    (tmp_path / "_SUCCESS").touch()
    for url in (tmp_path, f"{tmp_path}/**"):
        assert sorted(values_of(gs.read_table(url), "_key")) == sorted(keys)


@pytest.mark.parametrize(
    "log", ["_delta_log/0.json", ".hoodie/0", "_spark_metadata/0", "metadata/v1.metadata.json"]
)
def test_a_table_with_a_log_is_refused(tmp_path, log):
    (store := gs.Store(tmp_path)).write(log, b"{}")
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


_BOTH_READ = """
    import sys, pathlib, pyarrow as pa, pyarrow.parquet as pq, gds_store as gs
    whole, path = pathlib.Path(sys.argv[1]).read_bytes(), pathlib.Path(sys.argv[1] + ".damaged")
    read = pq.read_table if whole.startswith(b"PAR1") else lambda f: pa.ipc.open_file(f).read_all()
    # One makes Parquet's column required, which its statistics then contradict.
    for at in (at for at, byte in enumerate(whole) if byte in b"\\2\\xffn"):
        damaged = whole[:at] + (b"\\xff" if whole[at] == ord("n") else b"\\0") + whole[at + 1 :]
        path.write_bytes(damaged)
        try:
            ours = pa.table(gs.read_table(path, device="cpu"))
        except (gs.FormatError, gs.Unsupported):
            print("refused")
        else:
            theirs = read(pa.py_buffer(damaged))
            print("equal" if ours.to_pydict() == theirs.to_pydict() else at)
"""


@pytest.mark.parametrize("writer", ["parquet", "arrow"])
def test_a_damaged_byte_gives_an_error_or_what_pyarrow_reads(tmp_path, writer):
    WRITERS[writer](pa.table({"name": [1, None]}), path := tmp_path / "t", 2)
    assert set(python(_BOTH_READ, path).split()) == {"refused", "equal"}


def test_a_batch_whose_count_of_rows_is_damaged_is_not_dropped(tmp_path):
    write_arrow(pa.table({"a": np.ones(2 * 93)}), path := tmp_path / "t", 93)
    whole = path.read_bytes()
    for rows in (0, 92):
        path.write_bytes(whole.replace(np.int64(93).tobytes(), np.int64(rows).tobytes(), 1))
        with pytest.raises(gs.FormatError):
            gs.read_table(path)


def test_codes_past_the_dictionary_are_damage(tmp_path):
    pq.write_table(pa.table({"s": [*"abc"] * 8}), path := tmp_path / "t", compression="none")
    packed = bytes([0b00100100, 0b01001001])  # the codes 0, 1, 2, 0 and 1, 2, 0, 1
    path.write_bytes(path.read_bytes().replace(packed, b"\xff\xff", 1))
    with pytest.raises(gs.FormatError, match="damaged"):
        gs.read_table(path)


@pytest.mark.parametrize("writer", ["parquet", "arrow"])
def test_nulls_stand_in_where_they_fit(tmp_path, writer):
    kinds = {"i": "int8", "u": "uint8", "f": "float32", "t": pa.timestamp("ms"), "s": "string"}
    columns = {name: pa.array([1, None], "int64").cast(kind) for name, kind in kinds.items()}
    WRITERS[writer](table := pa.table(columns), path := tmp_path / "t", 2)
    found = gs.read_table(path, nulls=-1)
    assert [to_numpy(found[name]).astype(int)[1] for name in "ift"] == [-1] * 3
    assert found.categories["s"] == ["1", None]
    with pytest.raises(ValueError, match=r"'u' has nulls.*nulls=\{'u': 0\}"):
        found["u"]
    assert found.take(found.valid["u"])["u"].tolist() == [1]
    found = gs.read_table(path, nulls={"s": "n/a", "t": datetime.datetime(1970, 1, 1, 0, 0, 7)})
    assert found.categories["s"][found["s"]].tolist() == ["1", "n/a"]
    assert to_numpy(found["t"]).astype(int).tolist() == [1, 7000]
    assert pa.table(found) == table
    for nulls, error in [({"u": -1}, ValueError), ({"i": 0.5}, ValueError), ({"x": 0}, KeyError)]:
        with pytest.raises(error, match="nulls"):
            gs.read_table(path, nulls=nulls)
    with pytest.raises(TypeError, match="nulls must be"):
        gs.Flow.from_table(path, nulls=[0])


@pytest.mark.parametrize("framework", [None, "torch", "jax"])
def test_take_and_ragged_in_each_library(tmp_path, framework):
    optional(framework or "numpy")
    tokens = pa.array([[1, 2], None, [3], [4]], pa.list_(pa.int32()))
    pq.write_table(pa.table({"tokens": tokens, "city": frame()["city"]}), tmp_path / "t")
    table = gs.read_table(tmp_path / "t", framework=framework, device="cpu")
    assert [part.tolist() for part in table.ragged("tokens")] == [[1, 2, 3, 4], [0, 2, 2, 3, 4]]
    assert table.take([-1, 2])["tokens"].tolist() == [[4], [3]]
    oslo = table.take(table["city"] == table.categories["city"].index("Oslo"))
    assert pa.table(oslo).to_pydict() == {"tokens": [[1, 2], [4]], "city": ["Oslo"] * 2}
    assert pa.table(pickle.loads(pickle.dumps(table))) == pa.table(table)
    for rows in ([4], [True, False], [[0]]):
        with pytest.raises(IndexError):
            table.take(rows)


@pytest.mark.parametrize("framework", [None, "jax"])
def test_ragged_gives_structs_and_uneven_lists_as_tables(tmp_path, framework):
    optional(framework or "numpy")
    orders = [[{"city": "Oslo", "n": 1}, {"city": "Lima", "n": None}], None, [None]]
    kind = pa.list_(pa.struct({"city": pa.string(), "n": pa.int32()}))
    words = pa.array([[[1], [2, 3]], [], [[4]]], pa.list_(pa.list_(pa.int32())))
    pq.write_table(pa.table({"o": pa.array(orders, kind), "w": words}), tmp_path / "t", 2)
    table = gs.read_table(tmp_path / "t", nulls=7, framework=framework, device="cpu")
    items, offsets = pickle.loads(pickle.dumps(table)).ragged("o")
    assert (items["o.n"].tolist(), offsets.tolist()) == ([1, 7, 7], [0, 2, 2, 3])
    assert items.categories["o.city"][items["o.city"]].tolist() == ["Oslo", "Lima", None]
    inner, offsets = table.ragged("w")
    assert offsets.tolist() == [0, 2, 2, 3]
    assert [part.tolist() for part in inner.ragged("w")] == [[1, 2, 3, 4], [0, 1, 3, 4]]


@pytest.mark.parametrize("writer", ["parquet", "arrow"])
def test_the_least_time_is_no_null(tmp_path, writer):
    table = pa.table({"t": pa.array([-(2**63), None, 1], pa.timestamp("ns"))})
    WRITERS[writer](table, tmp_path / "t", 2)
    assert pa.table(gs.read_table(tmp_path / "t", device="cpu")) == table


def test_a_structs_fields_are_columns(tmp_path):
    rows = [{"a": 1.5, "b": {"c": "x"}}, None]
    pq.write_table(pa.table({"s": rows, "n": [1, 2]}), path := tmp_path / "t")
    assert list(gs.read_table(path, columns=["s"])) == ["s.a", "s.b.c"]
    assert pa.table(gs.read_table(path, columns=["s.b"])).to_pydict() == {"s.b.c": ["x", None]}
    pq.write_table(pa.table({"s": [None], "n": [0]}), tmp_path / "empty")
    assert list(gs.read_table(tmp_path)) == ["s.a", "s.b.c", "n"]
    pq.write_table(pa.table({"s": rows, "s.a": [1, 2]}), path)
    with pytest.raises(TypeError, match="several columns of that name"):
        gs.read_table(path)["s.a"]


def test_tensors_runs_and_views_of_arrow(tmp_path):
    cubes = np.arange(12, dtype="f4").reshape(2, 3, 2)
    columns = {
        "cube": pa.FixedShapeTensorArray.from_numpy_ndarray(cubes),
        "runs": optional("pyarrow.compute").run_end_encode(pa.array([7, 7])),
        "view": pa.array([[1], [2]], pa.list_view(pa.int8())),
    }
    for writer in ("arrow", "lz4"):
        WRITERS[writer](pa.table(columns), tmp_path / "t", 1)
        table = gs.read_table(tmp_path / "t")
        assert [column.tolist() for column in table.values()] == [
            cubes.tolist(),
            [7, 7],
            [[1], [2]],
        ]
        assert pa.table(table)["cube"].chunk(0) == columns["cube"]


def test_a_filter_on_views_of_lists(tmp_path):
    views = pa.array([[7, 7], None, [1], [2, 3]], pa.list_view(pa.int8()))
    write_arrow(pa.table({"l": views}), tmp_path / "t")
    found = gs.read_table(tmp_path / "t", filter=field("l").is_valid())
    assert values_of(found, "l") == [[7, 7], [1], [2, 3]]


def test_a_list_of_files_keeps_its_order_and_their_keys(tmp_path):
    ds.write_dataset(
        pa.table({"year": [1, 2, 3], "n": [5, 6, 7]}),
        tmp_path,
        format="parquet",
        partitioning=["year"],
        partitioning_flavor="hive",
    )
    names = ["year=3/part-0.parquet", "year=1"]
    for files in ([tmp_path / name for name in names], (gs.Store(tmp_path), names)):
        for found in (gs.read_table(files), gs.Flow.from_table(files)):
            assert pa.table(found).to_pydict() == {"n": [7, 5], "year": [3, 1]}
    with pytest.raises(gs.NotFound, match="year=4"):
        gs.read_table([tmp_path / "year=1", tmp_path / "year=4"])


def test_names_that_exist_are_no_patterns_and_markers_no_files(tmp_path):
    for number, name in enumerate(["a[1]/t[2]", "a[1]/t2", "a1/t2"]):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        pq.write_table(pa.table({"n": [number]}), tmp_path / name)
    (tmp_path / "a[1]/old_$folder$").touch()
    assert gs.read_table(tmp_path / "a[1]/t[2]")["n"].tolist() == [0]
    assert gs.read_table(tmp_path / "a[1]")["n"].tolist() == [1, 0]
    assert gs.read_table(tmp_path / "a[0-9]/t2")["n"].tolist() == [2]


def test_a_filter_may_take_a_key_for_what_it_looks_like(tmp_path):
    keys = {"day": ["2024-01-31", "2024-02-01"], "month": ["01", "02"]}
    pq.write_to_dataset(pa.table({**keys, "n": [1, 2]}), tmp_path, partition_cols=[*keys])
    day, month = field("day"), field("month")
    rules = [day > datetime.date(2024, 1, 31), day == "2024-02-01", month == 2, month == "02"]
    rules += [month.isin([2]), month.isin(["02"]), day.isin([datetime.date(2024, 2, 1)])]
    for rule in [*rules, rules[0] & rules[2] & (field("n") > 0)]:
        found = pa.table(gs.read_table(tmp_path, filter=rule)).to_pylist()
        assert found == [{"n": 2, "day": "2024-02-01", "month": "02"}], rule


def test_a_group_of_zeros_is_not_ruled_out(tmp_path):
    pq.write_table(pa.table({"f": [0.0, 0.0, 2.0, 2.0]}), tmp_path / "t", 2)
    assert gs.read_table(tmp_path / "t", filter=field("f").isin([0.0]))["f"].tolist() == [0, 0]


def test_many_distinct_strings_keep_one_code_each(tmp_path):
    words = [f"{number % 7001:x}" * (number % 3) for number in range(30_000)]
    pq.write_table(pa.table({"s": words}), tmp_path / "t", 4000)
    for table in (gs.read_table(tmp_path / "t"), *gs.Flow.from_table(tmp_path / "t")):
        categories = table.categories["s"]
        assert categories == list(dict.fromkeys(words))
        assert categories[table["s"]].tolist() == words
        assert categories[categories.index("ff")] == "ff"
        assert None not in categories


def test_engines_take_a_table_and_files_of_numbers_refuse_its_codes(tmp_path):
    pq.write_table(pa.table(frame()), tmp_path / "t")
    table = gs.read_table(tmp_path / "t")
    assert optional("polars").DataFrame(table).to_dict(as_series=False) == frame()
    assert optional("duckdb").from_arrow(table).aggregate("max(city)").fetchall() == [("Zürich",)]
    with pytest.raises(TypeError, match=r"'city'.*bare integers"):
        gs.save(tmp_path / "t.safetensors", table)
    gs.save(tmp_path / "t.safetensors", gs.read_table(tmp_path / "t", columns=["year"]))
    assert gs.load(tmp_path / "t.safetensors")["year"].tolist() == frame()["year"]


@pytest.mark.parametrize("rows", [1 << 20, 1 << 16])
def test_reading_its_headers_does_not_make_a_cold_file_hot(tmp_path, rows):
    values = np.arange(MIB, dtype="f8")
    table = pa.table({"a": values, "b": pa.array(values, mask=values % 9 == 0)})
    write_arrow(table, path := tmp_path / "t", rows)
    with path.open() as file:
        os.fsync(file)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    store, transfers = counting(tmp_path, device="cpu")
    gs.read_table((store, "t"))
    assert "read often" not in max(transfers, key=lambda transfer: transfer.nbytes).reason
