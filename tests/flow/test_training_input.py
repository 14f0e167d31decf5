import io
import subprocess
import tarfile

import numpy as np
import pytest

import gds_store as gs
from gds_store.flow.epoch import Consumer, EpochPlan, Position
from gds_store.flow.sources import tars
from tests.flow.parts import parts_of
from tests.formats.samples import to_numpy
from tests.support import MIB, Watched, noise, optional


def write_tar(path, members, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name, payload in members:
            (info := tarfile.TarInfo(name)).size = len(payload)
            archive.addfile(info, io.BytesIO(payload))


def shards(folder, count=4, samples=25, size=700, mode="w"):
    expected = [
        {"__key__": f"a.b/{n:04}", "jpg": noise(size + n, n), "left.cls": b"%d" % n}
        for n in range(count * samples)
    ]
    for number in range(count):
        some = expected[number * samples :][:samples]
        members = [(f"{s['__key__']}.{suffix}", s[suffix]) for s in some for suffix in list(s)[1:]]
        write_tar(folder / f"{number}.tar", members, mode)
    return expected


def plainly(samples):
    return [
        {k: v if k == "__key__" else to_numpy(v).tobytes() for k, v in s.items()} for s in samples
    ]


@pytest.mark.parametrize("mode", ["w", "w:gz"])
@pytest.mark.parametrize("service", ["fs", "s3"])
def test_samples_in_order_and_in_shares(tmp_path, request, monkeypatch, mode, service):
    monkeypatch.setattr(tars, "WINDOW_BYTES", 40_000)
    expected, store = shards(tmp_path, mode=mode), gs.Store(tmp_path)
    if service == "s3":
        s3 = request.getfixturevalue("s3")
        for path in tmp_path.iterdir():
            s3.put(path.name, path.read_bytes())
        store = gs.Store(s3.url, options=s3.options)
    flow = gs.Flow.from_tar((store, "*.tar"))
    assert plainly(flow) == expected
    assert plainly(flow.skip(30)) == expected[30:]
    assert plainly(flow.shard(2, 3).skip(1)) == expected[5::3]
    assert plainly(flow.shard(0, 3, even=True)) == expected[:99:3]
    shuffled = plainly(flow := gs.Flow.from_tar((store, "*.tar"), shuffle_seed=1))
    assert expected != shuffled
    assert sorted(shuffled, key=lambda sample: sample["__key__"]) == expected
    assert plainly(flow.skip(40)) == shuffled[40:]


@pytest.mark.parametrize("form", ["gnu", "posix", "ustar"])
def test_what_gnu_tar_makes(tmp_path, form):
    (folder := tmp_path / ("d" * 90) / ("é" * 20)).mkdir(parents=True)
    for name in ("1.JPG", "1.txt", "._1.txt", "2.txt", "README"):
        (folder / name).write_bytes(name.encode() * (name != "2.txt"))
    subprocess.run(
        ["tar", "--sort=name", "-H", form, "-cf", "a.tar", "d" * 90], cwd=tmp_path, check=True
    )
    found = plainly(gs.Flow.from_tar(tmp_path / "a.tar"))
    key = str(folder.relative_to(tmp_path))
    assert found == [
        {"__key__": f"{key}/1", "jpg": b"1.JPG", "txt": b"1.txt"},
        {"__key__": f"{key}/2", "txt": b""},
    ]


@pytest.mark.parametrize("apart", [2, 5000])
def test_members_that_lie_apart_are_refused(tmp_path, apart):
    names = [f"{n}.jpg" for n in range(apart)]
    write_tar(tmp_path / "a.tar", [(name, b"") for name in [*names, f"{apart - 2}.cls"]])
    with pytest.raises(gs.FormatError, match=f"'{apart - 2}' lie apart"):
        gs.Flow.from_tar((gs.Store(tmp_path, device="cpu"), "a.tar")).collect()


def test_a_shard_that_gives_nothing_says_why(tmp_path):
    write_tar(tmp_path / "a.tar", [("1", b""), ("2", b"")])
    with pytest.raises(gs.FormatError, match="it has no sample"):
        gs.Flow.from_tar(tmp_path / "a.tar").collect()
    (tmp_path / "a.tar").write_bytes(b"\x28\xb5\x2f\xfd" + noise(2000))
    with pytest.raises(gs.Unsupported, match="zstd"):
        gs.Flow.from_tar(tmp_path / "a.tar").collect()


@pytest.mark.parametrize("mode", ["w", "w:gz", "w:bz2", "w:xz"])
@pytest.mark.parametrize("error", [gs.PermissionDenied("denied"), ValueError("of a layer")])
def test_the_storages_error_comes_as_it_is(tmp_path, monkeypatch, mode, error):
    def fail(moved):
        if moved >= limit:
            raise error

    monkeypatch.setattr(tars, "WINDOW_BYTES", 4000)
    shards(tmp_path, 2, 10, mode=mode)
    for limit in 0, 4000, 9000:  # noqa: B007
        store = gs.Store(tmp_path, device="cpu", layers=[Watched(fail)])
        for seed in None, 1:
            with pytest.raises(type(error)) as raised:
                gs.Flow.from_tar((store, "*.tar"), shuffle_seed=seed).collect()
            assert raised.value is error


@pytest.mark.parametrize("consumers", [1, 4])
def test_a_shuffle_mixes_shards_of_any_size_to_the_end(tmp_path, consumers):
    for label, count in enumerate([400, 400, 800, 1600]):
        write_tar(tmp_path / f"{label}.tar", [(f"{label}_{n}.cls", b"") for n in range(count)])
    flow = gs.Flow.from_tar((gs.Store(tmp_path, device="cpu"), "*.tar"), shuffle_seed=0)
    division = EpochPlan(*parts_of(flow.map(lambda s: s["__key__"][0]).batch(32)), None, None)
    batches = [*division.items(Consumer(0, consumers), Position())]
    assert len(batches) == 100 // consumers
    assert all(len({*batch}) > 1 for batch in batches)


@pytest.mark.parametrize("skipped", [0, 1])
def test_damage_is_a_format_error(tmp_path, skipped):
    write_tar(path := tmp_path / "a.tar", [(f"{n}.bin", noise(1024)) for n in range(3)])
    whole = path.read_bytes()
    for payload, words in [
        (whole[:2500], "truncated"),
        (whole[:3072], "no end mark"),
        (whole[:1540] + b"x" + whole[1541:], "offset 1536 is damaged"),
        (whole * 2, "more follows"),
        (b"text" * 999, "no tar archive"),
        (b"", "no tar archive"),
    ]:
        path.write_bytes(payload)
        with pytest.raises(gs.FormatError, match=words):
            gs.Flow.from_tar(path).skip(skipped).collect()


@pytest.mark.parametrize("source", ["files", "chunks", "rows", "tar"])
def test_what_is_skipped_is_not_read(tmp_path, source):
    shards(tmp_path, 16, 1, MIB)
    np.save(tmp_path / "x.npy", np.zeros((16, MIB), "u1"))
    store = gs.Store(tmp_path, device="cpu", on_transfer=(transfers := []).append)
    flow = {
        "files": lambda: gs.Flow.from_files((store, "*.tar"), shuffle_seed=3),
        "chunks": lambda: gs.Flow.from_chunks((store, "x.npy"), chunk_bytes=MIB, offset=128),
        "rows": lambda: gs.Flow.from_rows(gs.open_array((store, "x.npy")), rows=1),
        "tar": lambda: gs.Flow.from_tar((store, "*.tar")),
    }[source]()
    assert len(flow.map(len).batch(2).skip(7).collect()) == 1
    assert sum(transfer.nbytes for transfer in transfers) < 2.5 * MIB


def test_skips_and_even_shards_anywhere():
    flow = gs.Flow.from_iter(range(20))
    assert flow.skip(17).collect() == [17, 18, 19]
    assert flow.filter(lambda n: n % 2).skip(8).collect() == [17, 19]
    assert flow.batch(3).skip(6).collect() == [[18, 19]]
    assert [len(flow.shard(n, 3, even=True).collect()) for n in range(3)] == [6] * 3
    assert flow.skip(99).collect() == []
    with pytest.raises(ValueError, match="negative"):
        flow.skip(-1)


def test_shuffled_files_are_each_given_once(tmp_path):
    for number in range(20):
        (tmp_path / f"{number:02}").write_bytes(bytes(number))
    one, again, other = (
        gs.Flow.from_files(tmp_path / "*", shuffle_seed=seed).map(len) for seed in (1, 1, 2)
    )
    assert one.collect() == again.collect() != other.collect()
    assert sorted(n for i in range(3) for n in one.shard(i, 3, even=True)) == sorted(
        one.collect()[:18]
    )


def test_rows_of_zarr(tmp_path):
    values = np.arange(60).reshape(20, 3)
    array = optional("zarr").create_array(tmp_path, data=values, chunks=(6, 2))
    np.testing.assert_array_equal(
        np.concatenate(gs.Flow.from_rows(array, rows=8).collect()), values
    )
    flow = gs.Flow.from_rows(array, rows=8, shuffle_seed=0).map_gpu(lambda batch: batch[:, :, 0])
    assert sorted(found := np.concatenate(flow.collect()).tolist()) == [*values[:, 0]] != found
