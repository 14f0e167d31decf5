"""Random datasets, written by xarray in each format, and random ways to open and index them."""

import numpy as np
import pandas as pd
import xarray

from tests.campaign.test_netcdf_values import DTYPES, any_values

CLASSIC = "NETCDF3_CLASSIC", "NETCDF3_64BIT", "NETCDF3_64BIT_DATA"
ENGINES = {"NETCDF4": "netcdf4", "NETCDF4_CLASSIC": "netcdf4", "h5netcdf": "h5netcdf"}
ENGINES |= dict.fromkeys(CLASSIC, "netcdf4") | {"zarr 2": "zarr", "zarr 3": "zarr"}


def any_dataset(random, kind, suffix=""):
    sizes = {f"{name}{suffix}": random.randint(1, 6) for name in ("time", "y", "x")}
    time, y, x = sizes
    calendar = random.choice(["standard", "standard", "noleap"])
    times = xarray.date_range("2000-01-01", periods=sizes[time], freq="6h", calendar=calendar)
    coords = {
        time: times,
        y: np.linspace(-90, 90, sizes[y]),
        x: [f"é{n}" for n in range(sizes[x])],
        "height": ((), 2.0, {"units": "m"}),
        "area": ((y, x), np.ones((sizes[y], sizes[x]), "f4")),
    }
    coords = {name: value for name, value in coords.items() if random.random() < 0.6}
    variables = {
        name: any_variable(random, kind, sizes)
        for name in random.sample("abcd", random.randint(1, 3))
    }
    if "height" in coords and random.random() < 0.5:
        next(iter(variables.values())).attrs["grid_mapping"] = "height"
    return xarray.Dataset(variables, coords, {"title": "é", "levels": [1, 2], "step": 0.5})


def any_variable(random, kind, sizes):
    dims = [name for name in sizes if random.random() < 0.7]
    shape, attrs, encoding = [sizes[name] for name in dims], {"long_name": "a thing"}, {}
    dtypes = DTYPES[:6:2] + DTYPES[8:] if "CLASSIC" in kind or kind == "NETCDF3_64BIT" else DTYPES
    dtype = np.dtype(random.choice(dtypes))
    small = any_values(random, shape, np.dtype("f8")).clip(0, 100)
    match random.choice(["plain", "plain", "packed", "packed", "flagged", "other"]):
        case "plain":
            values = any_values(random, shape, dtype)
        case "packed":
            values = small.astype(random.choice(["f4", "f8"]))
            factor = random.choice([float, np.float32, np.float64])
            encoding = {"dtype": dtype, random.choice(["_FillValue", "missing_value"]): 120}
            for name, value in {"scale_factor": 1.3, "add_offset": -1.1}.items():
                if random.random() < 0.6:
                    encoding[name] = factor(value)
        case "flagged":
            values = any_values(random, shape, dtype)
            chances = {"_Unsigned": "true", "missing_value": 7, "scale_factor": 0.1}
            chances["units"] = random.choice(["K", "seconds"])
            attrs |= {name: value for name, value in chances.items() if random.random() < 0.5}
        case _:
            counts = np.nan_to_num(small).astype(int)
            durations = pd.to_timedelta(small.round().ravel(), "h").to_numpy().reshape(shape)
            words = counts.astype("U3")
            others = [counts > 1, words, words.astype("S3"), words.astype(object), durations]
            others += [np.datetime64("2001", "ns") + durations]
            values = random.choice(others + [small * 1j] * (ENGINES[kind] != "netcdf4"))
    if dims and values.dtype.kind in "iuf" and random.random() < 0.7:
        encoding |= any_layout(random, kind, shape)
    return xarray.Variable(dims, values, attrs, encoding)


def any_layout(random, kind, shape):
    chunks = tuple(random.randint(1, length) for length in shape)
    if kind in CLASSIC:
        return {}
    if not kind.startswith("zarr"):
        flags = {name: random.random() < 0.5 for name in ("zlib", "shuffle", "fletcher32")}
        return {"chunksizes": chunks, **flags}
    layout = {"chunks": chunks} | random.choice([{}, {}, {"compressors": None}])
    if kind == "zarr 3" and random.random() < 0.3:
        layout["shards"] = tuple(2 * length for length in chunks)
    return layout


def write(dataset, path, kind, **options):
    """A dataset or a tree."""
    if kind.startswith("zarr"):
        dataset.to_zarr(path, zarr_format=int(kind[-1]), **options)
    else:
        form = "NETCDF4" if kind == "h5netcdf" else kind
        dataset.to_netcdf(path, format=form, engine=ENGINES[kind], **options)


def any_options(random):
    coder = xarray.coders.CFDatetimeCoder
    chances = {
        "mask_and_scale": random.choice([False, {"a": False}]),
        "decode_times": random.choice([False, coder(use_cftime=True), coder(time_unit="s")]),
        "decode_timedelta": random.random() < 0.5,
        "concat_characters": False,
        "decode_coords": random.choice([False, "all"]),
        "drop_variables": random.choice(["a", ["b", "y"]]),
        "decode_cf": False,
        "create_default_indexes": False,
        "cache": False,
    }
    return {name: value for name, value in chances.items() if random.random() < 0.12}


def any_selection(random, sizes):
    """For `isel`: basic, outer and vectorized indexers."""
    selection, points = {}, {"p": random.randint(1, 3), "q": 2}
    for name, length in sizes.items():

        def places(shape, length=length):
            return np.random.default_rng(random.getrandbits(32)).integers(-length, length, shape)

        dims = random.choice(["p", "p", "q", "pq"])
        choices = [
            slice(None),
            slice(random.randrange(length), None, random.choice([1, 2, -1])),
            int(places(())),
            places(random.randint(1, 4)),
            xarray.Variable(tuple(dims), places([points[dim] for dim in dims])),
        ]
        selection[name] = random.choice(choices)
    return selection
