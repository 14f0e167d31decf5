"""The engine "gds" gives what xarray's own engines give, for whatever xarray can write."""

import pickle
from random import Random

import numpy as np
import pytest

import gds_store as gs
from tests.support import optional

for name in ("h5netcdf", "netCDF4", "zarr", "dask"):
    optional(name)
xarray = optional("xarray")

from tests.campaign import datasets  # noqa: E402
from tests.campaign.datasets import CLASSIC, ENGINES  # noqa: E402
from tests.campaign.test_netcdf_values import by_xarray, write_by_netcdf4, write_classic  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")  # xarray warns of each oddity that is drawn.

FAILURES = ValueError, TypeError, OverflowError, RuntimeError


def assert_same(ours, theirs, device):
    loaded, theirs = ours.compute(scheduler="synchronous"), theirs.compute(scheduler="synchronous")
    for name, variable in loaded.variables.items():
        on_gpu = device == "cuda" and name in ours.data_vars and variable.dtype.kind in "biufc"
        assert hasattr(variable.data, "__cuda_array_interface__") == on_gpu, name
        assert (ours[name].dtype, variable.dtype) == (theirs[name].dtype,) * 2, name
    xarray.testing.assert_identical(loaded.as_numpy(), theirs)


def assert_same_encodings(ours, theirs):
    assert ours.encoding == theirs.encoding
    for name, variable in theirs.variables.items():
        np.testing.assert_equal(ours[name].encoding, variable.encoding, name)


def write_any(random, path, kind):
    """Returns the group that was written."""
    dataset, options = datasets.any_dataset(random, kind), {}
    if ENGINES[kind] == "zarr":
        options["consolidated"] = random.random() < 0.7
    elif "time" in dataset.dims and random.random() < 0.5:
        options["unlimited_dims"] = ["time"]
    if "CLASSIC" not in kind and kind not in CLASSIC:
        options["group"] = random.choice([None, None, "g", "/g/h"])
    datasets.write(dataset, path, kind, **options)
    return options.get("group")


def check(random, url, path, kind, device, options, tally):
    try:
        with xarray.open_dataset(path, engine=ENGINES[kind], **options) as theirs:
            theirs.load()
    except FAILURES:
        tally("datasets that xarray cannot open")
        return 0
    chunks = random.choice([None, None, None, {}, 2])
    options |= {"chunks": chunks}
    ours = xarray.open_dataset(url, engine="gds", device=device, **options)
    if url == path:
        # h5netcdf describes the filters of NetCDF-4, in some words of its own.
        engine = "h5netcdf" if kind.startswith("NETCDF4") else ENGINES[kind]
        with xarray.open_dataset(path, engine=engine, **options) as lazy:
            assert_same_encodings(ours, lazy)
            for name, variable in lazy.variables.items():
                assert ours.variables[name].chunks == variable.chunks, name
    if random.random() < 0.3:
        ours = pickle.loads(pickle.dumps(ours))
    if chunks is None:
        # With any engine, xarray fails to transpose strings that it has yet to join.
        joined = [name for name in theirs.variables if "char_dim_name" in theirs[name].encoding]
        for _ in range(2):
            some, expected = (each.drop_vars(joined) for each in (ours, theirs))
            selection = datasets.any_selection(random, expected.sizes)
            if random.random() < 0.4:
                order = random.sample([*expected.dims], len(expected.dims))
                some, expected = some.transpose(*order), expected.transpose(*order)
                # It fails to take one item of a lazily transposed variable, too.
                selection = {k: [v] if type(v) is int else v for k, v in selection.items()}
            assert_same(some.isel(selection), expected.isel(selection), device)
    assert_same(ours, theirs, device)
    tally(f"datasets identical to xarray's, in {kind}")
    return 1


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_any_dataset_is_identical(request, tmp_path, device, seed, long, tally):
    if device == "cuda":
        request.getfixturevalue("cupy")
    count, compared = {"cpu": (8, 400), "cuda": (1, 160)}[device][long], 0
    for number in range(count):
        random, path = Random(f"{seed} {device} {number}"), tmp_path / str(number)
        kind = [*ENGINES][-1 - 3 * number % len(ENGINES)]
        try:
            group = write_any(random, path, kind)
        except FAILURES:
            tally("datasets that xarray cannot write")
            continue
        options = datasets.any_options(random) | {"group": group}
        url = random.choice([path, path, (gs.Store(tmp_path), path.name)])
        try:
            compared += check(random, url, path, kind, device, options, tally)
        except BaseException as error:
            error.add_note(f"in {path}, {kind}, with {options}")
            raise
    assert compared >= count / 2


@pytest.mark.parametrize("kind", ["NETCDF4", "zarr 2", "zarr 3"])
def test_any_tree_is_identical(tmp_path, kind, seed, long, tally):
    compared = 0
    for number in range(20):
        random, path = Random(f"{seed} {kind} {number}"), tmp_path / str(number)
        nodes = {"/g/h": "0", "/g": "1", "/": "2"}
        tree = xarray.DataTree.from_dict(
            {node: datasets.any_dataset(random, kind, suffix) for node, suffix in nodes.items()}
        )
        options = {"group": random.choice([None, "g", "/g/h"])}
        try:
            datasets.write(tree, path, kind)
            with xarray.open_datatree(path, engine=ENGINES[kind], **options) as theirs:
                theirs.load()
        except FAILURES:
            tally("trees that xarray cannot write or open")
            continue
        ours = xarray.open_datatree(path, engine="gds", device="cpu", **options)
        xarray.testing.assert_identical(ours, theirs)
        tally("trees identical to xarray's")
        compared += 1
        if not long:
            break
    assert compared


def test_what_netcdf4_writes_has_its_values(tmp_path, seed, long, tally):
    """xarray never writes short variables, other filters, or names that hide a dimension."""
    compared = 0
    for number in range(300 if long else 6):
        random, path = Random(f"{seed} {number}"), tmp_path / f"{number}.nc"
        try:
            variables = random.choice([write_by_netcdf4] * 3 + [write_classic])(random, path)
        except RuntimeError:
            continue
        for group, name in variables:
            options = {"group": group, "decode_cf": False, "create_default_indexes": False}
            try:
                with xarray.open_dataset(path, engine="netcdf4", **options) as theirs:
                    expected = by_xarray(path, group, name, False)
            except FAILURES:
                tally("NetCDF groups that xarray cannot open")
                continue
            try:
                ours = xarray.open_dataset(path, engine="gds", device="cpu", **options)
                expected = theirs.variables[name].copy(data=expected)
                xarray.testing.assert_identical(ours.variables[name], expected)
            except BaseException as error:
                error.add_note(f"in {path}, {group} {name}")
                raise
            tally("variables of netCDF4's identical to xarray's")
            compared += 1
    assert compared
