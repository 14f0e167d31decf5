"""HDF5, raw and joined arrays, beside h5py and NumPy."""

import gzip
import itertools
import pickle
import subprocess
import sys
import tarfile
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import gds_store as gs
from gds_store.formats.chunks import array as chunked
from gds_store.store.handle import Handle
from tests.formats.samples import assert_same, numbers, replace, to_numpy
from tests.support import MIB, optional

h5py = optional("h5py")

FILTERS = [
    {},
    {},
    {"compression": "gzip"},
    {"compression": "gzip", "shuffle": True},
    {"compression": "lzf", "shuffle": True, "fletcher32": True},
]


def indices(shape):
    rows = hnp.arrays("i8", st.integers(0, 6), elements=st.integers(-shape[0], shape[0] - 1))
    return (
        hnp.basic_indices(shape, allow_newaxis=True)
        | rows
        | hnp.integer_array_indices(shape)
        | st.tuples(st.just(...), hnp.arrays(bool, shape[-1]))
    )


@pytest.mark.parametrize("device", ["cpu", "auto"])
@given(hnp.array_shapes(max_dims=3, max_side=7), st.sampled_from(["f4", ">i2", "u1"]), st.data())
def test_any_index_of_any_layout(tmp_path, monkeypatch, device, shape, dtype, data):
    monkeypatch.setattr(chunked, "SLAB_BYTES", data.draw(st.sampled_from([16, MIB])))
    layout = {"fillvalue": 9}
    if data.draw(st.integers(0, 4)):
        layout["chunks"] = tuple(data.draw(st.integers(1, length)) for length in shape)
        layout |= data.draw(st.sampled_from(FILTERS))
        layout["maxshape"] = tuple(data.draw(st.sampled_from([n, n + 5, None])) for n in shape)
    path, values = tmp_path / "a.h5", numbers(*shape, dtype=dtype)
    libver, before = (data.draw(st.sampled_from(s)) for s in ([None, "latest"], [0, 1 << 16]))
    with h5py.File(path, "w", libver=libver, userblock_size=before) as file:
        dataset = file.create_dataset("group/t", shape, dtype, **layout)
        if written := data.draw(st.sampled_from([99, 99, 1, 0])):
            dataset[:written] = values[:written]
        expected = dataset[...]
    lazy = pickle.loads(pickle.dumps(gs.open_array(path, name="group/t", device=device)))
    for _ in range(4):
        index = data.draw(indices(shape))
        assert_same(lazy[index], expected[index])


@pytest.mark.parametrize("device", ["cpu", "auto"])
@given(st.lists(st.integers(0, 4), min_size=1, max_size=4).filter(sum), st.data())
def test_any_index_of_joined_files(tmp_path, device, lengths, data):
    inner = data.draw(hnp.array_shapes(min_dims=0, max_dims=2, max_side=3))
    expected, paths = numbers(sum(lengths), *inner), []
    for number, part in enumerate(np.split(expected, np.cumsum(lengths)[:-1])):
        paths.append(path := tmp_path / f"{number}.npy")
        match data.draw(st.sampled_from(["plain", "plain", "odd", "hdf5"])):
            case "hdf5":
                with h5py.File(path, "w") as file:
                    file.create_dataset("t", data=part, compression="gzip" if len(part) else None)
            case kind:
                np.save(path, part.astype(">f4", order="F") if kind == "odd" else part)
    lazy = gs.open_array(paths, device=device)
    for _ in range(4):
        index = data.draw(indices(expected.shape))
        assert_same(lazy[index], expected[index])
    batches = gs.Flow.from_rows(lazy, rows=3).map_gpu(lambda batch: batch).collect()
    assert_same(np.concatenate([*map(to_numpy, batches)]), expected)


@pytest.mark.parametrize("chunks", [None, (4, 2048), (64, 1024)])
def test_unfiltered_rows_are_one_transfer_straight_to_the_gpu(working_cufile, tmp_path, chunks):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("t", data=(values := numbers(256, 2048)), chunks=chunks)
        file.create_dataset("z", data=values, compression="gzip")
    store = gs.Store(tmp_path, gds="require", on_transfer=(transfers := []).append)
    lazy, rows = gs.open_array((store, "a.h5"), name="t"), [200, 3, 77]
    transfers.clear()
    assert_same(lazy[rows], values[rows])
    assert [(t.route, t.nbytes) for t in transfers] == [("cufile", values[rows].nbytes)]
    with pytest.raises(gs.GdsUnavailable, match="on the host"):
        gs.open_array((store, "a.h5"), name="z")[0]


def test_other_kinds_of_dataset(tmp_path):
    records = np.array([(1, 2.0), (3, 4.0)], [("a", "u1"), ("b", "f8")])
    compact = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    compact.set_layout(h5py.h5d.COMPACT)
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["records"], file["flags"], file["one"], file["half"] = (
            records,
            [True, False],
            7,
            np.ones(2, "f2"),
        )
        file.create_dataset("compact", data=numbers(3, 2), dcpl=compact)
        file.create_dataset("scaled", data=numbers(9, dtype="i4"), scaleoffset=0)
        for name in (names := list(file)):
            assert file[name][...].size
        expected = {name: file[name][...] for name in names}
        file["nothing"] = h5py.Empty("f4")
        file.create_dataset("group/refs", (1,), h5py.ref_dtype)[0] = file["one"].ref
        file["loop"] = h5py.SoftLink("/loop")
    for name, values in expected.items():
        assert_same(gs.open_array(path, name=name, device="cpu")[...], values)
    for name, error in {
        "nothing": gs.Unsupported,
        "group/refs": gs.Unsupported,
        "loop": KeyError,
        "group": KeyError,
        "typo": KeyError,
        None: ValueError,
    }.items():
        with pytest.raises(error, match=name or "name must say"):
            gs.open_array(path, name=name)


def test_damage_is_a_format_error(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        at = file.create_dataset("t", data=numbers(999), compression="gzip").id.get_chunk_info(0)
    whole = path.read_bytes()
    path.write_bytes(whole[:-9])
    with pytest.raises(gs.FormatError, match="truncated"):
        gs.open_array(path)
    path.write_bytes(whole[: at.byte_offset + 9] + bytes(9) + whole[at.byte_offset + 18 :])
    with pytest.raises(gs.FormatError, match="a chunk is damaged"):
        gs.open_array(path)[0]


@pytest.mark.parametrize(
    ("field", "value", "words"),
    [(2, 1 << 15, "lies outside"), (2, 24, "out of order"), (0, 12, "too short")],
)
def test_a_damaged_index_is_not_read_as_fill_values(tmp_path, field, value, words):
    with h5py.File(path := tmp_path / "a.h5", "w", libver="earliest") as file:
        file.create_dataset("t", (40,), "i4", chunks=(4,))[:20] = 1
    data = bytearray(path.read_bytes())
    # After the node's header, each chunk has a size, a mask, two coordinates and an address.
    np.frombuffer(data, "<u4", 40, data.index(b"TREE\1") + 24).reshape(5, 8)[2, field] = value
    path.write_bytes(data)
    with pytest.raises(gs.FormatError, match=words):
        gs.open_array(path)


def test_raw_files(tmp_path):
    (values := numbers(25, dtype="u2")).tofile(path := tmp_path / "train.bin")
    assert_same(gs.open_array(path, dtype="uint16")[5:], values[5:])
    assert_same(gs.open_array(path, dtype="u2", shape=(3, -1), offset=2)[1], values[9:17])
    assert gs.open_array([path, path], dtype="u2", shape=(-1, 5)).shape == (10, 5)
    for options, words in [
        ({"shape": (-1, 2)}, "no whole row"),
        ({"shape": 1 << 50}, "truncated"),
        ({"offset": 52}, "truncated"),
    ]:
        with pytest.raises(gs.FormatError, match=words):
            gs.open_array(path, dtype="u2", **options)
    with pytest.raises(TypeError, match="needs a dtype"):
        gs.open_array(path, offset=2)


def test_files_that_cannot_be_joined(tmp_path):
    np.save(tmp_path / "a.npy", numbers(2, 3)), np.save(tmp_path / "b.npy", numbers(2, 4))
    with pytest.raises(ValueError, match=r"'b.npy' is float32\[2, 4\]"):
        gs.open_array([tmp_path / "a.npy", tmp_path / "b.npy"])


def test_shuffled_rows_of_joined_files_are_one_transfer_for_each(tmp_path):
    store = gs.Store(tmp_path, on_transfer=(transfers := []).append)
    for number in (0, 1):
        np.save(tmp_path / f"{number}.npy", numbers(50, 99, start=number * 4950))
    lazy = gs.open_array([(store, "0.npy"), (store, "1.npy")])
    transfers.clear()
    assert_same(lazy[rows := np.random.default_rng(0).permutation(100)], numbers(100, 99)[rows])
    assert len(transfers) == 2


def test_the_tree_of_many_chunks_takes_few_transfers(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w", libver="earliest") as file:
        file.create_dataset("t", data=(values := numbers(3000, 1024)), chunks=(1, 1024))
    store = gs.Store(tmp_path, device="cpu", on_transfer=(transfers := []).append)
    assert_same(gs.open_array((store, "a.h5"))[::7], values[::7])
    assert len(transfers) < 10


@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize("most", [(4, None, 6), (9, 5, None)])
@pytest.mark.parametrize("written", [np.s_[:], np.s_[:1], np.s_[3:, :1, :1], np.s_[:1, 4:, 5:]])
def test_a_later_axis_that_is_unlimited(tmp_path, libver, most, written):
    with h5py.File(tmp_path / "a", "w", libver=libver) as file:
        dataset = file.create_dataset("t", (4, 5, 6), "i4", chunks=(2, 2, 2), maxshape=most)
        dataset[written] = 1 + np.arange(120).reshape(4, 5, 6)[written]
        expected = dataset[...]
    assert_same(gs.open_array(tmp_path / "a", device="cpu")[...], expected)


def test_a_long_axis_takes_no_memory_beyond_its_items(tmp_path):
    (values := np.arange(4 * MIB, dtype="u1")).tofile(tmp_path / "raw")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("t", data=np.tile(values, 2), chunks=(MIB,))
    joined = gs.open_array([tmp_path / "raw"] * 2, dtype="u1", device="cpu")
    for lazy in (joined, gs.open_array(tmp_path / "a.h5", device="cpu")):
        tracemalloc.start()
        found, (_, peak) = lazy[1:], tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert_same(found, np.tile(values, 2)[1:])
        assert peak < 12 * MIB


@pytest.mark.parametrize("name", ["npy", "npz", "safetensors", "h5", "mat", "gz", "tar", "pkl"])
def test_a_header_is_not_taken_for_raw_items(tmp_path, name):
    path, values = tmp_path / f"a.{name}", numbers(64)
    match name:
        case "npy" | "npz":
            (np.save if name == "npy" else np.savez)(path, values)
        case "safetensors":
            optional("safetensors.numpy").save_file({"t": values}, path)
        case "h5" | "mat":
            with h5py.File(path, "w", userblock_size=4096 * (name == "mat")) as file:
                file["t"] = values
        case "tar":
            with tarfile.open(path, "w") as archive:
                archive.addfile(tarfile.TarInfo("empty"))
        case _:
            path.write_bytes((gzip.compress if name == "gz" else pickle.dumps)(values))
    for shape in (None, 8):
        with pytest.raises(gs.FormatError, match=r"not raw items.*give the offset"):
            gs.open_array(path, dtype="u1", shape=shape)
    assert_same(gs.open_array(path, dtype="u1", offset=0)[:], np.fromfile(path, "u1"))


@pytest.mark.parametrize("token", [0x8B1F, 0x0280, 0x613C, 0x207B, 0])
def test_raw_items_may_begin_with_a_short_signature(tmp_path, token):
    (values := np.array([token, 11, 500, 7] * 4, "<u2")).tofile(tmp_path / "train.bin")
    assert_same(gs.open_array(tmp_path / "train.bin", dtype="<u2")[:], values)


@pytest.mark.parametrize("options", [{"compression": "lzf"}, {"scaleoffset": 0}, {"data": None}])
def test_a_read_by_h5py_says_so_and_is_refused_where_gds_is_required(cupy, tmp_path, options):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        expected = file.create_dataset("t", (9,), "i4", **{"data": numbers(9)} | options)[...]
    store = gs.Store(tmp_path, on_transfer=(transfers := []).append)
    for device, route in ("cpu", "host"), ("cuda", "bounce"):
        lazy = gs.open_array((store, "a.h5"), device=device)
        transfers.clear()
        assert_same(lazy[:], expected)
        assert {(t.route, "h5py reads it" in t.reason) for t in transfers} == {(route, True)}
    with pytest.raises(gs.GdsUnavailable, match="h5py reads it"):
        gs.open_array((gs.Store(tmp_path, gds="require"), "a.h5"))[:]
    replace(tmp_path / "a.h5", b"other")
    with pytest.raises(gs.Changed):
        lazy[:]


def test_h5py_gets_its_chunks_in_one_transfer(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        values = numbers(3000, 256)
        file.create_dataset("t", data=values, chunks=(1, 256), compression="lzf")
    store = gs.Store(tmp_path, device="cpu", on_transfer=(transfers := []).append)
    lazy = gs.open_array((store, "a.h5"))
    for first, most in (0, 6), (1, 1):
        transfers.clear()
        assert_same(lazy[first::70], values[first::70])
        assert len(transfers) <= most


def test_a_copy_that_has_kept_no_metadata_still_gets_the_tree_in_batches(tmp_path, monkeypatch):
    values = np.random.default_rng(0).integers(0, 999, (3000, 2, 256), "i4")
    with h5py.File(path := tmp_path / "a.h5", "w", userblock_size=512) as file:
        dataset = file.create_dataset(
            "t", values.shape, "i4", chunks=(1, 2, 256), compression="lzf"
        )
        dataset[1::2], dataset[::2] = values[1::2], values[::2]  # So no neighbours adjoin.
    assert_same((lazy := gs.open_array(path, device="cpu"))[...], values)
    transfer, calls = Handle._transfer, []
    monkeypatch.setattr(Handle, "_transfer", lambda *given: calls.append(1) or transfer(*given))
    assert_same(pickle.loads(pickle.dumps(lazy))[::7], values[::7])
    assert len(calls) <= 6


def test_a_new_process_finds_the_plugins(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset(
            "t", data=numbers(99, dtype="u1"), **optional("hdf5plugin").Bitshuffle()
        )
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer)[:].sum())"
    lazy = pickle.dumps(gs.open_array(path, device="cpu"))
    assert int(subprocess.check_output([sys.executable, "-c", program], input=lazy)) == 4851


def test_a_missing_filter_is_named(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("t", (4,), "u1", compression=300, allow_unknown_filter=True)
        dataset.id.write_direct_chunk((0,), b"abc")
    with pytest.raises(gs.Unsupported, match="needs the HDF5 filter 300"):
        gs.open_array(path)[:]


def test_external_links_stay_within_the_store(tmp_path):
    (tmp_path / "in").mkdir()
    with h5py.File(tmp_path / "out.h5", "w") as file:
        file["t"] = [1, 2]
    targets = {"up": "../out.h5", "absolute": tmp_path / "out.h5", "gone": "b.h5", "loop": "a.h5"}
    with h5py.File(tmp_path / "in/a.h5", "w") as file:
        for name, target in targets.items():
            file[name] = h5py.ExternalLink(target, "loop" if name == "loop" else "t")
    assert gs.open_array((gs.Store(tmp_path), "in/a.h5"), name="up")[:].tolist() == [1, 2]
    for name, error, words in [
        ("up", gs.Unsupported, "outside the store"),
        ("absolute", gs.Unsupported, "outside the store"),
        ("gone", gs.NotFound, "b.h5"),
        ("loop", gs.FormatError, "more than 16 external links"),
    ]:
        with pytest.raises(error, match=words):
            gs.open_array((gs.Store(tmp_path / "in"), "a.h5"), name=name)


def virtual(path, sources):
    layout = h5py.VirtualLayout((len(sources), 4), "i4")
    for row, (file, name) in enumerate(sources):
        layout[row] = h5py.VirtualSource(file, name, (4,))
    with h5py.File(path, "a") as file:
        file.create_virtual_dataset("v", layout, fillvalue=-1)


@pytest.mark.parametrize("device", ["cpu", "auto"])
def test_data_in_other_local_files(tmp_path, monkeypatch, device):
    (folder := tmp_path / "run/parts").mkdir(parents=True)
    values, main = numbers(5, 4, dtype="i4"), tmp_path / "run/a.h5"
    values[4].tofile(raw := folder / "4.raw")
    for row in range(5):
        with h5py.File(folder.parent / "0.h5" if row == 0 else folder / f"{row}.h5", "w") as file:
            how = {"data": values[row], "compression": "lzf"}
            file.create_dataset("t", (4,), "i4", **(how if row < 4 else {"external": raw}))
    with h5py.File(main, "w") as file:
        file["link"] = h5py.ExternalLink("parts/3.h5", "t")
        file.create_dataset("raw", (4,), "i4", external="parts/4.raw")
    names = [str(tmp_path / "moved/0.h5"), str(folder / "1.h5"), "parts/2.h5", ".", "parts/4.h5"]
    virtual(main, [(name, "link" if name == "." else "t") for name in names])
    monkeypatch.chdir(tmp_path)
    assert_same(gs.open_array(main, name="raw", device=device)[:], values[4])
    store = gs.Store(main.parent, device=device, on_transfer=(transfers := []).append)
    lazy = gs.open_array((store, "a.h5"), name="v")
    transfers.clear()
    assert_same(lazy[::-1], values[::-1])
    assert any("other files" in transfer.reason for transfer in transfers)
    lazy = pickle.loads(pickle.dumps(gs.open_array(main, name="v", device=device)))
    assert_same(lazy[[4, 1], 1:], values[[4, 1], 1:])
    (folder / "2.h5").unlink()
    with pytest.raises(gs.Changed, match=r"2\.h5"):
        lazy[:]


def test_data_in_other_files_is_never_read_as_fill_values(tmp_path):
    (folder := tmp_path / "in").mkdir()
    for path in tmp_path / "out.h5", folder / "b.h5":
        with h5py.File(path, "w") as file:
            file["t"] = numbers(4, dtype="i4")
            file.create_dataset("raw", (4,), "i4", external="b.raw")
    (folder / "cut.h5").write_bytes((folder / "b.h5").read_bytes()[:-9])
    for source, error, words in [
        (("../out.h5", "t"), gs.Unsupported, "outside the store"),
        ((str(tmp_path / "out.h5"), "t"), gs.Unsupported, "outside the store"),
        (("gone.h5", "t"), gs.NotFound, r"gone\.h5"),
        (("b.h5", "typo"), gs.FormatError, "is missing"),
        (("b.h5", "raw"), gs.Unsupported, "no sure place"),
        (("cut.h5", "t"), gs.FormatError, "truncated"),
        (("a.h5", "v"), gs.FormatError, "more than 16 links"),
        (("b%%.h5", "t"), gs.Unsupported, "pattern"),
    ]:
        (folder / "a.h5").unlink(missing_ok=True)
        virtual(folder / "a.h5", [source])
        with pytest.raises(error, match=words):
            gs.open_array(folder / "a.h5")
    (remote := gs.Store("memory://")).write("a.h5", (folder / "a.h5").read_bytes())
    with pytest.raises(gs.Unsupported, match="not local"):
        gs.open_array((remote, "a.h5"))


def test_a_record_that_h5py_would_overrun_is_refused(tmp_path):
    (short := h5py.h5t.IEEE_F32LE.copy()).set_fields(15, 7, 8, 0, 7)
    short.set_precision(16), short.set_size(2)
    record = h5py.h5t.create(h5py.h5t.COMPOUND, 6)
    record.insert(b"a", 0, short), record.insert(b"b", 2, h5py.h5t.STD_I32LE)
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        h5py.h5d.create(file.id, b"t", record, h5py.h5s.create_simple((2,)))
    with pytest.raises(gs.Unsupported, match="would overlap"):
        gs.open_array(path, device="cpu")


def test_strings_of_varying_length_are_only_for_numpy(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["t"] = ["a", "bc"]
    assert gs.open_array(path, device="cpu")[1] == b"bc"
    with pytest.raises(TypeError, match="varying length"):
        gs.open_array([path, path], device="cpu")
    with pytest.raises(TypeError, match='device="cpu" and no framework'):
        gs.open_array(path, device="cpu", framework="torch")


def test_text_is_not_taken_for_raw_numbers(tmp_path):
    np.savetxt(path := tmp_path / "a.csv", numbers(4, 4), delimiter=",")
    with pytest.raises(gs.FormatError, match="it is text"):
        gs.open_array(path, dtype="f4")
    assert gs.open_array(path, dtype="u1", device="cpu")[:].tobytes() == path.read_bytes()


@pytest.mark.parametrize("chunks", [None, (4,)])
def test_a_vast_dataset_that_is_mostly_unwritten(tmp_path, chunks):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("t", (1 << 55,), "u1", chunks=chunks, fillvalue=7)
        if chunks:
            dataset[-2] = 1
        expected = dataset[-6:]
    assert_same(gs.open_array(path)[-6:], expected)


@pytest.mark.parametrize("compression", ["gzip", "lzf"])
def test_a_failure_of_the_storage_is_raised_as_it_is(tmp_path, monkeypatch, compression):
    values = np.random.default_rng(0).integers(0, 1 << 30, (2, 60_000), "i4")
    with h5py.File(path := tmp_path / "a.h5", "w", libver="latest") as file:
        layout = {"chunks": (2, 20_000), "maxshape": (4, None), "compression": compression}
        dataset = file.create_dataset("t", data=values, **layout)
        file.create_dataset("x", data=values[0], maxshape=(None,)).make_scale()
        dataset.dims[1].attach_scale(file["x"])
    transfer = Handle._transfer

    def failing(*arguments):
        if next(countdown) == 0:
            raise gs.PermissionDenied("the keys have ended")
        return transfer(*arguments)

    monkeypatch.setattr(Handle, "_transfer", failing)
    countdown = itertools.count(1)
    assert_same(gs.open_array(path, name="t")[...], values)
    for number in range(next(countdown) - 1):
        countdown = itertools.count(number, -1)
        with pytest.raises(gs.PermissionDenied, match="the keys have ended"):
            gs.open_array(path, name="t")[...]


def test_a_user_block_of_json_is_no_index(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w", userblock_size=2048) as file:
        file["x"] = np.arange(3)
    with path.open("r+b") as file:
        file.write(b'{"notes": "' + b"a" * 1500 + b'"}')
    assert gs.open_array(path, name="x", device="cpu")[:].tolist() == [0, 1, 2]
