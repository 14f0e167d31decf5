"""How `from_files` and `from_tar` are told their files."""

import pickle
from itertools import islice

import numpy as np
import pytest

import gds_store as gs
from tests.flow.test_training_input import write_tar
from tests.formats.samples import to_numpy


def seed(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(name)


def texts(pattern, **options):
    flow = pickle.loads(pickle.dumps(gs.Flow.from_files(pattern, **options)))
    return [to_numpy(item).tobytes().decode() for item in flow]


def test_lists_and_braces_keep_their_order(tmp_path, site):
    seed(tmp_path, "a/08", "a/09", "a/10", "b/08", "b/x y")
    store = gs.Store(tmp_path)
    for root in tmp_path, site.url:
        assert texts(f"{root}/a/{{08..10}}") == ["a/08", "a/09", "a/10"]
        assert texts(f"{root}/{{b,a}}/08") == ["b/08", "a/08"]
    assert texts(tmp_path / "{b,a}/0*") == ["b/08", "a/08", "a/09"]
    assert texts((store, ["b/x y", "a/{10..09}"])) == ["b/x y", "a/10", "a/09"]
    mixed = [tmp_path / "b/08", f"{site.url}/b/x%20y", (store, "a/1?"), f"{tmp_path}/b/08"]
    assert texts(mixed) == texts(tuple(mixed)) == ["b/08", "b/x y", "a/10", "b/08"]
    assert sorted(texts(mixed, shuffle_seed=1)) == sorted(texts(mixed))


def test_a_missing_name_is_not_left_out(tmp_path, site):
    seed(tmp_path, "0", "2")
    for pattern in tmp_path / "{0..2}", [tmp_path / "0", tmp_path / "1"], site.url + "/{0..2}":
        for source in gs.Flow.from_files, gs.Flow.from_tar:
            with pytest.raises(gs.NotFound, match="/1'"):
                source(pattern).collect()


def test_a_path_that_exists_is_no_pattern(tmp_path):
    seed(tmp_path, *(names := ["a[1]", "{a,b}", "{0..1}/x", "[a]/y", "{", "{x}"]), "a1", "a", "b")
    assert texts([tmp_path / name for name in names]) == names
    assert texts((gs.Store(tmp_path), names)) == names
    assert texts(tmp_path / "{0..1}/*") == ["{0..1}/x"]


def test_what_cannot_be_meant_is_refused(tmp_path):
    for pattern, options, words in [
        ([], {}, "empty"),
        ([[tmp_path]], {}, "not list"),
        ("{0..999}{0..9999}", {}, "1,000,000"),
        (["a", "b"], {"follow": True}, "one glob"),
        ([(gs.Store(".", framework=kind), "a") for kind in (None, "jax")], {}, "framework"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            gs.Flow.from_files(pattern, **options)


def test_with_paths(tmp_path, site):
    seed(tmp_path, *(names := ["a/it's é", "a/x\\n", "b/1"]))
    np.save(tmp_path / "c.npy", [7])
    flow = gs.Flow.from_files(tmp_path / "*/*", shuffle_seed=2, with_paths=True)
    pairs = [(path, to_numpy(item).tobytes().decode()) for path, item in flow]
    assert sorted(pairs) == [(f"{tmp_path}/{name}", name) for name in names]
    assert [path for path, _ in flow.shard(1, 2)] == [pairs[1][0]]
    where = [(gs.Store(tmp_path), "c.npy"), f"{site.url}/c.npy?secret=1"]
    ((path, item), (url, same)) = gs.Flow.from_files(where, with_paths=True)
    assert (path, item.tolist(), same.tolist()) == ("c.npy", [7], [7])
    assert "secret=1" not in url
    followed = gs.Flow.from_files((gs.Store(tmp_path), "b/*"), follow=True, with_paths=True)
    assert [path for path, _ in islice(followed, 1)] == ["b/1"]


def test_shards_in_several_stores_are_one_source_with_one_report(tmp_path, site):
    for number in range(3):
        write_tar(tmp_path / f"{number}.tar", [(f"{number}.cls", b"1")])
    flow = gs.Flow.from_tar([tmp_path / "2.tar", site.url + "/{0..1}.tar"])
    reports = []
    assert [s["__key__"] for s in flow.collect(on_report=reports.append)] == ["2", "0", "1"]
    assert "10,240 bytes" in reports[0].stages[0].note
    assert "20,480 bytes" in reports[0].stages[0].note
    assert [sample["__key__"] for sample in flow.shard(0, 2)] == ["2", "1"]


def test_a_set_has_one_order_in_every_process():
    assert gs.Flow.from_iter({"b", "c", "a", "d"}).collect() == ["a", "b", "c", "d"]
    assert gs.Flow.from_iter({None, "a", 1}).collect() == ["a", 1, None]
