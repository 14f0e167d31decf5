"""Random chunked arrays, decoded on the GPU. tests/gpu/test_chunks.py has the short form."""

import numpy as np
import pytest

from tests.gpu.chunks import check_hdf5, check_netcdf, check_zarr


@pytest.mark.parametrize("check", [check_zarr, check_hdf5, check_netcdf])
def test_values_are_the_owners(cupy, long, seed, tally, tmp_path, check):
    if not long:
        pytest.skip("its short form is in tests/gpu")
    for case in range(200):
        check(tmp_path / f"{case}", np.random.default_rng([seed, case]))
        tally("arrays decoded on the GPU")
