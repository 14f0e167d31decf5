"""NetCDF-4's dimensions, and CF's packed and missing values."""

import numpy as np
import pytest

import gds_store as gs
from tests.formats.samples import assert_same, numbers, to_numpy
from tests.support import optional

h5py, netCDF4 = optional("h5py"), optional("netCDF4")

pytestmark = pytest.mark.filterwarnings("ignore:numpy.ndarray size changed")

NAN = np.nan


def write(path, stored, **attributes):
    with h5py.File(path, "w") as file:
        file["t"] = stored
        file["t"].attrs.update(attributes)
    return path


def test_netcdf_from_a_bucket(tmp_path, s3):
    with netCDF4.Dataset(path := tmp_path / "a.nc", "w") as file:
        file.createDimension("time"), file.createDimension("x", 50)
        variable = file.createVariable("t", "f4", ("time", "x"), zlib=True, fletcher32=True)
        variable[:6] = numbers(6, 50)
        variable.scale_factor = np.float32(0.5)
    s3.put("a.nc", path.read_bytes())
    location = gs.Store(s3.url, options=s3.options), "a.nc"
    assert_same(gs.open_array(location)[:], numbers(6, 50) / 2)
    assert_same(gs.open_array(location, mask_and_scale=False)[:], numbers(6, 50))


def test_dimensions_are_no_arrays(tmp_path):
    with netCDF4.Dataset(path := tmp_path / "a.nc", "w") as file:
        file.createDimension("x", 2), file.createDimension("y", 3)
        (variable := file.createVariable("y", "i1", ("x",)))[:] = [7, -8]
        variable.setncattr("_Unsigned", "true")
    for name in ("y", None):
        assert gs.open_array(path, name=name, device="cpu")[:].tolist() == [7, 248]
    with pytest.raises(KeyError, match="lacks an array 'x'; it has 'y'"):
        gs.open_array(path, name="x")


def test_packed_values_go_straight_to_the_gpu(working_cufile, tmp_path):
    stored = numbers(8, 4096, dtype="i2")
    write(tmp_path / "a.nc", stored, scale_factor=np.float32(0.5), _FillValue=np.int16(4097))
    store = gs.Store(tmp_path, gds="require", on_transfer=(transfers := []).append)
    lazy = gs.open_array((store, "a.nc"))
    transfers.clear()
    expected = np.where(stored == 4097, NAN, stored / 2).astype("f4")
    np.testing.assert_array_equal(lazy[[5, 1]].get(), expected[[5, 1]], strict=True)
    assert [(t.route, t.nbytes) for t in transfers] == [("cufile", stored[:2].nbytes)]


@pytest.mark.parametrize("index", [np.s_[:], np.s_[[3, 0, 2, 1]], np.s_[None, ::-1, [1, 0]]])
@pytest.mark.parametrize(
    "options", [{}, {"device": "cpu"}, {"device": "cpu", "framework": "torch"}]
)
def test_joined_files_are_each_unpacked_in_their_own_way(tmp_path, options, index):
    if options.get("framework"):
        optional("torch")
    paths = [
        write(tmp_path / "a.nc", numbers(2, 2, dtype="i2"), scale_factor=np.float32(0.5)),
        write(tmp_path / "b.nc", numbers(2, 2), missing_value=np.float32(1)),
    ]
    expected = np.array([[0, 0.5], [1, 1.5], [0, NAN], [2, 3]], "f4")
    found = gs.open_array(paths, **options)[index]
    np.testing.assert_array_equal(to_numpy(found), expected[index], strict=True)


def test_a_short_variable_is_padded_to_its_dimension(tmp_path):
    with netCDF4.Dataset(path := tmp_path / "a.nc", "w") as file:
        file.createDimension("time")
        file.createVariable("rain", "i2", ("time",), fill_value=-1)[:2] = [4, 5]
        file.createVariable("name", str, ("time",))[0] = "Oslo"
        file.createGroup("more").createVariable("wind", "f4", ("time",))[:3] = 1

    def read(name, **options):
        return gs.open_array(path, name=name, device="cpu", **options)[:]

    np.testing.assert_array_equal(read("rain"), np.array([4, 5, NAN], "f4"), strict=True)
    assert read("rain", mask_and_scale=False).tolist() == [4, 5, -1]
    assert read("name").tolist() == [b"Oslo", b"", b""]


def test_a_scale_of_plain_hdf5_pads_nothing(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        (steps := file.create_dataset("time", data=numbers(5), maxshape=(None,))).make_scale()
        file.create_dataset("t", data=numbers(3), maxshape=(None,)).dims[0].attach_scale(steps)
    assert gs.open_array(path, name="t").shape == (3,)


@pytest.mark.parametrize("factor", ["0.5", [0.5, 2.0]])
def test_a_scale_that_is_not_one_number_is_refused(tmp_path, factor):
    path = write(tmp_path / "a.nc", numbers(2), scale_factor=factor)
    with pytest.raises(gs.Unsupported, match=r"not one number.*mask_and_scale=False"):
        gs.open_array(path)
    assert_same(gs.open_array(path, mask_and_scale=False)[:], numbers(2))


def test_variables_copied_to_plain_hdf5_keep_their_lengths(tmp_path):
    with h5py.File(path := tmp_path / "copies.h5", "w") as copies:
        for length in (2, 3):
            with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
                file.createDimension("time")
                file.createVariable("t", "f4", ("time",))[:] = numbers(length)
            with h5py.File(tmp_path / "a.nc") as file:
                file.copy("t", copies, f"t{length}")
    assert_same(gs.open_array(path, name="t2")[:], numbers(2))
