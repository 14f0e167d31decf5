"""`from_tar` against webdataset, on shards drawn from all that `tarfile` can write."""

import bz2
import gzip
import io
import lzma
import random
import re
import tarfile
from collections import defaultdict

import pytest

import gds_store as gs
from gds_store.flow.epoch import Consumer, EpochPlan, Position
from gds_store.flow.sources import tars
from tests.flow.parts import parts_of
from tests.support import optional

FOLDERS = ["", "", "", "./", "a/", "a.b/c/", "/", "é ü/", "__meta__/", "x/__y__/", "d" * 120 + "/"]
SUFFIXES = ["jpg", "JPG", "cls", "seg.png", "json", "", "__bad__", "x y", "\udcff"]
ODDITIES = ["README", "__notes__", "__a.b__", ".hidden", "._0.jpg", "a/.DS_Store", "__x__/0.jpg"]
KINDS = [tarfile.DIRTYPE] * 6 + [tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE]
COMPRESSORS = [
    *[bytes] * 5,
    gzip.compress,
    lambda data: gzip.compress(data[:700]) + gzip.compress(data[700:]),
    bz2.compress,
    lambda data: lzma.compress(data, preset=0),
    lambda data: lzma.compress(data, lzma.FORMAT_ALONE, preset=1),
]


def members(chance):
    drawn = []
    for number in range(chance.choice([0, 1, 3, 12, 30])):
        stem = chance.choice([number] * 30 + [0, "BZh9", "__k__", "n" * 110])
        key = f"{chance.choice(FOLDERS)}{stem}"
        suffixes = chance.sample(SUFFIXES[1:], chance.randint(1, 3))
        drawn += [(f"{key}.{suffix}", tarfile.REGTYPE) for suffix in suffixes]
    for _ in range(chance.choice([0, 0, 1, 3])):
        odd = chance.choice(
            [
                (chance.choice(ODDITIES), tarfile.REGTYPE),
                (chance.choice(["folder.d", "link", "9.jpg"]), chance.choice(KINDS)),
                (f"0.{chance.choice(SUFFIXES)}", chance.choice([tarfile.CONTTYPE, b"\0"])),
            ]
        )
        drawn.insert(chance.randint(0, len(drawn)), odd)
    if chance.random() < 0.03:
        chance.shuffle(drawn)
    return drawn


def packed(drawn, chance):
    form = chance.choice([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
    notes = chance.choice([None, {"comment": "a.b"}]) if drawn else None
    with tarfile.open(None, "w", file := io.BytesIO(), format=form, pax_headers=notes) as archive:
        for name, kind in drawn:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = kind, "0.jpg" * (kind in KINDS[-3:-1])
            member.size = chance.choice([0, 1, 511, 512, 513, 9000]) * member.isreg()
            archive.addfile(member, io.BytesIO(chance.randbytes(member.size)))
    return file.getvalue()


def theirs(archive):
    """Hidden files, of which webdataset makes samples if they are in a folder, are left out."""
    library = optional("webdataset.tariterators")
    files = library.tar_file_expander(
        [{"url": "", "stream": io.BytesIO(archive)}],
        select_files=lambda name: not name.rpartition("/")[2].startswith("."),
    )
    return [{k: v for k, v in s.items() if k != "__url__"} for s in library.group_by_keys(files)]


def reasons(drawn, archive):
    """The words of each refusal that would be true of this shard."""
    names = [(name, kind) for name, kind in drawn if kind != tarfile.DIRTYPE]
    words = {"is a link"} if any("." in n and kind in KINDS for n, kind in names) else set()
    try:
        found = theirs(archive)
    except ValueError:
        return words | {"two members", "lie apart"}, None
    keys = defaultdict(list)
    for name, _ in names:
        keys[re.sub(r"\.[^/]*$", "", name)].append(name)
    runs = [re.sub(r"\.[^/]*$", "", name) for name, _ in names]
    is_apart = any(
        runs[runs.index(key) :][: len(some)] != [key] * len(some) for key, some in keys.items()
    )
    return words | ({"lie apart"} if is_apart else set()) | (
        set() if found else {"no sample"}
    ), found


def plainly(samples):
    return [{k: v if k == "__key__" else v.tobytes() for k, v in s.items()} for s in samples]


def in_any_order(samples):
    return sorted(sorted(sample.items()) for sample in samples)


@pytest.fixture
def stores(tmp_path, site):
    return [gs.Store(tmp_path, device="cpu"), gs.Store(site.url, device="cpu")]


def test_any_shards_give_what_webdataset_gives(tmp_path, stores, monkeypatch, long, seed, tally):
    for trial in range(2000 if long else 60):
        chance = random.Random(f"{seed} {trial}")
        monkeypatch.setattr(tars, "WINDOW_BYTES", chance.choice([20_000, 65_536, 1 << 20]))
        monkeypatch.setattr(tars, "_SHUFFLED_BLOCK", (chance.choice([5, 1024]), 30_000))
        expected, refusals, count = [], set(), chance.choice([1, 1, 2, 3, 9])
        for number in range(count):
            archive = packed(drawn := members(chance), chance)
            (tmp_path / f"{number}.tar").write_bytes(chance.choice(COMPRESSORS)(archive))
            words, found = reasons(drawn, archive)
            refusals |= words
            expected = None if None in (found, expected) else expected + found
        where = chance.choice(stores[:1] * 3 + stores[1:]), f"{{0..{count - 1}}}.tar"
        flow = gs.Flow.from_tar(where, shuffle_seed=(order := chance.choice([None, trial])))
        try:
            ours = plainly(flow)
        except gs.FormatError as error:
            ours = str(error)
        if isinstance(ours, str):
            assert any(words in ours for words in refusals), (trial, ours)
            tally("tar: sets of shards refused for a true cause")
            continue
        assert expected is not None, trial
        assert in_any_order(ours) == in_any_order(expected), trial
        assert order is not None or ours == expected, trial

        skipped, ranks = chance.randint(0, len(ours)), chance.randint(2, 4)
        assert plainly(flow.skip(skipped)) == ours[skipped:], trial
        assert plainly(flow.shard(1, ranks)) == ours[1::ranks], trial
        division = EpochPlan(*parts_of(flow), None, None)
        shares = [division.items(Consumer(rank, ranks), Position()) for rank in range(ranks)]
        assert in_any_order(plainly(s for share in shares for s in share)) == in_any_order(ours)
        tally("tar: samples equal to webdataset's", len(ours))


def test_a_cut_shard_gives_whole_samples_and_then_an_error(tmp_path, stores, long, seed, tally):
    for trial in range(1400 if long else 40):
        chance = random.Random(f"{seed} {trial}")
        drawn = [(f"{n}.{suffix}", tarfile.REGTYPE) for n in range(6) for suffix in ("jpg", "cls")]
        expected = theirs(archive := packed(drawn, chance))
        data, ours = chance.choice(COMPRESSORS)(archive), []
        cut = chance.randrange(len(data))
        (tmp_path / "a.tar").write_bytes(data[: chance.choice([cut, cut - cut % 512])])
        try:
            for sample in gs.Flow.from_tar((stores[0], "a.tar")).skip(trial % 2):
                ours += plainly([sample])
        except gs.FormatError:
            expected = expected[: trial % 2 + len(ours)]
        assert ours == expected[trial % 2 :], trial
        tally("tar: cut shards")
