"""GPT-2's weights, into memory and back, on every route."""

import filecmp
import hashlib

import pytest

from tests import models
from tests.support import lacking, optional

SHA256 = "248dfc3911869ec493c76e65bf2fcf7f615828b0254c12b473182f0f81d3a707"


@pytest.mark.parametrize("route", ["host", "bounce", "cufile"])
def test_gpt2_round_trip(make_setup, tmp_path, route):
    setup, transfers = make_setup("fs", route), []
    optional("huggingface_hub")
    weights = models.cached("gpt2") or lacking("GPT-2's weights; run python tests/models.py")
    (tmp_path / "weights").symlink_to(weights)
    store = setup.open_store(on_transfer=transfers.append)

    array = store.read("weights")
    store.write("copy", array)

    assert hashlib.sha256(setup.memory.to_bytes(array)).hexdigest() == SHA256
    assert filecmp.cmp(weights, tmp_path / "copy", shallow=False)
    assert [(t.route, t.nbytes) for t in transfers] == [(route, 548_105_171)] * 2
    store.delete("copy")
