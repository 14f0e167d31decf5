"""Batches for a training loop, as tensors on its device."""

import pytest

import gds_store as gs
from tests.gpu.tensors import assert_same, hold_up, random
from tests.support import optional

pytestmark = pytest.mark.gpu

BATCHES, ROWS = 24, 64


@pytest.fixture
def table():
    return random(BATCHES * ROWS, 1024)


@pytest.fixture
def rows(tmp_path, table, device):
    table.numpy().tofile(path := tmp_path / "rows.bin")
    return gs.open_array(path, dtype="float32", shape=tuple(table.shape), device=device)


def batches(rows):
    from gds_store.adapters.torch import FlowDataset

    return FlowDataset(gs.Flow.from_rows(rows, rows=ROWS))


def test_flow_dataset_gives_every_batch(torch, device, table, rows):
    found = list(torch.utils.data.DataLoader(batches(rows), batch_size=None))
    assert_same(dict(enumerate(found)), dict(enumerate(table.split(ROWS))), device)


def test_flow_dataset_resumes(device, table, rows):
    loader = optional("torchdata.stateful_dataloader").StatefulDataLoader
    first, second = (loader(batches(rows), batch_size=None) for _ in range(2))
    started = iter(first)
    for _ in range(3):
        next(started)
    second.load_state_dict(first.state_dict())
    assert_same(dict(enumerate(second)), dict(enumerate(table.split(ROWS)[3:])), device)


@pytest.mark.parametrize("stream", ["current", "side"])
def test_a_dropped_batch_lasts_while_a_stream_reads_it(torch, device, table, rows, stream):
    streams = torch.get_device_module(device)
    copies = torch.empty(BATCHES, ROWS, 1024, device=device)
    reader = streams.Stream() if stream == "side" else streams.current_stream()
    for copy, batch in zip(copies, batches(rows), strict=True):
        with streams.stream(reader):
            hold_up(device, 0.02)
            copy.copy_(batch)
        if device == "cuda":
            batch.record_stream(reader)
    streams.synchronize()
    assert_same(copies.view(table.shape), table, device)


def test_array_dataset_reads_a_batch_of_rows(torch, device, table, rows):
    from gds_store.adapters.torch import ArrayDataset

    chosen = [5, 1000, 17, 5]
    [batch] = torch.utils.data.DataLoader(ArrayDataset(rows), batch_size=None, sampler=[chosen])
    assert_same(batch, table[chosen], device)
