"""PyTorch's streams and current GPU, with its CUDA build on the simulated GPU.

Its own kernels do not run there, so the tests keep to copies.
"""

import threading

import numpy as np
import pytest

import gds_store as gs
from tests.support import MIB, noise, optional, python

torch = optional("torch")
pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available(), reason="needs a CUDA build of PyTorch: make test-torch-cuda"
)


def test_a_datasets_tensors_are_safe_on_a_side_stream(cupy, tmp_path):
    from gds_store.adapters.torch import FlowDataset

    (tmp_path / "f").write_bytes(payload := noise(200 * MIB))
    flow = gs.Flow.from_chunks(tmp_path / "f", chunk_bytes=20 * MIB)
    side, go = torch.cuda.Stream(), threading.Event()
    copies = torch.empty(10, 20 * MIB, dtype=torch.uint8, device="cuda")
    cupy.cuda.Stream.from_external(side).launch_host_func(lambda _: go.wait(20), None)
    for copy, chunk in zip(copies, FlowDataset(flow), strict=True):
        with torch.cuda.stream(side):
            copy.copy_(chunk, non_blocking=True)
        chunk.record_stream(side)
    go.set()
    side.synchronize()
    assert np.array_equal(copies.cpu().reshape(-1), np.frombuffer(payload, "u1"))


def test_a_kernels_operation_in_place_is_over_before_the_download(simgpu):
    sevens = torch.full((1, 1000), 7.0).cuda()

    def overwrite(batch):
        previous = simgpu.delay(100_000)
        torch.as_tensor(batch, device="cuda").copy_(sevens, non_blocking=True)
        simgpu.delay(previous)
        return batch

    flow = gs.Flow.from_iter([np.zeros(1000, "f4")]).map_gpu(overwrite, devices=["cuda"])
    assert set(flow.collect()[0]) == {7}


def test_so_it_is_where_the_kernel_itself_imports_pytorch(simgpu):
    code = """
        import numpy as np, simgpu, gds_store as gs

        def overwrite(batch):
            import torch
            sevens = torch.full((1, 1000), 7.0).cuda()
            previous = simgpu.delay(300_000)
            torch.as_tensor(batch, device="cuda").copy_(sevens, non_blocking=True)
            simgpu.delay(previous)
            return batch

        flow = gs.Flow.from_iter([np.zeros(1000, "f4")]).map_gpu(overwrite, devices=["cuda"])
        print(set(flow.collect()[0].tolist()))
    """
    assert python(code) == "{7.0}"


LEFT_ON_GPU_1 = """
    import sys, numpy as np, simgpu, torch, gds_store as gs
    gs.save(path := sys.argv[1] + "/a.npy", np.arange(4))
    with torch.cuda.device(1):
        torch.empty(1, device="cuda")
"""


@pytest.mark.parametrize("wait", [True, False])
def test_tensors_land_on_pytorchs_gpu_where_the_runtime_has_another(simgpu, tmp_path, wait):
    code = f"""{LEFT_ON_GPU_1}
    found = gs.load(path, framework="torch", wait={wait})
    print(torch.cuda.current_device(), (found if {wait} else found.result()).device)
    """
    assert python(code, tmp_path) == "0 cuda:0"


def test_gpu_0_gets_no_context_that_nobody_asked_for(simgpu, tmp_path):
    code = f"""{LEFT_ON_GPU_1}
    store = gs.Store(sys.argv[1], device="cuda:1", framework="torch", gds="never")
    tensor = gs.load((store, "a.npy"))
    gs.load((store, "a.npy"), into=tensor, wait=False).result()
    gs.Flow.from_chunks((store, "a.npy"), chunk_bytes=64).map(len, workers=2).collect()
    print(tensor.cpu().tolist(), simgpu.active_devices())
    """
    assert python(code, tmp_path) == "[0, 1, 2, 3] {1}"


def test_a_flows_threads_have_pytorchs_gpu_and_stream(two_gpus):
    def look(_):
        return torch.cuda.current_device(), torch.cuda.current_stream()

    with torch.cuda.device(1), torch.cuda.stream(stream := torch.cuda.Stream()):
        assert gs.Flow.from_iter(range(4)).map(look, workers=2).collect() == [(1, stream)] * 4
