"""The filesystem, on local files and in front of memory:// and S3."""

import contextlib
import gc
import io
import itertools
import os
import pickle
import zipfile
from types import SimpleNamespace

import fsspec
import numpy as np
import pytest

import gds_store as gs
from tests import s3 as s3_tools
from tests import servers, support
from tests.support import MIB, noise, optional, python

DIGITS = b"0123456789"
BOUNDS = [None, -99, -10, -3, 0, 3, 9, 10, 99]


def s3_options(endpoint):
    optional("s3fs")
    return {"key": s3_tools.KEY, "secret": s3_tools.SECRET, "endpoint_url": endpoint}


@pytest.fixture(params=["local", "memory", "s3"])
def place(request, tmp_path):
    """A folder with the file "digits": its URL, its filesystem, and a way behind their back."""
    options, transfers = {}, []
    if request.param == "local":
        url, backend = f"gds://{tmp_path}", support.Folder(tmp_path)
    elif request.param == "s3":
        backend = request.getfixturevalue("s3")
        url, options = f"gds::{backend.url}", {"s3": s3_options(backend.server.endpoint)}
    else:
        memory, folder = fsspec.filesystem("memory"), f"/{tmp_path.name}/"
        url = f"gds::memory://{tmp_path.name}"
        backend = SimpleNamespace(
            put=lambda path, payload: memory.pipe_file(folder + path, payload),
            contents=lambda: {p[len(folder) :]: memory.cat_file(p) for p in memory.find(folder)},
        )
    backend.put("digits", DIGITS)
    fs, root = fsspec.url_to_fs(url, on_transfer=transfers.append, **options)
    yield SimpleNamespace(
        url=url,
        options=options,
        fs=fs,
        root=root,
        digits=f"{root}/digits",
        transfers=transfers,
        put=backend.put,
        contents=backend.contents,
    )
    if request.param == "memory":
        memory.rm(folder, recursive=True)


@pytest.fixture(params=["host", "device"])
def memory(request):
    if request.param == "host":
        return support.HostMemory()
    return support.DeviceMemory(request.getfixturevalue("cupy"))


@pytest.fixture
def local():
    return fsspec.filesystem("gds")


def test_the_entry_point_needs_no_import(tmp_path):
    (tmp_path / "f").write_bytes(DIGITS)
    code = """
        import sys, fsspec
        with fsspec.open("gds://" + sys.argv[1], device="cpu") as file:
            print(file.read_array().tobytes())
    """
    assert python(code, tmp_path / "f") == str(DIGITS)


def test_ranges_are_slices(place):
    cuts = list(itertools.product(BOUNDS, BOUNDS))
    expected = [DIGITS[start:end] for start, end in cuts]
    assert [place.fs.cat_file(place.digits, *cut) for cut in cuts] == expected
    assert [place.fs.cat_array(place.digits, *cut).tobytes() for cut in cuts] == expected
    place.transfers.clear()
    starts, ends = map(list, zip(*cuts, strict=True))
    found = place.fs.cat_ranges([place.digits] * len(cuts), starts, ends)
    assert found == expected
    assert {type(piece) for piece in found} == {bytes}
    assert len(place.transfers) == 1


def test_cat_ranges_keeps_the_order_and_the_errors_of_several_files(place):
    place.put("letters", b"abcdef")
    paths = [f"{place.root}/{name}" for name in ("digits", "letters", "missing", "digits")]
    first, second, error, last = place.fs.cat_ranges(paths, np.array([4, 1, 0, 0]), 5)
    assert (first, second, last) == (b"4", b"bcde", b"01234")
    assert isinstance(error, gs.NotFound)
    assert error.filename == paths[2]
    with pytest.raises(FileNotFoundError):
        place.fs.cat_ranges(paths, 0, 1, on_error="raise")
    with pytest.raises(ValueError, match="longer"):
        place.fs.cat_ranges(paths, [0], 1)
    assert place.fs.cat_ranges([], [], []) == []


def test_cat_takes_a_path_a_list_or_a_pattern(place):
    missing = f"{place.root}/missing"
    assert place.fs.cat(place.digits, start=8) == b"89"
    assert place.fs.cat(f"{place.root}/d*", end=2) == {place.digits: b"01"}
    assert place.fs.cat([place.digits, missing], on_error="omit") == {place.digits: DIGITS}
    assert isinstance(place.fs.cat([missing], on_error="return")[missing], FileNotFoundError)
    with pytest.raises(FileNotFoundError):
        place.fs.cat([place.digits, missing])


def test_a_file_clamps_and_seeks(place):
    with fsspec.open(f"{place.url}/digits", **place.options) as file:
        assert (file.size, file.read(99), file.read(1)) == (10, DIGITS, b"")
        file.seek(-3, os.SEEK_END)
        assert file.read() == b"789"


def test_a_file_describes_itself(place):
    with fsspec.open(f"{place.url}/digits", **place.options) as file:
        assert file.info().items() >= {"name": file.path, "type": "file", "size": 10}.items()


def test_a_read_after_a_listing_sees_the_new_size(place):
    assert place.fs.ls(place.root, detail=False) == [place.digits]
    place.put("digits", DIGITS * 2)
    assert place.fs.cat_file(place.digits) == DIGITS * 2


def test_a_listing_sees_our_write(place):
    place.fs.ls(place.root)
    place.fs.pipe_file(f"{place.root}/a/b", b"x")
    assert place.fs.find(place.root) == [f"{place.root}/a/b", place.digits]


@pytest.mark.parametrize("size", [4096, 9 * MIB])
def test_arrays_in_and_out(place, memory, size):
    payload, fs = noise(size), place.fs
    fs.pipe_file(f"{place.root}/piped", memory.of(payload))
    with fs.open(f"{place.root}/written", "wb") as file:
        assert file.write(b"head") + file.write(memory.of(payload)) == 4 + size
    assert place.contents() == {"digits": DIGITS, "piped": payload, "written": b"head" + payload}
    assert memory.to_bytes(fs.cat_array(f"{place.root}/piped", device=memory.device)) == payload
    with fs.open(f"{place.root}/written") as file:
        assert file.read(4) == b"head"
        values = file.read_array(8, dtype="float32", device=memory.device)
        assert (values.shape, memory.to_bytes(values)) == ((2,), payload[:8])
        assert file.readinto(out := memory.empty(size)) == size - 8
        assert memory.to_bytes(out)[:-8] == payload[8:]


@pytest.mark.parametrize("name", ["a=b+c", "50%20", "a#b", "two words", "café"])
def test_names_are_kept(place, name):
    with fsspec.open(f"{place.url}/{name}", "wb", **place.options) as file:
        file.write(b"x")
    assert place.contents()[name] == place.fs.cat_file(f"{place.root}/{name}") == b"x"


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_text(place, compression):
    lines = [f"línea {number}\n" for number in range(20_000)]
    with place.fs.open(path := f"{place.root}/text", "w", compression=compression) as file:
        file.writelines(lines)
    place.transfers.clear()
    with place.fs.open(path, "r", compression=compression, block_size=MIB) as file:
        assert list(file) == lines
    assert len(place.transfers) == 1


def test_append_and_create(place):
    with place.fs.open(place.digits, "ab") as file:
        file.write(b"!")
        assert file.tell() == 11
    with pytest.raises(FileExistsError):
        place.fs.open(place.digits, "xb")
    with pytest.raises(FileExistsError):
        place.fs.pipe_file(place.digits, b"", mode="create")
    assert place.contents() == {"digits": DIGITS + b"!"}


@pytest.mark.parametrize("mode", ["wb", "w"])
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_an_exception_leaves_the_old_file(place, mode, compression):
    opened = place.fs.open(place.digits, mode, compression=compression)
    with pytest.raises(ZeroDivisionError), opened as file:
        file.write(b"new" if "b" in mode else "new") / 0
    gc.collect()
    assert place.contents() == {"digits": DIGITS}


@pytest.mark.parametrize("mode", ["wb", "w"])
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_an_exception_in_fsspecs_own_block_replaces_and_loses_nothing(place, mode, compression):
    opened = fsspec.open(f"{place.url}/digits", mode, compression=compression, **place.options)
    with pytest.raises(ZeroDivisionError, match=r"digits\.partial"), opened as file:
        file.write(b"new" if "b" in mode else "new") / 0
    assert place.contents()["digits"] == DIGITS
    with place.fs.open(f"{place.digits}.partial", compression=compression) as file:
        assert file.read() == b"new"


@pytest.mark.parametrize("ending", ["with", "close", "drop", "cycle"])
@pytest.mark.parametrize("mode", ["wb", "w"])
@pytest.mark.parametrize("compression", [None, "gzip", "bz2", "xz", "zip"])
def test_each_ending_publishes_all(local, tmp_path, mode, compression, ending):
    path, data = tmp_path / "f", b"new" if "b" in mode else "new"
    with pytest.raises(ZeroDivisionError), local.open(path, mode, compression=compression) as file:
        file.write(data) / 0
    local.open(path, mode, compression=compression)
    gc.collect()
    assert os.listdir(tmp_path) == []
    files = [local.open(path, mode, compression=compression)]
    with files[0] if ending == "with" else contextlib.nullcontext():
        files[0].write(data)
    if ending == "close":
        files[0].close()
    elif ending != "with":
        files.append(files if ending == "cycle" else None)
        del files
        gc.collect()
    with fsspec.open(path, compression=compression) as file:
        assert file.read() == b"new"


def change_much(place):
    place.fs.cp_file(place.digits, f"{place.root}/copy")
    place.fs.pipe_file(place.digits, b"new")
    place.fs.write_text(f"{place.root}/a/text", "text")
    with place.fs.open(f"{place.root}/large", "wb") as file:
        file.write(noise(9 * MIB))
    assert file.closed
    assert place.contents() == {"digits": DIGITS}


def test_a_transaction_publishes_at_its_end(place):
    with place.fs.transaction:
        change_much(place)
    expected = {"digits": b"new", "copy": DIGITS, "a/text": b"text", "large": noise(9 * MIB)}
    assert place.contents() == expected


def test_a_failed_transaction_writes_nothing(place):
    with pytest.raises(TypeError), place.fs.transaction:
        change_much(place) / 0
    assert place.contents() == {"digits": DIGITS}


def test_a_transaction_leaves_out_a_file_that_failed_and_refuses_to_append(place):
    with place.fs.transaction:
        with pytest.raises(ZeroDivisionError), place.fs.open(place.digits, "w") as file:
            file.write("half") / 0
        with pytest.raises(gs.Unsupported, match="transaction"):
            place.fs.open(place.digits, "ab")
        place.fs.open(f"{place.root}/unclosed", "wb").write(b"x")
    assert place.contents() == {"digits": DIGITS, "unclosed": b"x"}


def test_a_transaction_completes_its_files_and_keeps_the_doubt(place):
    with place.fs.transaction:
        with (
            pytest.raises(ZeroDivisionError),
            fsspec.core.OpenFile(place.fs, place.digits, "w") as f,
        ):
            f.write("half") / 0
        (unclosed := place.fs.open(f"{place.root}/text", "w")).write("text")
    assert unclosed.closed
    assert place.contents() == {"digits": DIGITS, "digits.partial": b"half", "text": b"text"}


def test_a_failed_transaction_closes_its_files(local, tmp_path):
    before = support.open_descriptors()
    with pytest.raises(ZeroDivisionError), local.transaction:
        local.write_text(tmp_path / "f", "x") / 0
    assert support.open_descriptors() <= before
    assert os.listdir(tmp_path) == []


def test_pickling(place):
    opened = fsspec.open(f"{place.url}/digits", device="cpu", **place.options)
    assert pickle.loads(pickle.dumps(opened.fs)) == opened.fs
    with pickle.loads(pickle.dumps(opened)) as file:
        file.read(4)
        with pickle.loads(pickle.dumps(file)) as copy:
            assert copy.read_array().tobytes() == b"456789"
    with place.fs.open(place.digits, "wb") as file, pytest.raises(TypeError, match="pickle"):
        pickle.dumps(file)


def test_a_full_name_opens_the_same_file(place):
    name = place.fs.unstrip_protocol(place.digits)
    assert name.startswith("gds:")
    assert fsspec.url_to_fs(name, **place.options)[1] == place.digits
    assert place.fs.cat_file(name) == DIGITS


def test_pandas(place):
    pandas = optional("pandas")
    optional("pyarrow")
    frame = pandas.DataFrame({"x": np.arange(50_000), "name": "é"})
    options = {"storage_options": place.options}
    frame.to_csv(f"{place.url}/f.csv.gz", index=False, **options)
    frame.to_parquet(f"{place.url}/f.parquet", **options)
    assert pandas.read_csv(f"{place.url}/f.csv.gz", **options).equals(frame)
    assert pandas.read_parquet(f"{place.url}/f.parquet", **options).equals(frame)
    assert pandas.read_parquet(io.BytesIO(place.contents()["f.parquet"])).equals(frame)


def test_a_partitioned_parquet_dataset(place):
    pyarrow, parquet = optional("pyarrow"), optional("pyarrow.parquet")
    table = pyarrow.table({"x": np.arange(1000), "part": np.arange(1000) % 3})
    parquet.write_to_dataset(table, f"{place.root}/set", ["part"], filesystem=place.fs)
    found = parquet.read_table(f"{place.root}/set", filesystem=place.fs, filters=[("part", "=", 1)])
    assert found["x"].to_pylist() == list(range(1, 1000, 3))


def test_numpy(place):
    array = np.arange(300_000, dtype=np.float32).reshape(-1, 3)
    with place.fs.open(f"{place.root}/a.npy", "wb") as file:
        np.save(file, array)
    with place.fs.open(f"{place.root}/a.npz", "wb") as file:
        np.savez(file, a=array)
    with place.fs.open(f"{place.root}/a.npy") as npy, place.fs.open(f"{place.root}/a.npz") as npz:
        assert np.array_equal(np.load(npy), array)
        assert np.array_equal(np.load(npz)["a"], array)


def test_a_mapper(place):
    mapper = place.fs.get_mapper(place.root)
    mapper["a/b"] = b"x"
    del mapper["digits"]
    assert dict(mapper) == place.contents() == {"a/b": b"x"}
    assert mapper.getitems(["a/b", "missing"], on_error="omit") == {"a/b": b"x"}


def test_local_paths_mean_what_they_do_to_the_system(local, tmp_path, monkeypatch):
    (tmp_path / "real/inner").mkdir(parents=True)
    (tmp_path / "link").symlink_to("real/inner")
    (tmp_path / "real/f").write_bytes(DIGITS)
    monkeypatch.chdir(tmp_path)
    for path in ("real/f", "./real//f", "link/../f", "gds://real/f", tmp_path / "real/f"):
        assert local.cat_file(path) == DIGITS


def test_drafts_are_not_listed(local, tmp_path):
    (tmp_path / ".gds-store-drafts-1").mkdir()
    assert local.ls(tmp_path) == local.find(tmp_path, withdirs=True)[1:] == []


def test_a_wrapped_local_filesystem_gets_the_local_engine(tmp_path):
    (tmp_path / "f").write_bytes(DIGITS)
    transfers = []
    options = {"page_cache": "bypass", "on_transfer": transfers.append}
    with fsspec.open(f"gds::file://{tmp_path}/f", **options) as file:
        assert file.read() == DIGITS
    assert "bypass" in transfers[0].reason


def test_gds_is_set_under_the_protocol(tmp_path, cupy, working_cufile):
    (tmp_path / "f").write_bytes(DIGITS)
    transfers = []
    options = {"gds": {"gds": "require", "on_transfer": transfers.append}}
    with fsspec.open(f"gds://{tmp_path}/f", **options) as file:
        assert file.read_array().tobytes() == DIGITS
    assert [transfer.route for transfer in transfers] == ["cufile"]


def test_a_longer_chain(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("inner/f", payload := noise(MIB) * 9)
    with fsspec.open(f"gds::zip://inner/f::file://{tmp_path}/a.zip") as file:
        assert file.read_array().tobytes() == payload


def test_options_that_are_not_ours_go_to_the_wrapped_filesystem(s3):
    s3.put("f", DIGITS)
    options = s3_options(s3.server.endpoint) | {"device": "cpu"}
    with fsspec.open(f"gds::{s3.url}/f", **options) as file:
        assert file.read_array().tobytes() == DIGITS
        assert s3_tools.SECRET not in f"{file!r} {file.fs!r}"
        assert fsspec.url_to_fs(f"gds::{s3.url}/other", **options)[0] is file.fs


def test_bad_options_are_refused(local, tmp_path):
    with pytest.raises(TypeError, match="devise"):
        fsspec.filesystem("gds", devise="cpu")
    with pytest.raises(ValueError, match="page_cache"):
        fsspec.filesystem("gds", page_cache="maybe")
    with pytest.raises(ValueError, match="either"):
        fsspec.filesystem("gds", fs=local, target_protocol="memory")
    with pytest.raises(TypeError, match="version_id"):
        fsspec.filesystem("gds", target_protocol="memory").cat_file("f", version_id="1")
    with pytest.raises(ValueError, match="mode"):
        local.open(tmp_path / "f", "r+b")
    with pytest.raises(ValueError, match="mode"):
        local.pipe_file(tmp_path / "f", b"", mode="append")


def test_a_signed_url_is_read_and_never_shown(tmp_path):
    optional("aiohttp")
    (tmp_path / "f").write_bytes(DIGITS)
    with servers.Server(servers.files(tmp_path)) as server:
        fs, url = fsspec.url_to_fs(f"gds::{server.url}/f?signature=hush")
        with fs.open(url) as file:
            assert file.read_array().tobytes() == DIGITS
            assert "hush" not in repr(file)
        assert {request.target for request in server.requests} == {"/f?signature=hush"}
        server.fault = lambda request, answer: servers.Response(403)
        for call in (fs.exists, fs.cat_file, fs.open):
            with pytest.raises(gs.PermissionDenied) as caught:
                call(url)
            assert "hush" not in f"{caught.value} {caught.value.__cause__}"
    with pytest.raises(ConnectionError):
        fsspec.filesystem("gds", target_protocol="http", headers={"new": "session"}).exists(url)


def test_a_bad_key_is_an_error_and_not_a_missing_file(s3):
    if s3.server.kind != "SeaweedFS":
        pytest.skip("moto checks no credentials")
    options = s3_options(s3.server.endpoint) | {"secret": "wrong-secret"}
    fs, root = fsspec.url_to_fs(f"gds::{s3.url}", s3=options)
    for call in (fs.exists, fs.isfile, fs.isdir, fs.cat_file):
        with pytest.raises(gs.PermissionDenied) as caught:
            call(f"{root}/f")
        assert "wrong-secret" not in str(caught.value)


def test_get_onto_itself_keeps_the_file(local, tmp_path):
    (tmp_path / "f").write_bytes(DIGITS)
    local.get(str(tmp_path / "f"), str(tmp_path / "f"))
    assert (tmp_path / "f").read_bytes() == DIGITS


def test_a_failed_get_leaves_the_old_file(place, tmp_path):
    class Interrupting(fsspec.Callback):
        def relative_update(self, inc=1):
            raise ZeroDivisionError

    (tmp_path / "old").write_bytes(b"old")
    (tmp_path / "link").symlink_to("old")
    with pytest.raises(ZeroDivisionError):
        place.fs.get_file(place.digits, tmp_path / "link", callback=Interrupting())
    assert (tmp_path / "old").read_bytes() == b"old"
    place.fs.get_file(place.digits, tmp_path / "link")
    assert (tmp_path / "old").read_bytes() == DIGITS


def test_put_of_a_file_that_shrinks_fails(place, tmp_path):
    class Shrinking(fsspec.Callback):
        calls = 0

        def call(self, *arguments, **options):
            os.truncate(tmp_path / "source", 3)
            self.calls += 1
            assert self.calls < 100, "it waits for bytes that will never come"

    (tmp_path / "source").write_bytes(noise(MIB))
    with pytest.raises(gs.Changed):
        place.fs.put_file(tmp_path / "source", place.digits, callback=Shrinking())
    assert place.contents()["digits"] == DIGITS


def test_put_that_creates_loses_to_a_file_made_meanwhile(local, tmp_path):
    class Racing(fsspec.Callback):
        def relative_update(self, inc=1):
            (tmp_path / "target").write_bytes(b"first")

    (tmp_path / "source").write_bytes(DIGITS)
    with pytest.raises(FileExistsError):
        local.put_file(tmp_path / "source", tmp_path / "target", Racing(), mode="create")
    assert (tmp_path / "target").read_bytes() == b"first"


def test_put_asks_for_no_bucket(s3, tmp_path, monkeypatch):
    fs, root = fsspec.url_to_fs(f"gds::{s3.url}", s3=s3_options(s3.server.endpoint))
    made = []
    monkeypatch.setattr(fs.target.filesystem, "makedirs", lambda path, **_: made.append(path))
    (tmp_path / "f").write_bytes(DIGITS)
    fs.put_file(tmp_path / "f", f"{root}/f")
    assert not made
    assert s3.contents() == {"f": DIGITS}


def test_a_tree_is_copied(place):
    place.put("tree/branch/leaf", DIGITS)
    place.fs.copy(f"{place.root}/tree", f"{place.root}/copy", recursive=True)
    assert place.contents()["copy/branch/leaf"] == DIGITS


def test_touch_can_keep_the_bytes(local, tmp_path):
    (tmp_path / "f").write_bytes(DIGITS)
    os.utime(tmp_path / "f", (0, 0))
    local.touch(tmp_path / "f", truncate=False)
    assert (tmp_path / "f").read_bytes() == DIGITS
    assert (tmp_path / "f").stat().st_mtime > 0


def test_a_read_does_not_move_an_append(place):
    with place.fs.open(place.digits, "ab") as file:
        assert place.fs.cat_file(place.digits, 0, 3) == b"012"
        file.write(b"ab")
    assert place.contents()["digits"] == DIGITS + b"ab"


def test_put_makes_parents_on_an_asynchronous_filesystem(tmp_path):
    below = fsspec.filesystem("dir", path=str(tmp_path), target_protocol="file")
    (tmp_path / "f").write_bytes(DIGITS)
    fsspec.filesystem("gds", fs=below).put_file(tmp_path / "f", "new/f")
    assert (tmp_path / "new/f").read_bytes() == DIGITS
