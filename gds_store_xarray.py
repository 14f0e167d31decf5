"""The entry point of xarray's engine "gds", whose work is in `gds_store.adapters.xarray`.

xarray imports every engine's entry point before it opens any file. This one lies outside the
package, so that a program that does not ask for the engine never imports gds_store.
"""

from __future__ import annotations

from typing import Any

from xarray.backends import BackendEntrypoint

_DECODERS = (
    *("mask_and_scale", "decode_times", "decode_timedelta", "use_cftime"),
    *("concat_characters", "decode_coords", "drop_variables"),
)


class GdsBackendEntrypoint(BackendEntrypoint):  # type: ignore[misc]
    """The engine "gds". It claims no file, so it is used only where it is named."""

    description = "Open Zarr, NetCDF and HDF5 from any storage, straight into GPU memory"
    open_dataset_parameters = ("filename_or_obj", *_DECODERS)
    supports_groups = True

    def open_dataset(self, filename_or_obj: Any, **options: Any) -> Any:
        from gds_store.adapters.xarray import open_groups

        (dataset,) = open_groups(filename_or_obj, nested=False, **options).values()
        return dataset

    def open_groups_as_dict(self, filename_or_obj: Any, **options: Any) -> Any:
        from gds_store.adapters.xarray import open_groups

        return open_groups(filename_or_obj, nested=True, **options)

    def open_datatree(self, filename_or_obj: Any, **options: Any) -> Any:
        from xarray import DataTree

        return DataTree.from_dict(self.open_groups_as_dict(filename_or_obj, **options))
