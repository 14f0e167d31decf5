"""`open_array` gives what xarray gives, for whatever netCDF4 and xarray can write."""

from random import Random

import numpy as np
import pytest

import gds_store as gs
from tests.campaign.selections import assert_reads
from tests.support import optional

optional("hdf5plugin")
netCDF4, xarray = optional("netCDF4"), optional("xarray")

pytestmark = pytest.mark.filterwarnings("ignore")  # xarray warns of each oddity that is drawn.

DTYPES = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8"]


def any_values(random, shape, dtype):
    """Few enough that the missing values are among them."""
    if dtype.kind == "f":
        pool = [0, 1, -2.5, 7, 0.1, -9999, 1e20, np.nan, np.inf]
    else:
        limits = np.iinfo(dtype)
        pool = [0, 1, 7, 100, limits.min, limits.max, limits.max - 1, -1 if limits.min else 2]
    return np.random.default_rng(random.getrandbits(32)).choice(np.array(pool, dtype), shape)


def any_attributes(random, dtype):
    def factor():
        kind = random.choice([np.float32, np.float32, np.float64, np.float64, np.int16])
        return kind(random.choice([1, 3] if kind is np.int16 else [0.01, 1, 273.15, -2.5]))

    other = np.dtype(random.choice(["f4", "f8", "i2", "i4"]))
    missing = [any_values(random, n, kind) for n in (1, 1, 2) for kind in (dtype, dtype, other)]
    chances = {
        "scale_factor": (0.4, factor()),
        "add_offset": (0.3, factor()),
        "missing_value": (0.3, random.choice([*missing, "-9999", ""])),
        "_Unsigned": (0.25, random.choice(["true", "true", "false", "True"])),
        "valid_range": (0.1, np.array([0, 5], dtype)),
        "units": (0.2, random.choice(["K", "days since 2000-01-01", "seconds"])),
    }
    return {name: value for name, (chance, value) in chances.items() if random.random() < chance}


def write_by_netcdf4(random, path):
    """Returns the variables' groups and names."""
    is_classic, found = random.random() < 0.15, []
    with netCDF4.Dataset(path, "w", format="NETCDF4_CLASSIC" if is_classic else "NETCDF4") as file:
        group, lengths = file, {}
        for depth in range(1 if is_classic else random.randint(1, 3)):
            group = group.createGroup(f"g{depth}") if depth else file
            for name in random.sample("txyz", random.randint(0 if depth else 1, 3)):
                is_unlimited = random.random() < 0.4 and not (is_classic and lengths)
                lengths[name] = None if is_unlimited else random.randint(1, 6)
                group.createDimension(name, lengths[name])
            for name in random.sample("abctx", random.randint(1, 3)):
                dimensions = random.choices(list(lengths), k=random.randint(0, 3))
                if is_classic:  # Its one unlimited dimension must come first.
                    dimensions = [each for each in lengths if each in dimensions]
                dtype = np.dtype(random.choice(DTYPES[:6:2] + DTYPES[8:] if is_classic else DTYPES))
                add_variable(random, group, name, dtype, dimensions, lengths)
                found.append((group.path, name))
    return found


def add_variable(random, group, name, dtype, dimensions, lengths):
    options = {"fill_value": random.choice([None, False, *any_values(random, 2, dtype)])}
    if dimensions and random.random() < 0.6:
        options |= {
            "chunksizes": [random.randint(1, lengths[each] or 4) for each in dimensions],
            "compression": random.choice([None, None, "zlib", "zlib", "zstd", "bzip2"]),
            "shuffle": random.random() < 0.5,
            "fletcher32": random.random() < 0.1,
        }
    is_big = random.random() < 0.1 and group.data_model == "NETCDF4"
    stored, endian = (dtype.newbyteorder(">"), "big") if is_big else (dtype, "native")
    variable = group.createVariable(name, stored, dimensions, endian=endian, **options)
    variable.set_auto_maskandscale(False)
    shape = tuple(lengths[each] or random.randint(1, 6) for each in dimensions)
    # Without filling, netCDF4 gives stale memory for whatever was not written.
    if (is_whole := options["fill_value"] is False) or random.random() < 0.9:
        starts = [0 if is_whole else random.choice([0, 0, 0, random.randrange(n)]) for n in shape]
        box = (*map(slice, starts, shape),)
        variable[box or ...] = any_values(random, shape, dtype)[*box, ...]
    variable.setncatts(any_attributes(random, dtype))


def write_classic(random, path):
    """CDF-1, 2 or 5, with any number of record variables, whose records may need padding."""
    form = random.choice(["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA"])
    dtypes = DTYPES if form.endswith("DATA") else DTYPES[:6:2] + DTYPES[8:]
    lengths = {"t": random.randint(0, 5), **{name: random.randint(1, 6) for name in "yxé"}}
    names = random.sample(["a", "b", "long_name", "t", "x", "é"], random.randint(1, 5))
    with netCDF4.Dataset(path, "w", format=form) as file:
        if random.random() < 0.2:
            file.set_fill_off()
        file.history = "h" * random.choice([1, 2, 3, 4, 5000, 70_000])
        for name, length in lengths.items():
            file.createDimension(name, None if name == "t" else length)
        for name in names:
            dimensions = ["t"] * random.randint(0, 1) + random.choices(
                "yxé", k=random.randint(0, 2)
            )
            shape, dtype = [*map(lengths.get, dimensions)], np.dtype(random.choice([*dtypes, "S1"]))
            if dtype == "S1":
                file.createVariable(name, dtype, dimensions)[...] = np.full(
                    shape, name[:1].encode()[:1]
                )
                continue
            fill = random.choice([None, *any_values(random, 1, dtype)])
            variable = file.createVariable(name, dtype, dimensions, fill_value=fill)
            variable.set_auto_maskandscale(False)
            if all(shape) and random.random() < 0.9:
                variable[...] = any_values(random, shape, dtype)
            # Each attribute that makes the header grow moves the variables.
            variable.setncatts(any_attributes(random, dtype))
        if random.random() < 0.3:
            file.delncattr("history")  # This leaves room after the header.
    return [("", name) for name in names]


def write_by_scipy(random, path):
    """Another writer of CDF-1 and 2, which orders the variables by their shapes."""
    dtypes = random.choices(DTYPES[:6:2] + DTYPES[8:], k=random.randint(1, 3))
    shape = random.randint(1, 4), random.randint(1, 5)
    variables = {
        name: (("t", "x"), any_values(random, shape, np.dtype(dtype)))
        for name, dtype in zip("abc", dtypes, strict=False)
    }
    form, unlimited = (
        random.choice(["NETCDF3_CLASSIC", "NETCDF3_64BIT"]),
        random.choice([[], ["t"]]),
    )
    xarray.Dataset(variables).to_netcdf(path, engine="scipy", format=form, unlimited_dims=unlimited)
    return [("", name) for name in variables]


def write_by_xarray(random, path):
    shape = tuple(random.randint(1, 6) for _ in range(random.randint(0, 3)))
    values, encoding = any_values(random, shape, np.dtype("f8")).clip(0, 100), {}
    if random.random() < 0.2:
        values = values > 1
    elif random.random() < 0.7:
        encoding = {"dtype": random.choice(DTYPES), "_FillValue": 120, "zlib": bool(shape)}
        encoding |= random.choice([{}, {"scale_factor": 1.5, "add_offset": np.float32(-1)}])
    dimensions = ("t", "y", "x")[: len(shape)]
    xarray.Dataset({"a": (dimensions, values)}).to_netcdf(
        path,
        engine="netcdf4",
        encoding={"a": encoding},
        unlimited_dims=dimensions[: random.randint(0, 1)],
    )
    return [("/", "a")]


def by_xarray(path, group, name, mask_and_scale):
    """The one variable, so that xarray's objections to the others do not matter."""
    store = xarray.backends.NetCDF4DataStore.open(path, group=group or None)
    try:
        variable = store.open_store_variable(name, store.ds.variables[name])
        if any(each.isunlimited() for each in store.ds.variables[name].get_dims()[1:]):
            # Asked for several lines of a variable that is short on a later axis, NetCDF moves
            # all that was written to the front of the result. One line comes out right.
            lines = [variable[at].values for at in np.ndindex(variable.shape[:-1])]
            variable = variable.copy(data=np.array(lines, variable.dtype).reshape(variable.shape))
        if mask_and_scale:
            # With _Unsigned, xarray would swap the bytes of a big-endian variable's fill value.
            variable = variable.copy(data=variable.values.astype(variable.dtype.newbyteorder("=")))
            dataset = xarray.Dataset({"variable": variable})
            variable = xarray.decode_cf(dataset, decode_times=False, concat_characters=False)
            variable = variable["variable"]
        return np.asarray(variable.values)
    finally:
        store.close()


WRITERS = {
    "NetCDF-4": [write_by_netcdf4] * 4 + [write_by_xarray],
    "classic": [write_classic] * 4 + [write_by_scipy],
}


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_any_variable_has_the_values_of_xarray(request, tmp_path, device, kind, seed, long, tally):
    if kind == "classic":
        optional("scipy")
        if device == "cuda" and not long:
            pytest.skip("it compiles many kernels, so it needs --long")
    if device == "cuda":
        request.getfixturevalue("cupy")
    count, compared = {"cpu": (40, 600), "cuda": (3, 40)}[device][long], 0
    count //= 2 if kind == "classic" else 1
    for number in range(count):
        random, path = Random(f"{seed} {device} {number}"), tmp_path / f"{number}.nc"
        try:
            variables = random.choice(WRITERS[kind])(random, path)
        except RuntimeError:
            tally("NetCDF files that netCDF4 cannot write")
            continue
        for group, name in variables:
            for decodes in (True, False):
                try:
                    expected = by_xarray(path, group, name, decodes)
                except (ValueError, TypeError, OverflowError):
                    tally("NetCDF variables that xarray cannot decode")
                    continue
                if device == "cuda" and expected.dtype.kind == "S":
                    continue
                options = {
                    "name": f"{group}/{name}" if group else name,
                    "mask_and_scale": decodes,
                    "device": device,
                }
                try:
                    assert_reads(random, gs.open_array(path, **options), expected)
                except BaseException as error:
                    error.add_note(f"in {path}, with {options}")
                    raise
                tally(f"{kind} variables equal to xarray's with mask_and_scale={decodes}")
                compared += 1
        path.unlink()
    assert compared >= count
