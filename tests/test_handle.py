"""`Handle` and `RawFile`, as a format or an adapter uses them."""

import io
import pickle
import random

import numpy as np
import pytest

import gds_store as gs
from gds_store.raw import Handle, RawFile, array_at
from tests.servers import Server, files

DATA = np.random.default_rng(0).bytes(5000)


class Shelf(gs.services.Service):
    """A remote service of one object, whose readers keep their version."""

    remote = True

    def __init__(self, tagged):
        self.tagged, self.versions, self.calls, self.before_stat = tagged, [DATA], [], None

    def stat(self, key):
        self.calls.append("stat")
        if self.before_stat:
            self.versions.append(self.before_stat)
        return gs.Metadata(len(DATA), False, None, str(self.versions.index(self.versions[-1])))

    def reader(self, key):
        self.calls.append("open")
        return ShelfReader(self, self.versions[-1], str(len(self.versions)))


class ShelfReader(gs.services.Reader):
    def __init__(self, shelf, data, tag):
        self.shelf, self.data, self.size, self.tag = shelf, data, len(data), tag

    def read(self, offset, out):
        self.shelf.calls.append("read")
        out[:] = self.data[offset : offset + len(out)]

    def version_tag(self):
        return self.tag if self.shelf.tagged else None


def test_a_tagged_version_is_opened_and_reopened_with_no_stat():
    handle = Handle(gs.Store(shelf := Shelf(tagged=True)), "f", lasting=True)
    handle.close()
    assert handle.read(0, 4) == DATA[:4]
    assert shelf.calls == ["open", "open", "read"]


@pytest.mark.parametrize("tagged", [True, False])
def test_a_lasting_handle_and_its_copy_refuse_the_next_version(tagged):
    handle = Handle(gs.Store(Shelf(tagged)), "f", lasting=True)
    handle.close()
    for each in (pickle.loads(pickle.dumps(handle)), handle):
        assert each.read(10, 4) == DATA[10:14]
        each.close()
        each.store.service.inner.versions.append(DATA[::-1])
        with pytest.raises(gs.Changed):
            each.read(10, 4)


def test_an_untagged_object_that_is_replaced_while_it_is_opened_is_not_mixed():
    (shelf := Shelf(tagged=False)).before_stat = DATA[::-1]
    handle = Handle(gs.Store(shelf), "f", lasting=True, head_bytes=8)
    handle.close()
    assert handle.head + handle.read(8, 8) == DATA[::-1][:16]


def test_a_handle_outlives_its_store_but_not_its_own_close(tmp_path):
    (tmp_path / "f").write_bytes(DATA)
    with gs.Store(tmp_path) as store:
        handle = Handle(store, "f")
    found = handle.read_list([4990, 0, 7, 0], [10, 0, 3, 9])
    assert [*map(bytes, found)] == [DATA[4990:], b"", DATA[7:10], DATA[:9]]
    with pytest.raises(gs.OutOfRange, match="'f'"):
        handle.read_into(bytearray(11), 4990)
    handle.close()
    with pytest.raises(ValueError, match="closed"):
        handle.read(0, 1)


def test_staging_on_the_host_is_told_or_refused():
    transfers = []
    store = gs.Store(Shelf(True), gds="require", on_transfer=transfers.append)
    with pytest.raises(gs.GdsUnavailable, match="it is decoded"):
        Handle(store, "f").via_host("it is decoded")
    Handle(store, "f").via_host("it is parsed", to_gpu=False).read(0, 1)
    Handle(store.variant(gds="auto"), "f").via_host("it is decoded").read(0, 1)
    told = [(transfer.route, transfer.reason.partition(";")[0]) for transfer in transfers]
    assert told == [("host", "it is parsed"), ("bounce", "it is decoded")]


def test_held_ranges_are_not_fetched_again():
    handle = Handle(gs.Store(shelf := Shelf(True)), "f")
    held = zip([4000, 100], handle.read_list([4000, 100], 50), strict=True)
    file = RawFile(handle, 100, ahead=0, held=held)
    shelf.calls.clear()
    assert file.read(50) == DATA[100:150]
    file.seek(3910)
    assert bytes(file.read_buffer(40)) == DATA[4010:4050]
    assert shelf.calls == []


@pytest.mark.parametrize("seed", range(12))
def test_a_stretch_reads_as_its_bytes_do(seed):
    draw = random.Random(seed)
    (store := gs.Store("memory://")).write("f", DATA)
    handle, start, size = Handle(store, "f"), draw.randrange(2000), draw.randrange(3000)
    offsets = [draw.randrange(4800) for _ in range(draw.randrange(4))]
    held = zip(offsets, handle.read_list(offsets, 200), strict=True)
    ours = RawFile(handle, start, size, ahead=draw.choice([0, 1, 64, 700, 9000]), held=held)
    theirs = io.BytesIO(DATA[start : start + size])
    for _ in range(200):
        if draw.random() < 0.4:
            assert ours.seek(position := draw.randrange(size + 9)) == theirs.seek(position)
        expected = theirs.read(nbytes := draw.choice([0, 1, 7, 100, 1000]))
        if read := draw.choice([ours.read, ours.read_buffer, None]):
            assert bytes(read(nbytes)) == expected
        else:
            count = ours.readinto(out := bytearray(nbytes))
            assert out[:count] == expected
        assert ours.tell() == theirs.tell()


def test_a_remote_model_is_opened_by_one_request(tmp_path):
    tensors = {f"layers.{n}.weight": np.full(1000, n, "f4") for n in range(200)}
    gs.save(tmp_path / "m.safetensors", tensors)
    with Server(files(tmp_path)) as site:
        opened = gs.open_tensors(f"{site.url}/m.safetensors", device="cpu")
        assert len(site.requests) == 1
        assert opened["layers.199.weight"][-1] == 199
        opened.close()


def test_a_version_that_nothing_tells_from_the_next_is_not_pickled():
    with pytest.raises(gs.Unsupported, match="lasting=True"):
        pickle.dumps(Handle(gs.Store(Shelf(tagged=False)), "f"))


def test_a_close_lets_a_read_finish_and_then_closes_once(monkeypatch):
    handle, closed = Handle(gs.Store(Shelf(True)), "f"), []

    def read(reader, offset, out):
        handle.close()
        out[:] = b"open" if not closed else b"shut"

    monkeypatch.setattr(ShelfReader, "read", read)
    monkeypatch.setattr(ShelfReader, "close", lambda reader: closed.append(True))
    assert handle.read(0, 4) == b"open"
    assert closed == [True]
    handle.close()
    assert closed == [True]


def test_a_format_s_array_is_checked_and_has_its_store_s_device():
    (store := gs.Store("memory://", device="cpu")).write("f", DATA)
    with Handle(store, "f", lasting=True) as file:
        array = array_at(file, 3, ">u2", np.array([4, 5]))
        for shape in (2500,), (-1,):
            with pytest.raises(gs.FormatError, match="'f'"):
                array_at(file, 3, "u2", shape)
    assert isinstance(rows := array[1:], np.ndarray)
    assert rows.tolist() == np.frombuffer(DATA, ">u2", 15, 13).reshape(3, 5).tolist()
    with pytest.raises(ValueError, match="lasting=True"):
        array_at(Handle(store, "f"), 0, "u1", (1,))


@pytest.mark.parametrize("nbytes", [10, 9000])
def test_a_short_read_refuses_a_file_that_was_rewritten_in_place(tmp_path, nbytes):
    (tmp_path / "f").write_bytes(DATA)
    with Handle(gs.Store(tmp_path), "f") as handle:
        (tmp_path / "f").write_bytes(bytes(nbytes))
        with pytest.raises(gs.Changed):
            handle.read(0, 100)
