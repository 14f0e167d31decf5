"""Whatever pyarrow, pandas, Polars and DuckDB write, a table equals pyarrow's full scan of it."""

import random
import shutil
from urllib.parse import quote

import numpy as np
import pytest

import gds_store as gs
from tests.campaign import tables
from tests.campaign.tables import assert_arrays, assert_arrow, ds, flat, pa, pc

pytestmark = pytest.mark.filterwarnings("ignore")

KEYS = [[1, 2, -3], [2**40, 5], ["007", "7", "00501"], ["a b/c", "é", None], ["2024-01-02", None]]


def write(rng, writer, folder):
    """The full scan of a new table in the folder; None if the writer or pyarrow cannot do it."""
    table, keys = tables.draw_table(rng), rng.choice([None, None, *KEYS])
    parts, count, state = {}, len(keys or [0] * rng.randint(1, 2)), rng.random()
    size = -(-len(table) // count)
    for number in range(count):
        path = folder / f"{number}.table"
        if keys:
            text = "__HIVE_DEFAULT_PARTITION__" if keys[number] is None else str(keys[number])
            path = folder / f"key={quote(text, safe='')}" / path.name
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            rows = table.take(np.arange(len(table))[number * size :][:size])
            tables.WRITERS[writer](random.Random(state), rows, path)
            part = tables.read_whole(path)
            part.validate(full=True)
        except BaseException as error:  # Polars' panics are no `Exception`.
            if isinstance(error, KeyboardInterrupt | pytest.skip.Exception):
                raise
            return None
        if keys:
            kind = pa.int32() if keys is KEYS[0] else pa.array(keys).type
            part = part.append_column("key", pa.array([keys[number]] * len(part), kind))
        parts[str(path)] = part
    try:
        return pa.concat_tables([parts[p] for p in sorted(parts)], promote_options="permissive")
    except pa.ArrowException:  # pandas gave each part types of its own.
        return None


def draw_filter(rng, table, depth=0):
    if depth < 2 and rng.random() < 0.4:
        left, right = (draw_filter(rng, table, depth + 1) for _ in range(2))
        return rng.choice([left & right, left | right, ~left, left.is_null()])
    name = rng.choice(table.column_names)
    field, column = ds.field(name), table[name]
    if pa.types.is_struct(column.type):
        field, column = ds.field(name, column.type.field(0).name), column.flatten()[0]
    choices = [field.is_null(), field.is_valid(), field.is_null(nan_is_null=True)]
    if len(column) and not column.type.num_fields:
        values = pa.chunked_array(column.slice(rng.randrange(len(column)), 2)).combine_chunks()
        values = values.dictionary_decode() if pa.types.is_dictionary(values.type) else values
        value = values[0]
        choices += [field == value, field != value, field < value, field >= value]
        choices += [field.isin(values), ~field.isin(values)] * 2
    return rng.choice(choices)


def draw_query(rng, table):
    """Options for reading, and the rows and columns that they mean."""
    options = {"nulls": rng.choice([None, 0, 1])}
    if rng.random() < 0.6:
        try:
            rule = draw_filter(rng, table)
            passes = ds.dataset(table).to_table({"passes": rule}, use_threads=False)["passes"]
            table, options["filter"] = table.filter(passes), rule
        except pa.ArrowException:  # pyarrow has no such function for the type.
            pass
    if rng.random() < 0.4:
        options["columns"] = rng.sample(table.column_names, rng.randint(1, table.num_columns))
        table = table.select(options["columns"])
    return options, flat(table)


def with_our_units(expected, found):
    """INT96 times are nanoseconds to pyarrow. The cast is safe, so it loses none."""
    for number, field in enumerate(expected.schema):
        kind = found.types[field.name]
        if "timestamp[ns" in str(field.type) and "timestamp[us" in str(kind):
            expected = expected.set_column(number, field.name, expected[number].cast(kind))
    return expected


def handed_on(table):
    """The columns that can be indexed, under new names."""
    result = {}
    for name in table:
        try:
            result[f"{name}'"] = table[name]
        except (TypeError, ValueError):
            continue
    return result


def check_floats(flow, expected):
    """Arithmetic keeps nulls and NaNs apart."""
    for field in expected.schema:
        if field.type in (pa.float32(), pa.float64()):
            name = field.name
            doubled = pc.multiply(expected[name], pa.scalar(2, field.type))
            for step in (flow.map, flow.map_gpu):
                found = pa.table(step(lambda t, name=name: {"x": t[name] * 2}))
                assert_arrow(found, pa.table({"x": doubled}))


def check_flows(rng, where, options, expected, table):
    rows = rng.choice([3, 8, 1000]) if len(expected) < 100 else 128
    flow = gs.Flow.from_table(where, rows=rows, **options)
    is_numpy, step = where[0].settings.device == "cpu", rng.randint(1, 2)
    starts = range(0, len(expected), rows)[step - 1 :: step]
    for part, start in zip(flow.shard(step - 1, step), starts, strict=True):
        assert_arrays(part, expected.slice(start, rows), options["nulls"], is_numpy)
    assert_arrow(pa.table(flow), expected)
    if not len(expected) or not table.nbytes:
        return
    assert_arrow(pa.table(flow.map(lambda t: t)), expected)
    if options["nulls"] is None:
        check_floats(flow, expected)
    whole = gs.Flow.from_table(where, rows=1000, **options)
    if names := [name[:-1] for name in handed_on(table)]:
        renamed = expected.select(names).rename_columns([f"{name}'" for name in names])
        assert_arrow(pa.table(whole.map(handed_on).map(dict, workers=2)), renamed)
    if "n" in table:
        assert_arrow(pa.table(flow.map_gpu(lambda t: t)), expected)
        kept = pa.table(whole.map_gpu(handed_on))
        assert_arrow(kept, renamed.select(kept.column_names))
        sums = flow.map_gpu(lambda t: {"n": t["n"] + 1})
        assert pa.table(sums)["n"].to_pylist() == pc.add(expected["n"], 1).to_pylist()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("writer", tables.WRITERS)
def test_tables_equal_a_full_scan(tmp_path, request, seed, long, tally, writer, device):
    if device == "cuda":
        request.getfixturevalue("cupy")
    wanted, done = (100 if long else 5) // (1 if device == "cpu" else 3), 0
    for number in range(20 * wanted):
        if done == wanted:
            break
        rng = random.Random(f"{seed} {writer} {device} {number}")
        shutil.rmtree(folder := tmp_path / "table", ignore_errors=True)
        if (scan := write(rng, writer, folder)) is None:
            continue
        options, expected = draw_query(rng, scan)
        print(f"table {number}: {options}\n{scan.schema.to_string(show_schema_metadata=False)}")
        where = gs.Store(folder, device=device), ""
        try:
            table = gs.read_table(where, **options)
        except gs.Unsupported as error:
            if "do not fit in microseconds" not in str(error):
                raise
            continue  # As the manual says: the first INT96 times had no nanoseconds, and later do.
        expected = with_our_units(expected, table)
        assert list(table) == expected.column_names
        assert_arrays(table, expected, options["nulls"], device == "cpu")
        assert_arrow(pa.table(table), expected)
        chosen = [rng.randrange(len(expected)) for _ in range(min(len(expected), 4))]
        picks = [expected.slice(row, 1) for row in chosen]
        assert_arrow(pa.table(table.take(chosen)), pa.concat_tables([expected[:0], *picks]))
        check_flows(rng, where, options, expected, table)
        done += 1
    tally("tables", done)
    assert done == wanted, "the writer refuses nearly all"


def test_statistics_never_drop_a_row(tmp_path, seed, long, tally):
    """Small groups of few values, under many filters."""
    kinds = [*tables.NUMBERS, *tables.TIMES, *tables.DECIMALS, *tables.TEXTS, *[pa.float32()] * 9]
    for number in range(1000 if long else 20):
        rng = random.Random(f"{seed} {number}")
        columns = {}
        for name in "ab":
            draw = tables.drawer(rng, kind := rng.choice(kinds))
            columns[name] = pa.array(sorted((draw() for _ in range(16)), key=repr), kind)
        writer = rng.choice(["pyarrow", "pyarrow", "polars"])
        path, table = tmp_path / "t", pa.table({"n": range(16), **columns})
        if writer == "polars":
            tables.optional("polars").from_arrow(table).write_parquet(path, row_group_size=2)
        else:
            tables.pq.write_table(table, path, rng.choice([1, 2, 3]))
        scan = tables.read_whole(path)
        for _ in range(8):
            try:
                rule = draw_filter(rng, scan.drop_columns("n"))
                passes = ds.dataset(scan).to_table({"passes": rule}, use_threads=False)["passes"]
            except pa.ArrowException:
                continue
            found = gs.read_table(path, columns=["n"], filter=rule, device="cpu")["n"].tolist()
            assert found == scan["n"].filter(passes).to_pylist(), (number, writer, rule, scan)
            tally("filters")
