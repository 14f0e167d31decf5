"""sync."""

import hashlib
import json
import mmap
import os
import random
import re
import shutil
import threading
import time
from pathlib import Path

import pytest

import gds_store as gs
from gds_store.cli.transfer import contents, emptied, file_copy
from gds_store.cli.transfer.excludes import Excludes
from gds_store.services.fs import leases
from tests import clouds, servers
from tests.cli.conftest import Place
from tests.servers import Response
from tests.support import MIB, noise, optional

TREE = {"a b": b"first", "sub/deep/w": os.urandom(10_000), "sub/empty": b""}
SOURCE, TARGET = Place("source"), Place("target")


@pytest.fixture
def sync(cli):
    """Runs a sync that succeeds, and gives its lines with paths relative to the target."""

    def run(source, target, *flags):
        status, out, errors = cli("sync", source.url, target.url, *flags)
        assert (status, errors) == (0, [])
        return sorted(out.decode().replace(f"{target.url}/", "").splitlines())

    return run


@pytest.fixture
def on_disk(tmp_path):
    fd = os.open(tmp_path, os.O_RDONLY)
    is_in_memory = leases.is_in_memory(fd)
    os.close(fd)
    if is_in_memory:
        pytest.skip("the times of a file in tmpfs are not trusted")


def forget():
    shutil.rmtree(os.environ["XDG_CACHE_HOME"])


def take_requests(*places):
    for bucket in {place.bucket for place in places} - {None}:
        taken, bucket.proxy.requests = bucket.proxy.requests, []
        yield from taken


@pytest.mark.usefixtures("on_disk")
def test_an_unchanged_tree_costs_only_its_listing(sync, ends, monkeypatch):
    source, target = ends
    source.put(TREE)
    assert sync(*ends) == [f"copy {path}" for path in TREE]
    assert target.files() == TREE
    list(take_requests(*ends))
    monkeypatch.setattr(contents, "are_known_equal", None)
    assert sync(*ends, "--delete") == []
    listings = ["list-type=2" in request.target for request in take_requests(*ends)]
    assert listings == [True] * sum(bool(place.bucket) for place in ends)


def test_without_its_record_it_compares_and_fetches_nothing(sync, ends):
    source, target = ends
    source.put(TREE)
    target.put(TREE | {"a b": b"FIRST"})
    assert sync(*ends) == ["copy a b"]
    assert target.files() == TREE
    assert not any("deep" in request.target for request in take_requests(*ends))


def test_an_upload_in_parts_is_known_again(sync, bucket, monkeypatch):
    monkeypatch.setattr(file_copy, "PIECE_BYTES", 3 * MIB)
    target, back = Place("target", bucket), Place("back")
    SOURCE.put(files := {"w": noise(9 * MIB)})
    assert sync(SOURCE, target) == sync(target, back) == ["copy w"]
    assert sync(SOURCE, target) == sync(target, back) == []
    assert back.files() == files
    forget()
    assert sync(SOURCE, target) == sync(target, back) == []
    forget()
    SOURCE.put({"w": files["w"][:-1] + bytes([files["w"][-1] ^ 1])})
    assert sync(SOURCE, target) == ["copy w"]


@pytest.mark.usefixtures("on_disk")
@pytest.mark.parametrize("way", ["up", "down"])
def test_a_large_file_is_hashed_unless_it_is_seen_to_have_changed(sync, bucket, monkeypatch, way):
    ends = (SOURCE, Place("t", bucket)) if way == "up" else (Place("s", bucket), TARGET)
    ends[0].put(files := {"w": noise(3 * MIB)})
    sync(*ends)
    for place in ends:  # As after a new checkout, or another machine's push.
        place.put(files)
        assert sync(*ends) == []
    ends[0].put({"w": bytes(9) + files["w"][9:]})
    assert sync(*ends) == ["copy w"]
    monkeypatch.setattr(contents, "are_known_equal", None)
    ends[0].put({"w": files["w"][::-1]})
    assert sync(*ends) == ["copy w"]


def test_a_record_that_cannot_be_written_is_done_without(sync, monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", os.path.abspath("file"))
    for data, lines in ((b"0", ["copy w"]), (b"0", []), (b"1", ["copy w"])):
        SOURCE.put({"w": data})
        assert sync(SOURCE, TARGET) == lines


def test_no_change_of_the_same_size_is_missed(sync, ends):
    """Either side changes, back to earlier bytes too, under a time that says nothing of it."""
    (source, target), dice = ends, random.Random(0)
    source.put(expected := {"w": b"0", "sub/w": b"0"})
    for _ in range(12):
        sync(*ends)
        assert target.files() == expected
        place, path = dice.choice(ends), dice.choice([*expected])
        place.put(change := {path: b"%d" % dice.randrange(3)})
        if not place.bucket:
            os.utime(f"{place.name}/{path}", (1e9, 1e9))
        if place is source:
            expected |= change
        if dice.random() < 0.2:
            shutil.rmtree(os.environ["XDG_CACHE_HOME"], ignore_errors=True)


def test_an_older_checkpoint_replaces_a_newer_one(sync, bucket):
    (old := Place("old")).put({"w": b"old"})
    (new := Place("new")).put({"w": b"new"})
    target = Place("target", bucket)
    for source in (old, new, old):
        assert sync(source, target) == ["copy w"]
        assert target.files() == source.files()


def test_a_write_through_a_mapping_is_seen(sync):
    SOURCE.put({"w": b"0"})
    with open("source/w", "r+b") as file, mmap.mmap(file.fileno(), 1) as mapping:
        for value in (b"1", b"2"):
            mapping[:] = value
            sync(SOURCE, TARGET)
            assert TARGET.files() == {"w": value}


def test_a_push_that_follows_ours_at_once_is_not_taken_for_it(sync, bucket):
    def overwrite(request, answer):
        response = answer(request)
        if request.method == "PUT":
            target.put({"w": b"else"})
        return response

    SOURCE.put({"w": b"ours"})
    target, bucket.proxy.fault = Place("target", bucket), overwrite
    assert sync(SOURCE, target) == sync(SOURCE, target) == ["copy w"]


@pytest.mark.parametrize("damage", [b"", b"[1]", b'{"w": 1}', b"\xff"])
def test_a_damaged_record_is_none(sync, damage):
    SOURCE.put({"w": b"0"})
    sync(SOURCE, TARGET)
    for record in Path(os.environ["XDG_CACHE_HOME"]).rglob("*.json"):
        record.write_bytes(damage)
    SOURCE.put({"w": b"1"})
    assert sync(SOURCE, TARGET) == ["copy w"]


@pytest.mark.parametrize("command", ["sync", "cp -r"])
def test_files_move_at_once_and_within_a_bucket_no_bytes_do(cli, bucket, command):
    SOURCE.put(files := {str(n): b"x" * n for n in range(1, 21)})
    all_there = threading.Barrier(len(files), timeout=20)

    def wait(request, answer):
        if request.method == "PUT":
            all_there.wait()
        return answer(request)

    first, second, bucket.proxy.fault = Place("a", bucket), Place("b", bucket), wait
    assert cli(*command.split(), "source/", first.url).status == 0
    bucket.proxy.requests.clear()
    assert cli(*command.split(), f"{first.url}/", second.url).status == 0
    moving = [
        r for r in bucket.proxy.requests if r.method != "HEAD" and "list-type" not in r.target
    ]
    assert ["x-amz-copy-source" in request.headers for request in moving] == [True] * len(files)
    assert second.files() == files


def test_delete_spares_what_is_excluded_and_a_dry_run_everything(sync, ends):
    source, target = ends
    spared = {"logs/a": b"1", "old/kept.tmp": b"2"}
    source.put(TREE | {"logs/b": b"3", "sub/x.tmp": b"4"})
    target.put(before := spared | {"old/gone": b"5", "other/deep/gone": b"6"})
    flags = "--delete", "--exclude", "logs", "--exclude", "*.tmp"
    lines = [*(f"copy {path}" for path in TREE), "delete old/gone", "delete other/deep/gone"]
    assert sync(*ends, *flags, "--dry-run") == lines
    assert (target.files(), os.listdir(os.environ["XDG_CACHE_HOME"])) == (before, [])
    assert sync(*ends, *flags) == lines
    assert target.files() == TREE | spared
    assert not os.path.exists("target/other")


def test_nothing_is_deleted_unasked(sync):
    SOURCE.put(TREE)
    os.mkdir("source/hollow")
    TARGET.put({"extra": b"x"})
    sync(SOURCE, TARGET)
    assert (TARGET.files(), os.listdir("target/hollow")) == (TREE | {"extra": b"x"}, [])


@pytest.mark.parametrize(
    ("glob", "matches"),
    [
        ("*.pt", "a.pt d/a.pt"),
        ("**/a.pt", "a.pt d/a.pt"),
        ("/a.pt", "a.pt"),
        ("./d/*", "d/a.pt d/e/"),
        ("e", "e d/e/"),
        ("e/", "d/e/"),
    ],
)
def test_what_a_glob_matches(glob, matches):
    paths, excludes = ["a.pt", "d/a.pt", "e", "d/e/"], Excludes([glob])
    assert [p for p in paths if excludes.matches(p.rstrip("/"), p[-1] == "/")] == matches.split()


@pytest.mark.parametrize("name", ["sourc", "source/a b", "source/hollow"])
def test_a_wrong_source_empties_nothing(cli, ends, name):
    source, target = ends
    source.put(TREE)
    source.put({"hollow/": b""}) if source.bucket else os.mkdir("source/hollow")
    target.put(TREE)
    status, out, [error] = cli("sync", Place(name, source.bucket).url, target.url, "--delete")
    assert (status, out, name in error, target.files()) == (1, b"", True, TREE)


def test_delete_does_not_follow_a_listing_that_broke_off(cli, bucket):
    def cut(request, answer):
        if "continuation-token" in request.target:
            return Response(403, {}, b"<Error><Code>AccessDenied</Code></Error>")
        key = f"<Contents><Key>{bucket.prefix}/source/a b</Key><Size>5</Size></Contents>"
        more = "<IsTruncated>true</IsTruncated><NextContinuationToken>x</NextContinuationToken>"
        return Response(200, {}, f"<ListBucketResult>{key}{more}</ListBucketResult>".encode())

    TARGET.put(TREE)
    bucket.proxy.fault = cut
    status, _, [error] = cli("sync", f"{bucket.url}/source", "target", "--delete")
    assert (status, "denied" in error, TARGET.files()) == (1, True, TREE)


def test_delete_comes_last_and_follows_no_failure(cli, sync, bucket):
    def refuse(request, answer):
        return Response(403) if request.target.endswith("/w") else answer(request)

    SOURCE.put(TREE)
    (target := Place("target", bucket)).put({"extra": b"x"})
    passing, bucket.proxy.fault = bucket.proxy.fault, refuse
    status, _, errors = cli("sync", "source", target.url, "--delete")
    assert (status, len(errors), set(target.files())) == (1, 2, {"a b", "sub/empty", "extra"})
    bucket.proxy.fault = passing
    Path("source/broken").symlink_to("nowhere")
    assert (cli("sync", "source", target.url, "--delete").status, "extra" in target.files()) == (
        1,
        True,
    )
    SOURCE.put({"more": b"x"})
    bucket.proxy.requests.clear()
    assert sync(SOURCE, target, "--delete", "--exclude", "broken") == ["copy more", "delete extra"]
    assert [request.method for request in bucket.proxy.requests] == ["GET", "PUT", "DELETE"]


@pytest.mark.parametrize(("new", "old"), [("a/x", "a"), ("a", "a/x")])
def test_a_file_and_a_directory_take_each_others_place_only_with_delete(cli, ends, new, old):
    source, target = ends
    source.put(files := {new: b"1", "kept": b"2"})
    target.put(before := {old: b"3", "kept": b"2"})
    status, _, errors = cli("sync", source.url, target.url)
    assert (status, len(errors), target.files()) == (1, 1, before)
    assert cli("sync", source.url, target.url, "--delete").status == 0
    assert target.files() == files


def test_a_file_in_a_folders_place_outlasts_the_servers_removal_of_folders(cli, bucket):
    """SeaweedFS removes them by name, and late. Another emptied folder shows when it has."""
    SOURCE.put(files := {"a": b"1"})
    (target := Place("target", bucket)).put({"a/": b"", "a/x": b"2", "a/deep/y": b"3"})
    bucket.put("witness/x", b"")
    store = gs.Store(bucket.url, options=bucket.options)
    store.delete("witness/x")
    assert cli("sync", SOURCE.url, target.url, "--delete").status == 0
    while any(entry.path == "witness" for entry in store.list("")):
        time.sleep(0.5)
    assert target.files() == files


def test_a_folder_that_the_server_keeps_is_an_error(cli, bucket, monkeypatch):
    monkeypatch.setattr(emptied, "_TIMEOUT_SECONDS", 0)
    SOURCE.put({"a": b"1"})
    (target := Place("target", bucket)).put({"a/": b"", "a/x": b"2"})
    bucket.proxy.fault = lambda request, answer: (
        Response(204) if request.target.endswith("/a/") else answer(request)
    )
    status, _, errors = cli("sync", SOURCE.url, target.url, "--delete")
    assert (status, "keeps the emptied folder" in errors[-1]) == (1, True)
    assert "a" not in target.files()


@pytest.mark.parametrize(
    "arguments",
    ["source source/", "source source/sub", "source/sub .", "alias source/new", "linking source"],
)
def test_overlap_is_refused(cli, arguments):
    SOURCE.put(TREE)
    Path("alias").symlink_to("source")
    os.mkdir("linking")
    Path("linking/w").symlink_to("../source/sub/deep/w")
    status, _, [error] = cli("sync", *arguments.split(), "--delete")
    assert (status, SOURCE.files()) == (1, TREE)
    assert re.search("overlaps|links to where", error)


def test_overlap_in_a_bucket_is_seen_through_any_spelling(cli, sync, bucket):
    (source := Place("source", bucket)).put(TREE)
    for target, *flags in (
        [bucket.url.replace("s3:", "s3a:")],
        [f"{source.url}/sub", "--target-option", "region=eu-west-1"],
    ):
        assert "overlaps" in cli("sync", source.url, target, "--delete", *flags).errors[0]
    assert len(sync(source, Place("source2", bucket))) == len(TREE)


def test_the_home_directory_is_never_emptied(cli, monkeypatch, tmp_path):
    SOURCE.put(TREE)
    TARGET.put(before := {"me/file": b"x"})
    monkeypatch.setenv("HOME", str(tmp_path / "target/me"))
    for target in ("target", "~"):
        assert (cli("sync", "source", target, "--delete").status, TARGET.files()) == (1, before)


def test_nothing_goes_through_a_link_in_the_target(cli, sync):
    SOURCE.put(files := {"d/x": b"new", "f": b"new"})
    (outside := Place("outside")).put(before := {"x": b"old", "y": b"old"})
    os.mkdir("target")
    for name, place in {"d": "", "extra": "", "f": "/x"}.items():
        Path("target", name).symlink_to(f"../outside{place}")
    assert (cli("sync", "source", "target").status, outside.files()) == (1, before)
    sync(SOURCE, TARGET, "--delete")
    assert (TARGET.files(), outside.files()) == (files, before)
    assert sorted(os.listdir("target")) == ["d", "f"]


@pytest.mark.parametrize("command", ["sync --delete", "cp -r"])
@pytest.mark.parametrize("key", ["../out", "a/../../out", "{}/out", "a//b", "./good"])
def test_a_key_that_names_another_place_is_refused(cli, bucket, tmp_path, command, key):
    def add_key(request, answer):
        response = answer(request)
        row = f"<Contents><Key>{bucket.prefix}/source/{key}</Key><Size>1</Size></Contents>"
        if "list-type" in request.target:
            response.body = response.body.replace(b"<Contents>", f"{row}<Contents>".encode(), 1)
            del response.headers["Content-Length"]
        return response

    key = key.format(tmp_path)
    (source := Place("source", bucket)).put({"good": b"x"})
    bucket.proxy.fault = add_key
    status, _, errors = cli(*command.split(), f"{source.url}/", "target")
    assert (status, f"source/{key}: a key with" in errors[0]) == (1, True)
    assert (os.listdir(), TARGET.files()) == (["target"], {"good": b"x"})


def test_the_hub_as_a_source(cli, tmp_path):
    optional("huggingface_hub")
    commit, files = "c" * 40, servers.files(tmp_path / "source")

    def describe(path, data):
        told = {"type": "file", "path": path, "size": len(data)}
        told["oid"] = hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest()
        lfs = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 1}
        return told | {"lfs": lfs, "oid": "1" * 40} if len(data) > 100 else told

    def answer(request):
        if request.target.startswith(f"/api/models/o/m/tree/{commit}"):
            listing = [describe(*file) for file in SOURCE.files().items()]
            return Response(200, {}, json.dumps(listing).encode())
        request.target = re.sub(r"^/o/m/resolve/\w+", "", request.target)
        (response := files(request)).headers["X-Repo-Commit"] = commit
        return response

    def copied():
        hub.requests.clear()
        flags = "-o", f"endpoint={hub.url}", "-o", "token=t"
        status, out, errors = cli("sync", "hf://o/m", "target", *flags)
        assert (status, errors, TARGET.files()) == (0, [], SOURCE.files())
        return out.count(b"copy ")

    SOURCE.put(TREE)
    with servers.Server(answer) as hub:
        assert copied() == 3
        assert (copied(), len(hub.requests)) == (0, 2)  # the commit, and its listing
        forget()
        assert copied() == 0
        SOURCE.put({path: data[::-1] for path, data in TREE.items()})
        assert copied() == 2


@pytest.mark.usefixtures("on_disk")
@pytest.mark.parametrize("scheme", ["gcs", "azblob"])
def test_the_other_clouds(sync, scheme):
    kind, options = {
        "gcs": (clouds.Google, "token=t disable_vm_metadata=true disable_config_load=true"),
        "azblob": (clouds.Azure, f"account_name=me account_key={clouds.AZURE_KEY}"),
    }[scheme]
    with servers.Server(kind()) as server:
        flags = [f"--option={pair}" for pair in (*options.split(), f"endpoint={server.url}")]
        cloud = Place(f"{scheme}://box/model")
        for files in ({"d/w.safetensors": b"1", "config.json": b"2"}, {"d/w.safetensors": b"3"}):
            SOURCE.put(files)
            for ends in ((SOURCE, cloud), (cloud, TARGET)):
                assert (len(sync(*ends, *flags)), sync(*ends, *flags)) == (len(files), [])
            assert TARGET.files() == SOURCE.files()
