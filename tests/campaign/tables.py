"""Random tables, their files from four writers, and what the manual says of their columns."""

import decimal
import math
from contextlib import suppress

import numpy as np
import pytest

from tests.formats.samples import to_numpy
from tests.support import optional

pa, pc = optional("pyarrow"), optional("pyarrow.compute")
pq, ds = optional("pyarrow.parquet"), optional("pyarrow.dataset")
types = pa.types

NAT = -(2**63)
LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
TEXTS = [pa.string(), pa.large_string(), pa.binary(), pa.large_binary(), pa.binary(2)]
VIEWS = [pa.string_view(), pa.binary_view()]
NUMBERS = [pa.type_for_alias(f"{sign}{size}") for sign in "iu" for size in (1, 2, 4, 8)]
NUMBERS += [pa.float32(), *[pa.float64()] * 3, pa.bool_()]
ZONES = None, "UTC", "Asia/Tokyo"
TIMES = [pa.timestamp(unit, zone) for unit in ("s", "ms", "us", "ns") for zone in ZONES]
TIMES += [pa.date32(), pa.date64(), pa.time32("s"), pa.time64("us"), pa.duration("ms")]
TIMES += [pa.time32("ms"), pa.time64("ns"), pa.duration("s"), pa.duration("ns")]
DECIMALS = [pa.decimal128(*shape) for shape in [(15, 2), (5, 0), (38, 18), (20, 0), (30, 25)]]
RARE = [pa.null(), pa.float16(), pa.decimal256(50, 3), pa.map_(pa.string(), pa.int8()), *VIEWS]
RARE += [pa.uuid(), pa.month_day_nano_interval(), pa.decimal128(4, -2)]
RARE += [pa.decimal32(7, 2), pa.decimal64(18, 4)] if hasattr(pa, "decimal32") else []
WORDS = ["", "a", "Oslo", "Zürich", "007", "a b/c=d", "x" * 40, "\0"]


def draw_type(rng, depth=0):
    chance = rng.random()
    if depth < 2 and chance < 0.2:
        item, width = draw_type(rng, depth + 1), rng.randint(1, 3)
        kinds = [pa.list_(item), pa.large_list(item), pa.list_(item, width)]
        return rng.choice([*kinds, *kinds, pa.list_view(item)])
    if depth < 2 and chance < 0.27:
        return pa.struct({name: draw_type(rng, depth + 1) for name in "ab"[: rng.randint(1, 2)]})
    kind = rng.choice(rng.choice([NUMBERS] * 3 + [TEXTS, TEXTS, TIMES, TIMES, DECIMALS, RARE]))
    if depth and kind == pa.uuid():  # `pa.array` cannot nest it.
        return pa.dictionary(pa.int8(), pa.string())
    return kind


def drawer(rng, kind):
    """A function that draws values of the type. Whether they repeat or are null is drawn once."""
    share, draw = rng.choice([0, 0, 0, 0.3, 0.3, 1]), _drawer(rng, kind)
    if rng.random() < 0.6:
        few = [draw() for _ in range(3)]
        draw = lambda: rng.choice(few)  # noqa: E731
    return lambda: None if rng.random() < share else draw()


def _drawer(rng, kind):
    if types.is_map(kind):
        return lambda: [("k", 1)][: rng.randrange(2)]
    if isinstance(kind, LISTS):
        width = getattr(kind, "list_size", rng.choice([None, None, 0, 2]))
        item = drawer(rng, kind.value_type)
        return lambda: [item() for _ in range(rng.randrange(4) if width is None else width)]
    if types.is_struct(kind):
        members = {field.name: drawer(rng, field.type) for field in kind}
        return lambda: {name: draw() for name, draw in members.items()}
    if types.is_dictionary(kind):
        return lambda: rng.choice(WORDS)
    if types.is_interval(kind):
        return lambda: pa.MonthDayNano([rng.randrange(9), 2, 3000])
    if types.is_fixed_size_binary(kind) or kind == pa.uuid():
        return lambda: rng.randbytes(getattr(kind, "storage_type", kind).byte_width)
    if kind in TEXTS + VIEWS:
        return lambda: rng.choice([*WORDS, f"{rng.getrandbits(60):x}"])
    if types.is_floating(kind):
        number, special = kind.to_pandas_dtype(), [0.0, 0.0, -0.0, 1.0, math.nan, math.inf]
        return lambda: number(rng.choice([*special, rng.uniform(-9, 9)]))
    if types.is_integer(kind):
        limits = np.iinfo(kind.to_pandas_dtype())
        return lambda: rng.choice([0, 1, 7, limits.min, limits.max])
    if types.is_decimal(kind):
        digits = rng.choice([3, min(15, kind.precision), kind.precision])
        zeros = rng.choice([0, kind.precision - digits])
        limit, exponent = 10**digits - 1, zeros - kind.scale
        return lambda: decimal.Decimal(f"{rng.randint(-limit, limit)}e{exponent}")
    if types.is_temporal(kind):
        step = 86_400_000 if types.is_date64(kind) else 1
        return lambda: step * rng.randrange(0 if types.is_time(kind) else -9999, 80_000)
    return lambda: None if types.is_null(kind) else rng.random() < 0.5


def draw_table(rng):
    """Its column "n" numbers the rows."""
    rows = rng.choice([0, 1, 5, 12, 30, 30, 300])
    columns = {"n": pa.array(range(rows), pa.int64())}
    for name in rng.sample(["a", "b c", "é", "x.y", "Field", "s"], rng.randint(1, 4)):
        draw = drawer(rng, kind := draw_type(rng))
        values = [draw() for _ in range(rows)]
        if rng.random() < 0.4:  # Runs of one value make the statistics bite.
            values.sort(key=repr)
        columns[name] = array = pa.array(values, kind)
        if kind in [*TEXTS[:3], pa.int32(), pa.float64(), pa.date32()] and rng.random() < 0.4:
            columns[name] = array.dictionary_encode(rng.choice(["mask", "encode"]))
        elif kind in [pa.string(), pa.int64(), pa.float32()] and rng.random() < 0.1:
            columns[name] = pc.run_end_encode(array)
    return pa.table(columns)


def _by_pyarrow(rng, table, path):
    options = {
        "row_group_size": rng.choice([2, 4, 7, 1000]),
        "compression": rng.choice(["none", "snappy", "zstd", "gzip", "lz4", "brotli"]),
        "data_page_version": rng.choice(["1.0", "2.0"]),
        "use_dictionary": rng.random() < 0.6,
        "dictionary_pagesize_limit": rng.choice([8, None]),
        "write_statistics": rng.random() < 0.9,
        "write_page_checksum": rng.random() < 0.3,
        "store_decimal_as_integer": rng.random() < 0.3,
        "use_compliant_nested_type": rng.random() < 0.8,
        "store_schema": rng.random() < 0.8,
        "use_deprecated_int96_timestamps": rng.random() < 0.1,
    }
    if not options["use_dictionary"]:
        deltas = ["DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"]
        encodings = dict.fromkeys(TEXTS[:4], rng.choice(deltas))
        encodings |= {pa.int64(): "DELTA_BINARY_PACKED", pa.float64(): "BYTE_STREAM_SPLIT"}
        options["column_encoding"] = {
            field.name: encodings[field.type] for field in table.schema if field.type in encodings
        }
    pq.write_table(table, path, **options)


def _as_arrow(rng, table, path):
    options = pa.ipc.IpcWriteOptions(
        compression=rng.choice([None, None, None, "lz4", "zstd"]),
        use_legacy_format=rng.random() < 0.15,
    )
    new = rng.choice([pa.ipc.new_file, pa.ipc.new_file, pa.ipc.new_stream])
    with new(str(path), table.schema, options=options) as writer:
        writer.write_table(table, rng.choice([2, 7, 1000]))


def _by_pandas(rng, table, path):
    frame = table.to_pandas(types_mapper=rng.choice([None, optional("pandas").ArrowDtype]))
    rng.choice([frame.to_parquet, frame.to_feather])(path)


def _by_polars(rng, table, path):
    frame = optional("polars").from_arrow(table)
    if rng.random() < 0.5:
        return frame.write_parquet(path, row_group_size=rng.choice([3, 1000]))
    return rng.choice([frame.write_ipc, frame.write_ipc_stream])(path)


def _by_duckdb(rng, table, path):
    with optional("duckdb").connect(config={"autoinstall_known_extensions": False}) as engine:
        engine.register("given", table)
        version = rng.choice(["v1", "v2"])
        engine.sql(f"copy given to '{path}' (format parquet, parquet_version {version})")


WRITERS = {
    "pyarrow": _by_pyarrow,
    "arrow": _as_arrow,
    "pandas": _by_pandas,
    "polars": _by_polars,
    "duckdb": _by_duckdb,
}


def read_whole(path):
    """pyarrow's reading of one file."""
    head = path.read_bytes()[:4]
    if head == b"PAR1":
        return pq.ParquetFile(path).read()
    return (pa.ipc.open_file if head == b"ARRO" else pa.ipc.open_stream)(str(path)).read_all()


def flat(table):
    """A struct's fields as columns."""
    while any(types.is_struct(field.type) and field.type.num_fields for field in table.schema):
        table = table.flatten()
    return table


def python(array):
    """Its values in a form that compares exactly. A time is a count, and a float its repr."""
    if isinstance(array, pa.ChunkedArray):
        return [value for chunk in array.chunks for value in python(chunk)]
    kind = array.type
    if isinstance(array, pa.ExtensionArray):
        return python(array.storage)
    if types.is_dictionary(kind):
        words = python(array.dictionary)
        return [None if code is None else words[code] for code in array.indices.to_pylist()]
    if types.is_run_end_encoded(kind):
        return python(pc.run_end_decode(array))
    if isinstance(kind, LISTS) or types.is_map(kind):
        return [python(row.values) if row.is_valid else None for row in array]
    if types.is_struct(kind):
        return [*zip(array.is_valid().to_pylist(), *map(python, array.flatten()), strict=True)]
    if types.is_temporal(kind) and not types.is_interval(kind):
        return array.view(f"int{kind.bit_width}").to_pylist()
    values = array.to_pylist()
    return (
        [v if v is None else repr(float(v)) for v in values] if types.is_floating(kind) else values
    )


def _inner(kind):
    """The type of its values, and its lists' types from the outside in."""
    if types.is_dictionary(kind) or types.is_run_end_encoded(kind):
        return _inner(kind.value_type)
    if isinstance(kind, LISTS) and not types.is_map(kind):
        leaf, lists = _inner(kind.value_type)
        return leaf, [kind, *lists]
    return kind, []


def has_form(kind):
    leaf, _ = _inner(kind)
    tests = (types.is_integer, types.is_floating, types.is_boolean, types.is_decimal, types.is_null)
    is_time = types.is_temporal(leaf) and not types.is_interval(leaf)
    return is_time or _is_text(leaf) or any(test(leaf) for test in tests)


def _is_text(kind):
    return types.is_fixed_size_binary(kind) or any(kind == text for text in TEXTS + VIEWS)


def _leaves(values):
    for value in values:
        yield from _leaves(value) if isinstance(value, list) else [value]


def _expected(values, leaf, lists, nulls, is_numpy):
    """The items of the array in C order and its shape, or the word that its error must have."""
    shape = [len(values)]
    for kind in lists:
        widths = {len(row) for row in values if row is not None}
        if len(widths) > 1:
            return "ragged"
        shape.append(width := getattr(kind, "list_size", max(widths, default=0)))
        if not width and None in values:
            return "nulls"
        values = [item for row in values for item in ([None] * width if row is None else row)]
    is_float = types.is_floating(leaf) or types.is_decimal(leaf)
    null = nulls
    if _is_text(leaf):
        return values, shape
    if nulls is None and None in values:
        if not (is_float or (is_numpy and types.is_temporal(leaf))):
            return "nulls"
        null = math.nan if is_float else NAT
    values = [null if value is None else value for value in values]
    return [repr(float(v)) for v in values] if is_float else values, shape


def _assert_array(table, name, take, expected):
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=expected):
            take()
        return
    array, (values, shape) = to_numpy(take()), expected
    assert list(array.shape) == shape, name
    found = (array.view("i8") if array.dtype.kind in "mM" else array).reshape(-1)
    if name in table.categories:
        assert found.dtype == np.int32
        assert len(set(table.categories[name])) == len(table.categories[name]), name
        words = table.categories[name][found]
        assert [getattr(word, "bytes", word) for word in words] == values, name
    else:
        is_repr = bool(values) and isinstance(values[0], str)
        assert [repr(float(v)) if is_repr else v for v in found.tolist()] == values, name


def _loses_a_digit(values):
    numbers = [value for value in _leaves(values) if isinstance(value, decimal.Decimal)]
    return any(decimal.Decimal(repr(float(number))) != number for number in numbers)


def _is_list(kind):
    return isinstance(kind, LISTS) and not types.is_map(kind)


def _assert_items(table, name, column, nulls, is_numpy):
    """`ragged` gives a table, of structs' fields or of uneven lists."""
    items, offsets = table.ragged(name)
    assert np.diff(to_numpy(offsets)).tolist() == [len(row or ()) for row in python(column)], name
    chunks = [chunk.flatten() for chunk in column.chunks]
    expected = flat(pa.table({name: pa.chunked_array(chunks, column.type.value_type)}))
    assert_arrays(items, expected, nulls, is_numpy)
    assert_arrow(pa.table(items), expected)


def assert_arrays(table, expected, nulls=None, is_numpy=True):
    """Each column's array, mask and `ragged` are what the manual says of pyarrow's values."""
    for name, column in zip(expected.column_names, expected.columns, strict=True):
        kind = getattr(column.type, "storage_type", column.type)
        is_foreign = isinstance(column.type, pa.BaseExtensionType) and not _is_text(kind)
        if expected.column_names.count(name) > 1 or is_foreign or not has_form(kind):
            with pytest.raises(TypeError, match=r"no array form|several columns"):
                table[name]
            if _is_list(column.type) and expected.column_names.count(name) == 1:
                _assert_items(table, name, column, nulls, is_numpy)
            continue
        values, (leaf, lists) = python(column), _inner(kind)
        if _loses_a_digit(values):
            with pytest.raises(TypeError, match="lose a digit"):
                table[name]
            continue
        mask = to_numpy(table.valid[name]).tolist() if name in table.valid else None
        assert mask == ([v is not None for v in values] if None in values else None), name
        wanted = _expected(values, leaf, lists, nulls, is_numpy)
        _assert_array(table, name, lambda name=name: table[name], wanted)
        if lists:
            items = [item for row in values for item in row or ()]
            wanted = _expected(items, leaf, lists[1:], nulls, is_numpy)
            if not items and len(lists) > 1:
                continue  # No row tells the inner lists' length.
            if wanted == "ragged":
                _assert_items(table, name, column, nulls, is_numpy)
                continue
            _assert_array(table, name, lambda name=name: table.ragged(name)[0], wanted)
            with suppress(ValueError):
                lengths = np.diff(to_numpy(table.ragged(name)[1])).tolist()
                assert lengths == [len(row or ()) for row in values], name


def assert_arrow(found, expected):
    """The same values and types, but for encodings."""
    assert found.column_names == expected.column_names
    found.validate()
    for name, ours, theirs in zip(found.column_names, found.columns, expected.columns, strict=True):
        leaf, wanted = _inner(ours.type)[0], _inner(theirs.type)[0]
        # Files that a filter rules out are not opened, and only they may tell the type.
        is_untyped = leaf == pa.null() and not len(found)
        assert leaf == wanted or wanted in VIEWS or is_untyped, name
        assert python(ours) == python(theirs), name
