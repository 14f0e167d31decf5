"""Batches of blocks, between their files and scattered memory."""

import errno
import os
from itertools import accumulate

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gds_store import core
from gds_store.core import Access
from tests.core.places import parts_of
from tests.support import MIB, drop_from_cache, noise, open_descriptors

PAYLOAD = noise(5 * MIB)
sizes = st.sampled_from([0, 1, 4095, 4096, 70_001, 128 << 10, 2 * MIB, 2 * MIB + 1])


def bit_by_bit(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc ^ 0xFFFFFFFF


def move(memory, folder, blocks, *, write=False, trailer=b"trailer", **options):
    """A block is a list of views. The table names them last first, so no two are in order."""
    views = [view for block in blocks for view in block][::-1]
    ends = list(accumulate(view.nbytes for view in views))
    parts = parts_of([(end - v.nbytes, 0, v.nbytes) for end, v in zip(ends, views, strict=True)])
    names, bounds = [str(n) for n in range(len(blocks))], [0, *accumulate(map(len, blocks))]
    if write:
        for name in names:
            (folder / name).unlink(missing_ok=True)
        core.create_files(str(folder), names)
    usual = {"cufile": False, "verify": True, "access": Access.BUFFERED, "seal": 7, "workers": 3}
    given = str(folder), names, [trailer] * len(names), views, parts[::-1].copy(), bounds
    return core.move_blocks(*given, memory.ring, write, staging_bytes=16 * MIB, **usual | options)


@pytest.mark.parametrize("nbytes", [0, 7, 255, 256, 259, 512, 4095, 4096, 4097, 3 * 4096 + 13])
def test_the_checksum_is_crc32c(nbytes):
    data = PAYLOAD[:nbytes]
    assert core.extend_crc32c(core.extend_crc32c(0, data[:3]), data[3:]) == bit_by_bit(data)
    assert core.extend_crc32c(0, data) == bit_by_bit(data)


@given(
    blocks=st.lists(st.lists(sizes, max_size=2), max_size=3),
    skew=st.sampled_from([0, 1]),
    access=st.sampled_from(Access),
    verify=st.booleans(),
    workers=st.integers(1, 4),
)
def test_any_pages_reach_their_files_and_return(memory, tmp_path, blocks, skew, **options):
    pages = [[PAYLOAD[n + i :][:n] for n in block] for i, block in enumerate(blocks)]
    sources = [[memory.of(page, skew) for page in block] for block in pages]
    assert move(memory, tmp_path, sources, write=True, **options) == [0] * len(blocks)
    for number, block in enumerate(pages):
        body = b"".join(block) + b"trailer"
        crc = core.extend_crc32c(0, body + str(number).encode()).to_bytes(4, "little")
        same = (path := tmp_path / str(number)).read_bytes() == body + crc
        assert same
        assert path.stat().st_mtime_ns % 10**9 == (7 + path.stat().st_ino) % 10**9
        if options["access"] != Access.BUFFERED:
            drop_from_cache(path)
    outs = [[memory.empty(n, skew) for n in block] for block in blocks]
    assert move(memory, tmp_path, outs, **options) == [0] * len(blocks)
    same = list(map(memory.to_bytes, outs)) == list(map(b"".join, pages))
    assert same


def test_a_cold_block_is_read_into_many_whole_pages(memory, tmp_path):
    pages = [PAYLOAD[at : at + 4096] for at in range(0, 5 * MIB - 4096, 4096)]
    move(memory, tmp_path, [list(map(memory.of, pages))], write=True)
    drop_from_cache(tmp_path / "0")
    outs = [memory.empty(4096) for _ in pages]
    assert move(memory, tmp_path, [outs], access=Access.DIRECT) == [0]
    same = memory.to_bytes(outs) == b"".join(pages)
    assert same


@pytest.mark.parametrize("nbytes", [5000, 2 * MIB + 5])
@pytest.mark.parametrize("verify", [False, True])
def test_each_damaged_file_fails_by_itself(memory, tmp_path, nbytes, verify):
    move(memory, tmp_path, [[memory.of(PAYLOAD[:nbytes])]] * 9, write=True)
    for name, offset in (("0", 0), ("1", nbytes - 1), ("2", nbytes), ("3", nbytes + 10)):
        with open(tmp_path / name, "r+b") as file:
            os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 1]), offset)
    os.truncate(tmp_path / "4", nbytes)
    (tmp_path / "5").write_bytes((tmp_path / "8").read_bytes())
    (tmp_path / "6").unlink()
    os.mkfifo(tmp_path / "6")
    (tmp_path / "7").unlink()
    os.utime(tmp_path / "8", ns=(0, 0))
    outs, before = [[memory.empty(nbytes)] for _ in range(9)], open_descriptors()
    assert move(memory, tmp_path, outs, verify=verify) == [errno.EBADMSG] * 7 + [errno.ENOENT, 0]
    assert open_descriptors() == before
    assert (tmp_path / "8").stat().st_mtime_ns, "it has its seal again"


def test_a_missing_folder_and_bad_bounds(memory, tmp_path):
    assert move(memory, tmp_path / "gone", [[memory.empty(1)]]) == [errno.ENOENT]
    with pytest.raises(FileNotFoundError):
        core.create_files(str(tmp_path / "gone"), ["a"])
    rest = memory.ring, False, False, True, Access.BUFFERED, 0, 1, MIB
    (tmp_path / "a").touch()
    with pytest.raises(ValueError, match="bounds"):
        core.move_blocks(str(tmp_path), ["a"], [b""], [], parts_of([]), [0, 1], *rest)
    with pytest.raises(IndexError, match="outside its memory"):
        core.move_blocks(str(tmp_path), ["a"], [b""], [], parts_of([(0, 0, 1)]), [0, 1], *rest)


@pytest.mark.parametrize("count", [0, 3, 700])
def test_the_sizes_of_files(tmp_path, count):
    (tmp_path / "a").write_bytes(b"12345")
    assert core.file_sizes(str(tmp_path), ["a", "b"] * count, 3) == [5, -1] * count
