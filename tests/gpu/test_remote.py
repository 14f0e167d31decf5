"""Many requests at once between a loopback server and the GPU."""

import numpy as np
import pytest

import gds_store as gs
from gds_store.memory import rings
from tests.support import MIB, noise, packed

pytestmark = pytest.mark.gpu

PAYLOAD = noise(21 * MIB + 3)
STAGING_BYTES = 8 * MIB


def test_reads_need_little_staging(site, tmp_path, cupy):
    (tmp_path / "blob").write_bytes(PAYLOAD)
    store = gs.Store(site.url, device="cuda", staging_bytes=STAGING_BYTES)
    offsets = np.random.default_rng(0).integers(0, 20 * MIB, 500)
    with rings.using(rings.DEFAULTS):
        whole, rows = store.read("blob"), store.read_ranges("blob", offsets, 3000)
        assert 0 < sum(ring.pinned_bytes for ring in rings.made.values()) <= STAGING_BYTES
    assert cupy.asnumpy(whole).tobytes() == PAYLOAD
    assert cupy.asnumpy(rows).tobytes() == packed(PAYLOAD, offsets, 3000)


def test_parts_are_sent_from_the_gpu(s3, cupy):
    store = gs.Store(s3.url, options=s3.options, device="cpu", staging_bytes=STAGING_BYTES)
    assert store.write("blob", cupy.asarray(np.frombuffer(PAYLOAD, "u1"))).route == "bounce"
    assert store.read("blob").tobytes() == PAYLOAD
