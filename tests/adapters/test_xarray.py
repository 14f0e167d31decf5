"""The engine "gds": its entry point, routes, errors and writing. tests/campaign has the values."""

import asyncio
import pickle

import numpy as np
import pytest

import gds_store as gs
from tests.support import optional, python

xr, h5py, zarr = optional("xarray"), optional("h5py"), optional("zarr")
optional("h5netcdf"), optional("netCDF4"), optional("dask")

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

NAMES = ["a.nc", "classic.nc", "a.zarr", "zarr2"]
PACKING = {"dtype": "int16", "scale_factor": 0.5, "add_offset": 1.0, "_FillValue": -9}


def cube(first="2001-01-01"):
    air = np.arange(24.0).reshape(4, 6)
    air[1, 2] = np.nan
    coords = {"time": xr.date_range(first, periods=4), "x": np.arange(6) / 2}
    return xr.Dataset(
        {"air": (("time", "x"), air, {"units": "K"}), "site": ("x", [*"abcdef"])}, coords
    )


def write(path, dataset=None, **layout):
    dataset = cube() if dataset is None else dataset
    if "zarr" in path.name:
        encoding = {"air": PACKING | {"chunks": (2, 3)} | layout}
        dataset.to_zarr(path, zarr_format=2 if "2" in path.name else 3, encoding=encoding)
    elif "classic" in path.name:
        dataset.to_netcdf(path, format="NETCDF3_64BIT", encoding={"air": PACKING}, engine="netcdf4")
    else:
        encoding = {"air": PACKING | {"chunksizes": (2, 3), "zlib": True} | layout}
        dataset.to_netcdf(path, encoding=encoding, engine="netcdf4")
    return path


def test_listing_the_engines_imports_nothing_of_ours_and_claims_no_file():
    code = """
        import sys, xarray
        engine = xarray.backends.list_engines()["gds"]
        print(any(map(engine.guess_can_open, ["a.nc", "s3://b/a.zarr", b"CDF", None])))
        print("gds_store" in sys.modules)
    """
    assert python(code).split() == ["False", "False"]


@pytest.mark.parametrize("name", NAMES)
def test_a_web_server_is_asked_for_no_variable_until_it_is_used(tmp_path, site, name):
    write(tmp_path / name)
    transfers = []
    store = gs.Store(site.url, device="cpu", on_transfer=transfers.append)
    dataset = xr.open_dataset((store, name), engine="gds")
    assert not dataset["air"].variable._in_memory
    transfers.clear()
    assert np.isnan(dataset["air"][1, 2].item())
    assert transfers
    copy = pickle.loads(
        pickle.dumps(xr.open_dataset(f"{site.url}/{name}", engine="gds", device="cpu"))
    )
    xr.testing.assert_identical(asyncio.run(copy["air"].load_async()), cube()["air"])
    xr.testing.assert_identical(copy, cube())


@pytest.mark.parametrize("name", ["a.zarr", "zarr2"])
def test_zarr_from_a_bucket(tmp_path, s3, name):
    for file in write(tmp_path / name).rglob("*"):
        if file.is_file():
            s3.put(str(file.relative_to(tmp_path)), file.read_bytes())
    store = gs.Store(s3.url, options=s3.options, device="cpu")
    xr.testing.assert_identical(xr.open_dataset((store, name), engine="gds"), cube())
    with pytest.raises(gs.NotFound):
        xr.open_dataset((store, f"no-{name}"), engine="gds")


@pytest.mark.parametrize("name", NAMES)
def test_encodings_survive_writing(tmp_path, name):
    dataset = xr.open_dataset(write(tmp_path / name), engine="gds", device="cpu")
    if "zarr" in name:
        dataset.to_zarr(copy := tmp_path / "copy.zarr", zarr_format=2 if "2" in name else 3)
    else:
        dataset.to_netcdf(copy := tmp_path / "copy.nc", engine="netcdf4")
    with (
        xr.open_dataset(tmp_path / name, engine="zarr" if "zarr" in name else "netcdf4") as first,
        xr.open_dataset(copy) as second,
    ):
        xr.testing.assert_identical(second, cube())
        layout = (
            {"chunks", "compressors"} if "zarr" in name else {"chunksizes", "zlib", "complevel"}
        )
        for key in {*PACKING, *layout} & first["air"].encoding.keys():
            assert second["air"].encoding[key] == first["air"].encoding[key], key
        assert second["time"].encoding["units"] == "days since 2001-01-01"


def test_netcdf4s_own_words_are_kept_and_can_be_written(tmp_path):
    optional("hdf5plugin")
    with optional("netCDF4").Dataset(path := tmp_path / "a.nc", "w") as file:
        file.createDimension("x", 500)
        file.createVariable("t", "f4", ["x"], "zstd", least_significant_digit=1)[:] = 1.5
        file["t"].units = "°C"
    (ours := xr.open_dataset(path, engine="gds", device="cpu")).to_netcdf(tmp_path / "copy.nc")
    with xr.open_dataset(path) as theirs, xr.open_dataset(tmp_path / "copy.nc") as copy:
        xr.testing.assert_identical(ours, theirs)
        xr.testing.assert_identical(copy, theirs)
        assert copy["t"].encoding["least_significant_digit"] == 1


def test_remote_netcdf_reads_its_metadata_once(tmp_path, site):
    many = {f"v{n}": (("time", "x"), np.full((4, 5000), n, "f8")) for n in range(8)}
    xr.Dataset(many, {"time": range(4)}).to_netcdf(tmp_path / "a.nc", unlimited_dims=["time"])
    transfers = []
    store = gs.Store(site.url, device="cpu", on_transfer=transfers.append)
    dataset = xr.open_dataset((store, "a.nc"), engine="gds")
    assert len(transfers) <= 5
    transfers.clear()
    assert (dataset["v5"] == 5).all()
    assert len(transfers) <= 2


def test_packed_variables_reach_the_gpu_by_cufile(tmp_path, working_cufile, cupy):
    write(tmp_path / "classic.nc"), write(tmp_path / "a.zarr", compressors=None)
    store = gs.Store(tmp_path, gds="require")
    for name in ("classic.nc", "a.zarr"):
        dataset = xr.open_dataset((store, name), engine="gds", device="cuda")
        assert isinstance(dataset["air"].sel(time="2001-01-02").data, cupy.ndarray)
        xr.testing.assert_identical(dataset.as_numpy(), cube())
    with pytest.raises(gs.GdsUnavailable, match='decode="host"'):
        xr.open_dataset((store, "a.zarr"), engine="gds", device="cuda", decode="host").load()


@pytest.mark.parametrize(
    "options", [{"concat_characters": False}, {"mask_and_scale": {"air": False}}]
)
def test_the_gpu_masks_just_where_xarray_would(tmp_path, cupy, options):
    ours = xr.open_dataset(write(tmp_path / "classic.nc"), engine="gds", device="cuda", **options)
    with xr.open_dataset(tmp_path / "classic.nc", **options) as theirs:
        xr.testing.assert_identical(ours.as_numpy(), theirs)


def test_several_files_have_chunks_on_the_gpu(tmp_path, cupy):
    days = "2001-01-05", "2001-01-01"
    paths = [write(tmp_path / f"{day}.nc", cube(day)) for day in days]
    both = xr.open_mfdataset(
        paths, engine="gds", device="cuda", data_vars="minimal", compat="equals"
    )
    assert isinstance(both["air"].data._meta, cupy.ndarray)
    assert isinstance(both.load()["air"].data, cupy.ndarray)
    expected = xr.concat(map(cube, days[::-1]), "time", data_vars="minimal")
    xr.testing.assert_identical(both.as_numpy(), expected)


def test_a_lazy_variable_on_the_gpu_can_be_assigned_to(tmp_path, cupy):
    dataset = xr.open_dataset(write(tmp_path / "classic.nc"), engine="gds", device="cuda")
    dataset["air"][0] = cupy.zeros(6)
    assert dataset["air"].to_numpy()[:2, 1].tolist() == [0, 7]


def test_what_only_xarray_can_decode_is_uploaded_and_says_so(tmp_path, cupy):
    class Doubling(xr.coders.CFDatetimeCoder):
        def decode(self, variable, name=None):
            if "units" not in variable.attrs or name != "air":
                return super().decode(variable, name)
            lazy = xr.coding.common.lazy_elemwise_func(variable._data, lambda a: 2 * a, "f8")
            return xr.Variable(variable.dims, lazy, encoding=variable.encoding)

    transfers = []
    store = gs.Store(tmp_path, on_transfer=transfers.append)
    url = store, write(tmp_path / "classic.nc").name
    air = xr.open_dataset(url, engine="gds", device="cuda", decode_times=Doubling())["air"]
    assert air.isel(
        time=xr.Variable("p", [0, 3]), x=xr.Variable("p", [1, 5])
    ).data.get().tolist() == [2, 46]
    assert air[[3, 0], [0, 1]].data.get().tolist() == [[36, 38], [0, 2]]
    assert (transfers[-1].route, transfers[-1].reason[:14]) == ("bounce", "xarray decodes")


@pytest.mark.parametrize("name", ["a.nc", "classic.nc"])
def test_a_replaced_file_is_not_read(tmp_path, name):
    dataset = xr.open_dataset(write(tmp_path / name), engine="gds", device="cpu")
    write(tmp_path / f"new-{name}", cube().fillna(0)).replace(tmp_path / name)
    with pytest.raises(gs.Changed):
        dataset.load()


@pytest.mark.parametrize("name", ["a.zarr", "zarr2"])
def test_zarr_that_was_packed_anew_is_not_read_with_its_old_attributes(tmp_path, name):
    def write_with(scale, first):
        dataset = cube().assign(seen=("x", xr.date_range(first, periods=6)))
        encoding = {"air": PACKING | {"scale_factor": scale}}
        version = 2 if "2" in name else 3
        dataset.to_zarr(tmp_path / name, mode="w", zarr_format=version, encoding=encoding)

    cache = gs.layers.Cache(host_bytes=1 << 20, ttl_seconds=600)
    url = gs.Store(tmp_path, device="cpu", layers=[cache]), name
    write_with(0.5, "2001-01-01")
    dataset = xr.open_dataset(url, engine="gds")
    write_with(0.25, "2020-01-01")
    for variable in ("air", "seen"):
        with pytest.raises(gs.Changed):
            dataset[variable].load()
    with xr.open_dataset(tmp_path / name, engine="zarr") as theirs:
        xr.testing.assert_identical(xr.open_dataset(url, engine="gds"), theirs)


def test_dask_tells_a_file_from_the_one_that_it_replaced(tmp_path):
    url, versions = (gs.Store(tmp_path, device="cpu"), "a.nc"), []
    for value in (1, 2):
        xr.Dataset({"a": ("x", [value])}, {"b": ("x", [value])}).to_netcdf(tmp_path / "new.nc")
        (tmp_path / "new.nc").replace(tmp_path / "a.nc")
        versions.append(xr.open_dataset(url, engine="gds", chunks={}).persist())
    old, new = versions
    assert [*new.coords] == ["b"]
    assert [(new[name].data - old[name].data).compute().item() for name in "ab"] == [1, 1]


def test_plain_hdf5_has_phony_dimensions(tmp_path):
    records = np.array([(1, 2.5)], [("a", "i4"), ("b", "f8")])
    with h5py.File(path := tmp_path / "a.h5", "w", userblock_size=512) as file:
        file["g/a"], file["g/records"], file["g/words"] = (
            np.eye(2, dtype=">f4"),
            records,
            ["é", "b"],
        )
    with xr.open_dataset(path, engine="h5netcdf", group="g", phony_dims="access") as theirs:
        ours = xr.open_dataset(path, engine="gds", group="g", device="cpu")
        xr.testing.assert_identical(ours, theirs)


def test_links_to_other_files_are_followed_within_a_local_store(tmp_path, site):
    (folder := tmp_path / "store").mkdir()
    with h5py.File(folder / "other.h5", "w") as file:
        file["g/a"], file["g/b"] = np.arange(3.0), np.eye(2)
        file["g/a"].attrs["scale_factor"] = 2.0
    with h5py.File(path := folder / "a.h5", "w") as file:
        file["g/a"] = np.ones(5)  # On a file object, h5py would take the link for this one.
        file["far"] = h5py.ExternalLink("other.h5", "/g/a")
        file["h"] = h5py.ExternalLink("other.h5", "/g")
    ours = pickle.loads(pickle.dumps(xr.open_datatree(path, engine="gds", device="cpu")))
    with xr.open_datatree(path, engine="h5netcdf", phony_dims="access") as theirs:
        xr.testing.assert_identical(ours, theirs)
    assert ours["far"].values.tolist() == [0, 2, 4]

    with pytest.raises(gs.Unsupported, match=r"a link to another file, 'other\.h5'"):
        xr.open_dataset(f"{site.url}/store/a.h5", engine="gds")
    lazy = xr.open_dataset(path, engine="gds", device="cpu", group="h")
    (folder / "other.h5").rename(tmp_path / "other.h5")
    with pytest.raises((gs.Changed, gs.NotFound)):
        lazy.load()
    with h5py.File(path, "w") as file:
        file["far"] = h5py.ExternalLink("../other.h5", "/g/a")
    with pytest.raises(gs.Unsupported, match="outside the store"):
        xr.open_dataset((gs.Store(folder), "a.h5"), engine="gds")


def test_a_coordinate_of_several_axes_has_the_length_of_its_dimension(tmp_path):
    with optional("netCDF4").Dataset(path := tmp_path / "a.nc", "w") as file:
        file.createDimension("t", None), file.createDimension("x", 2)
        file.createVariable("t", "i4", ["t", "x"])[:2] = 1
        file.createVariable("a", "f4", ["t"], fill_value=-1)[:3] = 2
    with xr.open_dataset(path, engine="netcdf4") as theirs:
        xr.testing.assert_identical(xr.open_dataset(path, engine="gds", device="cpu"), theirs)


@pytest.mark.filterwarnings("ignore:Failed to open Zarr")
def test_bad_input_names_its_cause(tmp_path):
    def raises(kind, words, name, **options):
        with pytest.raises(kind, match=words):
            xr.open_dataset(tmp_path / name, engine="gds", **options)

    for name in NAMES:
        write(tmp_path / name)
        raises(KeyError, "no group 'g'", name, group="g")
        raises(KeyError, "no group 'air'", name, group="air")
        raises(gs.NotFound, f"no-{name}", f"no-{name}")
    raises(KeyError, "no group 'g'", "a.zarr", group="g", consolidated=False)
    raises(gs.FormatError, "array of Zarr.*open_array", "a.zarr/air")
    raises(gs.FormatError, "array of Zarr.*open_array", "zarr2/air")
    raises(ValueError, "decode must be", "a.nc", decode="cpu")
    raises(ValueError, "device must be", "a.nc", device="tpu")
    raises(ValueError, "phony_dims", "a.nc", phony_dims="any")
    raises(TypeError, "storage_options, open .Store", "a.zarr", storage_options={})
    for name in ("a.nc", "classic.nc"):
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-20])
        raises(gs.FormatError, "truncated", name)
    (tmp_path / "a.zarr/zarr.json").write_text("{")
    raises(gs.FormatError, "Zarr", "a.zarr")
    (tmp_path / "page.nc").write_text("<html>")
    raises(gs.FormatError, "HTML", "page.nc")
    (tmp_path / "empty").mkdir()
    raises(gs.NotFound, "no group of Zarr", "empty")
    with pytest.raises(TypeError, match="a path, a URL or a"):
        xr.open_dataset(b"CDF", engine="gds")
