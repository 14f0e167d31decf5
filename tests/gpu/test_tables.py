"""Tables on a GPU: nulls filled there, rows taken there, and the way back to Arrow."""

import numpy as np
import pytest

import gds_store as gs
from tests.gpu.tensors import needs_a_card
from tests.support import optional

pytestmark = pytest.mark.gpu
pa = optional("pyarrow")

ROWS = 50_000


@pytest.fixture
def written(tmp_path):
    """In an uncompressed Arrow file, so that its numbers go to the GPU undecoded."""
    number = np.arange(ROWS)
    nulls = number % 7 == 3
    columns = {
        "n": number,
        "price": pa.array(number / 4, mask=nulls),
        "count": pa.array(number.astype("i2"), mask=nulls),
        "at": pa.array(number, pa.timestamp("s", "UTC")),
        "city": pa.array((number % 5).astype(str), mask=nulls),
        "tokens": [[n] * (n % 3) for n in range(ROWS)],
    }
    with pa.ipc.new_file(str(tmp_path / "t"), (table := pa.table(columns)).schema) as writer:
        writer.write_table(table, ROWS // 3)
    return table


@pytest.mark.parametrize("framework", [None, "torch"])
def test_a_table_keeps_its_meaning(tmp_path, written, device, framework):
    table = gs.read_table(tmp_path / "t", nulls={"count": -1}, device=device, framework=framework)
    np.testing.assert_array_equal(table["price"].tolist(), written["price"].to_numpy())
    assert table["count"].tolist() == written["count"].fill_null(-1).to_pylist()
    assert pa.table(table) == written
    if framework:
        needs_a_card(device, "kernels of PyTorch's, to choose rows with")
    assert pa.table(table.take(table["n"] % 2 == 1)) == written.take(np.arange(1, ROWS, 2))


def test_map_gpu_hands_on_strings_nulls_and_times(tmp_path, written, cupy):
    def compute(t):
        sums = cupy.cumsum(t["price"], axis=1)
        return {"city": t["city"], "later": t["at"] + 60, "twice": 2 * t["price"], "sums": sums}

    flow = gs.Flow.from_table(tmp_path / "t", rows=4096)
    found = pa.table(flow.map_gpu(compute, devices=["cuda"]))
    assert found["sums"][:3].to_pylist() == [0, 0.25, 0.75]
    assert found["city"] == written["city"]
    assert found["later"].combine_chunks() == pa.array(np.arange(ROWS) + 60, written["at"].type)
    assert found["twice"] == optional("pyarrow.compute").multiply(written["price"], 2)
