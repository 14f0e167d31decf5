import numpy as np
import pytest

import gds_store as gs
from tests.formats.samples import to_numpy

ITEMS = [{"x": np.full(3, n), "y": n} for n in range(40)]


@pytest.mark.parametrize("device", ["cpu", "auto"])
def test_mappings_go_in_and_come_out(device):
    flow = gs.Flow.from_iter(ITEMS)
    sums = flow.map_gpu(lambda b: {"sum": b["x"] + b["y"][:, None], "y": b["y"]}, devices=[device])
    assert [(item["sum"].tolist(), item["y"]) for item in sums] == [
        ([2 * n] * 3, n) for n in range(40)
    ]
    assert flow.map_gpu(lambda batch: batch["y"], devices=[device]).collect() == [*range(40)]
    named = gs.Flow.from_iter([1, 2]).map_gpu(lambda x: {"x": x}, devices=[device])
    assert named.collect() == [{"x": 1}, {"x": 2}]


def test_keys_in_another_order_are_not_mixed_up():
    flow = gs.Flow.from_iter([{"a": 1, "b": 2}, {"b": 3, "a": 4}])
    assert flow.map_gpu(lambda batch: batch["a"]).collect() == [1, 4]


def test_a_function_for_cupy_alone_does_not_fail_on_the_cpu(cupy):
    def on_gpu_only(batch):
        return cupy.ascontiguousarray(batch)

    flow = gs.Flow.from_iter([np.full(2, n) for n in range(300)])
    options = {"batching": gs.batching.Fixed(2), "schedule": gs.schedule.Static([1, 1])}
    found = flow.map_gpu(on_gpu_only, **options).collect(on_report=(reports := []).append)
    assert [to_numpy(item)[0] for item in found] == [*range(300)]
    assert "cpu was left out, as the function fails there (TypeError" in reports[0].stages[1].note
    assert len(flow.map_gpu(on_gpu_only).collect()) == 300
    with pytest.raises(gs.FlowError, match="TypeError"):
        flow.map_gpu(on_gpu_only, devices=["cuda", "cpu"], **options).collect()
