"""Codes, times and nulls mean the same wherever they go, or the call raises."""

import datetime
import pickle

import numpy as np
import pytest

import gds_store as gs
from tests.support import optional

pa, pq, ds = optional("pyarrow"), optional("pyarrow.parquet"), optional("pyarrow.dataset")

DAY = datetime.timedelta(days=1)
PETS = ["cat", "cat", "dog", None, "eel", "cat", "fox", "dog"]
TRIPS = {"a": ["x", "y", "z", "x"], "b": ["y", "z", "z", "x"], "n": [0, 1, 2, 3]}


@pytest.fixture(params=["cpu", "cuda", "torch"])
def store(request, tmp_path):
    if request.param == "torch":
        optional("torch")
        return gs.Store(tmp_path, device="cpu", framework="torch")
    if request.param == "cuda":
        request.getfixturevalue("cupy")
    return gs.Store(tmp_path, device=request.param)


@pytest.fixture
def host(tmp_path):
    return gs.Store(tmp_path, device="cpu")


@pytest.fixture
def write(tmp_path):
    def write(columns, name="t", **options):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(columns), tmp_path / name, **options)

    return write


@pytest.fixture
def pets(write, host):
    for first in range(0, 8, 2):
        write({"n": [first, first + 1], "pet": PETS[first : first + 2]}, f"pets/{first}")
    return host, "pets"


def result(flow, function, step="map"):
    return pa.table(getattr(flow, step)(lambda t: {"x": function(t)}))["x"]


def values(flow, function, step="map"):
    return result(flow, function, step).to_pylist()


def codes(flow):
    return [part["pet"].tolist() for part in flow]


@pytest.mark.parametrize("rows", [1, 2, 3])
def test_shards_and_skips_have_the_codes_of_the_whole(pets, rows):
    whole = codes(flow := gs.Flow.from_table(pets, rows=rows))
    for index in range(3):
        assert codes(flow.shard(index, 3)) == whole[index::3]
        assert codes(flow.skip(index)) == whole[index:]


def test_given_categories_fix_the_codes(pets):
    words = ["fox", "eel", "dog", "cat"]
    flow = gs.Flow.from_table(pets, rows=2, categories={"pet": words})
    assert codes(flow.shard(1, 2)) == [[2, 4], [0, 2]]
    assert pa.table(flow)["pet"].to_pylist() == PETS
    first = gs.read_table(pets)
    later = gs.read_table(pets, filter=ds.field("n") > 2, categories=first.categories)
    assert later["pet"].tolist() == first["pet"].tolist()[3:]
    with pytest.raises(ValueError, match="'pet' has 'cat', which its categories lack"):
        gs.read_table(pets, categories={"pet": words[:3]})
    with pytest.raises(KeyError, match="categories names 'n'"):
        gs.read_table(pets, categories={"n": words})
    for bad in ({"pet": set(words)}, {"pet": "cat"}, {"pet": [1]}, words):
        with pytest.raises(TypeError, match="list of strings"):
            gs.read_table(pets, categories=bad)
    with pytest.raises(ValueError, match="twice"):
        gs.read_table(pets, categories={"pet": words * 2})


def test_a_model_gets_only_fixed_codes(pets):
    optional("torch")
    from gds_store.adapters.torch import FlowDataset

    def labels(**options):
        flow = gs.Flow.from_table(pets, rows=2, **options).skip(2).map(lambda t: (t["n"], t["pet"]))
        return [pet.tolist() for _, pet in FlowDataset(flow)]

    assert labels(categories={"pet": ["cat", "dog", "eel", "fox"]}) == [[2, 0], [3, 1]]
    with pytest.raises(TypeError, match="categories="):
        labels()


def test_codes_compare_with_strings_and_with_codes_of_the_same_list(write, store):
    write(TRIPS)
    flow, table = gs.Flow.from_table((store, "t"), rows=2), gs.read_table((store, "t"))
    shared = gs.Flow.from_table((store, "t"), categories=dict.fromkeys("ab", ("z", "y", "x")))
    for step in ("map", "map_gpu"):
        assert values(flow, lambda t: t["a"] == "z", step) == [False, False, True, False]
        assert values(shared, lambda t: t["a"] == t["b"], step) == [False, False, True, True]
        with pytest.raises(gs.FlowError, match="stand for different things"):
            values(flow, lambda t: t["a"] != t["b"], step)
    assert table.take(table["a"] != "x")["n"].tolist() == [1, 2]
    assert table["a"][1] == "y"
    assert pa.table({"a": table["a"]})["a"].to_pylist() == TRIPS["a"]
    with pytest.raises(ValueError, match="stand for different things"):
        table["a"] < table["b"]  # noqa: B015
    with pytest.raises(TypeError, match="made of the codes"):
        table["a"] + 1 == "x"  # noqa: B015


def test_numpys_functions_take_no_string_for_a_number(write, host):
    write(TRIPS)
    table = gs.read_table((host, "t"))
    assert np.isin(table["a"], ["x", "q"]).tolist() == [True, False, False, True]
    with pytest.raises(TypeError, match="made of the codes"):
        np.where(table["n"] > 1, table["a"], "other")


def test_cupys_functions_take_a_tables_codes(write, tmp_path, cupy):
    write(TRIPS)
    a = gs.read_table(tmp_path / "t")["a"]
    assert cupy.bincount(a).tolist() == [2, 1, 1]
    assert cupy.cumsum(a).tolist() == [0, 1, 3, 3]
    assert cupy.arange(5, 8)[a].tolist() == [5, 6, 7, 5]
    assert pa.array(a.get()).to_pylist() == TRIPS["a"]


TIMES = {
    "on": pa.array([0, 1], pa.date32()),
    "at": pa.array([0, 86_400_000 * 3], pa.timestamp("ms", "Europe/Oslo")),
    "end": pa.array([86_400_000, 86_400_000 * 5], pa.timestamp("ms", "Europe/Oslo")),
    "took": pa.array([DAY, 2 * DAY], pa.duration("ms")),
}


def test_times_of_two_units_compare_rightly_or_not_at_all(write, store):
    write(TIMES)
    flow = gs.Flow.from_table((store, "t"))
    if store.settings.device == "cpu" and not store.settings.framework:
        assert values(flow, lambda t: t["on"] >= t["at"]) == [True, False]
        assert values(flow, lambda t: t["on"] - t["on"][:1]) == [0 * DAY, DAY]
        return
    for function in (lambda t: t["on"] >= t["at"], lambda t: t["at"] - t["on"] > 0):
        with pytest.raises(gs.FlowError, match="different units"):
            values(flow, function)


def test_arithmetic_on_times_keeps_the_zone_and_gives_durations(write, store):
    write(TIMES)
    flow = gs.Flow.from_table((store, "t"))
    for function in (lambda t: t["at"] + t["took"], lambda t: t["took"] + t["at"]):
        assert result(flow, function).chunk(0) == TIMES["end"]
    assert result(flow, lambda t: t["end"].max()).chunk(0) == TIMES["end"][1:]
    assert values(flow, lambda t: t["end"] - t["at"]) == [DAY, 2 * DAY]
    assert values(flow, lambda t: t["took"] * 2) == [2 * DAY, 4 * DAY]


def test_no_time_is_made_of_what_stands_for_a_null(write, store):
    write({"at": pa.array([5, None, 7], pa.timestamp("ms"))})
    flow = gs.Flow.from_table((store, "t"), nulls=0)
    for step in ("map", "map_gpu"):
        assert result(flow, lambda t: t["at"] + 1, step).cast("int64").to_pylist() == [6, None, 8]
    assert result(flow, lambda t: t["at"].max()).cast("int64").to_pylist() == [7]
    with pytest.raises(gs.FlowError, match="would count as a time"):
        result(flow, lambda t: t["at"].min(axis=1), "map_gpu")


def test_numpys_nat_is_the_null_wherever_it_moves(write, host):
    write({"at": pa.array([None, 7, 5], pa.timestamp("ms", "UTC"))})
    flow = gs.Flow.from_table((host, "t"))
    assert result(flow, lambda t: np.sort(t["at"])).cast("int64").to_pylist() == [5, 7, None]
    assert result(flow, lambda t: np.nanmin(t["at"])).cast("int64").to_pylist() == [5]
    with pytest.raises(gs.FlowError, match="would count as a time"):
        result(flow, lambda t: (t["at"] + 1).min())


def test_chosen_rows_keep_the_nulls_that_a_value_stands_for(write, store):
    def filled(table):
        table["i"][~table.valid["i"]] = 0
        return table

    write({"i": [0, None, 3], "s": ["x", None, "?"]})
    flow = gs.Flow.from_table((store, "t"), nulls={"i": 0, "s": "?"})
    assert values(flow, lambda t: t["i"][t["i"] < 3]) == [0, None]
    assert values(flow, lambda t: t["s"][[2, 1]]) == ["?", None]
    assert values(flow, lambda t: t["i"][:, 1:], "map_gpu") == [None, 3]
    assert values(flow, lambda t: t["i"] + 1) == [1, 1, 4]
    assert pa.table(flow.map(filled))["i"].to_pylist() == [0, 0, 3]


def test_a_file_of_numbers_takes_no_masked_table(write, store, host, tmp_path):
    write({"i": [1, None]})
    table = gs.read_table((store, "t"), nulls=0)
    with pytest.raises(TypeError, match="has nulls"):
        gs.save(tmp_path / "s.safetensors", table)
    gs.save(tmp_path / "s.safetensors", dict(table))
    assert gs.load((host, "s.safetensors"))["i"].tolist() == [1, 0]


def joined(flow, join):
    return pa.table(flow.batch(2).map(lambda ts: {k: join([t[k] for t in ts]) for k in ts[0]}))


def test_joined_parts_keep_their_meaning(write, store):
    write(columns := {**TIMES, "s": ["x", None], "f": [None, 1.0], "i": [1, None]})
    flow = gs.Flow.from_table((store, "t"), rows=1, nulls={"i": 0})
    join = optional("torch").cat if store.settings.framework else np.concatenate
    assert joined(flow, join) == pa.table(columns)
    assert pa.table(gs.Flow.from_iter([{**table} for table in flow])) == pa.table(columns)


@pytest.mark.parametrize(
    ("column", "words"), [(["x", "y"], "bare integers"), ([None, 1.0], "told from NaN")]
)
def test_a_join_that_loses_track_is_refused(write, tmp_path, cupy, column, words):
    write({"c": column})
    with pytest.raises(TypeError, match=words):
        joined(gs.Flow.from_table(tmp_path / "t", rows=1), cupy.concatenate)


def test_a_single_value_from_map_gpu_keeps_its_meaning(write, store, tmp_path):
    write({**TIMES, "s": ["x", "y"]})
    flow = gs.Flow.from_table((store, "t"), rows=1)
    for name, wanted in (("s", ["x", "y"]), ("at", TIMES["at"].to_pylist())):
        singles = flow.map_gpu(lambda t, name=name: t[name][:, 0])
        assert values(singles, lambda value: value) == wanted
        with pytest.raises(gs.FlowError, match="bare integers"):
            singles.write(tmp_path / "out")


def test_nulls_alone_give_lists_no_length(write, host):
    write({"n": [0]}, "d/0")
    write({"n": [1], "e": [[1.0, 2.0]]}, "d/1")
    with pytest.raises(gs.FlowError, match="is_valid"):
        values(gs.Flow.from_table((host, "d"), rows=1), lambda t: t["e"].sum(-1))
    known = gs.Flow.from_table((host, "d"), rows=1, filter=ds.field("e").is_valid())
    assert values(known, lambda t: t["e"].sum(-1)) == [3]


def test_columns_are_added_beside_any_others(write, store):
    write(columns := {"n": [1, 2], "l": [[1], []], "i": [None, 1]})
    flow = gs.Flow.from_table((store, "t"))
    for step in (flow.map, flow.map_gpu):
        found = pa.table(step(lambda t: t.assign(twice=2 * t["n"])))
        assert found.to_pydict() == columns | {"twice": [2, 4]}
    table = gs.read_table((store, "t")).assign(source="web")
    assert pa.table(table).to_pydict() == columns | {"source": ["web", "web"]}
    assert pa.table(flow.map(lambda t: {"n": t["n"], "x": 7}))["x"].to_pylist() == [7, 7]
    with pytest.raises(TypeError, match="one row or many"):
        pa.table(flow.map(lambda t: {"n": t["n"] * 2, "source": "web"}))
    with pytest.raises(TypeError, match="assign"):
        table["x"] = table["n"]


@pytest.mark.parametrize("step", ["map", "map_gpu"])
def test_functions_give_their_columns_even_if_no_row_passes(write, store, step):
    write(TRIPS)
    flow = gs.Flow.from_table((store, "t"), filter=ds.field("n") > 9)
    found = pa.table(getattr(flow, step)(lambda t: {"a": t["a"], "x": t["n"] * 2}))
    assert found == pa.schema({"a": pa.string(), "x": pa.int64()}).empty_table()


def sizes(indices, words):
    return {"size": pa.DictionaryArray.from_arrays(indices, words, ordered=True)}


def test_ordered_categories_keep_their_order(write, host):
    write(sizes([2, None, 0], ["S", "M", "L", "XL"]), "d/0")
    table = pickle.loads(pickle.dumps(gs.read_table((host, "d"))))
    found = pa.table(table)["size"].chunk(0)
    assert found.type.ordered
    assert found.dictionary.to_pylist() == ["S", "M", "L", "XL"]
    assert found.to_pylist() == ["L", None, "S"]
    write(sizes([0], ["XS", "S"]), "d/1")
    with pytest.raises(ValueError, match="categories="):
        pa.table(gs.read_table((host, "d")))
    table = gs.read_table((host, "d"), categories={"size": ["XS", "S", "L"]})
    assert pa.table(table)["size"].chunk(0).indices.to_pylist() == [2, None, 1, 0]


def test_an_enum_of_polars_keeps_its_order(host, tmp_path):
    polars = optional("polars")
    frame = polars.DataFrame({"size": ["L", "S", "M"]}, {"size": polars.Enum(["S", "M", "L"])})
    frame.write_parquet(tmp_path / "t")
    for table in (gs.read_table((host, "t")), gs.Flow.from_table((host, "t"), rows=2)):
        assert polars.DataFrame(table).sort("size")["size"].to_list() == ["S", "M", "L"]


def test_pandas_makes_no_frame_of_the_names(pets):
    pandas = optional("pandas")
    with pytest.raises(TypeError, match="to_pandas"):
        pandas.DataFrame(table := gs.read_table(pets))
    assert table.take(pandas.Series([3, 1]))["n"].tolist() == [3, 1]
    assert table.take(slice(6, None))["n"].tolist() == [6, 7]
    assert pa.table(gs.Flow.from_table(pets).map(pa.table)) == pa.table(table)


def test_a_folders_key_counts_even_if_the_file_has_the_column(write, host, tmp_path):
    write({"k": pa.array([7], pa.int32()), "n": [0]}, "d/k=1/p")
    assert ds.dataset(tmp_path / "d", partitioning="hive").to_table()["k"].to_pylist() == [1]
    for rule, wanted in ((None, [1]), (ds.field("k") == 1, [1]), (ds.field("k") == 7, [])):
        assert gs.read_table((host, "d"), filter=rule)["k"].tolist() == wanted


def test_folders_with_unlike_files(write, host):
    write({"a": [1]}, "d/year=2023/p")
    write({"a": pa.array([2], pa.decimal128(3, 2)), "b": [5]}, "d/year=2024/p")
    write({"a": ["no"]}, "d/year=2024/_temporary/p")
    assert gs.read_table((host, "d/year=202[34]"))["a"].tolist() == [1, 2]
    early = gs.read_table((host, "d"), filter=ds.field("year") == 2023, nulls={"b": 0})
    assert early["b"].tolist() == [0]
    with pytest.raises(ValueError, match=r"nope.*'a', 'b'"):
        gs.read_table((host, "d"), filter=ds.field("nope") == 1)
    write({"a": ["x"]}, "d/year=2025/p")
    with pytest.raises(gs.FormatError, match=r"string in '.*2025/p'"):
        gs.read_table((host, "d"))
