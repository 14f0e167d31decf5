"""Classic NetCDF: routes, labels and bad files. tests/campaign holds the values to xarray's."""

import struct
from random import Random

import numpy as np
import pytest

import gds_store as gs
from gds_store.formats.headers import netcdf
from tests.support import optional

netCDF4 = optional("netCDF4")

FORMS = ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA"]
VALUES = np.arange(4 * 3 * 5, dtype="i2").reshape(4, 3, 5) * 300


def write(path, form=FORMS[0]):
    with netCDF4.Dataset(path, "w", format=form) as file:
        for name, length in {"t": None, "y": 3, "x": 5}.items():
            file.createDimension(name, length)
        file.createVariable("t", "f8", ["t"])[:] = np.arange(4)
        file.createVariable("a", "i2", ["t", "y", "x"])[:] = VALUES
        file["a"].setncatts({"units": "K", "scale_factor": 0.5})
    return path


def test_labels_are_those_of_netcdf(tmp_path):
    path = write(tmp_path / "a.nc")
    decoded, stored = (gs.open_array(path, name="a", mask_and_scale=m) for m in (True, False))
    assert (decoded.dims, decoded.attrs, decoded.chunks) == (("t", "y", "x"), {"units": "K"}, None)
    assert stored.attrs == {"units": "K", "scale_factor": 0.5}
    with pytest.raises(
        ValueError, match="name must say which array to open; the file has 't', 'a'"
    ):
        gs.open_array(path)
    with pytest.raises(KeyError, match="lacks an array 'b'; it has 't', 'a'"):
        gs.open_array(path, name="b")
    with pytest.raises(gs.FormatError, match=r"classic NetCDF.*open_array"):
        gs.load(path)


def test_records_go_by_cufile_and_are_swapped_on_the_gpu(tmp_path, working_cufile):
    transfers = []
    store = gs.Store(tmp_path, device="cuda", gds="require", on_transfer=transfers.append)
    paths = [(store, write(tmp_path / name).name) for name in ("a.nc", "b.nc")]
    both = gs.open_array(paths, name="a", mask_and_scale=False)
    transfers.clear()
    assert both[2:, ::-1].get().tolist() == np.concatenate([VALUES] * 2)[2:, ::-1].tolist()
    assert {transfer.route for transfer in transfers} == {"cufile"}


@pytest.mark.parametrize("form", FORMS)
def test_a_truncated_file_never_gives_zeros(tmp_path, form):
    whole = write(path := tmp_path / "a.nc", form).read_bytes()
    for size in range(4, len(whole) - 2, 7):
        path.write_bytes(whole[:size])
        with pytest.raises(gs.FormatError, match="truncated"):
            gs.open_array(path, name="a", device="cpu")
    path.write_bytes(whole[:-2])  # The last record lacks only its padding.
    assert np.array_equal(gs.open_array(path, name="a", device="cpu")[...], VALUES / 2)


@pytest.mark.parametrize("form", FORMS)
def test_a_damaged_header_is_refused_or_means_what_it_does_to_netcdf(tmp_path, form):
    whole, random, refused = write(path := tmp_path / "a.nc", form).read_bytes(), Random(0), 0
    for _ in range(60):
        data = bytearray(whole)
        data[random.randrange(4, len(whole) - 160)] = random.choice([0, 1, 2, 3, 127, 255])
        path.write_bytes(data)
        try:
            found = gs.open_array(path, name="a", device="cpu", mask_and_scale=False)[...]
        except (gs.FormatError, KeyError):
            refused += 1
            continue
        with netCDF4.Dataset(path) as file:
            file.set_auto_maskandscale(False)
            np.testing.assert_array_equal(found, file["a"][...])
    assert 0 < refused < 60


def test_a_header_past_the_limit_is_refused_unread(tmp_path):
    attribute = struct.pack(">3i4s2i", 12, 1, 1, b"a", 2, netcdf.MAX_HEADER_BYTES)
    with (tmp_path / "a.nc").open("wb") as file:
        file.write(b"CDF\x01" + bytes(12) + attribute)
        file.truncate(2 * netcdf.MAX_HEADER_BYTES)
    transfers = []
    with pytest.raises(gs.FormatError, match="past the limit"):
        gs.open_array((gs.Store(tmp_path, on_transfer=transfers.append), "a.nc"))
    assert sum(transfer.nbytes for transfer in transfers) < 1 << 20
