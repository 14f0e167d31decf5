"""Open a packed, compressed cube with xarray, and average one month of it on the GPU, if any."""

import tempfile

import numpy as np
import xarray

days = xarray.date_range("2001-01-01", periods=90)
kelvin = np.arange(270.0, 315.0, 0.5)[:, None, None] + np.zeros((4, 8))
packing = {"dtype": "int16", "scale_factor": 0.5, "add_offset": 273.0, "_FillValue": -9999}
made = xarray.Dataset({"air": (("time", "lat", "lon"), kelvin)}, {"time": days})

with tempfile.TemporaryDirectory() as folder:
    made.to_netcdf(url := f"{folder}/air.nc", encoding={"air": {"zlib": True, **packing}})

    cube = xarray.open_dataset(url, engine="gds")  # or "s3://bucket/air.zarr"
    february = cube["air"].sel(time="2001-02").load()  # Only this is read.

print(f"It is an array of {type(february.data).__module__}.")
print(f"February's mean is {float(february.data.mean()):.2f} K")
