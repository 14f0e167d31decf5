"""What becomes of a table's nulls, strings and times in a flow's functions."""

import datetime
import decimal
import math

import numpy as np
import pytest

import gds_store as gs
from tests.support import optional

pa, pq = optional("pyarrow"), optional("pyarrow.parquet")

NOON = datetime.datetime(2024, 2, 29, 12, tzinfo=datetime.UTC)
HOUR, DAY = datetime.timedelta(hours=1), datetime.timedelta(days=1)
TABLE = pa.table(
    {
        "n": [0, 1, 2, 3],
        "tip": [10.0, None, math.inf, 20.0],
        "city": ["Lima", "Oslo", None, "Rome"],
        "at": pa.array([NOON + n * HOUR for n in range(4)], pa.timestamp("ms", "UTC")),
        "on": [NOON.date()] * 4,
        "price": [decimal.Decimal(f"0.0{n}") for n in range(5, 9)],
    }
)
HOUR_MS = 3_600_000


@pytest.fixture(params=["cpu", "cuda", "torch"])
def options(request):
    """NumPy has its own times, and CuPy and PyTorch have integers."""
    if request.param == "torch":
        optional("torch")
        return {"device": "cpu", "framework": "torch"}
    if request.param == "cuda":
        request.getfixturevalue("cupy")
    return {"device": request.param}


@pytest.fixture
def flow_of(options, tmp_path):
    def flow_of(columns, rows=1000):
        pq.write_table(pa.table(columns), tmp_path / "t")
        return gs.Flow.from_table((gs.Store(tmp_path, **options), "t"), rows=rows)

    return flow_of


@pytest.fixture
def flow(flow_of):
    return flow_of(TABLE, rows=2)


@pytest.fixture(params=["map", "map_gpu"])
def through(request, flow):
    return lambda function: pa.table(getattr(flow, request.param)(function)).to_pydict()


def as_numbers(array):
    return array.long() if hasattr(array, "long") else array.astype("int64")


def test_rows_chosen_by_hand_or_by_take_keep_their_meaning(flow):
    by_hand = flow.map(lambda t: {name: column[t["n"] > 0] for name, column in t.items()})
    expected = TABLE.slice(1).drop_columns("price")
    assert pa.table(by_hand).drop_columns("price") == expected
    assert pa.table(flow.map(lambda t: t.take(t["n"] > 0))) == TABLE.slice(1)
    assert pa.table(flow.map(lambda t: {**t.take(t["n"] > 0)})) == TABLE.slice(1)


def test_single_rows_keep_their_strings(flow):
    rows = flow.flat_map(lambda t: ({"town": t["city"][row]} for row in range(2)))
    assert pa.table(rows)["town"] == TABLE["city"]


def test_what_is_computed_from_a_null_is_null(through):
    assert through(lambda t: {"twice": t["tip"] * 2}) == {"twice": [20, None, math.inf, 40]}


def floats(flow, function, step="map"):
    return str(pa.table(getattr(flow, step)(lambda t: {"x": function(t)}))["x"].to_pylist())


@pytest.fixture
def mixed(flow_of):
    """Both NaNs and nulls, in rows of their own."""
    columns = {"a": [math.nan, None, 1.0, 2.0], "b": [None, 1.0, math.nan, 0.0], "n": range(4)}
    return flow_of(columns)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("step", ["map", "map_gpu"])
def test_a_nan_stays_a_nan_and_a_null_a_null(mixed, step):
    def in_place(table):
        a = table["a"]
        a += table["b"]
        return a

    def added_to_plain_floats(table):
        total = table["n"] * 0.0
        total += table["a"]
        return total

    def beside_all_columns(table):
        return 2 * {**table}["a"] + 1

    assert floats(mixed, added_to_plain_floats, step) == "[nan, None, 1.0, 2.0]"
    assert floats(mixed, beside_all_columns, step) == "[nan, None, 3.0, 5.0]"
    assert floats(mixed, lambda t: t["b"] / t["b"], step) == "[None, 1.0, nan, nan]"
    assert floats(mixed, lambda t: t["a"].clip(0, 1).round(), step) == "[nan, None, 1.0, 1.0]"
    for both in (lambda t: t["a"] + t["b"], in_place):
        assert floats(mixed, both, step) == "[None, None, nan, 2.0]"


def test_chosen_floats_keep_their_nulls(mixed):
    assert floats(mixed, lambda t: (t["a"] * 1)[[1, 3, 0]]) == "[None, 2.0, nan]"
    assert floats(mixed, lambda t: t["b"][t["n"] != 1]) == "[None, nan, 0.0]"
    rows = mixed.flat_map(lambda t: ({"a": t["a"][row]} for row in range(3)))
    assert floats(rows, lambda row: row["a"]) == "[nan, None, 1.0]"
    assert floats(mixed, lambda t: t["a"][:, 1], "map_gpu") == "[None]"


def test_a_sum_over_nulls_is_no_null_which_an_engine_would_pass_over(flow):
    assert floats(flow, lambda t: t["tip"].sum()) == "[nan, inf]"
    assert floats(flow, lambda t: t["tip"].sum(axis=1), "map_gpu") == "[nan, inf]"


def test_another_columns_codes_are_not_taken_for_a_columns_own(flow_of):
    def filled(table, source):
        table["a"][:1] = table[source][1:]
        return {"a": table["a"]}

    flow = flow_of({"a": ["x", "y"], "b": ["p", "q"]})
    assert pa.table(flow.map(lambda t: filled(t, "a")))["a"].to_pylist() == ["y", "y"]
    with pytest.raises(TypeError, match="bare integers"):
        pa.table(flow.map(lambda t: filled(t, "b")))


def test_single_codes_of_two_columns_share_no_batch(flow_of):
    codes = flow_of({"a": ["x"], "b": ["p"]}).flat_map(lambda t: [t["a"][0], t["b"][0]])
    assert pa.table(codes.map_gpu(lambda code: {"word": code}))["word"].to_pylist() == ["x", "p"]


def test_nulls_filled_in_place_stay_filled(through):
    def fill(table):
        tips = table["tip"]
        tips[tips != tips] = 5
        return {"tip": tips}

    assert through(fill) == {"tip": [10, 5, math.inf, 20]}


def test_a_shifted_time_is_a_time(through):
    def shift(table):
        later, on = table["at"] + HOUR_MS, table["on"] + table["n"]
        at = table["at"]
        at -= HOUR_MS
        return {"later": later, "at": at, "on": on}

    times = TABLE["at"].to_pylist()
    assert through(shift) == {
        "later": [time + HOUR for time in times],
        "at": [time - HOUR for time in times],
        "on": [NOON.date() + n * DAY for n in range(4)],
    }


def test_other_integers_from_codes_are_refused_until_they_are_cast(through):
    def doubled(table):
        codes = table["city"]
        codes *= 2
        return {"x": codes}

    for function in (lambda t: {"x": 1 + t["city"]}, doubled):
        with pytest.raises(TypeError, match=r"'x'.*of 'city'.*bare integers"):
            through(function)
    assert through(lambda t: {"x": as_numbers(t["city"])})["x"][:2] == [0, 1]
    assert through(lambda t: {"x": t["n"] * (t["city"] == 1)}) == {"x": [0, 1, 0, 0]}


def test_cupys_kernels_take_a_column_with_nulls(tmp_path, cupy):
    pq.write_table(TABLE, tmp_path / "t")
    flow = gs.Flow.from_table(tmp_path / "t")
    assert floats(flow, lambda t: cupy.cumsum(t["tip"])[:1]) == "[10.0]"
    assert floats(flow, lambda t: cupy.where(t["n"] < 2, t["tip"], 0)) == "[10.0, None, 0.0, 0.0]"
    first = cupy.ElementwiseKernel("raw T a", "T b", "b = a[i]", "first")
    with pytest.raises(gs.FlowError, match=r"Pass column\.view"):
        floats(flow, lambda t: first(t["tip"], size=1))
    assert floats(flow, lambda t: first(t["tip"].view(type=cupy.ndarray), size=1)) == "[10.0]"


def test_without_a_tag_the_name_tells(tmp_path):
    pq.write_table(TABLE, tmp_path / "t")
    flow = gs.Flow.from_table((gs.Store(tmp_path, device="cpu"), "t"))
    with pytest.raises(TypeError, match="bare integers"):
        pa.table(flow.map(lambda t: {"city": np.array(t["city"])}))
    with pytest.raises(TypeError, match="bare integers"):
        pa.table(flow.map(lambda t: {"x": np.take(indices=[0], a=t["city"])}))


def test_codes_are_not_written_as_bytes(flow, tmp_path):
    for codes in (
        flow.map(lambda t: t["city"]),
        flow.map_gpu(lambda t: t["city"]),
        flow.map_gpu(lambda t: (t["n"], t["at"])),
        flow.map(lambda t: t["city"]).map_gpu(lambda city: city),
    ):
        with pytest.raises(gs.FlowError, match="bare integers"):
            codes.write(tmp_path / "codes.bin")
    with pytest.raises(gs.FlowError, match="bare integers"):
        flow.map(lambda t: gs.save(tmp_path / "t.safetensors", {"x": t["city"]})).collect()
    numbers = flow.map_gpu(lambda t: t["city"]).map_gpu(as_numbers)
    assert numbers.write(tmp_path / "codes.bin") == 4 * 8


def test_columns_keep_their_meaning_in_tuples(flow):
    pairs = flow.map_gpu(lambda t: (t["city"], t["tip"])).map_gpu(lambda city, tip: (tip * 1, city))
    found = pa.table(pairs.map(lambda pair: {"tip": pair[0], "city": pair[1]}))
    assert found == TABLE.select(["tip", "city"])


def test_a_decimal_equals_its_literal_and_may_not_outgrow_its_type(through):
    def third(table):
        prices = table["price"]
        prices /= 3
        return {"price": prices}

    assert through(lambda t: {"is": t["price"] == 0.07})["is"] == [False, False, True, False]
    with pytest.raises(ValueError, match="return a copy"):
        through(third)


def test_a_batch_has_an_axis_for_its_tables(flow):
    sums = flow.map_gpu(lambda t: {"n": t["n"].sum(axis=1), "last": t["at"].max(axis=1)})
    assert pa.table(sums).to_pydict() == {"n": [1, 5], "last": [NOON + HOUR, NOON + 3 * HOUR]}
    with pytest.raises(gs.FlowError, match="take needs one table"):
        flow.map_gpu(lambda t: t.take([0])).collect()


@pytest.mark.parametrize("device", ["cpu", "auto"])
def test_ragged_in_a_batch(tmp_path, device):
    rows = [[1.0, 2.0], [3.0], [4.0], None, [5.0], [6.0]]
    pq.write_table(pa.table({"l": rows}), tmp_path / "t")
    flow = gs.Flow.from_table(tmp_path / "t", rows=2)
    parts = flow.map_gpu(lambda t: t.ragged("l"), devices=[device])
    assert [(values.tolist(), offsets.tolist()) for values, offsets in parts] == [
        ([1, 2, 3], [0, 2, 3]),
        ([4], [0, 1, 1]),
        ([5, 6], [0, 1, 2]),
    ]


def test_nat_of_the_host_is_no_number_on_a_gpu(tmp_path, cupy):
    pq.write_table(table := pa.table({"at": [NOON, None]}), tmp_path / "t")
    flow = gs.Flow.from_table((gs.Store(tmp_path, device="cpu"), "t"))
    assert pa.table(flow.map_gpu(lambda t: t, devices=["cuda"])) == table
    with pytest.raises(gs.FlowError, match="nulls="):
        flow.map_gpu(lambda t: t["at"] + 1, devices=["cuda"]).collect()
    with pytest.raises(gs.FlowError, match="nulls="):
        flow.map(lambda t: t["at"][::-1]).map_gpu(lambda at: at + 1, devices=["cuda"]).collect()
