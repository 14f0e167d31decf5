"""Files and chunks, from any store into any memory, read ahead or left to the next operator."""

import glob
import os
import pickle
import tarfile
from pathlib import Path

import numpy as np
import pytest

import gds_store as gs
from tests.flow.parts import filled, through_parts
from tests.support import MIB, noise, open_descriptors, python, watched

SETUPS = [("fs", "host"), ("fs", "bounce"), ("fs", "cufile"), ("memory", "host"), ("s3", "bounce")]
TREE = [
    *("a.bin", "b.bin", "ab.txt", ".hidden.bin", "[x].bin", "d/a.bin", "d/e/a.bin", "d/e/f/c.bin"),
    *("d/.git/a.bin", "d2/b.bin", "d2/e/a.bin", "dir.bin/z", "é +%20.bin"),
]


class Calls(gs.layers.Layer):
    def __init__(self):
        self.seen = []

    def around(self, call, proceed):
        self.seen.append(call)
        return proceed()

    def paths(self, operation):
        return sorted(call.path for call in self.seen if call.operation == operation)


@pytest.fixture
def store(tmp_path):
    return gs.Store(tmp_path, device="cpu")


@pytest.fixture
def tree(tmp_path):
    for name in TREE:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    return tmp_path


def texts(flow):
    return [array.tobytes().decode() for array in flow]


@pytest.mark.parametrize(("service", "route"), [*SETUPS, ("http", "host")])
def test_chunks_hold_whole_records(make_setup, service, route):
    setup = make_setup(service, route)
    payload = setup.seed("f", 12 * 1000)
    flow = gs.Flow.from_chunks((setup.open_store(), "f"), chunk_bytes=5000, record_bytes=12)
    expected = [payload[at : at + 4992] for at in (0, 4992, 9984)]
    assert [setup.memory.to_bytes(chunk) for chunk in flow.collect()] == expected
    assert [chunk.tobytes() for chunk in through_parts(flow)] == expected


@pytest.mark.parametrize(("service", "route"), SETUPS)
def test_files_are_copied_in_order(make_setup, service, route):
    setup = make_setup(service, route)
    payloads = [setup.seed(f"in/{n}/f", size) for n, size in enumerate([5, 0, MIB + 1, 70])]
    store = setup.open_store()
    flow = gs.Flow.from_files((store, "in/*/f"))
    assert [setup.memory.to_bytes(array) for array in flow.collect()] == payloads
    assert [array.tobytes() for array in through_parts(flow)] == payloads
    flow.write((store, "out"))
    assert setup.backend.contents()["out"] == b"".join(payloads)


@pytest.mark.parametrize(
    "pattern",
    [
        *("*", "*.bin", "?.bin", "[!a].bin", "[[]x].bin", ".*", "a.bin", "d*/*.bin", "*/e/a.bin"),
        *("**", "**/a.bin", "d/**/*.bin", "**/e/**/*", "**/.git/*", "*/*/*/c.bin", "é*", "./d/*"),
    ],
)
def test_a_pattern_matches_as_in_python(tree, store, pattern):
    found = glob.glob(pattern, root_dir=tree, recursive=True)
    expected = sorted({os.path.normpath(path) for path in found if (tree / path).is_file()})
    assert texts(gs.Flow.from_files((store, pattern))) == expected
    assert texts(gs.Flow.from_files(f"{tree}/{pattern}")) == expected


def test_other_spellings_of_a_pattern(tree, site, monkeypatch):
    monkeypatch.chdir(tree / "d")
    for pattern in ["../?.bin", tree / "?.bin", f"file://{tree}/?.bin"]:
        assert texts(gs.Flow.from_files(pattern)) == ["a.bin", "b.bin"]
    assert texts(gs.Flow.from_files("*")) == ["d/a.bin"]
    assert texts(gs.Flow.from_files(f"{site.url.rstrip('/')}/%5Bx%5D.bin?key=1")) == ["[x].bin"]


@pytest.mark.parametrize(
    ("pattern", "listed"),
    [("d/e/a.bin", []), ("d/e/*", ["d/e"]), ("d*/e/a.bin", [""]), ("d?/e/**", ["", "d2/e"])],
)
def test_no_more_is_listed_than_must_be(tree, pattern, listed):
    store = gs.Store(tree, device="cpu", layers=[calls := Calls()])
    assert gs.Flow.from_files((store, pattern)).collect()
    assert calls.paths("list") == listed


@pytest.mark.parametrize("pattern", ["*.npy", "none/*", "none", "a.bin/*", "d", "**/none"])
def test_no_match_is_an_error_of_the_run(tree, pattern):
    flow = gs.Flow.from_files(tree / pattern)
    with pytest.raises(gs.NotFound, match="no file matches") as caught:
        flow.collect()
    assert caught.value.path == f"{tree}/{pattern}"


def test_a_failed_read_keeps_its_type_and_its_place(tree):
    class Refuses(gs.layers.Layer):
        def around(self, call, proceed):
            if call[:2] == ("open", "b.bin"):
                raise PermissionError("no")
            return proceed()

    delivered = []
    with pytest.raises(gs.PermissionDenied, match=r"b\.bin"):
        delivered.extend(gs.Flow.from_files((gs.Store(tree, layers=[Refuses()]), "[ab]*")))
    assert texts(delivered) == ["a.bin", "ab.txt"]


def test_a_failure_names_the_file_or_the_range_but_no_secret(tree, site):
    with pytest.raises(gs.FlowError, match=f"failed on '{tree}/d/a.bin'"):
        gs.Flow.from_files(tree / "d/*").map(lambda _: 1 / 0).collect()
    url = f"{site.url.rstrip('/')}/a.bin"
    chunks = gs.Flow.from_chunks(f"{url}?signature=secret", chunk_bytes=3)
    with pytest.raises(gs.FlowError, match=f"failed on bytes 3 to 5 of '{url}' with"):
        chunks.map(lambda chunk: chunk[2]).collect()


def test_shards_are_disjoint_and_complete_and_read_only_their_own(tmp_path, store):
    store.write("f", payload := noise(1000))
    for index in range(3):
        layers = watched(lambda _: None)
        flow = gs.Flow.from_chunks((gs.Store(tmp_path, layers=layers), "f"), chunk_bytes=100)
        expected = [payload[at : at + 100] for at in range(100 * index, 1000, 300)][1::2]
        shard = flow.shard(index, 3).shard(1, 2)
        assert [chunk.tobytes() for chunk in shard] == expected
        assert layers[0].moved == 100 * len(expected)
        assert [chunk.tobytes() for chunk in through_parts(shard)] == expected
    assert flow.shard(10, 11).collect() == []


def test_the_sizes_of_chunks(store):
    store.write("empty", b""), store.write("f", bytes(10))
    assert gs.Flow.from_chunks((store, "empty")).collect() == []
    flow = gs.Flow.from_chunks((store, "f"), chunk_bytes=2, record_bytes=5)
    assert flow.map(len).collect() == [5, 5]
    descriptors = open_descriptors()
    with pytest.raises(gs.FormatError, match="ends with 2 bytes that are no whole record of 4"):
        next(iter(gs.Flow.from_chunks((store, "f"), record_bytes=4)))
    assert open_descriptors() <= descriptors
    with pytest.raises(gs.NotFound):
        gs.Flow.from_chunks((store, "none")).collect()


def test_chunks_are_of_one_version_here_and_elsewhere(store):
    store.write("f", b"old!")
    flow = gs.Flow.from_chunks((store, "f"), chunk_bytes=2)

    def replace_and_read(part):
        travelled = pickle.loads(pickle.dumps(part))
        if part.label.startswith("bytes 0"):
            assert filled(travelled).tobytes() == b"ol"
            store.write("f", b"new?")
        with pytest.raises(gs.Changed):
            filled(travelled)
        return filled(part)

    assert texts(through_parts(flow, replace_and_read)) == ["ol", "d!"]
    assert texts(flow) == ["ne", "w?"]


def test_a_flow_may_replace_its_own_source(store):
    store.write("f", payload := noise(3 * MIB))
    gs.Flow.from_chunks((store, "f"), chunk_bytes=MIB).map(np.invert).write((store, "f"))
    assert np.invert(store.read("f")).tobytes() == payload


def test_a_file_that_grows_after_the_listing_is_not_cut_short(store):
    store.write("f", b"12")
    with pytest.raises(gs.Changed):
        through_parts(
            gs.Flow.from_files((store, "*")), lambda part: (store.write("f", b"123"), filled(part))
        )


@pytest.mark.parametrize("source", [gs.Flow.from_files, gs.Flow.from_chunks])
def test_parts_travel_unless_their_store_cannot(tmp_path, store, source):
    def portable(store):
        store.write("f", noise(MIB))
        return through_parts(source((store, "f")), lambda part: part.portable)

    assert portable(gs.Store("memory://", layers=[gs.layers.Retry()])) == [False]
    assert portable(gs.Store(tmp_path, on_transfer=lambda _: None)) == [False]
    assert portable(store) == [True]
    (pickled,) = through_parts(source((store, "f")), pickle.dumps)
    assert len(pickled) < 2000
    assert filled(pickle.loads(pickled)).tobytes() == noise(MIB)


def test_a_part_that_travels_reads_only_the_file_that_was_listed(store):
    def replace_and_read(part):
        travelled = pickle.loads(pickle.dumps(part))
        assert filled(travelled).tobytes() == b"old"
        store.write("f", b"new")
        with pytest.raises(gs.Changed, match="not the file that was listed"):
            filled(travelled)
        return filled(part)

    store.write("f", b"old")
    assert texts(through_parts(gs.Flow.from_files((store, "*")), replace_and_read)) == ["new"]


def test_a_pickled_flow_runs_in_another_process(tree):
    flows = gs.Flow.from_files(tree / "?.bin"), gs.Flow.from_chunks(tree / "a.bin", chunk_bytes=3)
    code = """
        import pickle, sys
        print([a.tobytes() for flow in pickle.loads(bytes.fromhex(sys.argv[1])) for a in flow])
    """
    printed = python(code, pickle.dumps(flows).hex(), CUDA_VISIBLE_DEVICES="")
    assert printed == str([b"a.bin", b"b.bin", b"a.b", b"in"])


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
@pytest.mark.parametrize("processor", ["cpu", "cuda:0"])
def test_map_gpu_reads_straight_into_its_processor(cupy, tmp_path, device, processor):
    (tmp_path / "f").write_bytes(payload := noise(1000))
    transfers = []
    store = gs.Store(tmp_path, device=device, gds="never", on_transfer=transfers.append)
    flow = gs.Flow.from_chunks((store, "f"), chunk_bytes=300).shard(1, 2)
    results = flow.map_gpu(lambda batch: batch.copy(), devices=[processor]).collect()
    assert [result.tobytes() for result in results] == [payload[300:600], payload[900:]]
    assert {type(result) for result in results} == {np.ndarray if device == "cpu" else cupy.ndarray}
    route = "host" if processor == "cpu" else "bounce"
    assert sorted((t.nbytes, t.route) for t in transfers) == [(100, route), (300, route)]


def test_small_files_are_read_in_groups(tmp_path, monkeypatch):
    for number in range(128):
        (tmp_path / f"{number:03}").write_bytes(bytes([number]))
    groups, read_files = [], gs.core.read_files
    monkeypatch.setattr(gs.core, "read_files", lambda *a: groups.append(a[1]) or read_files(*a))
    store = gs.Store(tmp_path, device="cpu")
    assert b"".join(gs.Flow.from_files((store, "*"))) == bytes(range(128))
    assert list(map(len, groups)) == [32] * 4


def test_a_header_is_not_read_as_records(tmp_path):
    np.save(tmp_path / "a.npy", values := np.arange(9, dtype="f4"))
    where = gs.Store(tmp_path, device="cpu"), "a.npy"
    with pytest.raises(gs.FormatError, match=r"a\.npy.*not raw items"):
        gs.Flow.from_chunks(where, record_bytes=4).collect()
    (records,) = gs.Flow.from_chunks(where, record_bytes=4, offset=128).collect()
    (whole,) = gs.Flow.from_chunks(where).collect()
    assert records.tobytes() == whole[128:].tobytes() == values.tobytes()


def test_a_shard_that_was_packed_anew_is_read_whatever_a_cache_remembers(tmp_path):
    store = gs.Store(tmp_path, layers=[gs.layers.Cache(host_bytes=8 << 20, ttl_seconds=3600)])
    for samples in (1, 40):
        with tarfile.open(tmp_path / "a.tar", "w") as archive:
            for number in range(samples):
                archive.addfile(tarfile.TarInfo(f"{number}.txt"))
        assert len(list(gs.Flow.from_tar((store, "a.tar")))) == samples


def test_an_error_that_is_kept_holds_no_shard_open(tmp_path):
    (tmp_path / "a.tar").write_bytes(b"no tar" * 1000)
    with pytest.raises(gs.FormatError) as raised:
        list(gs.Flow.from_tar(tmp_path / "a.tar"))
    assert raised.value.__traceback__
    held = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    assert str(tmp_path.resolve() / "a.tar") not in held
